"""AgentService: one stream an agent.

What waits to go down a stream is the latest assignment of each flow, not a queue of messages. An
agent that reads slowly gets them late, and costs neither memory nor anyone else's time.
"""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc
from isn.v1.cabling_pb2 import HostReport
from isn.v1.evidence_pb2 import QueuePairSample
from isn_controller.api.access import REQUESTS_PER_SECOND, Caller, Gate, LimitError, rate_limit
from isn_controller.api.convert import (
    clock_ahead,
    read_host_report,
    read_port_request,
    read_request,
    write_assignment,
    write_offer,
    write_probe,
)
from isn_controller.controller import Changes, Controller
from isn_controller.defaults import MAX_FLOWS_PER_AGENT
from isn_controller.errors import InputError, check_name
from isn_controller.flows.agents import Report
from isn_controller.flows.births import GROUP
from isn_controller.flows.intents import Assignment
from isn_controller.flows.offers import MOST_PER_AGENT, Offer
from isn_controller.state.admin import DeniedError
from isn_controller.state.leadership import Leadership
from isn_controller.steering.probes import PORT_TAKEN, Probe

log = logging.getLogger(__name__)

MAX_AGENTS = 65_536
MAX_AGENTS_PER_HOST = 256
_ENTRIES_PER_RESPONSE = 1024
#: Telemetry is kept as it came, so its size is bounded: so much for ranks and NICs, and a flow.
_TELEMETRY_BYTES = 64 << 10
_TELEMETRY_BYTES_PER_FLOW = 384
_MOST_LAST_SAMPLES = 8192


@dataclass(eq=False, slots=True)
class _Stream:
    agent: str
    caller: Caller
    controller: Controller
    addresses: list[str]
    host: HostReport | None = None
    #: The latest request that has been read, and the latest that a step has covered.
    heard: int = 0
    acknowledged: int = 0
    assignments: dict[str, Assignment] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    probes: deque[Probe] = field(default_factory=lambda: deque(maxlen=_ENTRIES_PER_RESPONSE))
    offers: deque[Offer] = field(default_factory=lambda: deque(maxlen=MOST_PER_AGENT))
    locations: list[agent_pb2.Location] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    #: Its assignments are waiting for the store.
    storing: bool = False
    summoned: bool = False
    has_reported_last: bool = False
    #: The agent has sent its last request; and that has been covered.
    ending: bool = False
    ended: bool = False
    failure: tuple[grpc.StatusCode, str] | None = None

    def answer(self) -> None:
        if not self.storing:
            self.ready.set()

    def fail(self, code: grpc.StatusCode, why: str) -> None:
        self.failure = code, why
        self.ready.set()


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, leadership: Leadership, gate: Gate, wake_soon: Callable[[], None]) -> None:
        """`wake_soon` asks for a step that can wait."""
        self._leadership = leadership
        self._gate = gate
        self._wake_soon = wake_soon
        self._loop = asyncio.get_running_loop()
        self._streams: dict[str, _Stream] = {}
        #: Those with a request that no step has covered yet.
        self._owed: set[_Stream] = set()
        #: By NIC's address: the streams whose agents can send from it, the newest last.
        self._probers: dict[str, list[_Stream]] = defaultdict(list)
        #: By host, with TLS: its agents, some of which may have gone.
        self._agents_of: dict[str, set[str]] = defaultdict(set)
        leadership.on_change.append(self.end_streams)

    def take(
        self, controller: Controller, changes: Changes, storing: bool
    ) -> Callable[[], None] | None:
        """After a step. With `storing`, moved flows are told once the result is called."""
        streams = self._streams
        moved = set(controller.table.flows.agent[changes.moved]) if storing else ()
        # One that waits already is not made to wait longer, or its wait might never end.
        held = [each for agent in moved if (each := streams.get(agent)) and not each.storing]
        for stream in held:
            stream.storing = True
        for agent, assignments in changes.assignments.items():
            if each := streams.get(agent):
                each.assignments.update(assignments)
                each.answer()
        for agent, offers in changes.offers.items():
            if each := streams.get(agent):
                each.offers += offers
                each.answer()
        for agent, refused in changes.refused.items():
            if each := streams.get(agent):
                _refuse(each, refused)
        for stream in list(self._owed):
            if not controller.agents.is_behind(stream.agent):
                self._owed.remove(stream)
                stream.acknowledged = stream.heard
                stream.ended = stream.ending
                stream.answer()
        self._pass_on(controller, changes.probes)

        def release() -> None:
            for stream in held:
                stream.storing = False
                stream.answer()

        return release if held else None

    def summon(self) -> list[str]:
        """Call agents to an acceptance test, and return the addresses that have one."""
        for stream in self._streams.values():
            stream.summoned = True
            stream.answer()
        return [address for address, streams in self._probers.items() if streams]

    def hosts(self) -> list[HostReport]:
        return [stream.host for stream in self._streams.values() if stream.host]

    def end_streams(self) -> None:
        for stream in self._streams.values():
            stream.fail(
                grpc.StatusCode.UNAVAILABLE, "the controller has reloaded, stepped down or stopped"
            )
        self._streams = {}
        self._owed = set()

    async def Session(self, requests: Any, context: Any) -> None:
        async with self._gate.entered(context) as caller:
            self._leadership.leading()
            if (first := await context.read()) is grpc.aio.EOF:
                return
            stream = self._open(first, caller)
        reader = asyncio.create_task(self._read(stream, context))
        try:
            while await stream.ready.wait():
                if stream.failure:
                    await context.abort(*stream.failure)
                if stream.storing:
                    stream.ready.clear()
                    continue
                response = _next_response(stream)
                is_last = stream.ended and not stream.ready.is_set()
                await context.write(response)
                if is_last:
                    return
        finally:
            reader.cancel()
            for address in stream.addresses:
                self._probers[address].remove(stream)
            if self._streams.get(stream.agent) is stream:
                del self._streams[stream.agent]
                stream.controller.agent_disconnected(stream.agent)

    def _pass_on(self, controller: Controller, probes: list[Probe]) -> None:
        """Each probe goes to an agent of its NIC: the newest of those that serve fewest others."""
        for probe in probes:
            nic = probe.key.header.src
            if streams := self._probers[controller.fabric.addresses[nic]]:
                stream = min(reversed(streams), key=lambda each: len(each.addresses))
                stream.probes.append(probe)
                stream.answer()
            else:
                error = f"{controller.fabric.nics[nic]} has no agent"
                controller.probe_not_sent(probe.id, error, self._loop.time())
                self._leadership.wake()

    def _open(self, first: agent_pb2.SessionRequest, caller: Caller) -> _Stream:
        controller, name = self._leadership.leading(), first.agent
        fabric, leased = controller.fabric, controller.agents.lease_end
        check_name("first request: agent", name)
        _check_size(first)
        nics = {fabric.nic_at[ip] for ip in first.addresses if ip in fabric.nic_at}
        own = sorted(nic for nic in nics if not caller.why_not_from(nic, fabric))
        if nics and not own:
            raise DeniedError(caller.why_not_from(min(nics), fabric))
        if caller.host:  # so that no host can take over another's agent
            name = f"{caller.host}/{name.removeprefix(f'{caller.host}/')}"
            agents = {name, *filter(leased.__contains__, self._agents_of[caller.host])}
            if len(agents) > MAX_AGENTS_PER_HOST:
                raise LimitError(f"a host may run {MAX_AGENTS_PER_HOST} agents, and this one does")
            self._agents_of[caller.host] = agents
        if name not in leased and max(len(leased), len(self._streams)) >= MAX_AGENTS:
            raise LimitError(f"the controller may hold {MAX_AGENTS:,} agents, and it does")

        if old := self._streams.get(name):
            old.fail(grpc.StatusCode.ABORTED, "a newer stream has this name")
        stream = _Stream(name, caller, controller, [fabric.addresses[nic] for nic in own])
        stream.host = read_host_report(first, caller.host)
        self._streams[name] = stream
        for nic, ip in zip(own, stream.addresses, strict=True):
            self._probers[ip].append(stream)
            if found := fabric.location(nic):
                stream.locations.append(agent_pb2.Location(ip=ip, rail=found[0], place=found[1]))
        controller.agent_connected(name, own, self._loop.time())
        self._owed.add(stream)
        self._apply(stream, first, self._loop.time())
        self._leadership.wake()
        return stream

    async def _read(self, stream: _Stream, context: Any) -> None:
        limit, clock = rate_limit(REQUESTS_PER_SECOND), self._loop.time
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                while not limit.take(now := clock()):
                    await asyncio.sleep(limit.delay(now))
                if stream.failure or stream.agent not in stream.controller.agents.lease_end:
                    break  # if its lease ran out, it will send everything again on a new stream
                _check_size(request)
                if stream.host and request.host.unix_seconds:
                    stream.host.clock_ahead_seconds = clock_ahead(request.host)
                self._apply(stream, request, now)
        except Exception as error:
            log.warning("closing the stream of agent %r: %r", stream.agent, error)
            codes, too_large = grpc.StatusCode, isinstance(error, LimitError)
            stream.fail(codes.RESOURCE_EXHAUSTED if too_large else codes.INTERNAL, str(error))
        stream.ending = True
        self._owed.add(stream)
        self._leadership.wake()

    def _apply(self, stream: _Stream, request: agent_pb2.SessionRequest, now: float) -> None:
        controller = stream.controller
        stream.heard = request.sequence
        changes_flows = request.intents or request.withdrawn or request.snapshot
        if changes_flows or request.activity:
            report, refused = read_request(request, controller.fabric)
            if stream.caller.host and report.intents:
                refused |= self._take_out_forbidden(stream, report)
            controller.report(stream.agent, report, now)
            _refuse(stream, refused)
            self._owed.add(stream)
            # Nobody waits to hear of a queue pair that has connected.
            only_queue_pairs = report.intents and all(each.qp_number for each in report.intents)
            if changes_flows and not only_queue_pairs:
                self._leadership.wake()
            else:
                self._wake_soon()
        else:
            controller.renew(stream.agent, now)
            if stream not in self._owed:
                stream.acknowledged = request.sequence
        if stream not in self._owed or stream.agent in controller.agents.backlog:
            stream.answer()  # a renewal waits for no step
        if request.HasField("evidence"):
            _keep_telemetry(stream, request, now)
        for address, traffic_class in request.traffic_classes.items():
            if address in stream.addresses:
                controller.traffic_class_seen(
                    controller.fabric.nic_at[address], traffic_class & 0xFF
                )
        for message in request.port_requests:
            _request_ports(stream, message, now)
            self._leadership.wake()
        for result in request.probe_results:
            _take_probe_result(controller, result, now)
            self._leadership.wake()

    def _take_out_forbidden(self, stream: _Stream, report: Report) -> dict[str, str]:
        """A host speaks for its own NICs, and all its agents share one agent's limit."""
        caller, agents = stream.caller, stream.controller.agents
        held = agents.rows.get(stream.agent, {})
        room = MAX_FLOWS_PER_AGENT - sum(map(agents.held, self._agents_of[caller.host]))
        refused = {}
        for intent in report.intents:
            if why := caller.why_not_from(intent.header.src, stream.controller.fabric):
                refused[intent.id] = why
            elif intent.id not in held and (room := room - 1) < 0:
                refused[intent.id] = f"a host may hold {MAX_FLOWS_PER_AGENT:,} flows, and this does"
        report.intents = [intent for intent in report.intents if intent.id not in refused]
        return refused


def _refuse(stream: _Stream, refused: dict[str, str]) -> None:
    room = max(0, MAX_FLOWS_PER_AGENT - len(stream.refused))
    stream.refused.update(islice(refused.items(), room))


def _take_probe_result(controller: Controller, result: agent_pb2.ProbeResult, now: float) -> None:
    if result.router:
        router = f"{result.router!r:.48}".strip("'")
        controller.probe_answered(result.id, router, result.router_port, now)
    else:
        error = PORT_TAKEN if result.port_taken else f"{result.error!r:.200}".strip("'")
        controller.probe_not_sent(result.id, error or "the agent gave no cause", now)


def _request_ports(stream: _Stream, message: agent_pb2.PortRequest, now: float) -> None:
    fabric = stream.controller.fabric
    try:
        request = read_port_request(stream.agent, message, fabric)
        if why := stream.caller.why_not_from(request.src, fabric):
            raise InputError(why)
    except InputError as error:
        places = range(min(max(message.count, 1), GROUP))
        stream.offers += (Offer(message.id, place, reason=str(error)) for place in places)
        stream.answer()
    else:
        stream.controller.ports_requested(request, now)


def _keep_telemetry(stream: _Stream, request: agent_pb2.SessionRequest, now: float) -> None:
    controller = stream.controller
    evidence = request.evidence
    is_last = evidence.last and not stream.has_reported_last
    stream.has_reported_last |= evidence.last
    if not (is_last or controller.telemetry[stream.agent].wants(now)):
        return
    over = list(takewhile(_is_over, islice(evidence.queue_pairs, _MOST_LAST_SAMPLES)))
    controller.last_samples(stream.agent, over, now)
    encoded = evidence.SerializeToString()
    flows = controller.agents.held(stream.agent) + len(over)
    if len(encoded) <= _TELEMETRY_BYTES + flows * _TELEMETRY_BYTES_PER_FLOW:
        controller.telemetry_received(stream.agent, encoded, now)


def _is_over(sample: QueuePairSample) -> bool:
    return sample.ended or sample.HasField("seconds_since_failed")


def _check_size(request: agent_pb2.SessionRequest) -> None:
    for name in ("withdrawn", "intents", "activity", "addresses", "probe_results", "port_requests"):
        if (count := len(getattr(request, name))) > MAX_FLOWS_PER_AGENT:
            raise LimitError(
                f"a request has {count:,} {name}; the limit is {MAX_FLOWS_PER_AGENT:,}"
            )


def _next_response(stream: _Stream) -> agent_pb2.SessionResponse:
    controller = stream.controller
    response = agent_pb2.SessionResponse(
        acknowledged=stream.acknowledged, lease_seconds=controller.settings.lease_seconds
    )
    if stream.assignments:
        held = controller.agents.rows.get(stream.agent, ())
        for flow_id in list(islice(stream.assignments, _ENTRIES_PER_RESPONSE)):
            assignment = stream.assignments.pop(flow_id)
            if flow_id in held:
                write_assignment(flow_id, assignment, controller.fabric, response.assignments.add())
    for flow_id in list(islice(stream.refused, _ENTRIES_PER_RESPONSE)):
        response.rejections.add(id=flow_id, reason=stream.refused.pop(flow_id))
    if stream.offers:
        response.port_offers.extend(map(write_offer, stream.offers))
        stream.offers.clear()
    if stream.probes or stream.locations or stream.summoned:
        hops = controller.learning.hops
        response.probes.extend(write_probe(each, controller.fabric, hops) for each in stream.probes)
        response.locations.extend(stream.locations)
        response.summoned = stream.summoned
        stream.probes.clear()
        stream.locations.clear()
        stream.summoned = False
    if not stream.assignments and not stream.refused:
        stream.ready.clear()
    return response
