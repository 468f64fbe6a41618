"""What the switches' counters say of the flows: which standing ones send, and what is unmanaged.

A standing intent has no agent to say that it is idle, and outlives its job if nobody withdraws it.
So paced flows leave it room only while counters show its traffic. Without that, they share links
with it as they would without ISN.
"""

import math
from concurrent.futures import Executor

import numpy as np

from isn_controller.allocator.allocate import routes_of
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray
from isn_controller.flows.columns import RateChange
from isn_controller.flows.intents import DST, SRC, State
from isn_controller.flows.lane import Lane, Work
from isn_controller.flows.table import FlowTable
from isn_controller.flows.telemetry import Loads
from isn_controller.routing.network import Network
from isn_controller.routing.unmanaged import Crossings

#: A link is busy above this part of its rate. Training pauses, so that is remembered for a while.
_LEAST_LOAD = 0.01
_MEMORY_SECONDS = 10.0
#: More subflows than this are traced in another thread. If more are hashed, they count as anywhere.
_MOST_TRACED = 4096


class Traffic:
    def __init__(self, table: FlowTable, network: Network, threads: Executor) -> None:
        self._table = table
        self._network = network
        self.lane = Lane(threads)
        self.loads = Loads()
        self._sample_at = -math.inf
        self._busy_at = np.full(len(network.fabric.ports) + 1, -np.inf)
        self._crossings = Crossings(*np.zeros((2, 0), np.int64))
        self._paths_changed = False

    def step(self, sample_seconds: float, now: float) -> None:
        table, unmanaged = self._table, self._network.unmanaged
        while table.moved_nics:
            unmanaged.moved(table.moved_nics.pop())
            self._paths_changed = True
        self.lane.go_on(now)
        if now < self._sample_at:
            return
        self._sample_at = now + sample_seconds
        if unmanaged.measured_bps.any():
            aggregates = table.aggregates
            astray = aggregates.state == State.PLANNED
            if np.count_nonzero(hashed := aggregates.state == State.FALLEN_BACK) > _MOST_TRACED:
                astray |= hashed
            unmanaged.moved(aggregates.header[astray, SRC])
            if self._paths_changed and not self.lane.is_busy:
                self._paths_changed = False
                self.lane.start(
                    self._trace((aggregates.path[:, 0] != NO_LINK) | (hashed & ~astray)), now
                )
        unmanaged.sample(self._crossings, now)
        self.loads.add(unmanaged.measured_bps, now)
        self._rate_standing(unmanaged.known_bps(now), now)
        self._rate_queue_pairs()

    def _trace(self, which: BoolArray) -> Work[None]:
        aggregates, graph = self._table.aggregates, self._network.fabric.graph
        src, dst, paths = (
            aggregates.header[which, SRC],
            aggregates.header[which, DST],
            aggregates.path[which],
        )

        def trace() -> Crossings:
            return Crossings.of(routes_of(graph, src, dst, paths, {}))

        self._crossings = (
            (yield from self.lane.in_thread(trace)) if len(src) > _MOST_TRACED else trace()
        )

    def _rate_standing(self, known_bps: FloatArray, now: float) -> None:
        """One is seen if both its NICs may be sending, one of them has no agent's flow and surely
        does, and its pin has not stood still."""
        table, flows, graph = self._table, self._table.flows, self._network.cabled.graph
        self._busy_at[:-1][known_bps > _LEAST_LOAD * graph.capacity_bps] = now
        busy = now - self._busy_at < _MEMORY_SECONDS
        of_agents = flows.live & ~flows.standing
        seen = np.zeros(len(flows), np.bool_)
        if busy.any() and of_agents.any() and flows.standing.any():
            quiet = ~busy & ~np.isnan(np.append(known_bps, 0))
            shared = np.zeros(len(graph.nic_link), np.bool_)
            shared[flows.header[of_agents, : DST + 1]] = True
            out, back = graph.nic_link, np.where(graph.nic_link < 0, -1, graph.nic_link ^ 1)
            src, dst = flows.header[:, SRC], flows.header[:, DST]
            seen = (busy[out] & ~shared)[src] | (busy[back] & ~shared)[dst]
            seen &= ~(
                quiet[out][src] | quiet[back][dst] | table.aggregates.pin_unused[flows.aggregate]
            )
        self._set_rated(flows.standing, seen)

    def _rate_queue_pairs(self) -> None:
        """They are many and cannot be paced, so their rates matter only to flows that can."""
        flows = self._table.flows
        of_agents = flows.live & ~flows.standing
        queue_pairs = of_agents & (flows.qp_number > 0)
        self._set_rated(queue_pairs, queue_pairs & (of_agents & flows.can_pace).any())

    def _set_rated(self, which: BoolArray, rated: BoolArray) -> None:
        table, flows = self._table, self._table.flows
        if len(changed := np.flatnonzero(which & (rated != flows.rated))):
            flows.rated[changed] = rated[changed]
            flows.rate_change[changed] = RateChange.NONE
            table.unrated.append(changed[~rated[changed]])
            table.rate_again(changed, RateChange.ROUTE)
