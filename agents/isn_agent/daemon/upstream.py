"""The agent's stream to the controller: batched, renewed, and restarted with a full snapshot."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc, evidence_pb2, flow_pb2
from isn_agent.daemon.host_report import HostReporter
from isn_agent.linux.interfaces import local_addresses
from isn_agent.linux.nics import Nics
from isn_common.channels import cause_of, open_channel, split_addresses
from isn_common.tls import Credentials

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
#: Telemetry rides on the first request after this long, so as a rule it costs none of its own.
_TELEMETRY_SECONDS = 1.9
#: An agent with many flows gives it less often, down to this.
_TELEMETRY_FLOWS_PER_SECOND, _RAREST_TELEMETRY_SECONDS = 200, 4.9
#: In a report, or for each of many flows: few enough for the size that the controller keeps.
_BURSTS, _BURSTS_A_FLOW = 2048, 6
_REQUEST_BYTES = 15 << 20
_REQUEST_ENTRIES = 65_536
_MOST_NICS = 1024
_MUTE = "it does not answer"


class Upstream:
    """Holds this host's flows as they stand. Changes made during a write join the next batch."""

    def __init__(
        self,
        controllers: str,
        tls: Credentials | None,
        name: str,
        on_response: Callable[[agent_pb2.SessionResponse], None],
    ) -> None:
        self._addresses, self._tls = split_addresses(controllers), tls
        self._has_standby, self._shunned_until = len(self._addresses) > 1, dict[str, float]()
        self._name, self._on_response = name, on_response
        self._intents: dict[str, flow_pb2.Intent] = {}
        self._activity: dict[str, flow_pb2.Activity] = {}
        #: By flow: whether its intent must be sent, and not just its activity.
        self._unsent: dict[str, bool] = {}
        self._withdrawn: set[str] = set()
        self._probe_results: list[agent_pb2.ProbeResult] = []
        self._port_requests: list[agent_pb2.PortRequest] = []
        #: By address; and those that the controller has yet to hear.
        self._traffic_classes: dict[str, int] = {}
        self._unsent_classes: dict[str, int] = {}
        self._news = asyncio.Event()
        self._lease_seconds = 3.0
        self._closing = self._streaming = False
        self._connected = self._owes_last_telemetry = False
        #: Set once the first try to reach a controller has an outcome.
        self.tried = asyncio.Event()
        #: Each is called when a stream has ended.
        self.on_disconnect: list[Callable[[], None]] = []
        #: Each adds what it has measured.
        self.telemetry_sources: list[Callable[[evidence_pb2.Evidence], None]] = []
        #: Only the agent that serves a whole host has one.
        self.host_reporter: HostReporter | None = None
        self._nics, self._telemetry_at = Nics(), 0.0
        #: To the controller that was tried last.
        self.channel: Any = None

    def put(self, intent: flow_pb2.Intent) -> None:
        self._intents[intent.id] = intent
        self._note(intent.id, True)

    def set_activity(self, activity: flow_pb2.Activity) -> None:
        self._activity[activity.id] = activity
        self._note(activity.id, False)

    def withdraw(self, flow_id: str) -> None:
        self._intents.pop(flow_id, None)
        self._activity.pop(flow_id, None)
        if self._streaming:
            self._withdrawn.add(flow_id)
        self._note(flow_id, True)

    def report_probe(self, result: agent_pb2.ProbeResult) -> None:
        if self._streaming:
            self._probe_results.append(result)
            self._news.set()

    def set_traffic_class(self, address: str, traffic_class: int) -> None:
        """It goes with the next request."""
        is_new = self._traffic_classes.get(address, 0) != traffic_class
        if is_new and (address in self._traffic_classes or len(self._traffic_classes) < _MOST_NICS):
            self._traffic_classes[address] = self._unsent_classes[address] = traffic_class

    def request_ports(self, request: agent_pb2.PortRequest) -> bool:
        """Tell whether there is a controller to ask."""
        if not (self._streaming and self._connected):
            return False
        self._port_requests.append(request)
        self._news.set()
        return True

    def close(self, last_telemetry: bool = False) -> None:
        """Withdraw everything, after which `run` returns."""
        self._owes_last_telemetry = last_telemetry
        for flow_id in list(self._intents):
            self.withdraw(flow_id)
        self._closing = True
        self._news.set()

    async def run(self) -> None:
        """Try the controllers in turn, and stay with the one that answers, which is the leader."""
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self._nics.run()).cancel)
            channels, warned = {}, False
            for address in self._addresses:
                channel = open_channel(grpc.aio, address, self._tls, self._has_standby)
                await stack.enter_async_context(channel)
                channels[address] = channel
            while not self._closing:
                if (causes := await self._try_each(channels)) and not warned:
                    log.warning("no controller at %s; flows run on ECMP", " or ".join(causes))
                warned = bool(causes)
                self.tried.set()
                await asyncio.sleep(0 if self._closing else _RETRY_SECONDS)

    async def _try_each(self, channels: dict[str, Any]) -> list[str]:
        """Return why none would serve; or nothing, once one has served and stopped."""
        causes, clock = [], asyncio.get_running_loop().time
        for address, self.channel in channels.items():
            self._connected, cause = False, _MUTE
            if clock() >= self._shunned_until.get(address, 0):
                cause = await self._session(address)
                if cause is _MUTE and self._has_standby:  # waiting on it again would miss the next
                    self._shunned_until[address] = clock() + self._lease_seconds
            if self._connected or self._closing:
                return []
            causes.append(f"{address} ({cause})")
        return causes

    def _note(self, flow_id: str, intent_changed: bool) -> None:
        if self._streaming:  # otherwise the next snapshot will tell
            self._unsent[flow_id] = intent_changed or self._unsent.get(flow_id, False)
            self._news.set()

    async def _session(self, address: str) -> str:
        """Hold one stream, and return why it ended."""
        leases = 1 if self._has_standby else 2
        call = agent_pb2_grpc.AgentServiceStub(self.channel).Session()
        writer = asyncio.create_task(self._write(call))
        try:
            while True:
                response = await asyncio.wait_for(call.read(), leases * self._lease_seconds)
                if response is grpc.aio.EOF:
                    return "it ended the stream"
                if not self._connected:
                    log.info("connected to the controller at %s", address)
                if response.lease_seconds < self._lease_seconds:
                    self._news.set()
                self._connected, self._lease_seconds = True, response.lease_seconds
                if response.locations:
                    self._nics.follow(location.ip for location in response.locations)
                self._on_response(response)
                self.tried.set()
        except grpc.aio.AioRpcError as error:
            return cause_of(error)
        except asyncio.TimeoutError:
            return _MUTE
        finally:
            self._streaming = False
            self._port_requests.clear()
            for notify in self.on_disconnect:
                notify()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)
            call.cancel()

    async def _write(self, call: Any) -> None:
        async for request in self._requests():
            await call.write(request)
        await call.done_writing()

    def _fill(self, request: agent_pb2.SessionRequest) -> None:
        request.probe_results.extend(self._probe_results)
        request.port_requests.extend(self._port_requests)
        self._port_requests.clear()
        request.traffic_classes.update(self._unsent_classes)
        self._unsent_classes.clear()
        size, self._probe_results = request.ByteSize(), []
        for flow_id in list(self._unsent)[:_REQUEST_ENTRIES]:
            intent_changed = self._unsent.pop(flow_id)
            if flow_id in self._withdrawn:
                self._withdrawn.remove(flow_id)
                request.withdrawn.append(flow_id)
            if intent_changed and flow_id in self._intents:
                request.intents.append(self._intents[flow_id])
                size += request.intents[-1].ByteSize()
            if flow_id in self._activity:
                request.activity.append(self._activity[flow_id])
            size += 2 * len(flow_id.encode()) + 24
            if size > _REQUEST_BYTES:
                return

    def _add_telemetry(self, request: agent_pb2.SessionRequest, now: float) -> None:
        if self._unsent or (now < self._telemetry_at and not self._owes_last_telemetry):
            return
        pause = max(_TELEMETRY_SECONDS, len(self._intents) / _TELEMETRY_FLOWS_PER_SECOND)
        self._telemetry_at = now + min(pause, _RAREST_TELEMETRY_SECONDS)
        request.evidence.SetInParent()
        request.evidence.last = self._owes_last_telemetry
        self._owes_last_telemetry = False
        request.evidence.nics.extend(self._nics.latest)
        for add_telemetry in self.telemetry_sources:
            add_telemetry(request.evidence)
        kept = max(_BURSTS_A_FLOW, _BURSTS // max(len(request.evidence.flows), 1))
        for usage in request.evidence.flows:
            del usage.spells[:-kept]
        if request.ByteSize() > _REQUEST_BYTES or len(request.evidence.flows) > _REQUEST_ENTRIES:
            request.ClearField("evidence")

    async def _requests(self) -> AsyncIterator[agent_pb2.SessionRequest]:
        """Yield a snapshot, then each batch of changes, and a renewal when there are none."""
        loop = asyncio.get_running_loop()
        self._unsent, self._withdrawn = dict.fromkeys(self._intents, True), set()
        self._unsent_classes = dict(self._traffic_classes)
        self._streaming = True
        request = agent_pb2.SessionRequest(agent=self._name, snapshot=True, sequence=1)
        with suppress(OSError):  # without them it is sent no probes
            request.addresses.extend(local_addresses())
        if self.host_reporter:
            request.host.CopyFrom(self.host_reporter.report())
        owes_time = bool(self.host_reporter)
        while True:
            self._fill(request)
            self._add_telemetry(request, loop.time())
            self._news.clear()
            yield request
            waiting = self._unsent or self._probe_results or self._port_requests
            if not waiting and not self._owes_last_telemetry:
                if self._closing:
                    return
                pause = min(self._lease_seconds / 3, _TELEMETRY_SECONDS)
                renewal = loop.call_later(pause, self._news.set)
                await self._news.wait()
                renewal.cancel()
            request = agent_pb2.SessionRequest(sequence=request.sequence + 1)
            if owes_time and self._connected:  # the first request may have waited long to be read
                request.host.unix_seconds = time.time()
                owes_time = False
