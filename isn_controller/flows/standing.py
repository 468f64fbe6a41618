"""Which standing intents are seen to send.

A standing intent has no agent to say that it is idle, and outlives its job if nobody withdraws it.
So paced flows leave it room only while counters show its traffic. Without that, they share links
with it as they would without ISN.
"""

from collections.abc import Collection, Sequence

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, Graph
from isn_controller.flows.intents import Header
from isn_controller.flows.table import STANDING, Flow

#: A link is busy above this part of its rate. Training pauses, so that is remembered for a while.
_LEAST_LOAD, _MEMORY_SECONDS = 0.01, 10.0


class NicTraffic:
    """What the switches' port counters say of the NICs."""

    def __init__(self, graph: Graph) -> None:
        self._capacity_bps = graph.capacity_bps
        self._busy_at = np.full(len(graph.head), -np.inf)
        #: By link. One that is not measured is neither.
        self.busy = np.zeros(len(graph.head), np.bool_)
        self.quiet = np.zeros(len(graph.head), np.bool_)

    def sample(self, known_bps: FloatArray, now: float) -> None:
        self._busy_at[known_bps > _LEAST_LOAD * self._capacity_bps] = now
        self.busy = now - self._busy_at < _MEMORY_SECONDS
        self.quiet = ~self.busy & ~np.isnan(known_bps)


class StandingFlows:
    """Those among one plan's flows."""

    def __init__(self, graph: Graph, flows: Sequence[Flow]) -> None:
        self._standing = np.array([flow.agent.startswith(STANDING) for flow in flows], np.bool_)
        self._matter = bool(self._standing.any() and not self._standing.all())
        self._headers = [flow.intent.header for flow in flows] if self._matter else []
        nics = np.array([header[:2] for header in self._headers], np.int32).reshape(-1, 2)
        self._ends = graph.nic_link[nics] ^ [0, 1]
        #: By flow and end: whether no agent's flow has that NIC, so that its counter tells.
        self._own = ~np.isin(nics, nics[~self._standing[: len(nics)]])

    def unseen(self, traffic: NicTraffic, unused_pins: Collection[Header]) -> BoolArray:
        """Return, by flow, those that paced flows should leave no room for."""
        if not self._matter:
            return np.zeros(len(self._standing), np.bool_)
        seen = (traffic.busy[self._ends] & self._own).any(axis=1)
        seen &= ~traffic.quiet[self._ends].any(axis=1)
        for row in np.flatnonzero(seen).tolist() if unused_pins else ():
            seen[row] = self._headers[row] not in unused_pins
        return np.asarray(self._standing & ~seen)
