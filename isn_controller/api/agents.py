"""AgentService: one stream an agent.

What waits to go down a stream is a set of flow ids, not a queue of messages. An agent that reads
slowly gets the latest assignments late, and costs neither memory nor anyone else's time.
"""

import asyncio
import logging
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc
from isn_controller.api.access import REQUESTS_PER_SECOND, Caller, Gate, LimitError, Pace
from isn_controller.api.convert import read_request, write_assignment, write_probe
from isn_controller.controller import Changes, Controller, Report
from isn_controller.flows.assigning import unenforced
from isn_controller.flows.intents import check_name
from isn_controller.flows.table import MAX_FLOWS_PER_AGENT, Flow
from isn_controller.flows.telemetry import Telemetry
from isn_controller.state.admin import DeniedError
from isn_controller.state.leadership import Leadership
from isn_controller.steering.probes import PORT_TAKEN, Probe

log = logging.getLogger(__name__)

MAX_AGENTS, MAX_AGENTS_PER_HOST = 65_536, 256
_ENTRIES_PER_RESPONSE = 1024
#: Evidence is kept as it came, so its size is bounded: by a sum for ranks and NICs, and one a flow.
_EVIDENCE_BYTES, _EVIDENCE_BYTES_PER_FLOW = 64 << 10, 384


@dataclass(eq=False)
class _Stream:
    agent: str
    caller: Caller
    controller: Controller
    acknowledged: int = 0
    changed: dict[str, None] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    probes: deque[Probe] = field(default_factory=lambda: deque(maxlen=_ENTRIES_PER_RESPONSE))
    locations: list[agent_pb2.Location] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    summoned: bool = False
    ended: bool = False
    failure: tuple[grpc.StatusCode, str] | None = None

    def fail(self, code: grpc.StatusCode, why: str) -> None:
        self.failure = code, why
        self.ready.set()


@dataclass
class News:
    """What agents are yet to hear: changed flows, answers, and the end of their streams."""

    flows: list[Flow] = field(default_factory=list)
    owed: dict[_Stream, int] = field(default_factory=dict)
    ending: list[_Stream] = field(default_factory=list)


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, leadership: Leadership, gate: Gate) -> None:
        self._leadership, self._gate = leadership, gate
        self._streams: dict[str, _Stream] = {}
        #: Before a step has covered it, and after.
        self._heard, self._decided = News(), News()
        #: By NIC's address: the streams whose agents can send from it, the newest last.
        self._probers: dict[str, list[_Stream]] = defaultdict(list)
        #: By host, with TLS: its agents, some of which may have gone.
        self._agents_of: dict[str, set[str]] = defaultdict(set)
        leadership.on_change.append(self.end_streams)

    def take(self, controller: Controller, changes: Changes) -> None:
        """After a step. Each probe goes at once to an agent on the host that it starts from."""
        heard, self._heard = self._heard, News()
        self._decided.flows += changes.flows
        self._decided.owed |= heard.owed
        self._decided.ending += heard.ending
        fabric, now = controller.fabric, asyncio.get_running_loop().time()
        for probe in (probe for probe in changes.probes if probe.question.ttl):
            nic = probe.question.header.src
            if streams := self._probers[fabric.addresses[nic]]:
                streams[-1].probes.append(probe)
                streams[-1].ready.set()
            else:
                controller.steering.failed(probe.id, f"{fabric.nics[nic]} has no agent", now)
                self._leadership.wake()

    def summon(self) -> list[str]:
        """Call agents to an acceptance test, and return the addresses that have one."""
        for stream in self._streams.values():
            stream.summoned = True
            stream.ready.set()
        return [address for address, streams in self._probers.items() if streams]

    def take_news(self) -> News:
        news, self._decided = self._decided, News()
        return news

    def publish(self, news: News) -> None:
        for flow in news.flows:
            if stream := self._streams.get(flow.agent):
                stream.changed[flow.intent.id] = None
                stream.ready.set()
        for stream, sequence in news.owed.items():
            stream.acknowledged = sequence
            stream.ready.set()
        for stream in news.ending:
            stream.ended = True
            stream.ready.set()

    async def Session(
        self, requests: AsyncIterator[agent_pb2.SessionRequest], context: Any
    ) -> AsyncIterator[agent_pb2.SessionResponse]:
        async with self._gate.entered(context) as caller:
            self._leadership.leading()
            if (first := await anext(requests := aiter(requests), None)) is None:
                return
            stream, addresses = self._open(first, caller)
        reader = asyncio.create_task(self._read(stream, requests))
        try:
            while await stream.ready.wait():
                if stream.failure:
                    await context.abort(*stream.failure)
                response = _next_response(stream)
                last = stream.ended and not stream.ready.is_set()
                yield response
                if last:
                    return
        finally:
            reader.cancel()
            for address in addresses:
                self._probers[address].remove(stream)
            if self._streams.get(stream.agent) is stream:
                del self._streams[stream.agent], stream.controller.telemetry[stream.agent]

    def end_streams(self) -> None:
        for stream in self._streams.values():
            stream.fail(
                grpc.StatusCode.UNAVAILABLE, "the controller has reloaded, stepped down or stopped"
            )
        self._streams, self._heard, self._decided = {}, News(), News()

    def _open(self, first: agent_pb2.SessionRequest, caller: Caller) -> tuple[_Stream, list[str]]:
        """Return a new stream, and the addresses that it sends probes from."""
        controller, name = self._leadership.leading(), first.agent
        fabric, by_agent = controller.fabric, controller.flows.by_agent
        check_name("first request: agent", name)
        _check_size(first)
        nics = {fabric.nic_at[ip] for ip in first.addresses if ip in fabric.nic_at}
        own = [nic for nic in nics if not caller.why_not_from(nic, fabric)]
        if nics and not own:
            raise DeniedError(caller.why_not_from(min(nics), fabric))
        if caller.host:  # so that no host can take over another's agent
            name = f"{caller.host}/{name.removeprefix(f'{caller.host}/')}"
            agents = {name, *filter(by_agent.__contains__, self._agents_of[caller.host])}
            if len(agents) > MAX_AGENTS_PER_HOST:
                raise LimitError(f"a host may run {MAX_AGENTS_PER_HOST} agents, and this one does")
            self._agents_of[caller.host] = agents
        if name not in by_agent and max(len(by_agent), len(self._streams)) >= MAX_AGENTS:
            raise LimitError(f"the controller may hold {MAX_AGENTS:,} agents, and it does")

        if old := self._streams.get(name):
            old.fail(grpc.StatusCode.ABORTED, "a newer stream has this name")
        stream = self._streams[name] = _Stream(name, caller, controller)
        controller.telemetry[name] = Telemetry(sorted(own))
        stream.changed = dict.fromkeys(by_agent.get(name, ()))
        self._apply(stream, first)
        for nic in own:
            self._probers[ip := fabric.addresses[nic]].append(stream)
            if found := fabric.location(nic):
                stream.locations.append(agent_pb2.Location(ip=ip, rail=found[0], place=found[1]))
        return stream, [fabric.addresses[nic] for nic in own]

    async def _read(
        self, stream: _Stream, requests: AsyncIterator[agent_pb2.SessionRequest]
    ) -> None:
        pace = Pace(REQUESTS_PER_SECOND)
        try:
            async for request in requests:
                while seconds := pace.wait():
                    await asyncio.sleep(seconds)
                if stream.failure or stream.agent not in stream.controller.flows.by_agent:
                    break  # if its lease ran out, it will send everything again on a new stream
                _check_size(request)
                self._apply(stream, request)
        except Exception as error:
            log.warning("closing the stream of agent %r: %r", stream.agent, error)
            codes, too_large = grpc.StatusCode, isinstance(error, LimitError)
            stream.fail(codes.RESOURCE_EXHAUSTED if too_large else codes.INTERNAL, str(error))
        self._heard.ending.append(stream)
        self._leadership.wake()

    def _apply(self, stream: _Stream, request: agent_pb2.SessionRequest) -> None:
        controller, now = stream.controller, asyncio.get_running_loop().time()
        report, refused = read_request(request, controller.fabric)
        if stream.caller.host and report.intents:
            refused |= self._take_out_forbidden(stream, report)
        refused |= controller.report(stream.agent, report, now)
        if request.HasField("evidence"):
            _keep_evidence(stream, request, now)
        for result in request.probe_results:
            if result.router:
                controller.steering.expired(result.id, f"{result.router!r:.48}".strip("'"), now)
            elif result.port_taken:
                controller.steering.failed(result.id, PORT_TAKEN, now)
            else:
                controller.steering.failed(result.id, f"{result.error!r:.200}".strip("'"), now)
        room = max(0, MAX_FLOWS_PER_AGENT - len(stream.refused))
        stream.refused.update(islice(refused.items(), room))
        for flow_id in report.withdrawn:
            stream.changed.pop(flow_id, None)
        self._heard.owed[stream] = request.sequence
        self._leadership.wake()

    def _take_out_forbidden(self, stream: _Stream, report: Report) -> dict[str, str]:
        """A host speaks for its own NICs, and all its agents share one agent's limit."""
        caller, by_agent = stream.caller, stream.controller.flows.by_agent
        held, refused = by_agent.get(stream.agent, {}), {}
        room = MAX_FLOWS_PER_AGENT - sum(
            len(by_agent.get(a, ())) for a in self._agents_of[caller.host]
        )
        for intent in report.intents:
            if why := caller.why_not_from(intent.header.src, stream.controller.fabric):
                refused[intent.id] = why
            elif intent.id not in held and (room := room - 1) < 0:
                refused[intent.id] = f"a host may hold {MAX_FLOWS_PER_AGENT:,} flows, and this does"
        report.intents = [intent for intent in report.intents if intent.id not in refused]
        return refused


def _keep_evidence(stream: _Stream, request: agent_pb2.SessionRequest, now: float) -> None:
    if (telemetry := stream.controller.telemetry[stream.agent]).wants(now):
        flows = len(stream.controller.flows.by_agent[stream.agent])
        encoded = request.evidence.SerializeToString()
        if len(encoded) <= _EVIDENCE_BYTES + flows * _EVIDENCE_BYTES_PER_FLOW:
            telemetry.add(encoded, now)


def _check_size(request: agent_pb2.SessionRequest) -> None:
    for name in ("withdrawn", "intents", "activity", "addresses", "probe_results"):
        if (count := len(getattr(request, name))) > MAX_FLOWS_PER_AGENT:
            raise LimitError(
                f"a request has {count:,} {name}; the limit is {MAX_FLOWS_PER_AGENT:,}"
            )


def _next_response(stream: _Stream) -> agent_pb2.SessionResponse:
    fabric, settings = stream.controller.fabric, stream.controller.settings
    flows = stream.controller.flows.by_agent.get(stream.agent, {})
    response = agent_pb2.SessionResponse(
        acknowledged=stream.acknowledged, lease_seconds=settings.lease_seconds
    )
    for flow_id in list(islice(stream.changed, _ENTRIES_PER_RESPONSE)):
        del stream.changed[flow_id]
        if (flow := flows.get(flow_id)) and (assignment := flow.assignment):
            told = unenforced(flow, assignment) if settings.observe else assignment
            write_assignment(flow, told, fabric, response.assignments.add())
    for flow_id in list(islice(stream.refused, _ENTRIES_PER_RESPONSE)):
        response.rejections.add(id=flow_id, reason=stream.refused.pop(flow_id))
    response.probes.extend(write_probe(probe, fabric) for probe in stream.probes)
    stream.probes.clear()
    response.locations.extend(stream.locations)
    stream.locations.clear()
    response.summoned, stream.summoned = stream.summoned, False
    if not stream.changed and not stream.refused:
        stream.ready.clear()
    return response
