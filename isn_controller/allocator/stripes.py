"""Splitting flows where whole ones cannot balance.

Flows on the busiest links are taken in turn. One is lifted off its path and poured back a little
at a time onto the least loaded paths, and stays split only if that clearly lowers its busiest
link. Four equal flows on three uplinks thus end with one split flow.
"""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.cuts import mean_levels, survey
from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, wide
from isn_controller.allocator.search import Search, cheapest_path, new_search

_PIECES = 120
_WORTH_A_SPLIT = 0.97
_ROUNDS = 3

#: A split flow's paths, each with its share.
Split = list[tuple[IntArray, float]]


class _Pour(NamedTuple):
    """By stripe."""

    paths: IntArray
    pieces: IntArray


def plan_stripes(
    graph: Graph, paths: IntArray, weight: FloatArray, max_stripes: IntArray, load: FloatArray
) -> dict[int, Split]:
    """Return the flows to split, and update `load`. A flow's own path, if kept, comes first."""
    splits: dict[int, Split] = {}
    whole = np.flatnonzero((max_stripes > 1) & (paths[:, 0] != NO_LINK))
    between = (paths[whole] != NO_LINK) & (graph.cut[paths[whole]] >= 0)
    per_bps = 1 / np.maximum(graph.capacity_bps, 1.0)
    # No split takes a flow below the mean of its cuts, and none helps below its NICs' level.
    floor = np.where(
        graph.cut >= 0, mean_levels(survey(graph, load, 0.0))[graph.cut], load * per_bps
    )
    hope = (floor[paths[whole]] * (paths[whole] != NO_LINK)).max(axis=1, initial=0) / _WORTH_A_SPLIT
    search = new_search(graph)
    most = int(max_stripes.max(initial=1))
    pour = _Pour(np.empty((most, paths.shape[1]), np.int32), np.empty(most, np.int32))
    for _ in range(_ROUNDS):
        levels = (load * per_bps)[paths[whole]] * between
        order = np.lexsort((-weight[whole], -levels.sum(axis=1), -levels.max(axis=1, initial=0)))
        before = len(splits)
        for i in order[levels[order].max(axis=1, initial=0) > hope[order]].tolist():
            f = int(whole[i])
            if f not in splits and (
                count := _split(
                    graph, search, paths[f], weight[f], max_stripes[f], hope[i], load, pour
                )
            ):
                stripes = [
                    (pour.paths[s].copy(), int(pour.pieces[s]) / _PIECES) for s in range(count)
                ]
                splits[f] = sorted(stripes, key=lambda stripe: bool((stripe[0] != paths[f]).any()))
        if len(splits) == before:
            break
    return splits


@leaf_kernel
def _level(graph: Graph, path: IntArray, load: FloatArray) -> float:
    level = 0.0
    for link in path:
        if link != NO_LINK and graph.cut[link] >= 0:
            level = max(level, load[link] / graph.capacity_bps[link])
    return level


@leaf_kernel
def _add(path: IntArray, amount: float, load: FloatArray) -> None:
    for link in path:
        if link != NO_LINK:
            load[link] += amount


@leaf_kernel
def _split(
    graph: Graph,
    search: Search,
    path: IntArray,
    weight: float,
    most: int,
    hope: float,
    load: FloatArray,
    pour: _Pour,
) -> int:
    """Pour one flow, and return its number of stripes; or put it back, and return 0."""
    before = _level(graph, path, load)
    if before <= hope:
        return 0
    first = final = wide(path[0])
    for link in path:
        final = final if link == NO_LINK else wide(link)
    piece, count, nothing = weight / _PIECES, 0, wide(NO_LINK)
    _add(path, -weight, load)
    for _ in range(_PIECES):
        chosen = 0
        for s in range(1, count):
            if _level(graph, pour.paths[s], load) < _level(graph, pour.paths[chosen], load):
                chosen = s
        if count < most:
            trial = pour.paths[count]
            cheapest_path(
                graph, search, first, final, piece, load, load[:0], before, nothing, trial
            )
            least = _level(graph, pour.paths[chosen], load) if count else np.inf
            if _level(graph, trial, load) < least * (1 - 1e-9):
                chosen, pour.pieces[count] = count, 0
                count += 1
        pour.pieces[chosen] += 1
        _add(pour.paths[chosen], piece, load)
    after = 0.0
    for s in range(count):
        after = max(after, _level(graph, pour.paths[s], load))
    if count > 1 and after < before * _WORTH_A_SPLIT:
        return count
    for s in range(count):
        _add(pour.paths[s], -piece * pour.pieces[s], load)
    _add(path, weight, load)
    return 0
