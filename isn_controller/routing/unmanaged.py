"""Traffic that no intent accounts for, from the ports' counters.

Nobody reports what a managed flow really sends, but it is no more than its NIC does. So a link's
unmanaged traffic is at least its measured rate, less the whole rate of every NIC with a flow across
it. Erring low is the safe side: too high a figure would pace jobs for nothing.
"""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, Graph, IndexArray, IntArray, opposite
from isn_controller.allocator.routes import Routes

#: It must last this many samples.
_SAMPLES = 3
#: Counters are not read at one instant, and ACKs come the other way.
_SLACK = 0.05
#: Of a link's rate. Unmanaged TCP takes whatever it is left, so jobs keep at least the rest.
_LEAST, _MOST, _STEP = 0.03, 0.5, 0.02


class Crossings(NamedTuple):
    """Each NIC, by its link, with each link that its flows cross."""

    sender: IndexArray
    link: IndexArray

    @classmethod
    def of(cls, routes: Routes) -> "Crossings":
        first = routes.link[routes.start[routes.flow]].astype(np.int64)
        pairs = np.unique(first << 32 | routes.link)
        return cls(pairs >> 32, pairs & 0xFFFFFFFF)


class Unmanaged:
    def __init__(self, graph: Graph) -> None:
        self._graph, links = graph, len(graph.head)
        self._known_until = np.full(links, -np.inf)
        #: By link: as last measured or else 0, and what is taken off its capacity.
        self.measured_bps, self.rate_bps = np.zeros(links), np.zeros(links)
        #: By link: the most that it can have carried in the last sample.
        self._most_bps = graph.capacity_bps
        self._counters: dict[int, tuple[int, float]] = {}
        self._history: deque[FloatArray] = deque([np.zeros(links)], _SAMPLES)
        #: By link: those of NICs whose flows could be anywhere, in this sample and in the last;
        #: and those of NICs whose traffic is accounted for.
        self._loose = np.zeros(links + 1, np.bool_)
        self._loose_before = self._loose.copy()
        self._senders = self._loose.copy()

    def count(self, link: int, total_bytes: int, now: float, fresh_until: float) -> None:
        """A rate takes two readings, with no reset between them."""
        before, then = self._counters.get(link, (math.inf, now))
        self._counters[link] = total_bytes, now
        if total_bytes >= before:
            self.measured_bps[link] = (total_bytes - before) * 8 / max(now - then, 1e-3)
            self._known_until[link] = fresh_until
        else:
            self.measured_bps[link] = 0
            self._known_until[link] = -np.inf

    def measure(self, links: IntArray, rates_bps: FloatArray, fresh_until: float) -> None:
        """Take rates that are already worked out, or NaN."""
        self.measured_bps[links] = np.nan_to_num(rates_bps)
        self._known_until[links] = np.where(np.isnan(rates_bps), -np.inf, fresh_until)

    def uncount(self, links: Iterable[int]) -> None:
        for link in links:
            self._counters.pop(link, None)
            self.measured_bps[link] = 0
            self._known_until[link] = -np.inf

    def known_bps(self, now: float) -> FloatArray:
        """Return each link's measured rate, with NaN where there is no fresh one."""
        return np.where(self._known_until > now, self.measured_bps, np.nan)

    def is_congested(self, cable: int) -> bool:
        both = slice(2 * cable, 2 * cable + 2)
        return bool((self.measured_bps[both] > 0.8 * self._graph.capacity_bps[both]).any())

    def moved(self, nics: IntArray) -> None:
        """These NICs' flows have come or gone, or are not known to be on their paths."""
        self._loose[self._graph.nic_link[nics]] = True

    def awoke(self, nics: IntArray) -> None:
        """These NICs have flows that are new, or send again."""
        if not self._history[-1].any():
            return
        links = np.unique(self._graph.nic_link[nics])
        links = links[(links >= 0) & ~self._senders[links]]
        self._senders[links] = True  # what was taken for unmanaged may be these very flows
        self._history[-1] = self._history[-1] - self._most_bps[links].sum() * (1 + _SLACK)
        self._settle()

    def sample(self, crossings: Crossings, now: float) -> None:
        measured = self.measured_bps
        measured[self._known_until <= now] = 0
        self._senders = self._loose | self._loose_before
        self._loose_before = self._loose
        self._loose = np.zeros_like(self._loose)
        # A NIC that is not measured may be sending at its full rate.
        most_bps = np.where(self._known_until > now, measured, self._graph.capacity_bps)
        self._most_bps = most_bps
        managed = np.full(len(measured), most_bps[self._senders[:-1]].sum())
        if measured.any():
            managed += np.bincount(crossings.link, most_bps[crossings.sender], len(measured))
            self._senders[crossings.sender] = True
        slack = _SLACK * (managed + opposite(managed))
        self._history.append(np.maximum(measured - managed - slack, 0))
        self._settle()

    def _settle(self) -> None:
        capacity = self._graph.capacity_bps
        new = np.minimum(np.min(self._history, axis=0), _MOST * capacity)
        new[new < _LEAST * capacity] = 0
        if (differs := np.abs(new - self.rate_bps) > _STEP * capacity).any():
            self.rate_bps = np.where(differs, new, self.rate_bps)
