"""Holding each subflow to its planned path: by steering if it can reconnect, otherwise by pins."""

import logging
import math
from collections.abc import Callable

import numpy as np

from isn_controller.allocator.graph import NO_LINK, BoolArray, IndexArray
from isn_controller.allocator.routes import rows_crossing
from isn_controller.flows.columns import Planning, Stale, Trace
from isn_controller.flows.intents import Mechanism, State
from isn_controller.flows.placements import TablePlacement
from isn_controller.flows.rollout import Rollout
from isn_controller.flows.table import FlowTable
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import links_of
from isn_controller.southbound.driver import Driver
from isn_controller.steering.steering import Outcome, Steering, Terms
from isn_controller.topology.headers import Header

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
_MAX_STEER_RETRY_SECONDS = 600.0
#: A step starts so many pinned subflows. A steered one counts as several.
STARTS_PER_STEP = 4096
_STEERING_COST = 16


class Enforcement:
    def __init__(
        self,
        table: FlowTable,
        network: Network,
        driver: Driver,
        observing: bool,
        probe_rate: int,
        retry_at: Callable[[float], None],
    ) -> None:
        """`retry_at` hears when an aggregate that was refused may be planned again."""
        self._table = table
        self._network = network
        self._driver = driver
        self._observing = observing
        self._retry_at = retry_at
        self._rollout = Rollout(table.aggregates, network.forwarding, driver)
        self.steering = Steering(network, self, probe_rate)
        #: What is steered besides flows, and who hears how that goes.
        self.guests: dict[Header, Callable[[Outcome], None]] = {}
        #: The subflows whose state may have changed.
        self._touched: list[IndexArray] = []
        #: The switches that lack routes; and by link, whether it leaves one of them.
        self._unready: set[int] = set()
        self._from_unready = np.zeros(len(network.fabric.ports) + 1, np.bool_)
        self._warned_at = -math.inf

    def __contains__(self, header: object) -> bool:
        return header in self._table

    @property
    def is_behind(self) -> bool:
        return bool(len(self._ready_rows()))

    def unpin_at_once(self, rows: IndexArray) -> None:
        if len(rows) and not self._observing:
            self._rollout.start(rows, np.zeros(len(rows), np.bool_))

    def reroute(self, changed: dict[int, set[int]], now: float) -> None:
        """These switches' next hops for these targets have changed, and with them their hash's
        choices and their pins' backups."""
        self.steering.learning.reroute(changed, now)
        aggregates = self._table.aggregates
        rerouted = self._network.forwarding.rerouted(changed, aggregates.path, aggregates.header)
        self._mark(np.flatnonzero(rerouted))

    def take_answers(self, now: float) -> bool:
        """Apply what switches and probes have answered, and tell whether any was a refusal."""
        table, aggregates = self._table, self._table.aggregates
        refused = False
        while self._driver.has_news:
            news = self._driver.take_news()
            if news.reset:
                self._mark(rows_crossing(aggregates.pin_link, self._links_from(news.reset)))
            for switch in sorted(news.rehashed):
                self.steering.learning.forget(switch, now)
            for probe_id, link in news.probes:
                self.steering.learning.arrived(probe_id, link, now)
            for headers, in_use in news.in_use:
                rows = table.find(headers)
                aggregates.pin_unused[rows[rows > 0]] = not in_use
            if news.refused:
                refused |= self._pins_refused(news.refused, now)
            if news.confirmed:
                self._rollout.confirm(np.concatenate(news.confirmed))
        while self._rollout.finished:
            self._touched.append(rows := self._rollout.finished.pop())
            aggregates.confirmed[rows] = aggregates.stale[rows] == Stale.NO
        return self._take_outcomes(now) or refused

    def start(self, now: float) -> None:
        """Start on some of the subflows that are not yet held to their paths, the urgent first."""
        aggregates, rows = self._table.aggregates, self._ready_rows()
        if len(rows) * _STEERING_COST > STARTS_PER_STEP:
            urgent = aggregates.stale[rows] == Stale.SMALL_PLAN
            rows = np.concatenate([rows[urgent], rows[~urgent]])[:STARTS_PER_STEP]
            cost = np.where(aggregates.steered[rows] | aggregates.steering[rows], _STEERING_COST, 1)
            rows = rows[cost.cumsum() <= STARTS_PER_STEP]
        if len(rows):
            self._start(rows, now)
        self.steering.step(now)

    def settle(self) -> None:
        """Work out the states of the aggregates that were touched."""
        table, aggregates = self._table, self._table.aggregates
        if changed := self._unready ^ self._driver.unready:
            self._unready = set(self._driver.unready)
            self._from_unready[:-1] = self._links_from(self._unready)
            rows = rows_crossing(aggregates.path, self._links_from(changed))
            self._touched.append(rows[aggregates.confirmed[rows]])
        if not self._touched:
            return
        rows = table.owners(np.concatenate(self._touched))
        self._touched = []
        rows = rows[(aggregates.stale[rows] == Stale.NO)]
        on_path = self._is_on_path(rows)
        for place in np.flatnonzero(aggregates.share[rows] < 1).tolist():
            on_path[place] = self._is_on_path(np.array(table.subflows[rows[place]])).all()
        state = np.where(on_path, State.CONFIRMED, State.PLANNED)
        state[aggregates.reason[rows].astype(np.bool_)] = State.FALLEN_BACK
        changed_rows = rows[state != aggregates.state[rows]]
        aggregates.state[rows] = state
        self._tell(changed_rows)

    def _ready_rows(self) -> IndexArray:
        aggregates = self._table.aggregates
        rows = np.flatnonzero(aggregates.stale)
        planning = aggregates.planning[rows]
        return np.extract((planning != Planning.DUE) & (planning != Planning.DEFERRED), rows)

    def _mark(self, rows: IndexArray) -> None:
        stale = self._table.aggregates.stale
        stale[rows] = np.maximum(stale[rows], Stale.LARGE_PLAN)

    def _links_from(self, switches: set[int]) -> BoolArray:
        return np.isin(self._network.cabled.graph.tail, list(switches))

    def _is_on_path(self, rows: IndexArray) -> BoolArray:
        aggregates = self._table.aggregates
        unrouted = self._from_unready[aggregates.path[rows]].any(axis=1)
        return np.asarray(aggregates.confirmed[rows] & ~unrouted)

    def _tell(self, rows: IndexArray) -> None:
        if len(rows):
            own = self._table.members(rows).flows
            self._table.flows.untold[own] = ~self._table.flows.standing[own]

    def _start(self, rows: IndexArray, now: float) -> None:
        table, aggregates = self._table, self._table.aggregates
        aggregates.stale[rows] = Stale.NO
        self._touched.append(rows)
        has_path = aggregates.path[rows, 0] != NO_LINK
        on_hash = has_path & (aggregates.path[rows] == aggregates.hashed[rows]).all(axis=1)
        on_hash[on_hash] = ~aggregates.why_untraced[rows[on_hash]].astype(np.bool_)
        aggregates.confirmed[rows] = on_hash & (aggregates.trace[rows] == Trace.DONE)
        if not self._observing:
            steered = has_path & aggregates.steered[rows]
            for row in rows[aggregates.steering[rows] & ~steered].tolist():
                self.steering.release(table.header_of(row))
            aggregates.steering[rows] = steered
            pinned = self._rollout.start(rows, has_path & ~steered & ~on_hash)
            self._follow_traces(rows, pinned)
            mechanism = np.where(pinned, Mechanism.PIN, Mechanism.ECMP)
            mechanism[on_hash & (aggregates.turn[rows] > 0)] = Mechanism.STEER
            for place in np.flatnonzero(steered).tolist():
                if self._steer(int(rows[place]), now):
                    mechanism[place] = Mechanism.STEER
            self._tell(rows[mechanism != aggregates.mechanism[rows]])
            aggregates.mechanism[rows] = mechanism
        table.free_unused(rows)

    def _follow_traces(self, rows: IndexArray, pinned: BoolArray) -> None:
        """A queue pair cannot be traced while it is pinned, since probes would follow the pin."""
        aggregates = self._table.aggregates
        trace = aggregates.trace[rows]
        cancelled = rows[pinned & ((trace == Trace.WANTED) | (trace == Trace.UNDER_WAY))]
        aggregates.trace[cancelled] = Trace.DONE
        aggregates.hashed[cancelled] = NO_LINK
        freed = rows[~pinned & (trace == Trace.DONE) & (aggregates.hashed[rows, 0] == NO_LINK)]
        aggregates.trace[freed[~aggregates.why_untraced[freed].astype(np.bool_)]] = Trace.WANTED

    def _steer(self, row: int, now: float) -> bool:
        flows, aggregates = self._table.flows, self._table.aggregates

        def is_taken(port: int) -> bool:
            return port in flows.taken_ports[aggregates.lead[aggregates.owner[row] or row]]

        path = links_of(aggregates.path[row])
        port = int(aggregates.port[row])
        aggregates.is_compromise[row] = False
        placement = TablePlacement(self._table, self._network.cabled.graph.capacity_bps, row)
        terms = Terms(is_taken, placement)
        return self.steering.steer(self._table.header_of(row), path, terms, now, port)

    def _pins_refused(self, refusals: list[tuple[int, str]], now: float) -> bool:
        table, aggregates = self._table, self._table.aggregates
        tags, causes = zip(*refusals, strict=True)
        rows = self._rollout.rows_of(np.array(tags))
        owners = np.where(aggregates.owner[rows], aggregates.owner[rows], rows)[rows > 0]
        aggregates.refusal[owners] = np.array(causes, object)[rows > 0]
        aggregates.refused_until[owners] = now + RETRY_SECONDS
        aggregates.planning[owners] = Planning.DUE
        self._retry_at(now + RETRY_SECONDS)
        table.drop_paths(np.unique(rows[rows > 0]))
        return bool(len(owners))

    def _take_outcomes(self, now: float) -> bool:
        table, aggregates = self._table, self._table.aggregates
        refused = False
        touched = []
        moved = []
        while self.steering.outcomes:
            header, outcome = self.steering.outcomes.popitem()
            if guest := self.guests.get(header):
                guest(outcome)
                continue
            row = table.row_of(header)
            if aggregates.stale[row] or not aggregates.steering[row]:
                continue
            owner = int(aggregates.owner[row]) or row
            subflows = table.subflows.get(owner, [owner])
            touched.append(row)
            aggregates.confirmed[row] = outcome.confirmed
            if outcome.refusal:
                refused = True
                self._search_failed(owner, subflows, outcome.refusal, now)
            elif outcome.confirmed:
                if outcome.port != aggregates.port[row]:
                    aggregates.port[row] = outcome.port
                    moved.append(row)
                if aggregates.confirmed[subflows].all():
                    aggregates.failed_searches[owner] = 0
        if touched:
            self._touched.append(np.array(touched))
            table.note_moves(table.owners(np.array(moved, np.int64)))
        return refused

    def _search_failed(self, owner: int, subflows: list[int], cause: str, now: float) -> None:
        aggregates = self._table.aggregates
        failures = min(int(aggregates.failed_searches[owner]), 10)
        again_at = now + min(RETRY_SECONDS * 2**failures, _MAX_STEER_RETRY_SECONDS)
        aggregates.why_not_steered[owner] = cause
        aggregates.steer_again_at[owner] = again_at
        aggregates.failed_searches[owner] += 1
        aggregates.port[subflows] = 0
        self._retry_at(again_at)
        self._table.drop_paths(np.array(subflows))
        if now - self._warned_at > RETRY_SECONDS:
            self._warned_at = now
            log.warning("cannot steer: %s", cause)
