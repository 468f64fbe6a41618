"""A full daemon's memory, and how soon flows are served again after it is killed."""

import tempfile
import time
from pathlib import Path

from benchmarks.core import workload
from benchmarks.core.agents import Agents
from benchmarks.core.comparison import Comparison, Release
from benchmarks.core.daemon import PATIENCE_SECONDS, Daemon
from isn.v1.operator_pb2 import SubmitRequest
from tests.support.etcd import Etcd

#: A submission must fit in one of etcd's transactions.
_ETCD_JOB_FLOWS = 16_384


def restart(comparison: Comparison) -> None:
    flows = comparison.limit
    job_flows = workload.JOB_FLOWS // comparison.shrink
    jobs = workload.standing_jobs(flows - 64, job_flows)
    with Daemon(comparison.current) as daemon:
        daemon.fill(jobs)
        _admit_when_serving(daemon, 0)
        daemon.rest()
        comparison.check(f"peak memory with {flows:,} flows, MB", daemon.peak_mb(), "<=", 1500)
        daemon.kill()
        began = time.monotonic()
        daemon.start()
        _admit_when_serving(daemon, 1)
        seconds = time.monotonic() - began
        comparison.check("from a restart to an agent's flows admitted, s", seconds, "<=", 10)
        daemon.rest()
        comparison.check("peak memory after the restart, MB", daemon.peak_mb(), "<=", 1500)
        _require_last_job(daemon, len(jobs), job_flows)


def takeover(comparison: Comparison) -> None:
    seconds = _takeover_seconds(comparison, comparison.current)
    comparison.check("from the leader's death to a job admitted, s", seconds, "<=", 4)
    if comparison.baseline:
        _takeover_seconds(comparison, comparison.baseline)


def _takeover_seconds(comparison: Comparison, release: Release) -> float:
    job_flows = _ETCD_JOB_FLOWS // comparison.shrink
    jobs = workload.standing_jobs(comparison.large, job_flows)
    with (
        tempfile.TemporaryDirectory() as folder,
        Etcd(Path(folder), enable_grpc_gateway=True) as etcd,  # earlier releases need it
        Daemon(release, state=etcd.url) as leader,
    ):
        leader.call("ListSwitches")
        with Daemon(release, state=etcd.url) as standby:
            standby.call("GetStatus")
            leader.fill(jobs)
            standby.rest()
            began = time.monotonic()
            leader.kill()
            standby.call("Submit", SubmitRequest(intents=workload.small_job(0, 64)))
            submitted = time.monotonic() - began
            _admit_when_serving(standby, 1)
            admitted = time.monotonic() - began
            _require_last_job(standby, len(jobs), job_flows)
    comparison.note(
        f"{release.name}, {comparison.large:,} flows in etcd: the standby stores a job after "
        f"{submitted:.2f} s, and has assigned an agent's flows after {admitted:.2f} s"
    )
    return admitted


def _admit_when_serving(daemon: Daemon, job: int) -> None:
    """Have an agent's 64 flows admitted, in place of any that it had."""
    intents = workload.small_job(job, 64)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with Agents(daemon.port) as agents:
                agents.ask(agents.add("agent"), intents, snapshot=True)
            return
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _require_last_job(daemon: Daemon, jobs: int, flows: int) -> None:
    """A daemon that had lost its state would be quick too."""
    held = daemon.count_flows(f"job{jobs - 1}")
    if held != flows:
        raise RuntimeError(f"the last job had {flows:,} flows, and now has {held:,}")
