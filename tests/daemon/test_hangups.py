"""Clients that hang up at any moment. `daemon` fails a test if its log has a traceback."""

import asyncio
import random
import socket
import struct
import time
from urllib.parse import urlsplit

import grpc
import pytest

from isn.v1.agent_pb2 import SessionRequest
from isn.v1.agent_pb2_grpc import AgentServiceStub
from isn.v1.flow_pb2 import Intent
from isn_common.channels import NO_PROBES
from tests.support.clients import Operator
from tests.support.processes import daemon, eventually

HELLO = struct.pack("!BBHI", 4, 0, 8, 1)
FEATURES = struct.pack("!BBHIQ16x", 4, 6, 32, 1, 1)
PORTS = struct.pack("!BBHIH6x", 4, 19, 16, 1, 13)


@pytest.fixture
def process():
    with daemon("leaf-spine-8", "--http", "127.0.0.1:0", "--lease", 1) as process:
        yield process
        operator = Operator(process.address)
        eventually(lambda: not operator.call("ListAgents").agents)
        assert " ERROR " not in process.said(), process.said()


def test_calls_that_are_cancelled_leave_no_error_and_no_agent(process):
    """Each is cancelled while an answer that is too large for its window waits to be written."""
    intents = [Intent(id=f"{n:0250}") for n in range(1000)]

    async def one(channel, name):
        call = AgentServiceStub(channel).Session()
        await call.write(SessionRequest(agent=name, intents=intents))
        await call.initial_metadata()
        call.cancel()

    async def many():
        async with grpc.aio.insecure_channel(process.address, [NO_PROBES]) as channel:
            for _ in range(10):
                await asyncio.gather(*(one(channel, str(n)) for n in range(10)))

    asyncio.run(many())


def test_switches_and_browsers_that_reset_their_connections_leave_no_error(process):
    rng, web = random.Random(0), urlsplit(process.url).netloc
    talks = [(process.openflow, HELLO + FEATURES + PORTS)]
    talks += [
        (web, f"GET {path} HTTP/1.1\r\nHost: {web}\r\n\r\n".encode()) for path in ("/", "/metrics")
    ]
    for address, words in talks * 80:
        with socket.create_connection(tuple(address.split(":")), 10) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.sendall(words[: rng.choice((None, rng.randrange(len(words))))])
            time.sleep(rng.random() / 200)
