"""From rows of the flow table to the allocator's arrays, and back.

A problem is a copy, so it can be solved in any thread.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.allocate import Background, Flows, PathPlanner, allocate
from isn_controller.allocator.concentration import WHY_NOT_CONCENTRATED
from isn_controller.allocator.graph import NO_LINK, NO_SWITCH, BoolArray, IndexArray, IntArray
from isn_controller.allocator.stripes import Split
from isn_controller.flows.columns import Trace
from isn_controller.flows.intents import (
    ALL_JOBS,
    DST_PORT,
    PROTOCOL,
    REVERSED,
    SRC_PORT,
    WHY_DISABLED,
)
from isn_controller.flows.queue_pairs import WHY_OUT_OF_SERVICE, Hashed, constrain
from isn_controller.flows.table import FlowTable, Placed
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol

_WHY_UNWILLING = "its intent does not allow pinning"
_WHY_OVERRULED = "another intent covers all source ports of this pair"


class Problem(NamedTuple):
    rows: IndexArray
    previous: IntArray
    #: Why an aggregate is not placeable. A bar counts even if it has no way through.
    bar: NDArray[Any]
    objection: NDArray[Any]
    flows: Flows
    hashed: Hashed


class Solution(NamedTuple):
    placed: Placed
    #: By place among the rows.
    splits: dict[int, Split]
    peak: float
    lower_bound: float


def pose(
    table: FlowTable,
    rows: IndexArray,
    disabled: Collection[str],
    unusable: Mapping[int, str],
    programmed: BoolArray,
    now: float,
) -> Problem:
    """`programmed` is by NIC: whether a queue pair may be pinned at its leaf."""
    aggregates = table.aggregates
    if table.flows.stripe_ports[aggregates.lead[rows]].any():
        # The order decides which is striped, and that of flows outlasts a restart.
        rows = rows[np.argsort(aggregates.lead[rows])]
    members = table.members(rows)
    flows = table.demands(rows, members)
    bar = np.full(len(rows), "", object)
    if unusable:
        why = np.array([unusable.get(leaf, "") for leaf in table.leaf_of_nics.tolist()], object)
        bar = np.where(why[flows.src] != "", why[flows.src], why[flows.dst])
    if disabled:
        marks = table.jobs.marks(table.jobs.codes if ALL_JOBS in disabled else disabled)
        bar[members.any(marks[table.flows.job_code[members.flows]])] = WHY_DISABLED
    barred = bar.astype(np.bool_) if unusable or disabled else np.zeros(len(rows), np.bool_)
    refused = aggregates.refused_until[rows] > now
    objection = aggregates.refusal[rows]
    objection[~flows.placeable] = _WHY_UNWILLING
    assert flows.steered is not None
    steered = _steerable(table, rows, flows.steered & ~barred, now)
    flows = flows._replace(
        steered=steered, placeable=steered | (flows.placeable & ~refused & ~barred)
    )
    flows.immovable[:] |= steered & aggregates.is_compromise[rows]
    previous = aggregates.home.take(rows, axis=0)
    hashed = constrain(table, rows, members, flows, previous, objection, barred, programmed)
    return Problem(rows, previous, bar, objection, flows, hashed)


def join(parts: Sequence[Problem]) -> Problem:
    *columns, flows, hashed = zip(*parts, strict=True)
    all_flows = Flows._make(map(np.concatenate, zip(*flows, strict=True)))
    all_hashed = Hashed._make(map(np.concatenate, zip(*hashed, strict=True)))
    return Problem._make([*map(np.concatenate, columns), all_flows, all_hashed])


def solve(
    problem: Problem,
    fabric: Fabric,
    rule_room: IntArray,
    background: Background | None,
    strategy: PathPlanner,
) -> Solution:
    flows = problem.flows
    found = allocate(fabric.graph, flows, rule_room, problem.previous, strategy, background)
    has_path = found.paths[:, 0] != NO_LINK
    reason = np.full(len(has_path), "", object)
    if not has_path.all():
        reason[found.hashed] = problem.objection[found.hashed]
        reason[found.concentrating] = WHY_NOT_CONCENTRATED
        for switch in np.unique(found.blocker[found.blocker != NO_SWITCH]).tolist():
            reason[found.blocker == switch] = fabric.why_no_rule(switch)
        barred = problem.bar.astype(np.bool_)
        for place in np.flatnonzero(~has_path & ~found.hashed & ~barred).tolist():
            reason[place] = fabric.why_unreachable(flows.src[place], flows.dst[place])
        reason[barred] = problem.bar[barred]
    has_left = has_path & (found.paths != problem.hashed.path).any(axis=1)
    astray = has_left & problem.hashed.is_bound
    found.paths[astray] = NO_LINK
    reason[astray] = WHY_OUT_OF_SERVICE
    lacks_room = (found.blocker != NO_SWITCH) & (fabric.rule_room[found.blocker] > 0)
    contingent = lacks_room | found.concentrating | (flows.max_stripes > 1)
    assert flows.steered is not None
    steered = flows.steered & has_left & problem.hashed.can_reconnect
    placed = Placed(found.paths, flows.weight, steered, reason, contingent)
    return Solution(placed, found.splits, found.peak, found.lower_bound)


def _steerable(table: FlowTable, rows: IndexArray, willing: BoolArray, now: float) -> BoolArray:
    """Return which aggregates to steer. One that was pinned instead keeps its pins."""
    if not willing.any():
        return willing
    aggregates = table.aggregates
    pinned = ~aggregates.steered[rows] & (aggregates.path[rows, 0] != NO_LINK)
    pinned &= aggregates.trace[rows] == Trace.NONE
    willing = willing & ~(pinned & (aggregates.failed_searches[rows] > 0))
    places = np.flatnonzero(willing)
    overruled = places[_is_overruled(table, aggregates.header[rows[places]])]
    aggregates.why_not_steered[rows[overruled]] = _WHY_OVERRULED
    willing[overruled] = False
    return np.asarray(willing & (now >= aggregates.steer_again_at[rows]))


def _is_overruled(table: FlowTable, headers: IntArray) -> BoolArray:
    """A pin for any source port would overrule the hash, whichever port was chosen. So would that
    for the ACKs of a TCP flow the other way, to any port."""
    found = np.zeros(len(headers), np.bool_)
    wide = headers.copy()
    for port in (SRC_PORT, DST_PORT):
        wide[:, port] = 0
        back = wide[:, REVERSED]
        found |= table.aggregates.members[table.find(wide)] > 0
        found |= (table.aggregates.members[table.find(back)] > 0) & (
            wide[:, PROTOCOL] == Protocol.TCP
        )
    return found
