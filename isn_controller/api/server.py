"""The gRPC server, with its services, limits and health checks."""

import asyncio
import logging
from collections.abc import Callable

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from isn.v1 import acceptance_pb2_grpc, agent_pb2_grpc, operator_pb2_grpc
from isn_common.channels import NO_PROBES
from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.api.acceptance import AcceptanceService
from isn_controller.api.access import Gate
from isn_controller.api.agents import AgentService
from isn_controller.api.operators import OperatorService
from isn_controller.diagnosis.service import Diagnosis
from isn_controller.errors import InputError
from isn_controller.state.assembly import DaemonState

MAX_MESSAGE_BYTES, MAX_CALLS_PER_CONNECTION = 16 << 20, 2048
_GRACE_SECONDS = 0.5
_SERVICES = ("isn.v1.AgentService", "isn.v1.OperatorService", "isn.v1.AcceptanceService")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
    ("grpc.so_reuseport", 0),
    NO_PROBES,
    # When a thousand agents come at once, the default would turn some of them away.
    ("grpc.server.max_pending_requests", 65_536),
    ("grpc.server.max_pending_requests_hard_limit", 65_536),
    # Finds the connections of hosts that have lost power.
    ("grpc.keepalive_time_ms", 60_000),
]


def _spare_the_traceback(record: logging.LogRecord) -> bool:
    """gRPC takes a client's malformed message, or its leaving in mid-answer, for a fault here."""
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, DecodeError):
        record.msg, record.args, record.exc_info = "refused a call: %s", (error,), None
    return not isinstance(error, grpc.aio.InternalError)


class ApiServer:
    def __init__(
        self,
        state: DaemonState,
        address: Address,
        tls: Credentials | None,
        wake_soon: Callable[[], None],
    ) -> None:
        logging.getLogger("grpc._cython.cygrpc").addFilter(_spare_the_traceback)
        leadership = self._leadership = state.leadership
        gate = Gate(leadership, bool(tls))
        self.agents = AgentService(leadership, gate, wake_soon)
        self.diagnosis = Diagnosis(state)
        self._checks = health.aio.HealthServicer()
        self._server = server = grpc.aio.server(interceptors=[gate], options=_OPTIONS)
        agent_pb2_grpc.add_AgentServiceServicer_to_server(self.agents, server)
        operator_pb2_grpc.add_OperatorServiceServicer_to_server(
            OperatorService(state, gate, self.agents, self.diagnosis), server
        )
        acceptance = AcceptanceService(state, gate, self.agents)
        acceptance_pb2_grpc.add_AcceptanceServiceServicer_to_server(acceptance, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._checks, server)
        listed = (*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, server)
        try:
            if tls:
                mutual = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, True)
                port = server.add_secure_port(str(address), mutual)
            else:
                port = server.add_insecure_port(str(address))
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; change --listen") from None
        self.address = address._replace(port=port)
        gate.listens_at(self.address)
        self._reporting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        def changed() -> None:
            self._reporting = asyncio.create_task(self._report_health())

        self._leadership.on_change.append(changed)
        await self._report_health()
        await self._server.start()

    async def stop(self) -> None:
        await self._checks.enter_graceful_shutdown()
        self.agents.end_streams()
        await self._server.stop(_GRACE_SECONDS)

    async def _report_health(self) -> None:
        """A standby is alive, and its services are not serving."""
        states = health_pb2.HealthCheckResponse
        for service in _SERVICES:
            state = states.SERVING if self._leadership.controller else states.NOT_SERVING
            await self._checks.set(service, state)
