"""Paths for queue pairs, chosen as they connect and before anyone knows when they will send.

An even total would not do, since a job's patterns take turns: its ring may collide while its
all-to-all is idle. But all ranks connect in the same order, so the n-th connections of all NICs
tend to send together. Each such *turn* is balanced on its own, across jobs. Whatever is made of
whole turns is then balanced too.

Turns are only a guess, so ties go to a NIC's *own climb*: at each switch, the n-th uplink for what
came by the n-th link from below. NICs that keep to theirs never meet on the way up, whichever of
them send.

A connection may have several queue pairs, and how many is only a guess when the first connects. So
the k-th of each are a turn of their own, and none counts on a later one. Their climbs are shifted,
so that any first few are spread evenly over the uplinks.
"""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, wide
from isn_controller.allocator.paths import judge_paths, no_paths, plan_paths
from isn_controller.allocator.search import Search, cheapest_path, new_search

#: What a link costs, beside 1 for a queue pair of the same turn: for being off the NIC's own climb;
#: for each of the connection's other queue pairs; at most, for those of its sister turns; and at
#: most, for all other load.
_ASTRAY = 0.25
_OWN = 0.03
_SISTERS = 0.04
_OTHERS = 0.015
#: Ranks are waiting, so the search for a better plan is short.
_EFFORT = 0.02


def ingress_ranks(graph: Graph) -> IntArray:
    """Return, by link that climbs, its place among those that climb to the same switch."""
    links = np.append(graph.nic_link[graph.nic_link >= 0], graph.uplinks)
    links = links[np.argsort(graph.head[links], kind="stable")]
    ranks = np.zeros(len(graph.head), np.int32)
    ranks[links] = np.arange(len(links)) - graph.head[links].searchsorted(graph.head[links])
    return ranks


def plan_connections(
    graph: Graph,
    ranks: IntArray,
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
        cost = rivals + _SISTERS * _below_one(graph, sisters) + others + _ASTRAY
        found = no_paths(graph, len(rows))
        climbs = _climbs(graph, ranks, src, index)
        _place(graph, search, src, dst, climbs, paths[rows, :index].copy(), level, cost, found)
        paths[rows, index] = found = _bettered(graph, src, dst, rivals, found, index)
        sisters += _crossings(graph, found)
    return paths


def _climbs(graph: Graph, ranks: IntArray, src: IntArray, index: int) -> IntArray:
    """Return the uplinks of each NIC's own climb, for a connection's queue pair of this index."""
    shift = int(f"{index:08b}"[::-1], 2) / 256  # 0, 1/2, 1/4, 3/4, 1/8 and so on
    climbs = np.full((len(src), max(graph.tiers - 1, 1)), NO_LINK, np.int32)
    link = graph.nic_link[src]
    for hop in range(graph.tiers - 1):
        first = graph.uplink_start[graph.head[link]]
        degree = graph.uplink_start[graph.head[link] + 1] - first
        on = (link != NO_LINK) & (degree > 0)
        choice = (ranks[link[on]] + (shift * degree[on]).astype(np.int32)) % degree[on]
        climbs[on, hop] = graph.uplinks[first[on] + choice]
        link = climbs[:, hop]
    return climbs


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
    planned[order] = plan_paths(
        graph, src[order], dst[order], ones, background=rivals, effort=_EFFORT
    ).paths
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
    climbs: IntArray,
    earlier: IntArray,
    level: float,
    load: FloatArray,
    paths: IntArray,
) -> None:
    """Give each its cheapest path. `earlier` are those of its connection's other queue pairs."""
    for f in range(len(src)):
        first, final = graph.nic_link[src[f]], graph.nic_link[dst[f]]
        if min(first, final) < 0 or min(graph.capacity_bps[first], graph.capacity_bps[final]) == 0:
            continue
        for path in earlier[f]:
            _add(load, path, _OWN)
        _add(load, climbs[f], -_ASTRAY)
        ends = wide(first), wide(final ^ 1)
        cheapest_path(graph, search, *ends, 1.0, load, load[:0], level, wide(NO_LINK), paths[f])
        for path in earlier[f]:
            _add(load, path, -_OWN)
        _add(load, climbs[f], _ASTRAY)
        _add(load, paths[f], 1.0)


@leaf_kernel
def _add(load: FloatArray, path: IntArray, weight: float) -> None:
    for link in path:
        if link != NO_LINK:
            load[link] += weight
