"""The agent's stream to the controller: batched, renewed, and restarted with a full snapshot."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc, flow_pb2
from isn_agent.netlink import local_addresses

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_REQUEST_BYTES = 15 << 20
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
]


class Upstream:
    """Holds this host's flows as they stand. Changes made during a write join the next batch."""

    def __init__(
        self, controller: str, name: str, on_response: Callable[[agent_pb2.SessionResponse], None]
    ) -> None:
        self._controller, self._name, self._on_response = controller, name, on_response
        self._intents: dict[str, flow_pb2.Intent] = {}
        self._activity: dict[str, flow_pb2.Activity] = {}
        #: By flow: whether its intent must be sent, and not just its activity.
        self._unsent: dict[str, bool] = {}
        self._withdrawn: set[str] = set()
        self._probe_results: list[agent_pb2.ProbeResult] = []
        self._news = asyncio.Event()
        self._lease_seconds = 3.0
        self._closing = self._streaming = False
        self._connected: bool | None = None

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

    def close(self) -> None:
        """Withdraw everything, after which `run` returns."""
        for flow_id in list(self._intents):
            self.withdraw(flow_id)
        self._closing = True
        self._news.set()

    async def run(self) -> None:
        async with grpc.aio.insecure_channel(self._controller, _CHANNEL_OPTIONS) as channel:
            stub = agent_pb2_grpc.AgentServiceStub(channel)
            while not self._closing:
                cause = await self._session(stub)
                if self._connected is not False and not self._closing:
                    log.warning(
                        "no controller at %s (%s); flows run on ECMP", self._controller, cause
                    )
                self._connected = False
                await asyncio.sleep(0 if self._closing else _RETRY_SECONDS)

    def _note(self, flow_id: str, intent_changed: bool) -> None:
        if self._streaming:  # otherwise the next snapshot will tell
            self._unsent[flow_id] = intent_changed or self._unsent.get(flow_id, False)
            self._news.set()

    async def _session(self, stub: Any) -> str:
        """Hold one stream, and return why it ended."""
        call = stub.Session()
        writer = asyncio.create_task(self._write(call))
        try:
            while True:
                response = await asyncio.wait_for(call.read(), 2 * self._lease_seconds)
                if response is grpc.aio.EOF:
                    return "it ended the stream"
                if not self._connected:
                    log.info("connected to the controller at %s", self._controller)
                if response.lease_seconds < self._lease_seconds:
                    self._news.set()
                self._connected, self._lease_seconds = True, response.lease_seconds
                self._on_response(response)
        except grpc.aio.AioRpcError as error:
            return str(error.code().name.lower())
        except asyncio.TimeoutError:
            return "it does not answer"
        finally:
            self._streaming = False
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)
            call.cancel()

    async def _write(self, call: Any) -> None:
        async for request in self._requests():
            await call.write(request)
        await call.done_writing()

    def _fill(self, request: agent_pb2.SessionRequest) -> None:
        request.probe_results.extend(self._probe_results)
        size, self._probe_results = request.ByteSize(), []
        for flow_id in list(self._unsent):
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

    async def _requests(self) -> AsyncIterator[agent_pb2.SessionRequest]:
        """Yield a snapshot, then each batch of changes, and a renewal when there are none."""
        loop = asyncio.get_running_loop()
        self._unsent, self._withdrawn = dict.fromkeys(self._intents, True), set()
        self._streaming = True
        request = agent_pb2.SessionRequest(agent=self._name, snapshot=True, sequence=1)
        with suppress(OSError):  # without them it is sent no probes
            request.addresses.extend(local_addresses())
        while True:
            self._fill(request)
            self._news.clear()
            yield request
            if not self._unsent and not self._probe_results:
                if self._closing:
                    return
                renewal = loop.call_later(self._lease_seconds / 3, self._news.set)
                await self._news.wait()
                renewal.cancel()
            request = agent_pb2.SessionRequest(sequence=request.sequence + 1)
