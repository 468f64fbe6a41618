"""Standing in for a controller, to hear what hosts' agents say of their NICs."""

import asyncio
from typing import Any

import grpc

from isn.v1 import agent_pb2_grpc
from isn.v1.cabling_pb2 import HostReport
from isn_common.tls import Credentials
from isn_controller.addresses import Address
from isn_controller.api.agents import MAX_AGENTS
from isn_controller.api.convert import read_host_report
from isn_controller.errors import InputError


class RollCall(agent_pb2_grpc.AgentServiceServicer):
    """It never answers, so agents tell their jobs that there is no controller."""

    def __init__(self, address: Address, tls: Credentials | None) -> None:
        #: By agent.
        self.hosts: dict[str, HostReport] = {}
        self._has_tls = bool(tls)
        self._server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        agent_pb2_grpc.add_AgentServiceServicer_to_server(self, self._server)
        try:
            if tls:
                mutual = grpc.ssl_server_credentials([(tls.key, tls.cert)], tls.ca, True)
                self._server.add_secure_port(str(address), mutual)
            else:
                self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; change --listen") from None

    async def __aenter__(self) -> "RollCall":
        await self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(None)

    async def Session(self, requests: Any, context: Any) -> None:
        name = b"".join(context.auth_context().get("x509_common_name", ())).decode(errors="replace")
        role, _, host = name.partition(":")
        if self._has_tls and role not in ("host", "operator"):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, "the certificate is no host's")
        first = await context.read()
        if first is not grpc.aio.EOF and len(self.hosts) < MAX_AGENTS:
            certified = host if role == "host" else ""
            if report := read_host_report(first, certified):
                self.hosts[certified or first.agent] = report
        await asyncio.Future()
