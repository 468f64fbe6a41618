"""Why a job is slow: the findings in order, a verdict, and what could not be seen."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from isn.v1.diagnosis_pb2 import ExplainResponse, Finding
from isn_controller.diagnosis import links, ranks
from isn_controller.diagnosis.delays import Delays
from isn_controller.diagnosis.failures import failures
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.errors import counted, some, suggestion
from isn_controller.state.admin import NotFoundError

MAX_FINDINGS = 20
#: What takes less of a job's time than this is a note, and not a cause.
LEAST_COST = 0.1
#: The network is cleared only if this part of the job's flows is measured.
MOST_MEASURED = 0.9
HEADLINES = {
    "failed_link": "A link has failed, or is out of service",
    "degraded_link": "A path is slower than it should be",
    "bottleneck": "A full link holds the job back",
    "ecmp": "Flows that are left to ECMP hold the job back",
    "congestion": "The job's NICs report congestion",
    "slow_rank": "The job waits for a slow rank",
    "collision": "Queue pairs collide on a link",
    "failed_host": "A rank went away before its peers",
    "stalled": "Queue pairs have stalled or failed",
}


def explain(snapshot: JobSnapshot, roce: ExplainResponse | None = None) -> ExplainResponse:
    """`roce` is the explanation of the job's queue pairs, if it has any or has had."""
    if not roce:
        return _shortened(_explain(snapshot))
    if not snapshot.rows:
        _add_congestion(snapshot, roce)
        return _shortened(roce)
    others = _explain(snapshot)
    if not snapshot.flows["qp_number"][snapshot.in_job].any():
        others.notes.extend(roce.causes)  # they have ended, and the job goes on without them
        return _shortened(others)
    if others.causes and not roce.causes:
        roce.verdict = others.verdict
        roce.summary = others.summary
    roce.causes.extend(others.causes)
    roce.notes.extend(others.notes)
    roce.unseen[:] = dict.fromkeys([*roce.unseen, *others.unseen])
    roce.flows += others.flows
    roce.measured_flows += others.measured_flows
    if others.HasField("sent_bps"):
        roce.sent_bps = others.sent_bps
    return _shortened(roce)


def _add_congestion(snapshot: JobSnapshot, roce: ExplainResponse) -> None:
    counters = _counters(snapshot)
    is_silent = roce.HasField("sent_pps") and roce.sent_pps < 1
    in_doubt = roce.verdict == "unknown" and not is_silent
    for finding, delays_it in links.congestion(snapshot, counters, in_doubt):
        if delays_it:
            roce.verdict = finding.kind
            roce.summary = f"{HEADLINES[finding.kind]}."
        (roce.causes if delays_it else roce.notes).append(finding)
    roce.unseen.extend(_lacking_counters(snapshot, counters))


def _shortened(response: ExplainResponse) -> ExplainResponse:
    lists = response.causes, response.notes
    if hidden := sum(len(each[MAX_FINDINGS:]) for each in lists):
        response.unseen.append(f"{counted(hidden, 'lesser finding')}, left out of this answer.")
        for each in lists:
            del each[MAX_FINDINGS:]
    return response


def _explain(snapshot: JobSnapshot) -> ExplainResponse:
    timed, rows = ranks.timed_ranks(snapshot), snapshot.rows
    if not rows and not any(window.has_ranks(snapshot.job) for window in snapshot.windows.values()):
        jobs = list(snapshot.flows.by_job())
        hint = suggestion(snapshot.job, jobs) or (f"; there are {some(jobs)}" if jobs else "")
        raise NotFoundError(
            f"no job {snapshot.job!r:.300} has flows now{hint}\nA job is seen while it runs under "
            "`isn-agent run`, or with SynCCL and an agent, or after `isn submit`. A RoCE job is "
            "kept for an hour after it ends, unless the controller restarts or reloads."
        )
    delays, counters = Delays(snapshot), _counters(snapshot)
    measured = [row for row in rows if snapshot.measured[row]]
    doubt = _doubt(snapshot, delays, measured, bool(timed))
    found = [
        *failures(snapshot, delays),
        *links.damaging(snapshot, delays),
        *links.degraded(snapshot, delays),
        *links.bottlenecks(snapshot, delays),
        *links.fallbacks(snapshot, delays),
        *links.congestion(snapshot, counters, bool(doubt)),
    ]
    if (
        slow := ranks.slow_by_clocks(timed)
        if len(timed) > 1
        else ranks.slow_by_connections(snapshot)
    ):
        found.append((slow, True))
    causes, notes = list[Finding](), list[Finding]()
    for finding, delays_it in found:
        slight = finding.HasField("cost") and finding.cost < LEAST_COST
        (causes if delays_it and not slight else notes).append(finding)
    causes.sort(key=lambda finding: -finding.cost)  # a failure stays before the crowding it causes

    if causes:
        verdict, summary = causes[0].kind, f"{HEADLINES[causes[0].kind]}."
    elif doubt:
        verdict, summary = "unknown", f"Unknown: {doubt}."
    else:
        verdict, summary = (
            "none",
            f"The network is not the limit: {_why_not(snapshot, delays, timed)}.",
        )
    seconds = [*snapshot.column("seconds")[measured], *(each.seconds for each in timed.values())]
    unseen = list(_unseen(snapshot, counters, len(timed) > 1))
    return ExplainResponse(
        job=snapshot.job,
        verdict=verdict,
        summary=summary,
        causes=causes,
        notes=notes,
        unseen=unseen,
        seconds=median(seconds or [0]),
        flows=len(rows),
        measured_flows=len(measured),
        sent_bps=snapshot.column("sent_bps")[measured].sum() if measured else None,
    )


def _counters(snapshot: JobSnapshot) -> dict[int, dict[str, float]]:
    """Return the counters of each of the job's NICs, from any agent on its host."""
    nics = np.union1d(snapshot.flows.src[snapshot.in_job], snapshot.flows.dst[snapshot.in_job])
    found: dict[int, dict[str, float]] = {nic: {} for nic in nics.tolist()}
    for agent, telemetry in snapshot.windows.telemetry.items():
        for nic in found.keys() & telemetry.nics:
            found[nic] = found[nic] or snapshot.windows[agent].counters(
                snapshot.fabric.addresses[nic]
            )
    return found


def _doubt(snapshot: JobSnapshot, delays: Delays, measured: list[int], timed: bool) -> str:
    """Return why the network cannot be cleared, if it cannot."""
    if not snapshot.rows:
        return "the job sends nothing between hosts that is large enough to be followed"
    if len(measured) < MOST_MEASURED * len(snapshot.rows):
        return f"{len(measured):,} of its {counted(len(snapshot.rows), 'flow')} can be measured"
    if (delays.cost(delays.unexplained) or 0) >= LEAST_COST:
        if any(map(snapshot.has_moved, delays.unexplained)):
            return "flows were slow, but are new or have just moved; ask again in a few seconds"
        return (
            "its flows wait for the network and are slower than its hosts' links, yet no link is "
            "seen to be full. The limit may be the hosts' CPUs or TCP, or a rate that the job sets"
        )
    if (
        snapshot.column("sent_bps")[measured].sum() < 8e3 * len(measured)
        and not delays.at_line_rate
    ):
        return "it has sent almost nothing; if its steps are long, look further back with --seconds"
    return ""


def _why_not(snapshot: JobSnapshot, delays: Delays, timed: dict[int, ranks.Timed]) -> str:
    if delays.at_line_rate:
        sending = snapshot.sending[delays.at_line_rate].max()
        why = f"the job sends as fast as its hosts' own links allow, for {sending:.0%} of the time"
    else:
        waiting = snapshot.waiting[snapshot.rows].max()
        why = f"no flow waits for it more than {waiting:.0%} of the time"
    if (unread := snapshot.column("receiver_limited")[snapshot.rows].max()) >= LEAST_COST:
        why += f". Data waits for receivers to read it for up to {unread:.0%} of the time"
    if len(timed) > 1:
        inside = median(each.communicating for each in timed.values())
        why += f". Its ranks keep pace, and are in collectives for {inside:.0%} of the time"
    return why


def _unseen(
    snapshot: JobSnapshot, counters: dict[int, dict[str, float]], timed: bool
) -> Iterator[str]:
    missing = [row for row in snapshot.rows if not snapshot.measured[row]]
    if standing := int(snapshot.flows["standing"][missing].sum()):
        yield f"What {counted(standing, 'standing flow')} sent: no agent measures those."
    if rest := len(missing) - standing:
        yield f"What {counted(rest, 'flow')} sent: too new, not TCP, or the agent has not said."
    if hashed := sum(not snapshot.placed[row] for row in snapshot.rows):
        yield f"The paths of {counted(hashed, 'flow')}, which ISN does not hold to one."
    if not timed:
        yield "Ranks' time in collectives, which SynCCL reports. Without it a slow one may hide."
    if uncounted := int((snapshot.used & ~snapshot.counted).sum()):
        yield (
            f"Unmanaged traffic on {uncounted:,} of the job's links: their switches are not "
            "programmed, or not connected."
        )
    yield from _lacking_counters(snapshot, counters)
    yield "Switches' queues and drops, and anything inside a host."


def _lacking_counters(
    snapshot: JobSnapshot, counters: dict[int, dict[str, float]]
) -> Iterator[str]:
    for words, prefixes in (
        ("Pause", "pauses"),
        ("ECN and congestion-notification", ("ecn", "noti")),
    ):
        lacking = [n for n, has in counters.items() if not any(c.startswith(prefixes) for c in has)]
        if lacking:
            names = some([snapshot.fabric.nic_names[nic] for nic in sorted(lacking)], 3)
            yield f"{words} counters: none came from {names}."
