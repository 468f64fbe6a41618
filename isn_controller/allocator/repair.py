"""Local search: lower the busiest link, then the next busiest, within a budget of effort.

Effort is counted in links looked at, not in seconds, so the same input gives the same plan.
"""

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
        self, graph: Graph, search: Search, chains: Chains, grain: float, tolerance: float
    ) -> None:
        self._graph, self._search, self._chains = graph, search, chains
        self._grain, self._tolerance = grain, tolerance
        self._failed_at = np.zeros(len(graph.head), np.int32)
        self._stale = False
        self._look()

    def run(self, bound: float, changed: int) -> Cuts:
        """Improve the paths, with an effort that grows with the number of flows just placed."""
        work = self._search.work
        budget = int(work[0]) + 200_000 + 4_000 * min(changed, 500) + 150 * changed
        for steps in _SHORT_CHAINS:
            self._relieve_all(steps, budget)
        spare = budget - int(work[0])
        self._lower_peak(bound, int(work[0]) + 3_000_000 + 40_000 * min(changed, 200))
        budget = int(work[0]) + spare
        for steps in _LONG_CHAINS:
            self._relieve_all(steps, budget)
        self._look_if_stale()
        return self._cuts

    def _look(self) -> None:
        self._cuts = survey(self._graph, self._chains.load, self._grain)
        self._crowded = crowded_links(self._graph, self._chains.load, self._cuts, self._tolerance)
        self._search.work[0] += len(self._graph.uplinks) // 2 + 2_000

    def _look_if_stale(self) -> None:
        if self._stale:
            self._stale = False
            self._look()

    def _sweep(self, links: IntArray, steps: int, budget: int, persist: bool) -> int:
        relieved = _sweep(
            self._graph,
            self._search,
            self._chains,
            self._cuts,
            links,
            self._failed_at,
            self._tolerance,
            steps,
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
        attempt = 0
        while self._search.work[0] < budget and attempt < _RETRIES:
            self._look_if_stale()
            peak = self._cuts.peak.max()
            level = self._chains.load[self._crowded] / self._graph.capacity_bps[self._crowded]
            top = self._crowded[level >= peak * (1 - self._tolerance)]
            if peak <= bound * (1 + self._tolerance) or not len(top):
                return
            if not self._sweep(top, _LONG_CHAINS[attempt % len(_LONG_CHAINS)], budget, True):
                attempt += 1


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
