"""Findings about queue pairs that have stalled or failed: a link, a set of links, or a host."""

from collections.abc import Collection, Iterator

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.diagnosis.messages import capitalised, duration
from isn_controller.diagnosis.roce.faults import Fault, Kind
from isn_controller.diagnosis.roce.job import Job
from isn_controller.diagnosis.roce.stalls import Lost, Stall, fewest_causes, suspects
from isn_controller.diagnosis.troubles import CHECK_CABLE, Trouble, by_text
from isn_controller.errors import some

_MOST_LINKS = 8
#: A link that went out longer before a stall than this did not cause it by going out.
_NEAR_SECONDS = 15.0


def findings(
    job: Job, faults: list[Fault], alive: Collection[int], troubles: list[Trouble]
) -> Iterator[tuple[Finding, list[Stall]]]:
    """`alive` are the links that probes have just crossed. Each finding comes with its stalls."""
    left = {stall: suspects(stall, job.delivered_after) for stall in job.network_stalls}

    def explained_by(links: list[int], near_since: float) -> list[Stall]:
        """A stall whose way is in doubt may have been anywhere in a cut, unless it is too new."""
        cables = {link // 2 for link in links}
        cuts = set(job.pairs.graph.cut[[*links, *(link ^ 1 for link in links)]].tolist()) - {-1}

        def fits(stall: Stall) -> bool:
            is_in_doubt = not stall.is_whole or stall.may_predate_path
            if is_in_doubt and stall.since <= near_since + _NEAR_SECONDS:
                crossed = job.pairs.graph.cut[list(stall.links)].tolist()
                if not stall.links or cuts.intersection(crossed):
                    return True
            return any(link // 2 in cables for link in stall.links)

        stalls = list(filter(fits, left))
        for stall in stalls:
            del left[stall]
        return stalls

    for group in by_text(trouble for trouble in troubles if not trouble.miswired):
        trouble, out = group[0], [each.link for each in group]
        if stalls := explained_by(out, max(each.since for each in group)):
            text = f"{capitalised(trouble.text)}. {_describe(job, stalls)}"
            yield _finding(job, "failed_link", text, trouble.advice, out, stalls)
    for fault in faults:
        if stalls := explained_by(fault.links, job.pairs.now):
            kind = "failed_link" if fault.kind is Kind.DEAD else "degraded_link"
            text = f"{describe_fault(job, fault)} {_describe(job, stalls)}"
            yield _finding(job, kind, text, CHECK_CABLE, fault.links, stalls)
    # Probes clear a link only of a stall that goes on. An earlier fault may have passed.
    narrowed = {
        stall: links.difference(alive) if stall.goes_on else links
        for stall, links in left.items()
        if stall.is_whole
    }
    for links, stalls in fewest_causes(narrowed):
        yield _by_paths(job, links, stalls, alive)
    if rest := [stall for stall in left if not narrowed.get(stall)]:
        yield _unexplained(job, rest)
    yield from _lost_peers(job)


def describe_fault(job: Job, fault: Fault) -> str:
    words = {Kind.DEAD: "carries nothing", Kind.LOSSY: "loses packets", Kind.SLOW: "is slow"}
    names = list(map(job.pairs.fabric.cable_name, fault.links))
    subject = f"Link {names[0]}" if len(names) == 1 else f"One of the links {some(names)}"
    return f"{subject} {words[fault.kind]}: {fault.evidence}."


def _describe(job: Job, stalls: list[Stall]) -> str:
    failed = sum(stall.failed for stall in stalls)
    what = 'failed, as after "retry exceeded"' if failed == len(stalls) else "stalled"
    if 0 < failed < len(stalls):
        what += f", and {failed:,} of them failed"
    first = min(stalls, key=lambda stall: stall.since)
    return (
        f"{job.pairs.describe([stall.pair for stall in stalls])} {what}. Since "
        f"{duration(job.pairs.now - first.since)} ago, {first.lost.value}."
    )


def _by_paths(
    job: Job, links: list[int], stalls: list[Stall], alive: Collection[int]
) -> tuple[Finding, list[Stall]]:
    names = list(map(job.pairs.fabric.cable_name, links))
    text = _describe(job, stalls)
    if len(links) == 1:
        text += f" The likely link is {names[0]}: no other fits the queue pairs' paths."
    else:
        text += f" The paths leave {len(links):,} links: {some(names, _MOST_LINKS)}."
    if any(job.pairs.graph.cut[link] < 0 for link in links):
        text += " A NIC can be the cause, as well as its cable."
    kind = "failed_link"
    advice = "`isn accept` tests each link, and locates the faulty one."
    if all(link in alive or job.pairs.graph.cut[link] < 0 for link in links) and any(
        link in alive for link in links
    ):
        kind = "stalled"
        text += " Probes cross them now, so the fault has passed, or spares small packets."
    elif all(stall.failed_at_once for stall in stalls) or (
        len(stalls) == 1 and stalls[0].lost is not Lost.DATA
    ):
        kind = "stalled"
        text += " An error in the program or its host would look the same; see its log."
    return _finding(job, kind, text, advice, links, stalls)


def _unexplained(job: Job, stalls: list[Stall]) -> tuple[Finding, list[Stall]]:
    text = _describe(job, stalls)
    if any(stall.is_whole for stall in stalls):
        text += " Other packets cross every link of the way, so no link is blamed."
        advice = "Check the MTU and PFC along the path, and that the receiver is running."
    else:
        text += " No link can be named, since the way that they took then is not known."
        advice = "`isn accept` tests each link, and locates the faulty one."
    return _finding(job, "stalled", text, advice, [], stalls)


def _lost_peers(job: Job) -> Iterator[tuple[Finding, list[Stall]]]:
    """A rank that fails of a stall takes others with it. Only those that went before it count."""
    first_stall_at = min((stall.since for stall in job.network_stalls), default=job.pairs.now)
    troubled = {stall.pair for stall in job.stalls}
    stalls = []
    for stall in job.stalls:
        peer = stall.pair.peer
        if stall.lost is Lost.PEER and peer and peer.last and peer not in troubled:
            stalls += [stall] if peer.last.at <= first_stall_at else []
    if not stalls:
        return
    hosts = sorted({job.pairs.fabric.nics[stall.pair.header.dst].node for stall in stalls})
    failed = any(stall.failed for stall in stalls)
    text = (
        f"{job.pairs.describe([stall.pair for stall in stalls])} "
        f"{'failed' if failed else 'went on sending'} after the other end, on {some(hosts)}, had "
        "gone: its process ended, or the host fell silent. No link is blamed."
    )
    finding, _ = _finding(job, "failed_host", text, "Read that rank's log first.", [], stalls)
    finding.hosts.extend(hosts)
    yield finding, stalls


def _finding(
    job: Job, kind: str, text: str, advice: str, links: list[int], stalls: list[Stall]
) -> tuple[Finding, list[Stall]]:
    finding = Finding(
        kind=kind,
        text=text,
        advice=advice,
        links=job.pairs.fabric.path_names(links),
        queue_pairs=job.pairs.names([stall.pair for stall in stalls]),
    )
    return finding, stalls
