"""Keeping the rated flows' rates up to date, and deciding which of them to pace."""

from collections.abc import Collection
from concurrent.futures import Executor

import numpy as np

from isn_controller.allocator.allocate import routes_of
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, IndexArray
from isn_controller.allocator.pacing import MIN_PACING_BPS, TOLERANCE, Demands, FairShares, Pacing
from isn_controller.allocator.routes import Routes, RouteStore
from isn_controller.flows.columns import RateChange
from isn_controller.flows.hold_down import HoldDown
from isn_controller.flows.intents import ALL_JOBS, DST, SRC
from isn_controller.flows.lane import Lane, Work
from isn_controller.flows.table import FlowTable
from isn_controller.routing.network import Network

#: The most links, counted once for each flow, to work on inside a step.
MOST_IN_A_STEP = 80_000
#: A flow that is left to ECMP crosses about so many times the links of one that has a path.
_HASHED_COST = 16
#: After work in another thread, rates rest so many times as long.
_REST = 4
_MOST_REST_SECONDS = 1.0


def usable_bps(network: Network, headroom: float) -> FloatArray:
    spare_bps = np.maximum(network.fabric.graph.capacity_bps - network.unmanaged.rate_bps, 0)
    return np.asarray(spare_bps * (1 - headroom))


def limit_bps(stated_bps: FloatArray) -> FloatArray:
    return np.where(stated_bps > 0, stated_bps, np.inf)


class Rates:
    def __init__(
        self, table: FlowTable, network: Network, headroom: float, threads: Executor
    ) -> None:
        self._table = table
        self._network = network
        self._headroom = headroom
        self.lane = Lane(threads)
        self.hold_down = HoldDown()
        self._disabled: Collection[str] = ()
        self._routes = RouteStore()
        #: As things are; and as they would be if every flow were busy.
        self._present = FairShares(len(network.fabric.ports), self._routes)
        self._in_full_flow = FairShares(len(network.fabric.ports), self._routes)
        #: What the links' capacities were last worked out from.
        self._capacity_of: tuple[object, object] = None, None

    def set_disabled(self, jobs: Collection[str]) -> None:
        self._disabled = jobs
        self._table.rate_again(np.flatnonzero(self._table.flows.rated), RateChange.ACTIVITY)

    def links_changed(self) -> None:
        flows, aggregates = self._table.flows, self._table.aggregates
        rated = np.flatnonzero(flows.rated)
        hashed = rated[aggregates.path[flows.aggregate[rated], 0] == NO_LINK]
        self._table.rate_again(hashed, RateChange.ROUTE)

    def step(self, woken: IndexArray, now: float) -> None:
        table, flows, network = self._table, self._table.flows, self._network
        woken = woken[(flows.phase[woken] > 0) | flows.discovered[woken]]
        columns = flows.take(woken, ("job", "phase", "discovered")).values()
        if jobs := self.hold_down.update(
            zip(*(each.tolist() for each in columns), strict=True), now
        ):
            own = np.flatnonzero(table.jobs.marks(jobs)[flows.job_code])
            table.rate_again(own, RateChange.ACTIVITY)
        self.lane.go_on(now)
        if not self.lane.has_rested(now, _REST, _MOST_REST_SECONDS):
            return
        rows = np.flatnonzero(flows.rate_change)
        rows = rows[table.aggregates.state[flows.aggregate[rows]] > 0]
        sources = network.fabric.graph, network.unmanaged.rate_bps
        resized = any(new is not old for new, old in zip(sources, self._capacity_of, strict=True))
        if len(rows) or table.unrated or resized:
            self._capacity_of = sources
            self.lane.start(self._update(rows), now)

    def _update(self, rows: IndexArray) -> Work[None]:
        table, flows, aggregates = self._table, self._table.flows, self._table.aggregates
        gone = np.unique(np.concatenate([rows[:0], *table.unrated]))
        table.unrated = []
        is_rerouted = flows.rate_change[rows] == RateChange.ROUTE
        flows.rate_change[rows] = RateChange.NONE
        rerouted = rows[is_rerouted]
        own = flows.aggregate[rerouted].astype(np.int64)
        header, paths, splits = flows.header[rerouted], aggregates.path[own], table.splits(own)
        weight, demand_bps = flows.scaled_weight[rows], limit_bps(flows.demand_bps[rows])
        full = Demands(weight, demand_bps, flows.ack_ratio[rows], flows.job_code[rows])
        present = full._replace(
            weight=weight * ~flows.idle[rows],
            demand_bps=np.minimum(demand_bps, limit_bps(flows.app_limited_bps[rows])),
        )
        graph, size = self._network.fabric.graph, len(flows)
        capacity_bps = usable_bps(self._network, self._headroom)
        changed = [rows]

        def enter() -> None:
            for part in (self._routes, self._present, self._in_full_flow):
                part.make_room(size)
            self._present.remove(np.union1d(gone, rows) if len(gone) else rows)
            if len(gone) or len(rerouted):
                self._in_full_flow.remove(np.union1d(gone, rerouted))
                self._routes.replace(gone, Routes.of_splits([[]] * len(gone)))
                src, dst = header[:, SRC].copy(), header[:, DST].copy()
                self._routes.replace(rerouted, routes_of(graph, src, dst, paths, splits))
                self._in_full_flow.add(rerouted, Demands._make(each[is_rerouted] for each in full))
            self._present.add(rows, present)

        def settle(most: float = np.inf) -> bool:
            for shares in (self._present, self._in_full_flow):
                if (found := shares.settle(capacity_bps, most)) is None:
                    return False
                changed.append(found)
            return True

        hashed = np.count_nonzero(paths[:, 0] == NO_LINK)
        if paths.shape[1] * (len(rows) + len(gone) + _HASHED_COST * hashed) > MOST_IN_A_STEP:
            yield from self.lane.in_thread(enter)
        else:
            enter()
        if not settle(MOST_IN_A_STEP):
            yield from self.lane.in_thread(settle)
        marks = np.zeros(len(flows), np.bool_)
        marks[np.concatenate(changed)] = True
        self._take(np.flatnonzero(marks & flows.rated & (flows.rate_change != RateChange.ROUTE)))

    def _take(self, rows: IndexArray) -> None:
        flows, pacing = self._table.flows, self._present.pacing(rows)
        wanted = pacing.contends & ~pacing.left_to_nic
        rate_bps = np.where(wanted, np.maximum(pacing.rate_bps, MIN_PACING_BPS), pacing.rate_bps)
        paced = wanted & self._may_pace(rows, pacing, rate_bps)
        differs = np.abs(rate_bps - flows.rate_bps[rows]) > TOLERANCE / 2 * rate_bps
        flows.untold[rows[(paced != flows.paced[rows]) | (paced & differs)]] = True
        flows.rate_bps[rows[differs | ~paced]] = rate_bps[differs | ~paced]
        flows.paced[rows] = paced

    def _may_pace(self, rows: IndexArray, pacing: Pacing, rate_bps: FloatArray) -> BoolArray:
        flows, jobs = self._table.flows, self._table.jobs
        job = flows.job_code[rows]
        allowed = flows.can_pace[rows] & ~jobs.marks(self._disabled)[job]
        allowed &= ALL_JOBS not in self._disabled
        # A flow that limits itself is left unpaced, or it could never show that it wants more.
        allowed &= rate_bps < limit_bps(flows.app_limited_bps[rows])
        # An all-to-all that needs no pacing in full flow is not paced through its ragged ends.
        steady = (
            ~self._in_full_flow.pacing(rows).left_to_nic & ~jobs.marks(self.hold_down.until)[job]
        )
        return np.asarray(allowed & (pacing.between_jobs | steady))
