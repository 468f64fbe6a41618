"""ISN-LB: a path for each flow.

The aim is the lowest load on the busiest switch-to-switch link, relative to its rate, and then on
the next busiest. New flows start from an edge colouring, which is exact for equal flows on a
regular fabric. Whatever that leaves out is placed greedily, and local search does the rest.

Running flows keep their paths, with three exceptions that never touch an immovable one. They move
as far as it takes to lower the busiest link. A few more move for the sake of other links: 8, and
one for every two new flows. After a failure, at most three move for each that lost its path.
"""

import math
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.chains import new_chains
from isn_controller.allocator.colouring import colour_paths
from isn_controller.allocator.cuts import (
    Cuts,
    heaviest_flow_bound,
    may_improve,
    mean_levels,
    survey,
    whole_grain_bound,
)
from isn_controller.allocator.ecmp import hashed_paths
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, unsigned
from isn_controller.allocator.repair import Repair
from isn_controller.allocator.search import new_search, place_greedily

#: A change that breaks paths moves at most this many flows for each path that it broke.
MOVES_PER_BROKEN_PATH = 3
#: A fresh plan of up to this many flows that misses its bound is tried again from greedy starts.
_SMALL, _RESTARTS = 200, 6


class Placement(NamedTuple):
    #: A row a flow: its links in order, then NO_LINK. A flow with no path has only NO_LINK.
    paths: IntArray
    #: The greatest weight per bit/s of capacity on a switch-to-switch link.
    peak: float
    #: No choice of paths has a lower peak.
    lower_bound: float
    #: How many links were looked at.
    work: int = 0


def no_paths(graph: Graph, flows: int) -> IntArray:
    return np.full((flows, 2 * graph.tiers), NO_LINK, np.int32)


def path_weights(
    graph: Graph, src: IntArray, weight: FloatArray, demand_bps: FloatArray
) -> FloatArray:
    """Return how heavy each flow is for a link: its weight, less if it cannot fill its NIC."""
    nic_bps = np.maximum(graph.capacity_bps[graph.nic_link[src]], 1.0)
    return weight * np.clip(demand_bps / nic_bps, 1e-9, 1.0)


def plan_paths(
    graph: Graph,
    src: IntArray,
    dst: IntArray,
    weight: FloatArray,
    *,
    previous: IntArray | None = None,
    immovable: BoolArray | None = None,
    background: FloatArray | None = None,
    effort: float = 1.0,
) -> Placement:
    """Return paths for flows between NICs.

    A flow with a live path in `previous` keeps it unless moving it lowers a link's load, and an
    `immovable` one always keeps it. `background` is weight by link that cannot be moved. An
    `effort` below 1 gives a rougher plan sooner.
    """
    problem = _Problem(graph, src, dst, weight, immovable, background, effort)
    if previous is not None and (had_path := previous[:, 0] != NO_LINK).any():
        paths = previous.copy()
        if graph.tiers > 2:
            _end_detours(graph, src, dst, paths)
        return problem.complete(paths, had_path)

    paths, none = no_paths(graph, len(src)), np.zeros(len(src), np.bool_)
    if problem.grain:
        colour_paths(graph, src, dst, paths)
    else:
        order, in_order = np.argsort(-weight, kind="stable"), no_paths(graph, len(src))
        colour_paths(graph, src[order], dst[order], in_order)
        paths[order] = in_order
    best = problem.complete(paths, none)
    for attempt in range(math.ceil(_RESTARTS * effort) if len(src) <= _SMALL else 0):
        if best.peak <= best.lower_bound * (1 + 1e-6):
            break
        other = problem.complete(no_paths(graph, len(src)), none, shuffle=attempt)
        best = other if other.peak < best.peak * (1 - 1e-9) else best
    return best._replace(work=problem.work)


class _Problem:
    def __init__(
        self,
        graph: Graph,
        src: IntArray,
        dst: IntArray,
        weight: FloatArray,
        immovable: BoolArray | None,
        background: FloatArray | None,
        effort: float,
    ) -> None:
        self._graph, self._src, self._dst, self._weight = graph, src, dst, weight
        self._immovable, self._background = immovable, background
        self.grain, self._effort, self.work = _grain(weight), effort, 0

    def complete(self, paths: IntArray, had_path: BoolArray, shuffle: int = 0) -> Placement:
        """Place the flows that lack a live path, heaviest first or shuffled, and then repair."""
        graph, weight, count = self._graph, self._weight, len(paths)
        load = np.zeros(len(graph.head)) if self._background is None else self._background.copy()
        _load_live_paths(graph, paths, weight, load)
        live = paths[:, 0] != NO_LINK
        waiting, search = np.flatnonzero(~live).astype(np.int32), new_search(graph)
        if len(waiting):
            waiting = waiting[np.argsort(-weight[waiting], kind="stable")]
            if shuffle:
                np.random.default_rng(shuffle).shuffle(waiting)
            unit = float(weight.max(initial=1e-300) / graph.capacity_bps.max(initial=1))
            place_greedily(graph, search, waiting, self._src, self._dst, weight, unit, load, paths)

        cuts, running = survey(graph, load, self.grain), had_path & live
        whole_grains = self.grain if self._is_in_grains(self._background) else 0.0
        bound = _lower_bound(graph, cuts, paths, weight, whole_grains)
        # Unequal flows can always be shuffled a little further. Running ones need a real gain.
        tolerance = 1e-7 if whole_grains else 0.02 if running.any() else min(2e-3, 1e-6 * count)
        if may_improve(cuts, tolerance):
            fixed = np.zeros_like(running) if self._immovable is None else self._immovable & running
            broken, kept = int(np.count_nonzero(had_path & ~live)), int(np.count_nonzero(running))
            max_moves = (MOVES_PER_BROKEN_PATH - 1) * broken if broken else count
            chains = new_chains(graph, paths, weight, ~fixed, running, max_moves, load)
            repair = Repair(graph, search, chains, cuts, self.grain, tolerance)
            cuts = repair.run(bound, count - kept, kept > 0, self._effort)
        self.work += int(search.work[0])
        return Placement(paths, float(cuts.peak.max(initial=0)), bound, self.work)

    def _is_in_grains(self, load: FloatArray | None) -> bool:
        if load is None or not self.grain:
            return True
        grains = load / self.grain
        return bool(np.abs(grains - grains.round()).max(initial=0) < 1e-6)


def judge_paths(
    graph: Graph, paths: IntArray, weight: FloatArray, background: FloatArray | None = None
) -> Placement:
    """Return the peak of paths that were chosen elsewhere, beside the lower bound."""
    load = np.zeros(len(graph.head)) if background is None else background.copy()
    grain = _grain(weight)
    _load_live_paths(graph, paths, weight, load)
    cuts = survey(graph, load, grain)
    bound = _lower_bound(graph, cuts, paths, weight, grain)
    return Placement(paths, float(cuts.peak.max(initial=0)), bound)


def _grain(weight: FloatArray) -> float:
    return float(weight[0]) if len(weight) and (weight == weight[0]).all() else 0.0


def _end_detours(graph: Graph, src: IntArray, dst: IntArray, paths: IntArray) -> None:
    """Erase paths that climb to get round a failure which has since been mended."""
    a, b = graph.head[graph.nic_link[src]], graph.head[graph.nic_link[dst]]
    top = ((paths != NO_LINK).sum(axis=1) + graph.tier[a] + graph.tier[b] - 2) // 2
    rows = np.flatnonzero(
        (paths[:, 0] != NO_LINK) & (graph.pod[top - 1, a] == graph.pod[top - 1, b])
    )
    rows = rows[top[rows] > 2]
    if len(rows):
        shortest = hashed_paths(graph, src[rows], dst[rows], 1)[0]
        paths[rows[((shortest == NO_LINK) != (paths[rows] == NO_LINK)).any(axis=1)]] = NO_LINK


def _lower_bound(
    graph: Graph, cuts: Cuts, paths: IntArray, weight: FloatArray, grain: float
) -> float:
    if grain:
        return whole_grain_bound(graph, cuts, grain)
    divided = float(mean_levels(cuts).max(initial=0))
    return max(divided, heaviest_flow_bound(graph, cuts, paths, weight))


def _load_live_paths(graph: Graph, paths: IntArray, weight: FloatArray, load: FloatArray) -> None:
    """Erase the paths that have a link down, and add the others' weight between switches."""
    if not graph.capacity_bps.min(initial=1):
        paths[np.append(graph.capacity_bps == 0, False)[paths].any(axis=1)] = NO_LINK
    _add_load(paths, weight, load)


@leaf_kernel
def _add_load(paths: IntArray, weight: FloatArray, load: FloatArray) -> None:
    for f in range(len(paths)):
        for hop in range(1, paths.shape[1] - 1):
            if paths[f, hop + 1] != NO_LINK:
                load[unsigned(paths[f, hop])] += weight[f]
