"""Paths for queue pairs, chosen as they connect and before anyone knows when they will send.

An even total would not do, since a job's patterns take turns: its ring may collide while its
all-to-all is idle. But all ranks connect in the same order, so the n-th connections of all NICs
tend to send together. Each such *turn* is balanced on its own, across jobs, and the total only
breaks ties. Whatever is made of whole turns is then balanced too.

A connection may have several queue pairs, and how many is only a guess when the first connects. So
the k-th of each are a turn of their own, and none counts on a later one.
"""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, wide
from isn_controller.allocator.paths import judge_paths, no_paths, plan_paths
from isn_controller.allocator.search import Search, cheapest_path, new_search

#: What a link costs, beside 1 for a queue pair of the same turn: for each of the connection's own
#: that it has; at most, for those of its sister turns; and at most, for all other load.
_OWN, _SISTERS, _OTHERS = 0.25, 0.2, 0.05


def plan_connections(
    graph: Graph,
    ends: IntArray,
    sizes: IntArray,
    rival_index: IntArray,
    rival_paths: IntArray,
    others: FloatArray,
) -> IntArray:
    """Return paths by connection and queue pair. `ends` has a row of sources, and of destinations.

    The rivals are the queue pairs in these turns so far, each with its place in its connection.
    `others` is all load, by link.
    """
    paths = np.stack([no_paths(graph, len(sizes))] * int(sizes.max()), axis=1)
    others = _OTHERS * _below_one(graph, others)
    sisters = _crossings(graph, rival_paths)
    search = new_search(graph)
    level = 1 / float(graph.capacity_bps.max(initial=1))
    for index in range(paths.shape[1]):
        rows = np.flatnonzero(sizes > index)
        src, dst = ends[0, rows], ends[1, rows]
        rivals = _crossings(graph, rival_paths[rival_index == index])
        cost = rivals + _SISTERS * _below_one(graph, sisters) + others
        found = no_paths(graph, len(rows))
        _place(graph, search, src, dst, paths[rows, :index].copy(), level, cost, found)
        paths[rows, index] = found = _bettered(graph, src, dst, rivals, found, index)
        sisters += _crossings(graph, found)
    return paths


def _below_one(graph: Graph, load: FloatArray) -> FloatArray:
    return np.asarray(load / max(load.max(where=graph.cut >= 0, initial=0), 1e-9))


def _crossings(graph: Graph, paths: IntArray) -> FloatArray:
    return np.bincount(paths[paths != NO_LINK], minlength=len(graph.head)).astype(np.float64)


def _bettered(
    graph: Graph, src: IntArray, dst: IntArray, rivals: FloatArray, greedy: IntArray, seed: int
) -> IntArray:
    """Return paths that were planned as one, if their fullest links are less full."""

    def levels(paths: IntArray) -> FloatArray:
        load = rivals + _crossings(graph, paths)
        links = paths[(paths != NO_LINK) & (graph.cut[paths] >= 0)]
        return np.asarray(load[links] / graph.capacity_bps[links])

    if len(src) == 1 or not len(before := levels(greedy)):
        return greedy
    ones = np.ones(len(src))
    if before.max() <= judge_paths(graph, greedy, ones, rivals).lower_bound * (1 + 1e-6):
        return greedy
    order = np.random.default_rng(seed).permutation(len(src))  # or all would get the same again
    planned = no_paths(graph, len(src))
    planned[order] = plan_paths(graph, src[order], dst[order], ones, background=rivals).paths
    after = levels(planned)
    return (
        planned
        if np.linalg.norm(after / before.max(), 8) < np.linalg.norm(before / before.max(), 8)
        else greedy
    )


@leaf_kernel
def _place(
    graph: Graph,
    search: Search,
    src: IntArray,
    dst: IntArray,
    earlier: IntArray,
    level: float,
    load: FloatArray,
    paths: IntArray,
) -> None:
    """Give each its least loaded path, away from the `earlier` ones of its connection."""
    for f in range(len(src)):
        first, final = graph.nic_link[src[f]], graph.nic_link[dst[f]]
        if min(first, final) < 0 or min(graph.capacity_bps[first], graph.capacity_bps[final]) == 0:
            continue
        for path in earlier[f]:
            _add(load, path, _OWN)
        ends = wide(first), wide(final ^ 1)
        cheapest_path(graph, search, *ends, 1.0, load, load[:0], level, wide(NO_LINK), paths[f])
        for path in earlier[f]:
            _add(load, path, -_OWN)
        _add(load, paths[f], 1.0)


@leaf_kernel
def _add(load: FloatArray, path: IntArray, weight: float) -> None:
    for link in path:
        if link != NO_LINK:
            load[link] += weight
