"""Links that hold queue pairs back by being shared.

A shared link does harm only while it is fuller than the links of the hosts that send over it. That
is a collision if another link of its cut had room for one of them, and else a want of capacity.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.allocator.allocate import routes_of
from isn_controller.allocator.graph import NO_LINK, IndexArray
from isn_controller.diagnosis.delays import FULL
from isn_controller.diagnosis.messages import capitalised, rate
from isn_controller.diagnosis.roce.loads import Loads
from isn_controller.diagnosis.roce.pairs import Pairs, QueuePair
from isn_controller.diagnosis.troubles import Trouble, by_text
from isn_controller.errors import counted, some
from isn_controller.flows.intents import OBSERVING
from isn_controller.routing.forwarding import without

#: A link holds its senders back while it is so much fuller than theirs, and not nearly empty.
_FULLER, _LEAST_FILL = 1.2, 0.1
#: That must last this long, and this part of the time in which it is in use. Where one queue pair
#: follows another, their samples overlap a little.
_LEAST_SECONDS, _LEAST_PART = 1.0, 0.3
#: A queue pair with less of a link than this has no part in a collision.
_LEAST_SHARE = 0.02
_IDLE_FILL = 0.05


class Contention(NamedTuple):
    #: Those that the same queue pairs share.
    links: list[int]
    pairs: list[QueuePair]
    fill: float
    #: The part of the time that is lost.
    cost: float
    #: The links of its cut with room for one of the queue pairs, emptiest first; and how many of
    #: them are idle.
    roomy: list[int]
    idle: int


def neighbours(pairs: Pairs, cuts: Collection[int]) -> IndexArray:
    """Return the busy queue pairs of all NICs that send across these cuts, or receive."""
    flows = pairs.flows
    in_cuts = np.append(np.isin(pairs.graph.cut, list(cuts)), False)
    crosses = pairs.is_busy & in_cuts[flows["path"]].any(axis=1)
    shares_nic = np.isin(flows.src, flows.src[crosses]) | np.isin(flows.dst, flows.dst[crosses])
    return np.flatnonzero(pairs.is_busy & shares_nic)


def likeliest_cuts(pairs: Pairs, most: int) -> list[int]:
    """Return those with the links that NICs' shares overfill most. It takes no sample to tell."""
    graph, flows = pairs.graph, pairs.flows
    paths = flows["path"][pairs.is_busy]
    demand_bps = flows["nic_share"][pairs.is_busy] * graph.capacity_bps[paths[:, 0]]
    rows, hops = np.nonzero(paths != NO_LINK)
    load_bps = np.bincount(paths[rows, hops], demand_bps[rows], len(graph.cut))
    fill = load_bps / np.maximum(graph.capacity_bps, 1) * (graph.cut >= 0)
    links = np.flatnonzero(fill > _FULLER)
    return list(dict.fromkeys(graph.cut[links[np.argsort(-fill[links])]].tolist()))[:most]


def contentions(pairs: Pairs, loads: Loads, unused: Collection[int] = ()) -> list[Contention]:
    """Return the costliest first. `unused` are cables that routers have been seen to avoid."""
    found: dict[frozenset[QueuePair], Contention] = {}
    for link, crossing in loads.crossing.items():
        is_shared = len(crossing) > 1 and pairs.graph.cut[link] >= 0
        if is_shared and (new := _contention(pairs, loads, link, unused)):
            if old := found.get(key := frozenset(new.pairs)):
                old.links.append(link)
            else:
                found[key] = new
    return sorted(found.values(), key=lambda each: -each.cost)


def _contention(
    pairs: Pairs, loads: Loads, link: int, unused: Collection[int]
) -> Contention | None:
    crossing = loads.crossing[link]
    fill = loads.fill(link)
    parts = np.array([loads.part(pair, link) for pair in crossing])
    nic_fill = (np.array(list(map(loads.nic_fill, crossing))) * (parts > 0)).max(axis=0)
    in_use = fill >= _LEAST_FILL
    held = in_use & (fill >= _FULLER * nic_fill) & ((parts > 0).sum(axis=0) > 1)
    if held.sum() < max(_LEAST_SECONDS / loads.step_seconds, _LEAST_PART * in_use.sum()):
        return None
    shares = parts[:, held].mean(axis=1)
    involved = [pair for pair, share in zip(crossing, shares, strict=True) if share >= _LEAST_SHARE]
    if len(involved) < 2:
        return None
    mean_fill = float(fill[held].mean())
    smallest = shares[shares >= _LEAST_SHARE].min()
    siblings = _other_ways(pairs, involved, link, unused)
    fills = {other: float(loads.fill(other)[held].mean()) for other in siblings}
    roomy = [other for other in fills if fills[other] + 1.5 * smallest < mean_fill]
    roomy.sort(key=fills.__getitem__)
    if not roomy and mean_fill < FULL:
        return None
    lost = np.minimum(fill[held], 1) * (1 - nic_fill[held] / fill[held])
    sampled = ~np.isnan([loads.rate_bps[pair] for pair in involved]).any(axis=0)
    cost = min(float(lost.sum() / max(sampled.sum(), held.sum())), 1)
    idle = sum(fills[other] < _IDLE_FILL for other in roomy)
    return Contention([link], involved, mean_fill, cost, roomy, idle)


def _other_ways(
    pairs: Pairs, involved: list[QueuePair], link: int, unused: Collection[int]
) -> list[int]:
    """Return the links of its cut that lead all the way to where one of these queue pairs goes."""
    graph = without(pairs.flows.graph, unused) if unused else pairs.flows.graph
    rows = [pair.row for pair in involved]
    anywhere = np.full_like(pairs.flows["path"][rows], NO_LINK)
    links = routes_of(graph, pairs.flows.src[rows], pairs.flows.dst[rows], anywhere, {}).link
    return list(np.unique(links[pairs.graph.cut[links] == pairs.graph.cut[link]]).tolist())


def findings(
    pairs: Pairs, job: str, found: list[Contention], troubles: list[Trouble]
) -> Iterator[Finding]:
    cut = pairs.graph.cut
    crowded: dict[Trouble, float] = {}
    shared = []
    for each in found:
        if not any(pair.job == job for pair in each.pairs):
            continue
        for trouble in troubles:
            is_beside = {cut[trouble.link], cut[trouble.link ^ 1]} & set(cut[each.links].tolist())
            if is_beside and not trouble.miswired:
                crowded.setdefault(trouble, each.cost)
        shared.append(_finding(pairs, job, each))
    for group in by_text(crowded):
        first = group[0]
        yield Finding(
            kind="failed_link",
            text=f"{capitalised(first.text)}. So queue pairs crowd onto the links that are left.",
            advice=first.advice,
            cost=max(crowded[trouble] for trouble in group),
            links=pairs.fabric.path_names(trouble.link for trouble in group),
        )
    yield from shared


def describe(pairs: Pairs, found: Contention) -> str:
    link = found.links[0]
    text = (
        f"link {pairs.fabric.link_name(link)} ({rate(pairs.graph.capacity_bps[link])}) is "
        f"shared by {pairs.describe(found.pairs, 4)} that send at the same time"
    )
    if not found.roomy:
        return f"{text}, and is full, like the links beside it"
    names = pairs.fabric.path_names(found.roomy[: found.idle or None])
    verb = "is" if len(names) == 1 else "are"
    return f"{text}, while {some(names, 3)} {verb} {'idle' if found.idle else 'less busy'}"


def _finding(pairs: Pairs, job: str, found: Contention) -> Finding:
    text = f"{capitalised(describe(pairs, found))}."
    others = sorted({pair.job for pair in found.pairs} - {job})
    if others:
        count = sum(pair.job != job for pair in found.pairs)
        text += f" Job {some(others)} has {count:,} of them."
    _, assignments = pairs.flows.take([pair.row for pair in found.pairs], with_rates=False)
    reasons = [each.reason for each in assignments if each.reason]
    if not found.roomy:
        advice = "Place the job's hosts under fewer leaves, or add capacity."
    elif OBSERVING in reasons:
        advice = "Without --observe, ISN gives new queue pairs links of their own."
    else:
        if reasons:
            text += f" For {counted(len(reasons), 'queue pair')}, the reason is: {reasons[0]}."
        advice = "A queue pair gets its path as it connects, so a restart of the job steers afresh."
    return Finding(
        kind="collision" if found.roomy else "bottleneck",
        text=text,
        advice=advice,
        cost=found.cost,
        links=pairs.fabric.path_names(found.links),
        jobs=others,
        queue_pairs=pairs.names(found.pairs),
    )
