"""Why a RoCE job is slow, has stopped or has died."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from isn.v1.diagnosis_pb2 import ExplainResponse, Finding
from isn_controller.diagnosis.delays import FULL, WAITS
from isn_controller.diagnosis.explain import HEADLINES, LEAST_COST, MOST_MEASURED
from isn_controller.diagnosis.messages import capitalised, duration, rate
from isn_controller.diagnosis.roce import collisions, stops
from isn_controller.diagnosis.roce.faults import Fault, Judge, Kind, Usage
from isn_controller.diagnosis.roce.job import NEAR_LINE_RATE, Job, has_sent
from isn_controller.diagnosis.roce.loads import peak_of
from isn_controller.diagnosis.roce.pairs import LOAD_SECONDS, NEVER, QueuePair
from isn_controller.diagnosis.roce.stalls import STALL_SECONDS, in_flight
from isn_controller.diagnosis.roce.survey import Survey
from isn_controller.diagnosis.routers import describe_errors
from isn_controller.diagnosis.troubles import CHECK_CABLE, Trouble, by_text
from isn_controller.errors import counted, some

#: A switch that counts this much more of a link than queue pairs send sees other traffic.
_OTHER_TRAFFIC = 0.25
#: A job that has sent for this long after a stall has got over it.
_RECOVERED_SECONDS = 30.0
_OF_LINKS = "failed_link", "degraded_link"


class Explanation(NamedTuple):
    response: ExplainResponse
    #: What the probes found.
    faults: list[Fault]


class Unprobed(NamedTuple):
    """In place of a survey: why there is none, and what the last one found, if that still holds."""

    why: str
    faults: Sequence[Fault] = ()


def explain(job: Job, probed: Survey | Unprobed, earlier: list[Fault]) -> Explanation:
    """`earlier` is what probes found while the job's queue pairs were stalled."""
    survey = probed if isinstance(probed, Survey) else None
    pairs = job.pairs
    unused = survey.unused if survey else {}
    contended = collisions.contentions(pairs, job.loads, {link // 2 for link in unused})
    strangers = _strangers(job)
    troubles = _near(job, [*pairs.troubles, *_unused(job, unused)])
    judge = _judge(job, survey, contended, strangers, troubles)
    faults = _with_errors(job, judge.faults() if isinstance(probed, Survey) else [*probed.faults])
    causes, notes = list[Finding](), list[Finding]()
    for finding, stalls in stops.findings(job, [*faults, *earlier], judge.alive(), troubles):
        is_past = job.last_sent_at > max(stall.since for stall in stalls) + _RECOVERED_SECONDS
        (notes if is_past else causes).append(finding)
    slowing = [*_faulty_links(job, faults), *_foreign_traffic(job, strangers)]
    for finding in collisions.findings(pairs, job.name, contended, troubles):
        slowing.append((finding, finding.cost >= LEAST_COST))
    slowing += _links_out(job, troubles)
    for finding, delays_it in slowing:
        is_about_link = finding.kind in _OF_LINKS
        if not (is_about_link and any(finding.links == each.links for each in causes + notes)):
            (causes if delays_it else notes).append(finding)
    notes += _resending(job, faults)
    causes.sort(key=lambda finding: finding.kind not in _OF_LINKS)  # before what follows from them

    if causes:
        verdict, summary = causes[0].kind, f"{HEADLINES[causes[0].kind]}."
    else:
        verdict, summary = _without_cause(job, survey)
    if not job.live:
        what = "The job ended" if job.has_ended else "ISN last saw the job"
        summary = f"{what} {duration(pairs.now - _ended_at(job))} ago. {summary}"
    rates = [pair.last.sent_pps for pair in job.live if pair.last]
    measured = [pps for pps in rates if pps is not None]
    response = ExplainResponse(
        job=job.name,
        verdict=verdict,
        summary=summary,
        causes=causes,
        notes=notes,
        unseen=_unseen(job, probed, len(measured)),
        seconds=min(pairs.seconds, pairs.now - job.began_at) if measured else 0,
        flows=len(job.live or job.all),
        measured_flows=len(measured),
        sent_pps=sum(measured) if measured else None,
        probes=survey.probes if survey else 0,
    )
    return Explanation(response, faults)


def _ended_at(job: Job) -> float:
    return max(pair.ended_at or NEVER for pair in job.all)


def _strangers(job: Job) -> dict[int, set[str]]:
    """Return, by link of the job's, the jobs whose flows may cross it at a rate not known here."""
    flows = job.pairs.flows
    unknown = ~flows["idle"]
    unknown[[pair.row for pair in job.live if _is_measured(pair)]] = False
    unknown &= (flows["qp_number"] == 0) | (flows["path"][:, 0] < 0)
    found: dict[int, set[str]] = {}
    if unknown.any():
        routes = flows.routes
        both_ways = [link ^ way for link in job.links for way in (0, 1)]
        at = unknown[routes.flow] & np.isin(routes.link, both_ways)
        for link, name in zip(routes.link[at].tolist(), flows["job"][routes.flow[at]], strict=True):
            found.setdefault(link, set()).add(name)
    return found


def _is_measured(pair: QueuePair) -> bool:
    return bool(pair.path and pair.last and pair.last.sent_pps is not None)


def _counted_fill(job: Job, link: int) -> float:
    return float(job.pairs.counted_bps[link] / max(job.pairs.graph.capacity_bps[link], 1))


def _judge(
    job: Job,
    survey: Survey | None,
    contended: list[collisions.Contention],
    strangers: dict[int, set[str]],
    troubles: list[Trouble],
) -> Judge:
    cut = job.pairs.graph.cut
    narrowed_cuts = {cut[each.link ^ way] for each in troubles for way in (0, 1)} - {-1}

    def fill(link: int) -> float:
        known = job.loads.mean_fill(link, LOAD_SECONDS)
        if not np.isnan(counted_fill := _counted_fill(job, link)):
            return max(known, counted_fill)
        return 1.0 if link in strangers else known

    def overload(link: int) -> float:
        if link in job.unsteady or link in strangers or job.pairs.unmanaged_bps[link] > 0:
            return 1.0
        if not job.loads.can_overfill(link):
            return 0.0
        if cut[link] in narrowed_cuts:  # queue pairs crowd onto it, and their rates swing
            return 1.0
        return max(fill(link), peak_of(job.loads.fill(link)))

    crowded = {link for each in contended for link in each.links}
    for link in {link ^ way for link in job.links for way in (0, 1)}:
        senders = {pair.header.src for pair in job.loads.crossing.get(link, ())}
        is_shared = len(senders) > 1 or link in strangers
        if is_shared and (fill(link) >= FULL or cut[link] in narrowed_cuts):
            crowded.add(link)
    stalled = {link // 2 for stall in job.network_stalls for link in stall.links}
    usage = Usage(fill, overload, job.delivering, crowded, stalled)
    return Judge(survey.tests if survey else [], lambda link: job.pairs.graph.head[link], usage)


def _with_errors(job: Job, faults: list[Fault]) -> list[Fault]:
    """A router's count of errors names one link, where probes may leave several."""
    cables = {link // 2 for link in job.links}
    counted_faults = {
        rising.link // 2: Fault(
            Kind.LOSSY, [rising.link], describe_errors(job.pairs.fabric, rising)
        )
        for rising in reversed(job.pairs.rising_errors)
        if rising.link // 2 in cables
    }
    others = [
        fault
        for fault in faults
        if fault.kind is not Kind.LOSSY
        or not any(link // 2 in counted_faults for link in fault.links)
    ]
    return [*others, *reversed(counted_faults.values())]


def _unused(job: Job, links: Mapping[int, Sequence[int]]) -> Iterator[Trouble]:
    """Probes cannot tell whether such a link has failed, or the one after it."""
    known = {trouble.link // 2 for trouble in job.pairs.troubles}
    suspects = {
        tuple(sorted(each // 2 for each in (link, *after))) for link, after in links.items()
    }
    for cables in sorted(suspects):
        if known.isdisjoint(cables):
            names = [job.pairs.fabric.cable_name(2 * cable) for cable in cables]
            text = f"one of the links {some(names)} is probably down: routers have left that way"
            advice = "Check the cables, ports and BGP sessions of each."
            yield from (Trouble(2 * cable, text, advice, since=job.pairs.now) for cable in cables)


def _near(job: Job, troubles: list[Trouble]) -> list[Trouble]:
    """Return those of links that the job crosses, or could."""
    cut = job.pairs.graph.cut
    links = {link for pair in job.all for link in (*pair.path, *job.loads.ends(pair))}
    cuts = set(cut[list(links)].tolist()) - {-1}
    return [
        each
        for each in troubles
        if {each.link, each.link ^ 1} & links or {cut[each.link], cut[each.link ^ 1]} & cuts
    ]


def _faulty_links(job: Job, faults: list[Fault]) -> Iterator[tuple[Finding, bool]]:
    for fault in faults:
        cables = {link // 2 for link in fault.links}
        crossing = [
            pair
            for pair in job.senders or filter(has_sent, job.all)
            if any(link // 2 in cables for link in pair.path)
        ]
        text = stops.describe_fault(job, fault)
        if crossing:
            text += f" It is on the path of {job.pairs.describe(crossing)}."
        if not job.live:
            delays_it = fault.kind is Kind.DEAD and any(map(in_flight, crossing))
        else:
            delays_it = bool(crossing) or fault.kind is Kind.DEAD
        advice = CHECK_CABLE
        if fault.kind is Kind.SLOW:
            advice = (
                "Check its speed and its pause frames, and look for traffic outside ISN's jobs."
            )
        finding = Finding(
            kind="failed_link" if fault.kind is Kind.DEAD else "degraded_link",
            text=text,
            advice=advice,
            links=job.pairs.fabric.path_names(fault.links),
            queue_pairs=job.pairs.names(crossing),
        )
        yield finding, delays_it


def _foreign_traffic(job: Job, strangers: dict[int, set[str]]) -> Iterator[tuple[Finding, bool]]:
    """A switch counts a link as full, and queue pairs are much less than that."""
    if job.pace is None or job.pace >= NEAR_LINE_RATE:
        return
    for link in sorted({link for pair in job.senders for link in pair.path}):
        fill = _counted_fill(job, link)
        capacity_bps = job.pairs.graph.capacity_bps[link]
        unmanaged_bps = job.pairs.unmanaged_bps[link]
        jobs = sorted(strangers.get(link, ()))
        rest_bps = unmanaged_bps
        if jobs:
            rest_bps = (fill - job.loads.mean_fill(link, LOAD_SECONDS)) * capacity_bps
        if fill >= FULL and rest_bps >= _OTHER_TRAFFIC * capacity_bps:
            owner = f"may be job {some(jobs)}" if jobs else "is unmanaged traffic"
            name = job.pairs.fabric.link_name(link)
            text = f"Link {name} is full. {rate(rest_bps)} of that {owner}."
            finding = Finding(kind="bottleneck", text=text, jobs=jobs, unmanaged_bps=unmanaged_bps)
            finding.links.extend(job.pairs.fabric.path_names([link]))
            yield finding, True


def _links_out(job: Job, troubles: list[Trouble]) -> Iterator[tuple[Finding, bool]]:
    """One is a cause while the job is slow, and has just been rerouted beside it."""
    pairs, cut = job.pairs, job.pairs.graph.cut
    moved = [pair for pair in job.live if pair.rerouted_at > pairs.now - pairs.seconds]
    is_slow = job.pace is None or job.pace < NEAR_LINE_RATE
    for group in by_text(troubles):
        trouble = group[0]
        cuts = {cut[each.link ^ way] for each in group for way in (0, 1)} - {-1}
        beside = [pair for pair in moved if cuts.intersection(cut[list(pair.path)])]
        text = f"{trouble.text}. That is on the job's way."
        if beside:
            text += f" {pairs.describe(beside)} changed path in the last {duration(pairs.seconds)}."
        finding = Finding(
            kind="failed_link",
            text=capitalised(text),
            advice=trouble.advice,
            links=pairs.fabric.path_names(each.link for each in group),
        )
        yield finding, bool(beside) and is_slow and not trouble.miswired


def _resending(job: Job, faults: list[Fault]) -> Iterator[Finding]:
    cables = {link // 2 for fault in faults for link in fault.links}
    stalled = {stall.pair for stall in job.stalls}
    pairs = [
        pair
        for pair in job.resending
        if pair not in stalled and not any(link // 2 in cables for link in pair.path)
    ]
    if pairs:
        text = f"{job.pairs.describe(pairs)} sent packets again, so some are lost or very late."
        yield Finding(kind="congestion", text=text, queue_pairs=job.pairs.names(pairs))


def _without_cause(job: Job, survey: Survey | None) -> tuple[str, str]:
    sampled = sum(bool(pair.last) for pair in job.live or job.all)
    if sampled < MOST_MEASURED * len(job.live or job.all):
        total = counted(len(job.live or job.all), "queue pair")
        return "unknown", f"Unknown: {sampled:,} of its {total} can be measured."
    if job.has_ended:
        return "ended", "None of its queue pairs was seen to fail or stall."
    if not job.live:
        return "unknown", "Unknown: its agents have gone, and it may still be running."
    silent_seconds = job.pairs.now - job.last_sent_at
    if job.pace is None or silent_seconds > 3 * STALL_SECONDS:
        return "unknown", f"Unknown: {_why_silent(job, silent_seconds)}."
    is_probed = bool(survey and _tests_every_link(job, survey))
    if job.pace >= NEAR_LINE_RATE:
        why = "the job sends as fast as its hosts' own links allow"
        return "none", f"The network is not the limit: {why}."
    links = {link for pair in job.senders for link in pair.path or job.loads.ends(pair)}
    fullest = max(job.loads.mean_fill(link, job.pairs.seconds) for link in links)
    if job.peak >= NEAR_LINE_RATE and is_probed and not job.resending:
        why = "each of the job's hosts reaches its own link's rate, and probes found no fault"
        return "none", f"The network is not the limit: {why}."
    if fullest < WAITS and is_probed and not job.resending:
        why = f"the job uses at most {fullest:.0%} of any link, and probes found no fault"
        return "none", f"The network is not the limit: {why}."
    found = "no collision"
    if survey and survey.tests:
        found += f", and no fault {'by probes' if is_probed else 'where probes could test'}"
    if any(not pair.path for pair in job.senders):
        found = "no cause, since paths are unknown"
    return "unknown", (
        f"Unknown: the job sends at {job.pace:.0%} of its hosts' rate, and ISN found {found}. The "
        "limit may be in the hosts, or the job may pause too briefly to be seen."
    )


def _tests_every_link(job: Job, survey: Survey) -> bool:
    is_answered = all(test.lost < len(test.outcomes) for test in survey.tests)
    has_paths = all(pair.path for pair in job.senders)
    return bool(survey.tests) and is_answered and has_paths and not survey.untested


def _why_silent(job: Job, seconds: float) -> str:
    if job.last_sent_at == NEVER and not any(map(has_sent, job.live)):
        return "its queue pairs have not been seen to send"
    if job.last_sent_at == NEVER or seconds <= 3 * STALL_SECONDS:
        return "it is too new, or its packet rates cannot be measured; ask again in a few seconds"
    text = f"it has sent nothing for {duration(seconds)}"
    if any(in_flight(pair) is None for pair in job.live if has_sent(pair)):
        return f"{text}, and some of its queue pairs' other ends are not seen"
    text += ", and all that it sent has arrived"
    gone = [pair for pair in job.live if pair.peer and pair.peer.ended_at is not None]
    if hosts := sorted({job.pairs.fabric.nics[pair.header.dst].node for pair in gone}):
        return f"{text}. Its queue pairs on {some(hosts)} have ended, so it may wait for that rank"
    return f"{text}. So it probably computes, or waits for a rank"


def _unseen(job: Job, probed: Survey | Unprobed, measured: int) -> Iterator[str]:
    if missing := len(job.live) - measured:
        yield f"The packet rates of {counted(missing, 'queue pair')}: too new, or not sampled."
    if untraced := [pair for pair in job.all if not pair.path and has_sent(pair)]:
        why = ""
        if untraced[0].ended_at is None:
            reason = job.pairs.flows["reason"][untraced[0].row]
            why = f": {reason.removeprefix('its path is unknown: ')}" if reason else ""
        yield f"The paths of {counted(len(untraced), 'queue pair')}{why}."
    if lonely := sum(not pair.peer for pair in job.all):
        yield f"The other ends of {counted(lonely, 'queue pair')}, which no agent reports."
    if isinstance(probed, Unprobed):
        yield f"Loss and delay on links: {probed.why}."
    else:
        for why, count in probed.untested.most_common(3):
            yield f"Loss and delay on {counted(count, 'link')}: {why}."
        if probed.tests:
            yield "Loss under about 2%, queues under 30 ms, and faults that spare small packets."
    yield "Switches' queues and drops, and anything inside a host."
