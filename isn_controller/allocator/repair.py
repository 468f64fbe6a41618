"""Local search: lower the busiest link, then the next busiest, within a budget of effort.

Effort is counted in links looked at, not in seconds, so the same input gives the same plan.
"""

from itertools import chain, cycle, islice

import numpy as np

from isn_controller.allocator.chains import MAX_STEPS, Chains, relieve
from isn_controller.allocator.cuts import Cuts, crowded_links, survey
from isn_controller.allocator.graph import Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, wide
from isn_controller.allocator.search import Search

_SHORT_CHAINS = (2, 12)
_LONG_CHAINS = (48, 512, MAX_STEPS)
_RETRIES = 40


class Repair:
    """One run of the search over a set of paths, which it changes in place."""

    def __init__(
        self,
        graph: Graph,
        search: Search,
        chains: Chains,
        cuts: Cuts,
        grain: float,
        tolerance: float,
    ) -> None:
        self._graph, self._search, self._chains = graph, search, chains
        self._grain, self._tolerance = grain, tolerance
        self._failed_at = np.zeros(len(graph.head), np.int32)
        self._cuts, self._stale = cuts, False
        self._crowded = crowded_links(graph, chains.load, cuts, tolerance)

    def run(self, bound: float, changed: int, running: bool, effort: float) -> Cuts:
        """Improve the paths, with an effort that grows with the number of flows just placed.

        Running flows move as far as it takes to lower the busiest link, and only a few of them
        for the sake of the others.
        """
        work, moves_left = self._search.work, self._chains.moves_left
        for_the_rest = round(effort * (200_000 + 1_500 * min(changed, 200))) + 40 * changed
        if not running:
            budget = int(work[0]) + for_the_rest
            for steps in _SHORT_CHAINS:
                self._relieve_all(steps, budget)
            for_the_rest = budget - int(work[0])
        self._lower_peak(bound, int(work[0] + effort * (1_000_000 + 100_000 * min(changed, 100))))
        moves_left[0] = min(moves_left[0], 8 + changed // 2)
        budget = int(work[0]) + for_the_rest
        for steps in _SHORT_CHAINS if running else _LONG_CHAINS:
            self._relieve_all(steps, budget)
        self._look_if_stale()
        return self._cuts

    def _look_if_stale(self) -> None:
        if self._stale:
            graph, load, self._stale = self._graph, self._chains.load, False
            self._cuts = survey(graph, load, self._grain)
            self._crowded = crowded_links(graph, load, self._cuts, self._tolerance)
            self._search.work[0] += len(graph.uplinks) + 2_000

    def _sweep(self, links: IntArray, steps: int, budget: int, persist: bool) -> int:
        relieved = _sweep(
            self._graph,
            self._search,
            self._chains,
            self._cuts,
            links,
            self._failed_at,
            self._tolerance,
            min(steps, 4 * len(self._chains.paths)),
            budget,
            persist,
        )
        self._stale |= relieved > 0
        return relieved

    def _relieve_all(self, steps: int, budget: int) -> None:
        while self._search.work[0] < budget:
            self._look_if_stale()
            if not self._sweep(self._crowded, steps, budget, False):
                return

    def _lower_peak(self, bound: float, budget: int) -> None:
        """Work on the busiest links alone, until they reach the bound or will not yield."""
        work, load, capacity_bps = self._search.work, self._chains.load, self._graph.capacity_bps
        while work[0] < budget:
            self._look_if_stale()
            peak, top = self._cuts.peak.max(), self._crowded
            top = top[load[top] >= capacity_bps[top] * peak * (1 - self._tolerance / 2)]
            if peak <= bound * (1 + self._tolerance):
                return
            for steps in chain(_SHORT_CHAINS, islice(cycle(_LONG_CHAINS), _RETRIES)):
                # Each success reshapes the other chains, so short ones are worth trying again.
                while len(top) and self._sweep(top, steps, budget, True):
                    top = top[load[top] >= capacity_bps[top] * peak * (1 - self._tolerance / 2)]
                if not len(top):
                    break
            if len(top) or not self._stale:
                return


@leaf_kernel
def _sweep(
    graph: Graph,
    search: Search,
    chains: Chains,
    cuts: Cuts,
    links: IntArray,
    failed_at: IntArray,
    tolerance: float,
    steps: int,
    budget: int,
    persist: bool,
) -> int:
    """Try each link once, and return how many were relieved."""
    relieved = 0
    for link in links:
        if search.work[0] >= budget:
            break
        cut, slot = graph.cut[link], chains.first[link]
        level = chains.load[link] / graph.capacity_bps[link] * (1 - tolerance)
        if slot < 0 or level < cuts.room[cut] or (failed_at[link] >= steps and not persist):
            continue
        alone = chains.following[slot] == slot
        if alone and chains.weight[slot // chains.paths.shape[1]] > level * cuts.fastest_bps[cut]:
            continue
        if relieve(graph, search, chains, wide(link), level, steps):
            relieved += 1
        else:
            failed_at[link] = steps
    return relieved
