"""ISN-CC: each flow's rate on the wire, and whether its host should enforce it.

Rates are weighted max-min fair, and are kept up to date a region at a time. Each full link has a
level: the highest rate per weight among its flows. After a change, the flows on the links that it
touched share those links again, each held to the levels of its other links. A link outside that is
then too full, or no longer full, joins the region. When none is, every flow has a full link on
which no other gets more, which is what max-min fair means.

ACKs are set aside from the reverse links, and not counted as traffic: a full link would otherwise
hold back every flow whose few ACKs cross it.
"""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, IndexArray, IntArray, opposite
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes, RouteStore, widened

#: TCP takes seconds to recover from a cap near zero, so no flow is held below this.
MIN_PACING_BPS = 250e3
#: How far a full link's load may be from what it can carry, as a part of that.
TOLERANCE = 1e-3
#: A region that still grows after so many rounds becomes the whole fabric.
_LOCAL_ROUNDS = 4
_MAX_ROUNDS = 12


class Demands(NamedTuple):
    """By flow. One with no weight sends nothing."""

    weight: FloatArray
    demand_bps: FloatArray
    ack_ratio: FloatArray
    job: IntArray


class Pacing(NamedTuple):
    """By flow. Pacing a flow that contends with nobody only costs throughput."""

    rate_bps: FloatArray
    #: It shares a full link, and gets less than it would alone.
    contends: BoolArray
    #: It shares a full link with another job.
    between_jobs: BoolArray
    #: It contends, but its NIC's flows have equal parts, which the host's own queue gives them.
    left_to_nic: BoolArray


class FairShares:
    def __init__(self, links: int, routes: RouteStore) -> None:
        self._routes = routes
        self._demands = Demands(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0, np.int32))
        #: By flow. An uneven one contends, and has not an equal part of its NIC.
        self._rate_bps = np.zeros(0)
        self._contends = np.zeros(0, np.bool_)
        self._between_jobs = np.zeros(0, np.bool_)
        self._uneven = np.zeros(0, np.bool_)
        self._nic_link = np.zeros(0, np.int32)
        #: By link. The level of one that is not full is infinite.
        self._level = np.full(links, np.inf)
        self._used_bps = np.zeros(links)
        self._acks_bps = np.zeros(links)
        self._users = np.zeros(links)
        self._mixed = np.zeros(links, np.bool_)
        self._uneven_count = np.zeros(links)
        self._region = np.zeros(links, np.bool_)

    def make_room(self, flows: int) -> None:
        self._demands = Demands._make(widened(column, flows) for column in self._demands)
        for name in ("_rate_bps", "_contends", "_between_jobs", "_uneven", "_nic_link"):
            setattr(self, name, widened(getattr(self, name), flows))

    def remove(self, flows: IndexArray) -> None:
        """Take flows off their links. Their routes may then change."""
        routes = self._routes.take(flows)
        self._set_rates(flows, routes, np.zeros(len(flows)))
        self._set_uneven(flows, np.zeros(len(flows), np.bool_))
        self._contends[flows] = self._between_jobs[flows] = False
        self._region[routes.link] = True

    def add(self, flows: IndexArray, demands: Demands) -> None:
        for name in Demands._fields:
            getattr(self._demands, name)[flows] = getattr(demands, name)
        self._region[self._routes.take(flows).link] = True

    def settle(self, capacity_bps: FloatArray, most: float = np.inf) -> IndexArray | None:
        """Return the flows whose pacing may have changed.

        If they cross more than `most` links in all, return None. A later call goes on from there.
        """
        flows = np.zeros(0, np.int64)
        for round_ in range(_MAX_ROUNDS):
            usable = np.maximum(capacity_bps - opposite(self._acks_bps), capacity_bps / 2)
            spare = usable - self._used_bps
            margin = TOLERANCE * usable + 1
            unsettled = (spare < -margin) | ((spare > margin) & (self._level < np.inf))
            if not (unsettled.any() or (round_ == 0 and self._region.any())):
                break
            self._region |= unsettled | (round_ >= _LOCAL_ROUNDS)
            flows = self._routes.crossing(self._region)
            if self._routes.count_links(flows) > most:
                return None
            routes = self._routes.take(flows)
            self._share(flows, routes, usable)
        if not len(flows):
            self._level[self._region] = np.inf
            self._region[:] = False
            return flows
        was_even = self._uneven_count == 0
        self._judge(flows, routes, usable)
        flipped = (was_even != (self._uneven_count == 0)) & ~self._region
        self._region[:] = False
        return np.union1d(flows, self._routes.crossing(flipped)) if flipped.any() else flows

    def pacing(self, flows: IndexArray) -> Pacing:
        contends = self._contends[flows]
        left_to_nic = contends & (self._uneven_count[self._nic_link[flows]] == 0)
        return Pacing(self._rate_bps[flows], contends, self._between_jobs[flows], left_to_nic)

    def _share(self, flows: IndexArray, routes: Routes, usable: FloatArray) -> None:
        region = self._region
        weight = self._demands.weight[flows]
        outer_level = np.minimum.reduceat(
            np.where(region, np.inf, self._level)[routes.link], routes.start[:-1]
        )
        most_bps = np.minimum(
            self._demands.demand_bps[flows], np.maximum(weight, 1e-300) * outer_level
        )
        rate_bps = fair_rates(routes, np.where(region, usable, np.inf), weight, most_bps).rate_bps
        self._set_rates(flows, routes, rate_bps)
        level = np.zeros(len(region))
        flow_level = rate_bps / np.maximum(weight, 1e-300)
        np.maximum.at(level, routes.link, np.repeat(flow_level, np.diff(routes.start)))
        full = (self._used_bps >= usable * (1 - 1e-6)) & (level > 0)
        self._level[region] = np.where(full, level, np.inf)[region]

    def _set_rates(self, flows: IndexArray, routes: Routes, rate_bps: FloatArray) -> None:
        change = rate_bps - self._rate_bps[flows]
        links = len(self._region)
        self._rate_bps[flows] = rate_bps
        self._used_bps += routes.load(change, links)
        if (ack_ratio := self._demands.ack_ratio[flows]).any():
            self._acks_bps += routes.load(change * ack_ratio, links)

    def _judge(self, flows: IndexArray, routes: Routes, usable: FloatArray) -> None:
        """All flows on the region's links are among these, so its counts are taken afresh."""
        region, starts = self._region, routes.start[:-1]
        sending = self._demands.weight[flows] > 0
        flow_of = routes.flow
        busy = sending[flow_of]
        link, job = routes.link[busy], self._demands.job[flows][flow_of[busy]]
        some_job = np.zeros(len(region), np.int32)
        some_job[link] = job
        self._users[region] = np.bincount(link, minlength=len(region))[region]
        self._mixed[region] = False
        self._mixed[link[(some_job[link] != job) & region[link]]] = True

        contested = (self._users > 1) & (self._level < np.inf)
        rate_bps = self._rate_bps[flows]
        alone_bps = np.minimum.reduceat(usable[routes.link] / routes.share, starts)
        contends = np.logical_or.reduceat(contested[routes.link], starts)
        contends &= sending & (rate_bps < 0.99 * alone_bps)
        self._contends[flows] = contends
        self._between_jobs[flows] = np.logical_or.reduceat(
            (contested & self._mixed)[routes.link], starts
        )
        nic = self._nic_link[flows] = routes.link[starts]
        part = rate_bps * self._users[nic] / np.maximum(usable[nic], 1)
        self._set_uneven(flows, contends & (np.abs(part - 1) > 0.02))

    def _set_uneven(self, flows: IndexArray, uneven: BoolArray) -> None:
        change = uneven.astype(np.float64) - self._uneven[flows]
        self._uneven[flows] = uneven
        self._uneven_count += np.bincount(self._nic_link[flows], change, len(self._region))


def rates_afresh(routes: Routes, capacity_bps: FloatArray, demands: Demands) -> FloatArray:
    flows = np.arange(len(demands.weight))
    store = RouteStore()
    store.make_room(len(flows))
    store.replace(flows, routes)
    shares = FairShares(len(capacity_bps), store)
    shares.make_room(len(flows))
    shares.add(flows, demands)
    shares.settle(capacity_bps)
    return shares.pacing(flows).rate_bps
