"""Findings about the network: slow and full links, ECMP, and NICs' counters."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.diagnosis.delays import LOSSY, Delays
from isn_controller.diagnosis.messages import rate
from isn_controller.diagnosis.routers import describe_errors
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.diagnosis.troubles import CHECK_CABLE
from isn_controller.errors import counted, some
from isn_controller.flows.intents import State

#: With each finding comes whether it is shown to delay the job.
Findings = Iterator[tuple[Finding, bool]]

#: A flow on a degraded link is this many times slower than the job's good ones.
_SLOWER = 1.6
#: Each counter's words, and the rise a second from which it shows congestion.
_SIGNS = {
    "pauses_received": ("pause frames received", 100),
    "pauses_sent": ("pause frames sent", 100),
    "ecn_marked": ("ECN marks", 1000),
    "notifications_received": ("congestion notifications received", 1000),
    "notifications_sent": ("congestion notifications sent", 1000),
}


def bottlenecks(snapshot: JobSnapshot, delays: Delays) -> Findings:
    for link, rows in delays.full.items():
        use, cost = delays.sharing[link], delays.cost(rows)
        own = f"{counted(use.flows, 'flow')} of this job" + f" at {rate(use.own_bps)}" * (
            cost is not None
        )
        parts = [own]
        parts += [f"job {job} at {rate(bps)}" for job, bps in use.by_job_bps.items()]
        jobs, unmanaged_bps = list(use.by_job_bps), 0.0
        if use.rest_bps and use.unmeasured_jobs:
            jobs += use.unmeasured_jobs
            parts.append(f"{rate(use.rest_bps)} that may be job {some(use.unmeasured_jobs)}")
        elif use.rest_bps and cost is not None and use.rest_lasts:
            parts.append(f"{rate(unmanaged_bps := use.rest_bps)} of unmanaged traffic")
        elif use.rest_bps and cost is not None:
            parts.append(f"{rate(use.rest_bps)} of traffic that has since stopped")
        advice = "Place the job's hosts under fewer leaves, or add capacity."
        if unmanaged_bps:
            advice = "Stop that traffic, or run it under `isn-agent run` so that it is planned."
        elif jobs:
            advice = "Move one of the jobs, or give this one a larger --weight."
        text = (
            f"Link {snapshot.fabric.link_name(link)} ({rate(snapshot.capacity_bps[link])}) "
            "is full. "
            f"It carries {_listed(parts)}."
        )
        links = [snapshot.fabric.port_names[link]]
        finding = Finding(kind="bottleneck", text=text, advice=advice, cost=cost, links=links)
        finding.MergeFrom(Finding(jobs=list(dict.fromkeys(jobs)), unmanaged_bps=unmanaged_bps))
        yield finding, True
    for link, rows in delays.reserved.items():
        reserved = delays.sharing[link].reserved_bps
        text = (
            f"ISN paces {name_flows(snapshot, rows)}, to keep {rate(sum(reserved.values()))} of "
            f"link {snapshot.fabric.link_name(link)} for job {some(list(reserved))}, "
            "which is not using "
            "it all."
        )
        advice = "State that job's demand, so that ISN keeps no more for it than it uses."
        finding = Finding(kind="bottleneck", text=text, advice=advice, cost=delays.cost(rows))
        finding.MergeFrom(Finding(links=[snapshot.fabric.port_names[link]], jobs=list(reserved)))
        yield finding, True


def fallbacks(snapshot: JobSnapshot, delays: Delays) -> Findings:
    def on_ecmp(row: int) -> bool:
        state = snapshot.assignments[row].state
        routed = len(snapshot.routes.link[snapshot.entries(row)])
        return bool(routed) and (
            state is State.FALLEN_BACK or snapshot.observing or row in delays.hashed
        )

    for reason, rows in _by_reason(snapshot, list(filter(on_ecmp, snapshot.rows))).items():
        text = (
            f"{name_flows(snapshot, rows)} {'is' if len(rows) == 1 else 'are'} on ECMP: {reason}."
        )
        held = [row for row in rows if row in delays.hashed]
        full = sorted({link for row in held for link in delays.hashed[row]})
        if held:
            speed_bps = min(snapshot.wire_bps[held] / snapshot.sending[held])
            text += f" The slowest gets {rate(speed_bps)}, probably because the hash makes it share"
            text += (
                f" a link. Full: {some(list(map(snapshot.fabric.link_name, full)))}."
                if full
                else " a link."
            )
        links = snapshot.fabric.path_names(full)
        yield Finding(kind="ecmp", text=text, cost=delays.cost(held), links=links), bool(held)


def degraded(snapshot: JobSnapshot, delays: Delays) -> Findings:
    """Flows that no full link explains, and that do much worse than the job's others."""
    if not (rows := [row for row in delays.unexplained if not snapshot.has_moved(row)]):
        return
    speed_bps, lossy = snapshot.wire_bps / snapshot.sending, delays.resent
    # The slow ones' speeds err high, and those that they are held against err low.
    at_least_bps = snapshot.wire_bps / snapshot.busy
    good_bps = float(np.quantile(at_least_bps[snapshot.own & snapshot.measured], 0.75))
    if not (slow := [r for r in rows if speed_bps[r] * _SLOWER < good_bps or lossy[r] >= LOSSY]):
        return
    worst, suspects = min(slow, key=speed_bps.__getitem__), Counter[int]()
    for row in slow:
        suspects.update(
            snapshot.routes.link[at := snapshot.entries(row)][snapshot.certain[at]].tolist()
        )
    fast = snapshot.measured & (at_least_bps > _SLOWER * speed_bps[slow].max())
    cleared = set(snapshot.routes.link[snapshot.certain & fast[snapshot.flow_of]].tolist())
    left = {link: count for link, count in suspects.items() if link not in cleared}
    most = max(left.values(), default=0)
    links = [link for link, count in left.items() if count == most]
    text = (
        f"{name_flows(snapshot, slow)} {'gets' if len(slow) == 1 else 'get'} as little as "
        f"{rate(speed_bps[worst])}, though no link on the way is full."
    )
    if good_bps > _SLOWER * speed_bps[worst]:
        text += f" The job's faster flows get {rate(good_bps)}."
    if lossy[slow].max() >= 0.01:
        text += f" Up to {lossy[slow].max():.0%} of the data is sent again."
    if links:
        names = list(map(snapshot.fabric.link_name, links))
        text += f" Slow or lossy: one of {some(names)}, or a host."
    finding = Finding(kind="degraded_link", text=text, cost=delays.cost(slow))
    finding.advice = "`isn accept` tests each link, and locates the faulty one."
    finding.links.extend(snapshot.fabric.path_names(links))
    yield finding, True


def damaging(snapshot: JobSnapshot, delays: Delays) -> Findings:
    """Errors on a link delay the job if a flow that may cross it sends data again."""
    for rising in snapshot.rising_errors:
        crossing = snapshot.flow_of[snapshot.routes.link == rising.link]
        if not (rows := crossing[snapshot.own[crossing]].tolist()):
            continue
        text = (
            f"Link {snapshot.fabric.cable_name(rising.link)} damages packets: "
            f"{describe_errors(snapshot.fabric, rising)}. It is on the way of "
            f"{name_flows(snapshot, rows)}."
        )
        finding = Finding(kind="degraded_link", text=text, advice=CHECK_CABLE)
        finding.links.append(snapshot.fabric.port_names[rising.link])
        yield finding, bool(delays.resent[rows].max() > 0)


def congestion(
    snapshot: JobSnapshot, counters: dict[int, dict[str, float]], in_doubt: bool
) -> Findings:
    """NICs count for all their jobs, so they are a cause only where nothing better is known."""
    signs, hosts = [], set()
    for name, (words, least) in _SIGNS.items():
        rising = {
            nic: rates[name] for nic, rates in counters.items() if rates.get(name, 0) >= least
        }
        if rising:
            worst = max(rising, key=rising.__getitem__)
            more = f" and {counted(len(rising) - 1, 'other NIC')}" * (len(rising) > 1)
            signs.append(
                f"{rising[worst]:,.0f} {words} a second at {snapshot.fabric.nics[worst]}{more}"
            )
            hosts |= {snapshot.fabric.nics[nic].node for nic in rising}
    if signs:
        text = f"The job's NICs show congestion: {'; '.join(signs)}."
        advice = "Pauses sent point at that host; the other counters, at switches' queues."
        yield Finding(kind="congestion", text=text, advice=advice, hosts=sorted(hosts)), in_doubt


def _listed(parts: list[str]) -> str:
    return " and ".join([", ".join(parts[:-1]), parts[-1]]) if 1 < len(parts) < 6 else some(parts)


def name_flows(snapshot: JobSnapshot, rows: list[int]) -> str:
    return (
        f"{counted(len(rows), 'flow')} ({some(list(dict.fromkeys(map(snapshot.pair, rows))), 2)})"
    )


def _by_reason(snapshot: JobSnapshot, rows: list[int]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for row in rows:
        reason = snapshot.assignments[row].reason
        found[reason or "the planned path is not confirmed yet"].append(row)
    return found
