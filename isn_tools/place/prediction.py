"""A job's step time on some hosts, from the allocator's paths and rates.

Running jobs are taken to be sending all the while. Only those of their flows that leave or enter a
leaf or pod with the new job's are planned beside it, which keeps a prediction cheap.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.allocator.paths import plan_paths
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_tools.place.jobs import Flows, Running, flows_of, joined, offered_bps
from isn_tools.place.layouts import LayoutJob
from isn_tools.place.pool import Pool
from isn_tools.profile.profile import Part, Pattern, Profile

#: Between that of 1,500-byte frames, 0.94, and that of jumbo ones.
PAYLOAD_SHARE = 0.96
#: Beside the daemon's, which can take a second over one crowded plan.
_PLANNING_EFFORT = 0.01
#: The part of its step that a job of which nothing is known spends communicating.
USUAL_SHARE = 0.3
#: Uplinks that others may come to use are a risk to the job too, however much room they have now.
_EXPOSURE = 0.1


class Prediction(NamedTuple):
    compute_seconds: float
    network_seconds: float
    #: The mean over flows, which falls when any of them gains, and so guides a search.
    mean_network_seconds: float
    #: The link that holds the slowest flow back, unless that is a host's own; else -1.
    bottleneck: int
    #: By running job: how much longer its communication takes, as a fraction.
    slowed: dict[str, float]
    #: What running and later jobs lose, summed, each as a fraction of its own step.
    harm: float

    @property
    def step_seconds(self) -> float:
        return self.compute_seconds + self.network_seconds

    @property
    def burden(self) -> float:
        """Taking 10% from others counts as much as losing 10% itself."""
        return self.step_seconds * (1 + self.harm)


class Model:
    def __init__(self, pool: Pool, job: Profile | LayoutJob, running: Sequence[Running]) -> None:
        self.pool = pool
        self.profile = profile = job.profile if isinstance(job, LayoutJob) else job
        self._turns = job.turns if isinstance(job, LayoutJob) else self._turns_of_profile
        self._running = running
        #: The work of all predictions so far, in flows planned or their like.
        self.effort = 0
        known = pool.speed[pool.speed > 0]
        speed = np.where(pool.speed > 0, pool.speed, known.min() if len(known) else 1)
        reference = profile.speed if profile.speed and len(known) else speed.max()
        #: By host. One of unknown speed counts as the slowest.
        self.compute_seconds: FloatArray = profile.compute_seconds * reference / speed
        others = joined([job.flows for job in running])
        owner = np.repeat(np.arange(len(running)), [len(job.flows.src) for job in running])
        offered = offered_bps(pool, others)
        away = (pool.leaf[others.src] != pool.leaf[others.dst]) & (offered > 0)
        self._others = others.where(away)
        self._owner, self._offered_bps = owner[away], offered[away]
        #: By tier below the top, and NIC: a label for the leaf or pod that it is in.
        self._sides = pool.fabric.graph.pod[1:-1, np.maximum(pool.leaf, 0)]
        self._other_ends = self._sides[:, self._others.src], self._sides[:, self._others.dst]
        #: By host.
        self.busy = np.zeros(len(pool.names), np.bool_)
        self.busy[[host for job in running for host in job.hosts]] = True
        graph = pool.fabric.graph
        lower = graph.tail[graph.uplinks]
        #: By tier below the top, and label: the rate of the links out.
        self._room_bps = [
            np.bincount(
                pod[lower],
                graph.capacity_bps[graph.uplinks] * (graph.tier[lower] == tier),
                len(pod),
            )
            for tier, pod in enumerate(graph.pod[1:-1], 1)
        ]

    def bytes_of(self, part: Part, hosts: int) -> float:
        if part.pattern in (Pattern.RING, Pattern.ALL_TO_ALL) and (then := self.profile.hosts) > 1:
            return part.bytes_per_step * (1 - 1 / hosts) / (1 - 1 / then)
        return part.bytes_per_step

    def least_network_seconds(self, hosts: int, host_bps: float) -> float:
        """Return the time on one ideal switch."""
        turns = {Pattern.INCAST: hosts - 1, Pattern.PIPELINE: 0.5 if hosts == 2 else 1}
        sent = sum(self.bytes_of(p, hosts) * turns.get(p.pattern, 1) for p in self.profile.parts)
        return sent * 8 / PAYLOAD_SHARE / host_bps if hosts > 1 else 0.0

    def crowding(self) -> FloatArray:
        """Return, by level and host, how full its ways out would be with one more NIC sending."""
        pool, levels = self.pool, np.zeros(self.pool.group.shape)
        for level, (side, src, dst) in enumerate(zip(self._sides, *self._other_ends, strict=True)):
            size = len(room := self._room_bps[level])
            load = np.maximum(
                *(np.bincount(end, self._offered_bps * (src != dst), size) for end in (src, dst))
            )
            by_nic = (load[side] + pool.nic_bps) / np.maximum(room[side], 1)
            levels[level] = by_nic[pool.nics].max(axis=1)
        return levels

    def predict(self, hosts: Sequence[int]) -> Prediction:
        total = mean = longest = harm = 0.0
        bottleneck, slowed = -1, dict[str, float]()
        for flows, sent_bytes in self._turns(hosts) if len(hosts) > 1 else ():
            rate_bps, limit, lost = self._rates(flows, slowed)
            if not rate_bps.all():
                return Prediction(0.0, math.inf, math.inf, -1, {}, 0.0)
            harm = max(harm, USUAL_SHARE * (lost + self._risk(hosts, flows, rate_bps)))
            seconds = sent_bytes * flows.part * 8 / PAYLOAD_SHARE / rate_bps
            total, mean = total + seconds.max(), mean + seconds.mean()
            link = int(limit[seconds.argmax()])
            if self.pool.fabric.graph.cut[link] >= 0 and seconds.max() > longest:
                bottleneck, longest = link, seconds.max()
        compute = float(self.compute_seconds[list(hosts)].max())
        return Prediction(compute, float(total), float(mean), bottleneck, slowed, harm)

    def _turns_of_profile(self, hosts: Sequence[int]) -> Iterator[tuple[Flows, float]]:
        for part in self.profile.parts:
            yield flows_of(self.pool, hosts, part.pattern), self.bytes_of(part, len(hosts))

    def _risk(self, hosts: Sequence[int], flows: Flows, rate_bps: FloatArray) -> float:
        """Return what later jobs stand to lose where this one shares a leaf's or pod's uplinks.

        That is the time that one more connection would lose there, times the part of the hosts that
        may come to have it. Without this an all-to-all would take a host from every leaf.
        """
        pool, risk = self.pool, 0.0
        others_bps = pool.nic_bps * ~np.isin(pool.host_of, hosts)
        for side, room in zip(self._sides, self._room_bps, strict=True):
            src, dst = side[flows.src], side[flows.dst]
            used_bps, connections = (
                np.maximum(
                    *(np.bincount(at, amount * (src != dst), len(room)) for at in (src, dst))
                )
                for amount in (rate_bps, flows.weight)
            )
            at = np.flatnonzero(connections)
            links = np.maximum(room[at] / pool.nic_bps.max(), 1)
            gets = np.maximum(1 - used_bps[at] / room[at], 1 / (connections[at] // links + 1))
            open_ = np.bincount(side, others_bps)[at] / np.bincount(side, pool.nic_bps)[at]
            risk += float((1 / gets - 1 + _EXPOSURE) @ open_)
        return risk

    def _rates(
        self, flows: Flows, slowed: dict[str, float]
    ) -> tuple[FloatArray, np.ndarray, float]:
        """Return the flows' rates, the links that limit them, and running jobs' added time."""
        near = np.zeros(len(self._owner), np.bool_)
        for side, src, dst in zip(self._sides, *self._other_ends, strict=True):
            own = side[flows.src], side[flows.dst]
            leaving = own[0] != own[1]
            shared = (
                np.isin(end, ours[leaving]) for end, ours in zip((src, dst), own, strict=True)
            )
            near |= (src != dst) & np.logical_or(*shared)
        others, count = self._others.where(near), len(flows.src)
        demand_bps = self._offered_bps[near]
        offered = np.append(offered_bps(self.pool, flows), demand_bps)
        limits = np.append(np.full(count, np.inf), demand_bps)
        rate_bps, limit = self._solve(joined([flows, others]), offered, limits)
        lost = 0.0
        if (rate_bps[count:] < 0.999 * demand_bps).any():
            after, before = (
                self._slowest(near, rates)
                for rates in (rate_bps[count:], self._solve(others, demand_bps, demand_bps)[0])
            )
            for job in np.flatnonzero(before > 1.005 * after).tolist():
                name = self._running[job].name
                slowed[name] = max(slowed.get(name, 0), float(before[job] / after[job] - 1))
                lost += float(1 / after[job] - 1 / before[job])
        return rate_bps[:count], limit[:count], lost

    def _slowest(self, near: np.ndarray, rate_bps: FloatArray) -> FloatArray:
        """Return, by running job, the least part of its offer that any of these flows gets."""
        least = np.ones(len(self._running))
        np.minimum.at(
            least, self._owner[near], np.maximum(rate_bps / self._offered_bps[near], 1e-9)
        )
        return least

    def _solve(
        self, flows: Flows, offered: FloatArray, demand_bps: FloatArray
    ) -> tuple[FloatArray, np.ndarray]:
        graph = self.pool.fabric.graph
        load = (offered / offered.max()).round(6).clip(1e-6)
        paths, _, _, work = plan_paths(graph, flows.src, flows.dst, load, effort=_PLANNING_EFFORT)
        self.effort += 500 + len(offered) + len(graph.head) // 16 + work // 50
        return fair_rates(Routes.of_paths(paths), graph.capacity_bps, flows.weight, demand_bps)
