"""The whole of ISN-LB, as the daemon and `isn plan` both use it: paths, rule budgets, stripes."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.budgets import PinRequests, admit
from isn_controller.allocator.concentration import ConcentrationGuard
from isn_controller.allocator.cuts import mean_levels, survey
from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    UNLIMITED,
    BoolArray,
    FloatArray,
    Graph,
    IntArray,
)
from isn_controller.allocator.paths import Placement, no_paths, plan_paths
from isn_controller.allocator.routes import Routes
from isn_controller.allocator.stripes import Split, plan_stripes

#: `plan_paths`, or a researcher's stand-in for it, whose flows are never split.
PathPlanner = Callable[..., Placement]
_SPARING_ROUNDS = 4


class Flows(NamedTuple):
    """By flow. Flows that no match can tell apart are given as one."""

    src: IntArray
    dst: IntArray
    weight: FloatArray
    #: Otherwise the flow is left to ECMP, and counts as load.
    placeable: BoolArray
    immovable: BoolArray
    max_stripes: IntArray
    has_acks: BoolArray
    free_port: BoolArray
    job: IntArray
    #: A job's flows in different non-zero phases take turns.
    phase: IntArray
    #: The flow is held to its path by its source port, and takes no rule.
    steered: BoolArray | None = None
    #: The flow stands for all connections between its NICs, which ECMP would spread.
    herds: BoolArray | None = None


class Allocation(NamedTuple):
    #: Each flow's path when whole; empty if it is left to ECMP or has no way through.
    paths: IntArray
    splits: dict[int, Split]
    #: By flow: the switch that had no room for its rule, or NO_SWITCH.
    blocker: IntArray
    #: The flows that are left to ECMP.
    hashed: BoolArray
    #: Those of them whose pin would have done worse than ECMP.
    concentrating: BoolArray
    routes: Routes
    #: As in `Placement`, with all phases counted at once.
    peak: float
    lower_bound: float


def allocate(
    graph: Graph,
    flows: Flows,
    rule_room: IntArray,
    previous: IntArray | None = None,
    planner: PathPlanner = plan_paths,
) -> Allocation:
    """Return a way for each flow. `rule_room` is by switch, and the heaviest flows get it first."""
    count = len(flows.src)
    placed, blocker = flows.placeable, np.full(count, NO_SWITCH, np.int32)
    steered = np.zeros(count, np.bool_) if flows.steered is None else flows.steered
    placed, placement = _place_harmlessly(graph, flows, placed, previous, planner)
    room = rule_room.copy()
    if limited := (rule_room != UNLIMITED).any():
        running = np.zeros(count, np.bool_) if previous is None else previous[:, 0] != NO_LINK
        order = np.lexsort((~running, -flows.weight, ~(running & flows.immovable))).astype(np.int32)
        order = order[~steered[order]]
        blocker = admit(graph, _requests(flows, placement.paths), order, room)
        if (blocker != NO_SWITCH).any():
            # Plan again around the load of the flows left out, and see that it still fits.
            placed = placed & (blocker == NO_SWITCH)
            placed, placement = _place_harmlessly(graph, flows, placed, previous, planner)
            room = rule_room.copy()
            late = admit(graph, _requests(flows, placement.paths), order, room)
            blocker = np.maximum(blocker, late)
            placed = placed & (blocker == NO_SWITCH)
            placement.paths[~placed] = NO_LINK

    paths, routes = placement.paths, _routes(graph, flows, placed, placement.paths)
    splits: dict[int, Split] = {}
    if planner is plan_paths and flows.max_stripes.max(initial=1) > 1:
        for turn, seen in _turns(flows, placed):
            load = routes.load(flows.weight * seen, len(graph.head))
            most = np.where((flows.phase == turn) & ~flows.immovable, flows.max_stripes, 1).astype(
                np.int32
            )
            splits |= plan_stripes(graph, paths, flows.weight, most, load)
        if limited:
            splits = {
                f: s
                for f, s in splits.items()
                if steered[f] or _fits(graph, flows, f, s, paths[f], room)
            }
        routes = routes.replace(np.array(list(splits), np.int64), Routes.of_splits(splits.values()))
    peak, bound = placement.peak, placement.lower_bound
    if splits or not placed.all() or flows.phase.any():
        cuts = survey(graph, routes.load(flows.weight, len(graph.head)), 0.0)
        peak, bound = float(cuts.peak.max(initial=0)), float(mean_levels(cuts).max(initial=0))
    herding = flows.placeable & ~placed & (blocker == NO_SWITCH)
    return Allocation(paths, splits, blocker, ~placed, herding, routes, peak, bound)


def _routes(graph: Graph, flows: Flows, placed: BoolArray, paths: IntArray) -> Routes:
    routes, hashed = Routes.of_paths(paths), np.flatnonzero(~placed)
    if not len(hashed):
        return routes
    return routes.replace(hashed, ecmp_routes(graph, flows.src[hashed], flows.dst[hashed]))


def _place_harmlessly(
    graph: Graph, flows: Flows, placed: BoolArray, previous: IntArray | None, planner: PathPlanner
) -> tuple[BoolArray, Placement]:
    """Leave pins to ECMP until none herds: a few at a time at first, since each helps the rest."""
    placement, herds = _place(graph, flows, placed, previous, planner), flows.herds
    if herds is None or not herds.any() or planner is not plan_paths:
        return placed, placement
    placed, herding = placed.copy(), ConcentrationGuard(graph, flows.src, flows.dst, flows.weight)
    for attempt in itertools.count():
        routes = _routes(graph, flows, placed, placement.paths)
        culprits = herding.culprits(routes, placement.paths, herds, attempt < _SPARING_ROUNDS)
        if not len(culprits):
            break
        placed[herds if attempt >= 2 * _SPARING_ROUNDS else culprits] = False
        placement = _place(graph, flows, placed, previous, plan_paths)
    return placed, placement


def _turns(flows: Flows, placed: BoolArray) -> Iterator[tuple[int, BoolArray]]:
    """Yield each phase with the flows that run beside it: all but its jobs' other phases."""
    for turn in np.unique(flows.phase[placed]).tolist():
        takes_turns = np.isin(flows.job, flows.job[flows.phase == turn]) & (turn != 0)
        yield turn, ~takes_turns | (flows.phase == turn) | (flows.phase == 0)


def _place(
    graph: Graph, flows: Flows, placed: BoolArray, previous: IntArray | None, planner: PathPlanner
) -> Placement:
    src, dst, weight = flows.src, flows.dst, flows.weight
    if placed.all() and not flows.phase.any():
        return planner(graph, src, dst, weight, previous=previous, immovable=flows.immovable)
    paths = no_paths(graph, len(src))
    if previous is not None:
        paths[placed] = previous[placed]
    spread = ecmp_routes(graph, src[~placed], dst[~placed])
    for turn, seen in _turns(flows, placed):
        rows = np.flatnonzero(placed & seen & ((paths[:, 0] != NO_LINK) | (flows.phase == turn)))
        hashed = (weight * seen)[~placed]
        paths[rows] = planner(
            graph,
            src[rows],
            dst[rows],
            weight[rows],
            previous=paths[rows],
            immovable=(flows.immovable | (flows.phase != turn))[rows],
            background=spread.load(hashed, len(graph.head)) if hashed.any() else None,
        ).paths
    return Placement(paths, np.nan, np.nan)


def _requests(flows: Flows, paths: IntArray) -> PinRequests:
    return PinRequests(flows.src, flows.dst, paths, flows.has_acks, flows.free_port)


def _fits(graph: Graph, flows: Flows, f: int, split: Split, home: IntArray, room: IntArray) -> bool:
    """Take room for the rules of a flow's further stripes, if there is room for them all."""
    extra = np.array([path for path, _ in split if (path != home).any()])
    rows, left = np.full(len(extra), f), room.copy()
    requests = PinRequests(
        flows.src[rows], flows.dst[rows], extra, flows.has_acks[rows], flows.free_port[rows]
    )
    if (admit(graph, requests, np.arange(len(extra), dtype=np.int32), left) != NO_SWITCH).any():
        return False
    room[:] = left
    return True
