"""Simulating one round of the flows: under random hashing, under the plan, and on one switch.

The model is a fluid: all flows start together, links are shared max-min fairly among connections,
and a flow that ends leaves its share to the others. A connection's queue pairs move in step, and so
do all flows of a stock NCCL job. It has no loss, latency or headers, which flatters ECMP.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.cuts import survey
from isn_controller.allocator.ecmp import hashed_paths
from isn_controller.allocator.graph import NO_LINK, FloatArray, IndexArray, IntArray
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_tools.plan.solution import Solution

#: Flows that end within this fraction of the time so far are taken to end together.
_TIME_STEP = 0.03
#: Finding a flow's choices costs far more than choosing, so this many paths are drawn at once.
_PATHS_AT_ONCE = 4_000_000
OVERLOADED = 1.001


class Outcome(NamedTuple):
    """One simulated round."""

    routes: Routes
    #: By job: until its last flow ends; and the last of those that leave their leaves.
    seconds: FloatArray
    crossing_seconds: FloatArray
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
    crossing_seconds: FloatArray
    peak: FloatArray
    colliding: FloatArray
    typical: Outcome


class _Hasher:
    """Where a perfectly random hash sends flows that each have so many connections."""

    def __init__(self, solution: Solution, ends: IntArray, copies: IndexArray, seeds: int) -> None:
        _, first = np.unique(solution.connection, return_index=True)
        self._solution = solution
        self._ends = ends[:, first]
        self._copies = copies
        self._most = int(copies.max())
        self._batch = min(max(_PATHS_AT_ONCE // (self._most * len(first)), 1), seeds)
        self._drawn: dict[int, IntArray] = {}

    def routes(self, seed: int) -> Routes:
        batch, place = divmod(seed, self._batch)
        if batch not in self._drawn:
            self._drawn.clear()
            src, dst = self._ends
            count = self._batch * self._most
            self._drawn[batch] = hashed_paths(self._solution.fabric.graph, src, dst, count, batch)
        own = self._drawn[batch][place * self._most : (place + 1) * self._most]
        paths = own.transpose(1, 0, 2)[self._solution.connection]
        paths[np.arange(self._most) >= self._copies[:, None]] = NO_LINK
        routes = Routes.of_paths(np.ascontiguousarray(paths).reshape(len(paths), -1))
        return routes._replace(share=np.repeat(1 / self._copies, np.diff(routes.start)))


class Simulator:
    def __init__(self, solution: Solution) -> None:
        self._solution = solution
        self._graph = graph = solution.fabric.graph
        self._ends: IntArray = np.stack([solution.src, solution.dst])
        links = np.stack([graph.nic_link[solution.src], graph.nic_link[solution.dst] ^ 1], axis=1)
        links[~solution.reachable] = NO_LINK
        self._nics_alone = Routes.of_paths(links)
        self._is_crossing = graph.head[links[:, 0]] != graph.tail[links[:, 1]]
        self._wish_bps = fair_rates(
            self._nics_alone, graph.capacity_bps, solution.weight, solution.demand_bps
        ).rate_bps

    def compare(self, seeds: int) -> tuple[Prediction, Prediction]:
        """Return the predictions for ECMP and for ISN."""
        solution = self._solution
        hasher = _Hasher(solution, self._ends, solution.queue_pairs, seeds)
        unpaced = solution.queue_pairs.astype(np.float64)
        left = np.flatnonzero(solution.hashed)

        def under_ecmp(seed: int) -> Outcome:
            return self._round(hasher.routes(seed), self._graph.capacity_bps, unpaced)

        def under_isn(seed: int) -> Outcome:
            routes = solution.routes
            if len(left):
                routes = routes.replace(left, hasher.routes(seed).take(left))
            return self._round(routes, solution.usable_bps, solution.share_weight)

        return _prediction(under_ecmp, seeds), _prediction(under_isn, seeds if len(left) else 1)

    def spread_seconds(self, connections: int, seeds: int) -> FloatArray:
        """Return times by seed and job, under ECMP with so many queue pairs or connections each."""
        copies = np.where(self._solution.has_free_port, connections, 1)
        return self._hashed_seconds(self._ends, copies, seeds)

    def moved_seconds(self, new_nic: IntArray, seeds: int) -> FloatArray:
        """Return times by seed and job, under ECMP with other NICs in the place of each."""
        return self._hashed_seconds(new_nic[self._ends], self._solution.queue_pairs, seeds)

    def ideal_seconds(self) -> FloatArray:
        """Return times by job on one non-blocking switch."""
        weight = self._solution.share_weight
        return self._by_job(self._end_times(self._nics_alone, self._graph.capacity_bps, weight))

    def _hashed_seconds(self, ends: IntArray, copies: IndexArray, seeds: int) -> FloatArray:
        hasher = _Hasher(self._solution, ends, copies, seeds)
        weight = copies.astype(np.float64)
        by_seed = []
        for routes in map(hasher.routes, range(seeds)):
            times = self._end_times(routes, self._graph.capacity_bps, weight)
            times[self._solution.reachable & (np.diff(routes.start) == 0)] = np.inf
            by_seed.append(self._by_job(times))
        return np.array(by_seed)

    def _by_job(self, times: FloatArray) -> FloatArray:
        seconds = np.zeros(len(self._solution.jobs))
        np.maximum.at(seconds, self._solution.job, times)
        return seconds

    def _round(self, routes: Routes, capacity_bps: FloatArray, weight: FloatArray) -> Outcome:
        graph = self._graph
        links = len(capacity_bps)
        times = self._end_times(routes, capacity_bps, weight)
        peak = survey(graph, routes.load(self._solution.load, links), 0.0).peak.max(initial=0)
        offered = routes.load(self._wish_bps, links) / np.maximum(graph.capacity_bps, 1.0)
        crowded = (offered > OVERLOADED) & (graph.cut >= 0)
        colliding = np.count_nonzero(np.bincount(routes.flow[crowded[routes.link]]))
        crossing = self._by_job(times * self._is_crossing)
        return Outcome(routes, self._by_job(times), crossing, float(peak), offered, int(colliding))

    def _end_times(
        self, routes: Routes, capacity_bps: FloatArray, weight: FloatArray
    ) -> FloatArray:
        solution = self._solution
        if not solution.traffic.closed_library:
            return _drain(routes, capacity_bps, weight, solution.demand_bps, solution.size_bytes)
        # A job is one flow, at the rate of its largest connection.
        largest_bytes = self._by_job(solution.size_bytes)
        parts = solution.size_bytes / largest_bytes[solution.job]
        loads = [
            routes.load(parts * (solution.job == job), len(capacity_bps))
            for job in range(len(solution.jobs))
        ]
        links = [np.flatnonzero(load).astype(np.int32) for load in loads]
        jobs = Routes(
            np.cumsum([0, *map(len, links)]),
            np.concatenate(links),
            np.concatenate([load[own] for load, own in zip(loads, links, strict=True)]),
        )
        no_limit = np.full(len(loads), np.inf)
        times = _drain(jobs, capacity_bps, self._by_job(weight), no_limit, largest_bytes)
        return np.asarray(times[solution.job] * solution.reachable)


def _drain(
    routes: Routes,
    capacity_bps: FloatArray,
    weight: FloatArray,
    demand_bps: FloatArray,
    size_bytes: FloatArray,
) -> FloatArray:
    """Return when each flow ends. One with no links ends at once."""
    ends = np.zeros(len(weight))
    now = 0.0
    flows = np.flatnonzero(np.diff(routes.start))
    routes = routes.take(flows)
    left_bits = 8 * size_bytes[flows]
    while len(flows):
        rate_bps = fair_rates(routes, capacity_bps, weight[flows], demand_bps[flows]).rate_bps
        needs = left_bits / np.maximum(rate_bps, 1e-9)
        step = max(needs.min() * (1 + 1e-9), now * _TIME_STEP)
        ends[flows] = now + needs
        going = np.flatnonzero(needs > step)
        flows = flows[going]
        routes = routes.take(going)
        left_bits = (left_bits - rate_bps * step)[going]
        now += step
    return ends


def _prediction(simulate: Callable[[int], Outcome], seeds: int) -> Prediction:
    """Keep each seed's figures, and run the median one again: whole outcomes are large."""
    outcomes = map(simulate, range(seeds))
    figures = [
        (each.seconds, each.crossing_seconds, each.peak, each.colliding) for each in outcomes
    ]
    seconds, crossing, peak, colliding = (
        np.array(column, np.float64) for column in zip(*figures, strict=True)
    )
    median = int(np.argsort(seconds.sum(axis=1), kind="stable")[seeds // 2])
    return Prediction(seconds, crossing, peak, colliding, simulate(median))
