"""Reporting and pacing the connections of programs that know nothing of ISN."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from isn.v1 import agent_pb2, evidence_pb2, flow_pb2
from isn_agent.daemon.scope import Owner, Scope, owners
from isn_agent.daemon.upstream import Upstream
from isn_agent.flows.activity import BUSY_TICK_SECONDS, IDLE_TICK_SECONDS, Activity, Watch
from isn_agent.flows.usage import Meter
from isn_agent.linux.egress import CURE, Ends, RouteChanges, Routes, Selectors
from isn_agent.linux.processes import borrowed
from isn_agent.settings import Enforce
from isn_agent.tcp import connections
from isn_agent.tcp.connections import MSS, SENT, UID, Reading
from isn_agent.tcp.discovery import BulkFilter, NicShare, NicShares
from isn_agent.tcp.pacer import Pacer
from isn_common.framing import Framing

log = logging.getLogger(__name__)

PREFIX = "seen"
MAX_FLOWS = 16_384
#: How long an idle flow is kept, and how long a connection that is not ours is passed over.
_FORGET_SECONDS, _RECHECK_SECONDS = 60.0, 10.0
#: Looks grow rarer once the agent has used more than this part of a core, beyond a short burst.
_CPU_SHARE, _CPU_BURST_SECONDS = 0.02, 0.05
_MAX_TICK_SECONDS = 0.75
_ROUTES_SECONDS = 1.0


class Options(NamedTuple):
    scope: Scope
    pacer: Pacer
    enforce: Enforce
    job: str | None = None


@dataclass(eq=False, slots=True)
class _Flow:
    id: str
    ends: Ends
    selectors: Selectors
    owner: Owner
    framing: Framing
    may_pace: bool
    watch: Watch
    meter: Meter
    share: NicShare
    busy_at: float
    #: The NIC share and the right to pace, and the activity, as the controller has them.
    described: tuple[float, bool] | None = None
    reported: Activity = field(default_factory=Activity)
    payload_bps: float | None = None


class Sidecar:
    def __init__(
        self,
        upstream: Upstream,
        options: Options,
        announced: Callable[[], Container[tuple[int, int]]],
        weight: float | None,
        overhead: int,
    ) -> None:
        """`announced` gives the port pairs that ranks speak for themselves."""
        self._upstream, self._options, self._announced = upstream, options, announced
        self._weight, self._overhead = weight, overhead
        self._flows: dict[int, _Flow] = {}
        self._inode_of: dict[str, int] = {}
        #: By inode: until when a bulk connection is left alone.
        self._ignored: dict[int, float] = {}
        self._filter, self._shares = BulkFilter(), NicShares()
        self._readings: dict[int, Reading] = {}
        self._lease_end = 0.0
        self._route_changes = RouteChanges()
        self._check_routes_at = 0.0
        self._warned_of_detour = False
        upstream.telemetry_sources.append(self._add_telemetry)

    async def run(self) -> None:
        credit, cpu, then = _CPU_BURST_SECONDS, time.process_time(), time.monotonic()
        try:
            table = connections.Connections()
            while True:
                now = time.monotonic()
                busy = self._look(table.read(), now)
                used, cpu = time.process_time() - cpu, time.process_time()
                credit = min(credit + (now - then) * _CPU_SHARE - used, _CPU_BURST_SECONDS)
                credit, then = max(credit, -_MAX_TICK_SECONDS * _CPU_SHARE), now
                usual = BUSY_TICK_SECONDS if busy else IDLE_TICK_SECONDS
                await asyncio.sleep(max(usual, -credit / _CPU_SHARE))
        except OSError as error:
            log.warning(
                "cannot read the kernel's socket statistics, so finding no flows: %s", error
            )
        finally:
            self._route_changes.close()
            self._options.pacer.apply({}, self._readings, time.monotonic())

    def take(self, response: agent_pb2.SessionResponse) -> None:
        now = time.monotonic()
        self._lease_end = now + response.lease_seconds
        for assignment in response.assignments:
            if flow := self._flows.get(self._inode_of.get(assignment.id, 0)):
                wire_bps = sum(stripe.rate_bps for stripe in assignment.stripes)
                flow.payload_bps = wire_bps * flow.framing.payload_share * assignment.paced or None
        for rejection in response.rejections:  # as a rule, an end is outside the fabric
            if inode := self._inode_of.get(rejection.id):
                log.info("leaving %s alone: %s", rejection.id, rejection.reason)
                self._drop(inode)
                self._ignored[inode] = now + _FORGET_SECONDS
        if response.assignments:
            if announced := self._announced():
                for inode in [i for i, flow in self._flows.items() if flow.ends[2:] in announced]:
                    self._drop(inode)
            self._pace(now)

    def _look(self, readings: dict[int, Reading], now: float) -> bool:
        """Take in one reading of all connections, and tell whether any of ours is busy."""
        self._readings = readings
        announced, busy = self._announced(), False
        self._follow_routes(now)
        self._admit(readings, announced, now)
        for inode, flow in list(self._flows.items()):
            reading = readings.get(inode)
            if not reading or flow.ends[2:] in announced or now - flow.busy_at > _FORGET_SECONDS:
                self._drop(inode)
                continue
            flow.share.sent_bytes = reading[SENT]
            idle = flow.watch.observe(now, progress := connections.progress(reading)).idle
            flow.meter.observe(now, progress, idle)
            if not idle:
                flow.busy_at, busy = now, True
        self._shares.update((flow.share for flow in self._flows.values()), now)
        for flow in self._flows.values():
            self._report(flow)
        self._pace(now)
        return busy

    def _admit(
        self, readings: dict[int, Reading], announced: Container[tuple[int, int]], now: float
    ) -> None:
        self._ignored = {inode: until for inode, until in self._ignored.items() if until > now}
        new = {}
        for inode in self._filter.bulk(readings, now):
            if inode not in self._flows and inode not in self._ignored:
                self._ignored[inode] = now + _RECHECK_SECONDS
                ends = connections.ends(readings[inode])
                if ends and ends.src != ends.dst and ends[2:] not in announced:
                    new[inode] = ends
        if not new or len(self._flows) >= MAX_FLOWS:
            return
        options = self._options
        ours = owners(options.scope, {inode: readings[inode][UID] for inode in new})
        routes = Routes()
        selectors = {inode: _selectors(readings[inode], owner) for inode, owner in ours.items()}
        ours = {i: ours[i] for i in ours if self._uses_its_nic(routes, new[i], selectors[i])}
        senders = Counter(flow.ends.src for flow in self._flows.values() if not flow.reported.idle)
        senders.update(new[inode].src for inode in ours)
        for inode, owner in ours.items():
            ends, reading = new[inode], readings[inode]
            flow_id = f"{PREFIX}/{ends.src}:{ends.src_port}-{ends.dst}:{ends.dst_port}"
            if flow_id in self._inode_of:
                self._drop(self._inode_of[flow_id])
            self._inode_of[flow_id] = inode
            self._flows[inode] = _Flow(
                flow_id,
                ends,
                selectors[inode],
                owner,
                Framing(reading[MSS], self._overhead),
                options.enforce.rates and options.pacer.may_pace(owner.holder),
                Watch(now),
                Meter(now, connections.progress(reading)),
                NicShare(ends.src, reading[SENT], 1 / senders[ends.src]),
                now,
            )
            del self._ignored[inode]

    def _follow_routes(self, now: float) -> None:
        """Give up the flows that a change of routes has moved to another NIC."""
        if now < self._check_routes_at:
            return
        self._check_routes_at = now + _ROUTES_SECONDS
        if self._route_changes.happened():
            routes = Routes()
            for inode, flow in list(self._flows.items()):
                if not self._uses_its_nic(routes, flow.ends, flow.selectors):
                    self._drop(inode)

    def _uses_its_nic(self, routes: Routes, ends: Ends, selectors: Selectors) -> bool:
        if not (cause := routes.detour(ends, selectors)):
            return True
        # Traffic within the host was never for the fabric, so it deserves no warning.
        level = logging.INFO
        if not self._warned_of_detour and not routes.is_local(ends.dst):
            self._warned_of_detour = True
            level = logging.WARNING
        log.log(level, "leaving the connection to %s alone: %s; %s", ends.dst, cause, CURE)
        return False

    def _report(self, flow: _Flow) -> None:
        options, activity = self._options, flow.watch.activity
        if (facts := (flow.share.value, flow.may_pace and options.pacer.guarded)) != flow.described:
            flow.described = facts
            intent = flow_pb2.Intent(
                id=flow.id,
                job=options.job or flow.owner.job,
                **flow.ends._asdict(),
                weight=self._weight,
                ack_ratio=flow.framing.ack_ratio,
                can_pin=options.enforce.paths,
                nic_share=facts[0],
                can_pace=facts[1],
                discovered=True,
            )
            self._upstream.put(intent)
        if activity != flow.reported:
            if activity.idle:
                flow.payload_bps = None  # so that it wakes unpaced
            flow.reported = activity
            wire_bps = activity.app_limited_bps / flow.framing.payload_share
            message = flow_pb2.Activity(id=flow.id, idle=activity.idle, app_limited_bps=wire_bps)
            self._upstream.set_activity(message)

    def _add_telemetry(self, telemetry: evidence_pb2.Evidence) -> None:
        for flow in self._flows.values():
            telemetry.flows.add(id=flow.id, **flow.meter.totals())

    def _pace(self, now: float) -> None:
        wanted = {
            flow.owner.holder: flow.payload_bps
            for flow in (self._flows.values() if now < self._lease_end else ())
            if flow.payload_bps and flow.owner.holder and not flow.reported.idle
        }
        self._options.pacer.apply(wanted, self._readings, now)

    def _drop(self, inode: int) -> None:
        flow = self._flows.pop(inode)
        del self._inode_of[flow.id]
        self._upstream.withdraw(flow.id)


def _selectors(reading: Reading, owner: Owner) -> Selectors:
    """The kernel's table shows ordinary users no mark, so ask the socket itself if possible."""
    if owner.holder:
        with suppress(OSError), borrowed(owner.holder) as sock:
            return Selectors.of(sock)
    return Selectors(reading[UID], connections.bound_device(reading))
