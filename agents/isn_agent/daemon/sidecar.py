"""Reporting and pacing the connections of programs that know nothing of ISN.

One `sock_diag` dump gives the counters of all connections, with no privileges. /proc is searched
only when a connection turns bulk, and a socket is copied with `pidfd_getfd` only for as long as it
takes to set its cap.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Container
from typing import NamedTuple

from isn.v1 import agent_pb2, evidence_pb2, flow_pb2
from isn_agent.daemon.convert import read_assignment, write_activity
from isn_agent.daemon.scope import Scope, owners
from isn_agent.daemon.upstream import Upstream
from isn_agent.flows.activity import BUSY_TICK_SECONDS, IDLE_TICK_SECONDS
from isn_agent.linux.egress import CURE, RouteChanges, Routes
from isn_agent.settings import Enforce
from isn_agent.tcp import connections
from isn_agent.tcp.connections import SENT, UID, Reading
from isn_agent.tcp.discovered import DiscoveredFlow
from isn_agent.tcp.discovery import BulkFilter, NicShares, rounded
from isn_agent.tcp.pacer import Pacer
from isn_common.rate_limit import RateLimit

log = logging.getLogger(__name__)

MAX_FLOWS = 16_384
#: How long an idle flow is kept, and how long a connection that is not ours is passed over.
_FORGET_SECONDS, _RECHECK_SECONDS = 60.0, 10.0
#: Looks grow rarer once the agent has used more than 2% of a core, beyond a short burst.
_CPU_MICROSECONDS_PER_SECOND = 20_000
_CPU_BURST_MICROSECONDS = 50_000
_MAX_TICK_SECONDS = 0.75


class Options(NamedTuple):
    scope: Scope
    pacer: Pacer
    enforce: Enforce
    job: str | None = None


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
        self._upstream = upstream
        self._options = options
        self._announced = announced
        self._weight = weight
        self._overhead = overhead
        self._flows: dict[int, DiscoveredFlow] = {}
        self._inode_of: dict[str, int] = {}
        #: By inode: until when a bulk connection is left alone.
        self._ignored: dict[int, float] = {}
        self._filter = BulkFilter()
        self._shares = NicShares()
        self._readings: dict[int, Reading] = {}
        self._lease_end = 0.0
        self._route_changes = RouteChanges()
        self._route_checks = RateLimit(per_second=1, burst=1)
        self._warned_of_detour = False
        upstream.telemetry_sources.append(self._add_telemetry)

    async def run(self) -> None:
        budget = RateLimit(_CPU_MICROSECONDS_PER_SECOND, _CPU_BURST_MICROSECONDS)
        cpu = time.process_time()
        try:
            while True:
                now = time.monotonic()
                busy = self._look(connections.read(), now)
                used = time.process_time() - cpu
                cpu = time.process_time()
                # No look is charged more than the longest tick earns, so no debt builds up.
                budget.spend(min(used * 1e6, _MAX_TICK_SECONDS * _CPU_MICROSECONDS_PER_SECOND))
                usual = BUSY_TICK_SECONDS if busy else IDLE_TICK_SECONDS
                await asyncio.sleep(max(usual, budget.delay(now)))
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
                flow.take(read_assignment(assignment.id, assignment, flow.framing))
        for rejection in response.rejections:  # as a rule, an end is outside the fabric
            if inode := self._inode_of.get(rejection.id):
                log.info("leaving %s alone: %s", rejection.id, rejection.reason)
                self._drop(inode)
                self._ignored[inode] = now + _FORGET_SECONDS
        if response.assignments:
            self._drop_announced()
            self._pace(now)

    def _look(self, readings: dict[int, Reading], now: float) -> bool:
        """Take in one reading of all connections, and tell whether any of ours is busy."""
        self._readings = readings
        self._drop_announced()
        self._follow_routes(now)
        self._admit(readings, now)
        busy = False
        for inode, flow in list(self._flows.items()):
            if inode not in readings or now - flow.busy_at > _FORGET_SECONDS:
                self._drop(inode)
                continue
            flow.reading = readings[inode]
            flow.share.sent_bytes = flow.reading[SENT]
            if not flow.sample(now).idle:
                flow.busy_at = now
                busy = True
        self._shares.update((flow.share for flow in self._flows.values()), now)
        for flow in self._flows.values():
            self._report(flow)
        self._pace(now)
        return busy

    def _admit(self, readings: dict[int, Reading], now: float) -> None:
        self._ignored = {inode: until for inode, until in self._ignored.items() if until > now}
        new = {}
        for inode in self._filter.bulk(readings, now):
            if inode not in self._flows and inode not in self._ignored:
                self._ignored[inode] = now + _RECHECK_SECONDS
                ends = connections.ends(readings[inode])
                if ends and ends.src != ends.dst and ends[2:] not in self._announced():
                    new[inode] = ends
        if not new or len(self._flows) >= MAX_FLOWS:
            return
        options = self._options
        routes = Routes()
        admitted = []
        for inode, owner in owners(options.scope, {i: readings[i][UID] for i in new}).items():
            flow = DiscoveredFlow(new[inode], readings[inode], owner.holder, self._overhead, now)
            if not self._uses_its_nic(routes, flow):
                continue
            flow.may_pace = options.enforce.rates and options.pacer.may_pace(owner.holder)
            flow.describe({"job": options.job or owner.job, "can_pin": options.enforce.paths})
            if replaced := self._inode_of.get(flow.intent["id"]):
                self._drop(replaced)
            self._inode_of[flow.intent["id"]] = inode
            self._flows[inode] = flow
            del self._ignored[inode]
            admitted.append(flow)
        senders = Counter(flow.ends.src for flow in self._flows.values() if not flow.activity.idle)
        for flow in admitted:
            flow.share.value = rounded(1 / senders[flow.ends.src])

    def _drop_announced(self) -> None:
        if announced := self._announced():
            for inode in [i for i, flow in self._flows.items() if flow.ends[2:] in announced]:
                self._drop(inode)

    def _follow_routes(self, now: float) -> None:
        """Give up the flows that a change of routes has moved to another NIC."""
        if self._route_checks.take(now) and self._route_changes.happened():
            routes = Routes()
            for inode, flow in list(self._flows.items()):
                if not self._uses_its_nic(routes, flow):
                    self._drop(inode)

    def _uses_its_nic(self, routes: Routes, flow: DiscoveredFlow) -> bool:
        if not (cause := routes.detour(flow.ends, flow.selectors)):
            return True
        # Traffic within the host was never for the fabric, so it deserves no warning.
        level = logging.INFO
        if not self._warned_of_detour and not routes.is_local(flow.ends.dst):
            self._warned_of_detour = True
            level = logging.WARNING
        log.log(level, "leaving the connection to %s alone: %s; %s", flow.ends.dst, cause, CURE)
        return False

    def _report(self, flow: DiscoveredFlow) -> None:
        can_pace = flow.may_pace and self._options.pacer.guarded
        flow.describe({"nic_share": flow.share.value, "can_pace": can_pace})
        if not flow.has_news:
            return
        if flow.reported is None:
            self._upstream.put(flow_pb2.Intent(weight=self._weight, **flow.intent))
        flow.reported = flow.activity
        activity = write_activity(flow.intent["id"], flow.activity._asdict(), flow.framing)
        self._upstream.set_activity(activity)

    def _add_telemetry(self, telemetry: evidence_pb2.Evidence) -> None:
        for flow in self._flows.values():
            telemetry.flows.add(id=flow.intent["id"], **flow.meter.totals())

    def _pace(self, now: float) -> None:
        wanted = {}
        for flow in self._flows.values():
            flow.pace(leased=now < self._lease_end)
            if flow.cap_bps and flow.holder:
                wanted[flow.holder] = flow.cap_bps
        self._options.pacer.apply(wanted, self._readings, now)

    def _drop(self, inode: int) -> None:
        flow_id = self._flows.pop(inode).intent["id"]
        del self._inode_of[flow_id]
        self._upstream.withdraw(flow_id)
