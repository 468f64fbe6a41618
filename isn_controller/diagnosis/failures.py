"""Links that are out of service or miswired, and whether a job suffers for it."""

from collections import defaultdict

import numpy as np

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.diagnosis.delays import FULL, Delays
from isn_controller.diagnosis.links import Findings, name_flows
from isn_controller.diagnosis.messages import capitalised
from isn_controller.diagnosis.snapshot import JobSnapshot
from isn_controller.diagnosis.troubles import Trouble


def failures(snapshot: JobSnapshot, delays: Delays) -> Findings:
    """A link that is out matters to the flows that must cross its cut: they have less room."""
    cut, head = snapshot.graph.cut, snapshot.graph.head
    cut_off = [row for row in snapshot.rows if not len(snapshot.routes.link[snapshot.entries(row)])]
    crowded = [row for link, rows in delays.full.items() if cut[link] >= 0 for row in rows]
    held: dict[int, list[int]] = defaultdict(list)
    for row in (*crowded, *delays.hashed):
        for each in set(cut[snapshot.routes.link[snapshot.entries(row)]].tolist()) - {-1}:
            held[each].append(row)
    near = set(cut[snapshot.used].tolist()) - {-1}
    ends = {link for row in cut_off for link in snapshot.ends(row) if link >= 0}
    dead_ends = {link // 2 for link in ends if not snapshot.graph.capacity_bps[link]}
    parted = set() if dead_ends else {int(head[each]) for end in ends for each in (end, end ^ 1)}

    parting, crowding, harmless, cuts = (
        list[Trouble](),
        list[Trouble](),
        list[Trouble](),
        set[int](),
    )
    for trouble in snapshot.troubles:
        both = [trouble.link, trouble.link ^ 1]
        own = set(cut[both].tolist()) - {-1}
        if trouble.link // 2 in dead_ends or (own and parted & {*head[both].tolist()}):
            parting.append(trouble)
        elif own & held.keys() and not snapshot.graph.capacity_bps[trouble.link]:
            crowding.append(trouble)
            cuts |= own & held.keys()
        elif own & near or snapshot.used[both].any():
            harmless.append(trouble)
    by_reason = defaultdict(list)
    for row in cut_off:  # their own reasons may be others, such as that they may not be pinned
        by_reason[snapshot.fabric.why_unreachable(*snapshot.nics(row), snapshot.graph)].append(row)
    for reason, rows in by_reason.items():
        verb = "has" if len(rows) == 1 else "have"
        effect = f"{name_flows(snapshot, rows)} {verb} no way through: {reason}."
        yield _finding(snapshot, parting, effect, 1.0), True
    if crowding:
        costs = [cost for each in cuts if (cost := _cost(snapshot, delays, each, held[each]))]
        effect = "So the job's flows crowd onto the links that are left."
        yield _finding(snapshot, crowding, effect, max(costs, default=None)), True
    if harmless:
        yield _finding(snapshot, harmless, "That is on the job's way.", None), False


def _cost(snapshot: JobSnapshot, delays: Delays, cut: int, rows: list[int]) -> float | None:
    """Return the part of the crowding that is due to failures. With its links back, a cut would
    give its flows at best their part of that rate, or one rival fewer."""
    if not (cost := delays.cost(rows)):
        return None
    links = snapshot.graph.cut == cut
    left = snapshot.graph.capacity_bps[links].sum() / snapshot.capacity_bps[links].sum()
    pace = max(min(delays.pace.get(row, 1.0) for row in rows), 1e-3)
    mended = max(pace / max(left, 1e-3), 1 / max(np.round(1 / pace) - 1, 1))
    return cost if mended >= FULL else float(cost * (1 - pace / mended) / (1 - pace))


def _finding(
    snapshot: JobSnapshot, troubles: list[Trouble], effect: str, cost: float | None
) -> Finding:
    facts = list(dict.fromkeys(trouble.text for trouble in troubles))
    if more := len(facts[3:]):
        facts[3:] = [f"`isn status` has {more:,} more"]
    text = f"{'; '.join(facts)}. {effect}" if facts else effect
    return Finding(
        kind="failed_link",
        text=capitalised(text),
        advice=" ".join(dict.fromkeys(trouble.advice for trouble in troubles)),
        cost=cost,
        links=snapshot.fabric.path_names(trouble.link for trouble in troubles),
    )
