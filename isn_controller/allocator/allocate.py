"""The whole of ISN-LB, as the daemon and `isn plan` both use it: paths, rule budgets, stripes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.budgets import PinRequests, admit
from isn_controller.allocator.concentration import ConcentrationGuard
from isn_controller.allocator.cuts import mean_levels, survey
from isn_controller.allocator.ecmp import Spread, ecmp_routes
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
    all_ports: BoolArray | None = None


class Background(NamedTuple):
    """By link: the weight of flows that are not being planned."""

    load: FloatArray
    #: The part of that which is left to ECMP; and what it would be if all were.
    hashed: FloatArray
    all_hashed: FloatArray


class Allocation(NamedTuple):
    #: Each flow's path when whole; empty if it is left to ECMP or has no way through.
    paths: IntArray
    splits: dict[int, Split]
    #: By flow: the switch that had no room for its rule, or NO_SWITCH.
    blocker: IntArray
    #: The flows that have a way through, and are left to ECMP.
    hashed: BoolArray
    #: Those of them whose pin would have done worse than ECMP.
    concentrating: BoolArray
    #: As in `Placement`, with all phases counted at once.
    peak: float
    lower_bound: float


def allocate(
    graph: Graph,
    flows: Flows,
    rule_room: IntArray,
    previous: IntArray | None = None,
    planner: PathPlanner = plan_paths,
    background: Background | None = None,
) -> Allocation:
    """Return a way for each flow. `rule_room` is by switch, and the heaviest flows get it first."""
    count = len(flows.src)
    background = background or Background(*np.zeros((3, len(graph.head))))
    steered = np.zeros(count, np.bool_) if flows.steered is None else flows.steered
    place = partial(_place_harmlessly, graph, flows, previous, planner, background)
    placed, placement = place(flows.placeable)
    blocker = np.full(count, NO_SWITCH, np.int32)
    room = rule_room.copy()
    if limited := (rule_room != UNLIMITED).any():
        running = np.zeros(count, np.bool_) if previous is None else previous[:, 0] != NO_LINK
        order = np.lexsort((~running, -flows.weight, ~(running & flows.immovable))).astype(np.int32)
        order = order[~steered[order]]
        blocker = admit(graph, _requests(flows, placement.paths), order, room)
        if (blocker != NO_SWITCH).any():
            # Plan again around the load of the flows left out, and see that it still fits.
            placed, placement = place(placed & (blocker == NO_SWITCH))
            room = rule_room.copy()
            late = admit(graph, _requests(flows, placement.paths), order, room)
            blocker = np.maximum(blocker, late)
            placed = placed & (blocker == NO_SWITCH)
            placement.paths[~placed] = NO_LINK

    paths = placement.paths
    spread = Spread(graph, flows.src[~placed], flows.dst[~placed])

    def load_of(weight: FloatArray) -> FloatArray:
        return background.load + path_load(graph, paths, weight) + spread.load(weight[~placed])

    splits: dict[int, Split] = {}
    if planner is plan_paths and flows.max_stripes.max(initial=1) > 1:
        for turn, seen in _turns(flows, placed):
            most = np.where((flows.phase == turn) & ~flows.immovable, flows.max_stripes, 1)
            load = load_of(flows.weight * seen)
            splits |= plan_stripes(graph, paths, flows.weight, most.astype(np.int32), load)
        if limited:
            splits = {
                f: s
                for f, s in splits.items()
                if steered[f] or _fits(graph, flows, f, s, paths[f], room)
            }
    peak, bound = placement.peak, placement.lower_bound
    if splits or not placed.all() or flows.phase.any():
        whole = flows.weight.copy()
        whole[list(splits)] = 0
        in_stripes = Routes.of_splits(splits.values()).load(
            flows.weight[list(splits)], len(graph.head)
        )
        cuts = survey(graph, load_of(whole) + in_stripes, 0.0)
        peak = float(cuts.peak.max(initial=0))
        bound = float(mean_levels(cuts).max(initial=0))
    hashed = ~placed
    hashed[~placed] = spread.reachable
    concentrating = flows.placeable & ~placed & (blocker == NO_SWITCH)
    return Allocation(paths, splits, blocker, hashed, concentrating, peak, bound)


def path_load(graph: Graph, paths: IntArray, weight: FloatArray) -> FloatArray:
    return Routes.of_paths(paths).load(weight, len(graph.head))


def routes_of(
    graph: Graph, src: IntArray, dst: IntArray, paths: IntArray, splits: Mapping[int, Split]
) -> Routes:
    """Return where flows go: by their stripes, by their path, or with neither by ECMP."""
    routes = Routes.of_paths(paths)
    if len(hashed := np.flatnonzero(paths[:, 0] == NO_LINK)):
        routes = routes.replace(hashed, ecmp_routes(graph, src[hashed], dst[hashed]))
    if splits:
        routes = routes.replace(np.array(list(splits)), Routes.of_splits(splits.values()))
    return routes


def _place_harmlessly(
    graph: Graph,
    flows: Flows,
    previous: IntArray | None,
    planner: PathPlanner,
    background: Background,
    placed: BoolArray,
) -> tuple[BoolArray, Placement]:
    """Leave harmful pins to ECMP: a few at a time at first, since each helps the rest."""
    placement = _place(graph, flows, placed, previous, planner, background.load)
    pairs = flows.all_ports
    if pairs is None or not pairs.any() or planner is not plan_paths:
        return placed, placement
    placed = placed.copy()
    spread = Spread(graph, flows.src, flows.dst)
    guard = ConcentrationGuard(graph, spread, flows.weight, background.all_hashed)
    for attempt in itertools.count():
        left = flows.weight * ~placed
        load = background.load + path_load(graph, placement.paths, flows.weight) + spread.load(left)
        hashed = background.hashed + spread.load(left * pairs)
        culprits = guard.culprits(load, hashed, placement.paths, pairs, attempt < _SPARING_ROUNDS)
        if not len(culprits):
            break
        placed[pairs if attempt >= 2 * _SPARING_ROUNDS else culprits] = False
        placement = _place(graph, flows, placed, previous, plan_paths, background.load)
    return placed, placement


def _turns(flows: Flows, placed: BoolArray) -> Iterator[tuple[int, BoolArray]]:
    """Yield each phase with the flows that run beside it: all but its jobs' other phases."""
    for turn in np.unique(flows.phase[placed]).tolist():
        takes_turns = np.isin(flows.job, flows.job[flows.phase == turn]) & (turn != 0)
        yield turn, ~takes_turns | (flows.phase == turn) | (flows.phase == 0)


def _place(
    graph: Graph,
    flows: Flows,
    placed: BoolArray,
    previous: IntArray | None,
    planner: PathPlanner,
    background: FloatArray,
) -> Placement:
    src, dst, weight = flows.src, flows.dst, flows.weight
    if placed.all() and not flows.phase.any():
        return planner(
            graph,
            src,
            dst,
            weight,
            previous=previous,
            immovable=flows.immovable,
            background=background,
        )
    paths = no_paths(graph, len(src))
    if previous is not None:
        paths[placed] = previous[placed]
    spread = Spread(graph, src[~placed], dst[~placed])
    for turn, seen in _turns(flows, placed):
        rows = np.flatnonzero(placed & seen & ((paths[:, 0] != NO_LINK) | (flows.phase == turn)))
        paths[rows] = planner(
            graph,
            src[rows],
            dst[rows],
            weight[rows],
            previous=paths[rows],
            immovable=(flows.immovable | (flows.phase != turn))[rows],
            background=background + spread.load((weight * seen)[~placed]),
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
