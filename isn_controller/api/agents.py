"""AgentService: one stream an agent.

What waits to go down a stream is a set of flow ids, not a queue of messages. An agent that reads
slowly gets the latest assignments late, and costs neither memory nor anyone else's time.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc
from isn_controller.api.convert import read_request, write_assignment, write_probe
from isn_controller.control.controller import Controller
from isn_controller.control.flows import MAX_FLOWS_PER_AGENT, Flow
from isn_controller.control.intents import check_name
from isn_controller.control.steering.probes import PORT_TAKEN, Probe
from isn_controller.errors import InputError

log = logging.getLogger(__name__)

_ENTRIES_PER_RESPONSE = 1024


@dataclass(eq=False)
class _Stream:
    agent: str
    acknowledged: int = 0
    changed: dict[str, None] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    probes: deque[Probe] = field(default_factory=lambda: deque(maxlen=_ENTRIES_PER_RESPONSE))
    locations: list[agent_pb2.Location] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    ended: bool = False


class AgentService(agent_pb2_grpc.AgentServiceServicer):
    def __init__(self, controller: Controller, wake: Callable[[], None]) -> None:
        self._controller, self._wake = controller, wake
        self._streams: dict[str, _Stream] = {}
        self._owed: dict[_Stream, int] = {}
        self._ending: list[_Stream] = []
        #: By NIC's address: the streams whose agents can send from it, the newest last.
        self._probers: dict[str, list[_Stream]] = {ip: [] for ip in controller.fabric.addresses}

    def publish(self, flows: Iterable[Flow]) -> None:
        """After a step: send these flows' assignments, and answer the requests that it covered."""
        for flow in flows:
            if stream := self._streams.get(flow.agent):
                stream.changed[flow.intent.id] = None
                stream.ready.set()
        for stream, sequence in self._owed.items():
            stream.acknowledged = sequence
            stream.ready.set()
        for stream in self._ending:
            stream.ended = True
            stream.ready.set()
        self._owed, self._ending = {}, []

    def send_probes(self, probes: Iterable[Probe]) -> None:
        """Hand each probe to an agent on the host that it starts from."""
        fabric, now = self._controller.fabric, asyncio.get_running_loop().time()
        for probe in probes:
            nic = probe.question.header.src
            if streams := self._probers[fabric.addresses[nic]]:
                streams[-1].probes.append(probe)
                streams[-1].ready.set()
            else:
                self._controller.steering.failed(probe.id, f"{fabric.nics[nic]} has no agent", now)
                self._wake()

    async def Session(
        self, requests: AsyncIterator[agent_pb2.SessionRequest], context: Any
    ) -> AsyncIterator[agent_pb2.SessionResponse]:
        requests = aiter(requests)
        if (first := await anext(requests, None)) is None:
            return
        try:
            check_name("agent", first.agent)
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"first request: {error}")
        if old := self._streams.get(first.agent):
            old.ready.set()
        stream = self._streams[first.agent] = _Stream(first.agent)
        stream.changed = dict.fromkeys(self._controller.flows.by_agent.get(first.agent, ()))
        self._apply(stream, first)
        addresses = self._probers.keys() & set(first.addresses)
        fabric = self._controller.fabric
        for address in addresses:
            self._probers[address].append(stream)
            if found := fabric.location(fabric.nic(address)):
                stream.locations.append(
                    agent_pb2.Location(ip=address, rail=found[0], place=found[1])
                )
        reader = asyncio.create_task(self._read(stream, requests))
        try:
            while True:
                await stream.ready.wait()
                if self._streams.get(stream.agent) is not stream:
                    await context.abort(grpc.StatusCode.ABORTED, "a newer stream has this name")
                response = self._next_response(stream)
                last = stream.ended and not stream.ready.is_set()
                yield response
                if last:
                    return
        finally:
            reader.cancel()
            for address in addresses:
                self._probers[address].remove(stream)
            if self._streams.get(stream.agent) is stream:
                del self._streams[stream.agent]

    async def _read(
        self, stream: _Stream, requests: AsyncIterator[agent_pb2.SessionRequest]
    ) -> None:
        try:
            async for request in requests:
                if stream.agent not in self._controller.flows.by_agent:
                    break  # its lease ran out; on a new stream it will send everything again
                if self._streams.get(stream.agent) is stream:
                    self._apply(stream, request)
        except Exception as error:
            log.warning("closing the stream of agent %r: %r", stream.agent, error)
        self._ending.append(stream)
        self._wake()

    def _apply(self, stream: _Stream, request: agent_pb2.SessionRequest) -> None:
        report, refused = read_request(request, self._controller.fabric)
        now, steering = asyncio.get_running_loop().time(), self._controller.steering
        refused |= self._controller.report(stream.agent, report, now)
        for result in request.probe_results:
            if result.router:
                steering.expired(result.id, f"{result.router!r:.48}".strip("'"), now)
            elif result.port_taken:
                steering.failed(result.id, PORT_TAKEN, now)
            else:
                steering.failed(result.id, f"{result.error!r:.200}".strip("'"), now)
        room = max(0, MAX_FLOWS_PER_AGENT - len(stream.refused))
        stream.refused.update(islice(refused.items(), room))
        for flow_id in report.withdrawn:
            stream.changed.pop(flow_id, None)
        self._owed[stream] = request.sequence
        self._wake()

    def _next_response(self, stream: _Stream) -> agent_pb2.SessionResponse:
        controller = self._controller
        flows = controller.flows.by_agent.get(stream.agent, {})
        response = agent_pb2.SessionResponse(
            acknowledged=stream.acknowledged, lease_seconds=controller.settings.lease_seconds
        )
        for flow_id in list(islice(stream.changed, _ENTRIES_PER_RESPONSE)):
            del stream.changed[flow_id]
            if (flow := flows.get(flow_id)) and flow.assignment:
                message = write_assignment(flow, flow.assignment, controller.fabric)
                response.assignments.append(message)
        for flow_id in list(islice(stream.refused, _ENTRIES_PER_RESPONSE)):
            response.rejections.add(id=flow_id, reason=stream.refused.pop(flow_id))
        response.probes.extend(write_probe(probe, controller.fabric) for probe in stream.probes)
        stream.probes.clear()
        response.locations.extend(stream.locations)
        stream.locations.clear()
        if not stream.changed and not stream.refused:
            stream.ready.clear()
        return response
