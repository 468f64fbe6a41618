"""What the cuts say: how low the busiest link could be, and which links are worth relieving.

A level is a link's load divided by its capacity. `grain` is the weight of every flow when all are
equal, and 0 otherwise; loads that come in whole grains give sharper answers.
"""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, unsigned


class Cuts(NamedTuple):
    """By cut."""

    load: FloatArray
    capacity_bps: FloatArray
    fastest_bps: FloatArray
    #: The highest level, and the lowest level that a link would have with one more grain.
    peak: FloatArray
    room: FloatArray


def survey(graph: Graph, load: FloatArray, grain: float) -> Cuts:
    cuts = Cuts(*np.zeros((5, 2 * len(graph.tier))))
    cuts.room[:] = np.inf
    _survey(graph, load, grain, cuts)
    return cuts


@leaf_kernel
def _survey(graph: Graph, load: FloatArray, grain: float, cuts: Cuts) -> None:
    for uplink in graph.uplinks:
        for link in (unsigned(uplink), unsigned(uplink ^ 1)):
            cut, capacity = unsigned(graph.cut[link]), graph.capacity_bps[link]
            if capacity > 0:
                cuts.load[cut] += load[link]
                cuts.capacity_bps[cut] += capacity
                cuts.fastest_bps[cut] = max(cuts.fastest_bps[cut], capacity)
                cuts.peak[cut] = max(cuts.peak[cut], load[link] / capacity)
                cuts.room[cut] = min(cuts.room[cut], (load[link] + grain) / capacity)


def mean_levels(cuts: Cuts) -> FloatArray:
    """Return each cut's level if its load could be divided freely."""
    return cuts.load / np.maximum(cuts.capacity_bps, 1e-300)


def _floors(cuts: Cuts, tolerance: float) -> FloatArray:
    return np.maximum(cuts.room, mean_levels(cuts)) * (1 + tolerance)


def may_improve(cuts: Cuts, tolerance: float) -> bool:
    return bool((cuts.peak > _floors(cuts, tolerance)).any())


def crowded_links(graph: Graph, load: FloatArray, cuts: Cuts, tolerance: float) -> IntArray:
    """Return the links whose cut has room for some of their load, busiest first."""
    links = np.empty(2 * len(graph.uplinks), np.int32)
    links = links[: _list_above(graph, load, _floors(cuts, tolerance), links)]
    return links[np.argsort(-load[links] / graph.capacity_bps[links], kind="stable")]


@leaf_kernel
def _list_above(graph: Graph, load: FloatArray, floor: FloatArray, links: IntArray) -> int:
    count = 0
    for link in range(len(graph.cut)):
        cut, capacity = graph.cut[link], graph.capacity_bps[link]
        if cut >= 0 and capacity > 0 and load[link] > floor[unsigned(cut)] * capacity:
            links[count] = link
            count += 1
    return count


def whole_grain_bound(graph: Graph, cuts: Cuts, grain: float) -> float:
    """Return the lowest level at which every cut has places for all of its equal flows."""
    level = float(mean_levels(cuts).max(initial=0))
    if level >= cuts.peak.max(initial=0) * (1 - 1e-9):
        return level
    while True:
        places, following = np.zeros_like(cuts.load), np.full_like(cuts.load, np.inf)
        _count_places(graph, level / grain, places, following)
        short = places < np.round(cuts.load / grain)
        if not short.any():
            return level
        level = float(following[short].max()) * grain


@leaf_kernel
def _count_places(graph: Graph, level: float, places: FloatArray, following: FloatArray) -> None:
    for link in range(len(graph.cut)):
        cut, capacity = graph.cut[link], graph.capacity_bps[link]
        if cut >= 0 and capacity > 0:
            fit = np.floor(level * capacity + 1e-7)
            places[cut] += fit
            following[cut] = min(following[cut], (fit + 1) / capacity)


@leaf_kernel
def heaviest_flow_bound(graph: Graph, cuts: Cuts, paths: IntArray, weight: FloatArray) -> float:
    """Return the level that some flow causes all alone, even on the fastest link of its cut."""
    level = 0.0
    for f in range(len(paths)):
        for link in paths[f]:
            if link >= 0 and graph.cut[link] >= 0:
                level = max(level, weight[f] / cuts.fastest_bps[graph.cut[link]])
    return level
