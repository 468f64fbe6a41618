"""The floor under agents' lag: a bare gRPC server that only acknowledges. It prints its port."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from isn.v1 import agent_pb2_grpc
from isn.v1.agent_pb2 import SessionRequest, SessionResponse
from isn_common.channels import NO_PROBES

_OPTIONS = [
    NO_PROBES,
    ("grpc.server.max_pending_requests", 65_536),
    ("grpc.server.max_pending_requests_hard_limit", 65_536),
]


class Echo(agent_pb2_grpc.AgentServiceServicer):
    async def Session(
        self, requests: AsyncIterator[SessionRequest], context: Any
    ) -> AsyncIterator[SessionResponse]:
        async for request in requests:
            yield SessionResponse(acknowledged=request.sequence)


async def serve() -> None:
    server = grpc.aio.server(options=_OPTIONS)
    agent_pb2_grpc.add_AgentServiceServicer_to_server(Echo(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve())
