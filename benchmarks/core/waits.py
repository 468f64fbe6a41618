"""How long another client waits while the daemon does something large."""

import time

from benchmarks.core import bystander, workload
from benchmarks.core.bystander import Bystander, Waits
from benchmarks.core.comparison import Comparison, Release
from benchmarks.core.daemon import Daemon
from isn.v1.operator_pb2 import DrainRequest, ListFlowsResponse


def at_a_large_size(comparison: Comparison) -> None:
    _check(comparison, comparison.large, 100)
    if comparison.baseline:
        _measure(comparison, comparison.baseline, comparison.large)


def at_the_limit(comparison: Comparison) -> None:
    _check(comparison, comparison.limit, 250)


def _check(comparison: Comparison, flows: int, target_ms: float) -> None:
    waits = _measure(comparison, comparison.current, flows)
    longest = max(max(each.renewal, each.admission) for each in waits)
    comparison.check(f"the longest wait at {flows:,} flows, ms", 1e3 * longest, "<=", target_ms)
    comparison.check("lapses of its lease", sum(each.lapsed for each in waits), "<=", 0)


def _measure(comparison: Comparison, release: Release, flows: int) -> list[Waits]:
    standing = flows - bystander.FLOWS
    *earlier, last = workload.standing_jobs(standing, workload.JOB_FLOWS // comparison.shrink)
    calls = {
        "submit": ("Submit", last),
        "drain": ("Drain", DrainRequest(target="spine1").SerializeToString()),
        "reload": ("Reload", b""),
        "listing": ("ListFlows", b""),
    }
    found = []
    with Daemon(release) as daemon:
        daemon.fill(earlier)
        workload.write_topology(daemon.topology, workload.LEAVES + 1)
        with Bystander(daemon.port) as other:
            other.take_waits()
            for name, (method, request) in calls.items():
                began = time.monotonic()
                reply = daemon.call(method, request)
                seconds = time.monotonic() - began
                daemon.rest(0.5)  # work may go on after the answer
                waits = other.take_waits()
                found.append(waits)
                lapse = "; its lease lapsed" if waits.lapsed else ""
                comparison.note(
                    f"{release.name}, {flows:,} flows: a {name} takes {seconds:.2f} s; a renewal "
                    f"waits {1e3 * waits.renewal:,.0f} ms, and an admission "
                    f"{1e3 * waits.admission:,.0f} ms{lapse}"
                )
        comparison.note(f"{release.name}: peak memory after these, {daemon.peak_mb():,.0f} MB")
    listed = len(ListFlowsResponse.FromString(reply).flows)
    if listed < standing:
        raise RuntimeError(f"the listing has {listed:,} flows of {flows:,}")
    return found
