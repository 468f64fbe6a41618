"""Traffic that no intent accounts for, from the ports' counters.

Nobody reports what a managed flow really sends, but it is no more than its NIC does. So a link's
unmanaged traffic is at least its measured rate, less the whole rate of every NIC with a flow across
it. Erring low is the safe side: too high a figure would pace jobs for nothing.
"""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from isn_controller.allocator.graph import FloatArray, Graph
from isn_controller.allocator.routes import Routes

#: It must last this many samples.
_SAMPLES = 3
#: Counters are not read at one instant, and ACKs come the other way.
_SLACK = 0.05
#: Of a link's rate. Unmanaged TCP takes whatever it is left, so jobs keep at least the rest.
_LEAST, _MOST, _STEP = 0.03, 0.5, 0.02


class Unmanaged:
    def __init__(self, graph: Graph, fresh_seconds: float) -> None:
        self._graph, links = graph, len(graph.head)
        self._fresh_seconds = fresh_seconds
        self._known_until = np.full(links, -np.inf)
        #: By link: as last measured or else 0, and what is taken off its capacity.
        self.measured_bps, self.rate_bps = np.zeros(links), np.zeros(links)
        self.changed = False
        self._counters: dict[int, tuple[int, float]] = {}
        self._history: deque[FloatArray] = deque([np.zeros(links)], _SAMPLES)
        #: The links of NICs whose flows could be anywhere: by this sample, and the last.
        self._loose: tuple[set[int], set[int]] = (set(), set())
        self._senders: set[int] = set()

    def count(self, link: int, total_bytes: int, now: float) -> None:
        """A rate takes two readings, with no reset between them."""
        before, then = self._counters.get(link, (math.inf, now))
        self._counters[link] = total_bytes, now
        if total_bytes >= before:
            self.measured_bps[link] = (total_bytes - before) * 8 / max(now - then, 1e-3)
            self._known_until[link] = now + self._fresh_seconds
        else:
            self.measured_bps[link] = 0
            self._known_until[link] = -np.inf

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

    def moved(self, nic: int) -> None:
        """A NIC's flows have come, gone or changed paths."""
        self._loose[0].add(int(self._graph.nic_link[nic]))

    def awoke(self, nic: int) -> None:
        """A NIC has a flow that is new, or sends again."""
        link = int(self._graph.nic_link[nic])
        if link not in self._senders and self.measured_bps[link] and self._history[-1].any():
            self._senders.add(link)  # what was taken for unmanaged may be these very flows
            self._history[-1] = self._history[-1] - self.measured_bps[link] * (1 + _SLACK)
            self._settle()

    def sample(self, routes: Routes | None, unconfirmed_nics: Iterable[int], now: float) -> None:
        self.measured_bps[self._known_until <= now] = 0
        measured, links = self.measured_bps, len(self.measured_bps)
        self._loose[0].update(self._graph.nic_link[list(unconfirmed_nics)].tolist())
        loose, self._loose = [*self._loose[0] | self._loose[1]], (set(), self._loose[0])
        managed, self._senders = np.full(links, measured[loose].sum()), set(loose)
        if routes is not None and measured.any():
            first = routes.link[routes.start[routes.flow]].astype(np.int64)
            sender, link = np.divmod(np.unique(first * links + routes.link), links)
            managed += np.bincount(link, measured[sender], links)
            self._senders.update(np.unique(sender).tolist())
        backward = managed.reshape(-1, 2)[:, ::-1].ravel()
        self._history.append(np.maximum(measured - managed - _SLACK * (managed + backward), 0))
        self._settle()

    def _settle(self) -> None:
        capacity = self._graph.capacity_bps
        new = np.minimum(np.min(self._history, axis=0), _MOST * capacity)
        new[new < _LEAST * capacity] = 0
        if (differs := np.abs(new - self.rate_bps) > _STEP * capacity).any():
            self.rate_bps, self.changed = np.where(differs, new, self.rate_bps), True
