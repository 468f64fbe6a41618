"""ISN-LB: a path for each flow.

The aim is the lowest load on the busiest switch-to-switch link, relative to its rate, and then on
the next busiest. New flows start from an edge colouring, which is exact for equal flows on a
regular fabric. Whatever that leaves out is placed greedily, and local search does the rest.
"""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.chains import new_chains
from isn_controller.allocator.colouring import colour_paths
from isn_controller.allocator.cuts import (
    Cuts,
    crowded_links,
    heaviest_flow_bound,
    mean_levels,
    survey,
    whole_grain_bound,
)
from isn_controller.allocator.ecmp import hashed_paths
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel
from isn_controller.allocator.repair import Repair
from isn_controller.allocator.search import new_search, place_greedily

#: A change that breaks paths moves at most this many flows for each path that it broke.
MOVES_PER_BROKEN_PATH = 3


class Placement(NamedTuple):
    #: A row a flow: its links in order, then NO_LINK. A flow with no path has only NO_LINK.
    paths: IntArray
    #: The greatest weight per bit/s of capacity on a switch-to-switch link.
    peak: float
    #: No choice of paths has a lower peak.
    lower_bound: float


def no_paths(graph: Graph, flows: int) -> IntArray:
    return np.full((flows, 2 * graph.tiers), NO_LINK, np.int32)


def path_weights(
    graph: Graph, src: IntArray, weight: FloatArray, demand_bps: FloatArray
) -> FloatArray:
    """Return how heavy each flow is for a link: its weight, less if it cannot fill its NIC."""
    nic_bps = np.maximum(graph.capacity_bps[graph.nic_link[src]], 1.0)
    return weight * np.minimum(demand_bps / nic_bps, 1.0)


def plan_paths(
    graph: Graph,
    src: IntArray,
    dst: IntArray,
    weight: FloatArray,
    *,
    previous: IntArray | None = None,
    immovable: BoolArray | None = None,
    background: FloatArray | None = None,
) -> Placement:
    """Return paths for flows between NICs.

    A flow with a live path in `previous` keeps it unless moving it lowers a link's load, and an
    `immovable` one always keeps it. `background` is weight by link that cannot be moved.
    """
    count = len(src)
    paths = no_paths(graph, count) if previous is None else previous.copy()
    load = np.zeros(len(graph.head)) if background is None else background.copy()
    grain = _grain(weight)
    had_path = paths[:, 0] != NO_LINK

    if not had_path.any():
        if grain:
            colour_paths(graph, src, dst, paths)
        else:
            order = np.argsort(-weight, kind="stable")
            in_order = no_paths(graph, count)
            colour_paths(graph, src[order], dst[order], in_order)
            paths[order] = in_order
    elif graph.tiers > 2:
        _end_detours(graph, src, dst, paths)
    _load_live_paths(graph, paths, weight, load)
    waiting = np.flatnonzero(paths[:, 0] == NO_LINK).astype(np.int32)
    running = had_path & (paths[:, 0] != NO_LINK)
    broken = int(had_path.sum() - running.sum())

    search = new_search(graph)
    unit = float(weight.max(initial=1e-300)) / float(graph.capacity_bps.max(initial=1))
    waiting = waiting[np.argsort(-weight[waiting], kind="stable")]
    place_greedily(graph, search, waiting, src, dst, weight, unit, load, paths)

    cuts = survey(graph, load, grain)
    bound = _lower_bound(graph, cuts, paths, weight, grain if background is None else 0.0)
    # Unequal flows can always be shuffled a little further. Running ones move only for a real gain.
    tolerance = 1e-7 if grain and background is None else 0.02 if running.any() else 0.002
    if len(crowded_links(graph, load, cuts, tolerance)):
        movable = np.ones(count, np.bool_) if immovable is None else ~(immovable & running)
        max_moves = (MOVES_PER_BROKEN_PATH - 1) * broken if broken else count
        chains = new_chains(graph, paths, weight, movable, running, max_moves, load)
        repair = Repair(graph, search, chains, grain, tolerance)
        cuts = repair.run(bound, count - int(running.sum()))
    return Placement(paths, float(cuts.peak.max(initial=0)), bound)


def judge_paths(graph: Graph, paths: IntArray, weight: FloatArray) -> Placement:
    """Return the peak of paths that were chosen elsewhere, beside the lower bound."""
    load, grain = np.zeros(len(graph.head)), _grain(weight)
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


@leaf_kernel
def _load_live_paths(graph: Graph, paths: IntArray, weight: FloatArray, load: FloatArray) -> None:
    """Add each path's weight to its links, or erase the path if one of them is down."""
    for f in range(len(paths)):
        live = True
        for link in paths[f]:
            live &= link == NO_LINK or graph.capacity_bps[link] > 0
        for hop in range(paths.shape[1]):
            if not live:
                paths[f, hop] = NO_LINK
            elif paths[f, hop] != NO_LINK:
                load[paths[f, hop]] += weight[f]
