"""Simulating one round of the flows, under random hashing and under the plan.

The model is a fluid: all flows start together, links are shared max-min fairly, and a flow that
ends leaves its share to the others. It has no loss, latency or headers, which flatters ECMP.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.cuts import survey
from isn_controller.allocator.ecmp import hashed_paths
from isn_controller.allocator.graph import NO_LINK, FloatArray, IntArray
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_tools.plan.solution import Solution

#: Flows that end within this fraction of the time so far are taken to end together.
_TIME_STEP = 0.03


class Outcome(NamedTuple):
    """One simulated round."""

    routes: Routes
    #: By job.
    seconds: FloatArray
    #: The greatest weight per bit/s on a switch-to-switch link.
    peak: float
    #: By link: what its flows would send if only NICs limited them, over its rate.
    offered: FloatArray
    #: The flows that cross a switch-to-switch link which is offered more than its rate.
    colliding: int


@dataclass
class Prediction:
    """Figures by seed, and the whole outcome of the seed with the median time."""

    seconds: FloatArray
    peak: FloatArray
    colliding: FloatArray
    typical: Outcome


class Simulator:
    def __init__(self, solution: Solution) -> None:
        self._solution, self._graph = solution, solution.fabric.graph
        nic_link = self._graph.nic_link
        ends: IntArray = np.stack([nic_link[solution.src], nic_link[solution.dst] ^ 1], axis=1)
        ends[~solution.reachable] = NO_LINK
        self._wish_bps = fair_rates(
            Routes.of_paths(ends), self._graph.capacity_bps, solution.weight, solution.demand_bps
        ).rate_bps

    def compare(self, seeds: int) -> tuple[Prediction, Prediction]:
        """Return the predictions for ECMP and for ISN."""
        solution, capacity_bps = self._solution, self._graph.capacity_bps
        _, first = np.unique(solution.connection, return_index=True)
        hashed = hashed_paths(self._graph, solution.src[first], solution.dst[first], seeds)
        equal, left = np.ones(len(solution.src)), np.flatnonzero(solution.hashed)

        def under_ecmp(seed: int) -> Outcome:
            return self._round(
                Routes.of_paths(hashed[seed, solution.connection]), capacity_bps, equal
            )

        def under_isn(seed: int) -> Outcome:
            routes = solution.routes.replace(
                left, Routes.of_paths(hashed[seed, solution.connection[left]])
            )
            if solution.traffic.closed_library:  # unpaced: no weights, and no headroom
                return self._round(routes, capacity_bps, equal)
            return self._round(routes, solution.usable_bps, solution.weight)

        return _prediction(under_ecmp, seeds), _prediction(under_isn, seeds if len(left) else 1)

    def _round(self, routes: Routes, capacity_bps: FloatArray, weight: FloatArray) -> Outcome:
        solution, graph, links = self._solution, self._graph, len(capacity_bps)
        seconds = np.zeros(len(solution.jobs))
        np.maximum.at(seconds, solution.job, self._end_times(routes, capacity_bps, weight))
        peak = float(survey(graph, routes.load(solution.load, links), 0.0).peak.max(initial=0))
        offered = routes.load(self._wish_bps, links) / np.maximum(graph.capacity_bps, 1.0)
        crowded = (offered > 1.001) & (graph.cut >= 0)
        colliding = np.count_nonzero(np.bincount(routes.flow[crowded[routes.link]]))
        return Outcome(routes, seconds, peak, offered, int(colliding))

    def _end_times(
        self, routes: Routes, capacity_bps: FloatArray, weight: FloatArray
    ) -> FloatArray:
        solution = self._solution
        ends, now = np.zeros(len(weight)), 0.0
        flows = np.flatnonzero(solution.reachable)
        routes, left_bits = routes.take(flows), 8 * solution.size_bytes[flows]
        while len(flows):
            rate_bps = fair_rates(
                routes, capacity_bps, weight[flows], solution.demand_bps[flows]
            ).rate_bps
            needs = left_bits / np.maximum(rate_bps, 1e-9)
            step = max(needs.min() * (1 + 1e-9), now * _TIME_STEP)
            ends[flows] = now + needs
            going = np.flatnonzero(needs > step)
            flows, routes = flows[going], routes.take(going)
            left_bits, now = (left_bits - rate_bps * step)[going], now + step
        return ends


def _prediction(simulate: Callable[[int], Outcome], seeds: int) -> Prediction:
    """Keep each seed's figures, and run the median one again: whole outcomes are large."""
    figures = [(each.seconds, each.peak, each.colliding) for each in map(simulate, range(seeds))]
    seconds, peak, colliding = (
        np.array(column, np.float64) for column in zip(*figures, strict=True)
    )
    median = int(np.argsort(seconds.sum(axis=1), kind="stable")[seeds // 2])
    return Prediction(seconds, peak, colliding, simulate(median))
