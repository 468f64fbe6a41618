"""Many agents at once, on a real daemon with real bridges. Tests and benchmarks share it."""

import asyncio
import random
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from isn.v1 import agent_pb2, agent_pb2_grpc, flow_pb2
from isn_common.channels import NO_PROBES
from tests.support.bridges import Bridges
from tests.support.clients import Operator
from tests.support.processes import BIN, daemon, eventually

Intents = list[flow_pb2.Intent]
#: An agent's channel, which shares its connection with no other in this process.
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), NO_PROBES]


@contextmanager
def fabric(clos: str, *options: object, isn: Path = BIN / "isn") -> Iterator[tuple[Any, Any]]:
    """Give the bridges and the daemon, which keeps its state on disk."""
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "fabric.yaml")).write_text(
            f"version: 1\nclos: {{{clos}, rate: 400Gbps}}"
        )
        with (
            Bridges(Path(name), file) as bridges,
            daemon(file, "--state", f"{name}/db", *options, isn=isn) as process,
        ):
            bridges.connect(process.openflow)
            eventually(Operator(process.address).forwarding, 300)
            yield bridges, process


@contextmanager
def echoing(process: Any) -> Iterator[list[float]]:
    """Give a list that fills with the round trips of OpenFlow echoes."""
    seconds: list[float] = []
    host, port = process.openflow.split(":")

    def send(kind: int, body: bytes = b"") -> None:
        sock.sendall(struct.pack("!BBHI", 4, kind, 8 + len(body), 1) + body)

    def echo() -> None:
        with suppress(OSError, struct.error), sock.makefile("rb") as replies:
            while True:
                began, kind = time.monotonic(), 0
                send(2)
                while kind != 3:
                    _, kind, length, _ = struct.unpack("!BBHI", replies.read(8))
                    replies.read(length - 8)
                seconds.append(time.monotonic() - began)
                time.sleep(0.02)

    with socket.create_connection((host, port)) as sock:
        for greeting in (
            (0, b""),
            (6, struct.pack("!Q16x", 1 << 60)),
            (19, struct.pack("!H6x", 13)),
        ):
            send(*greeting)
        (thread := threading.Thread(target=echo)).start()
        yield seconds
        sock.shutdown(socket.SHUT_WR)
        thread.join()


async def announce_at_once(address: str, by_agent: list[Intents]) -> tuple[float, float]:
    """Return the seconds until every flow has an assignment, and until none is still `planned`."""
    connected, go, done = asyncio.Semaphore(0), asyncio.Event(), asyncio.Event()
    answered, settled = list[float](), list[float]()

    async def one(name: str, intents: Intents) -> None:
        async def renew() -> None:
            while not go.is_set():
                await call.write(agent_pb2.SessionRequest(agent=name))
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(go.wait(), 1)
            await call.write(agent_pb2.SessionRequest(agent=name, intents=intents))
            while True:
                await asyncio.sleep(1)
                await call.write(agent_pb2.SessionRequest())

        async with grpc.aio.insecure_channel(address, OWN_CONNECTION) as channel:
            call, states = agent_pb2_grpc.AgentServiceStub(channel).Session(), dict[str, int]()
            waiting = [answered, settled]
            renewing = asyncio.create_task(renew())
            await call.read()
            connected.release()
            try:
                while True:
                    states |= {each.id: each.state for each in (await call.read()).assignments}
                    if len(states) == len(intents):
                        planned = flow_pb2.STATE_PLANNED in states.values()
                        while len(waiting) > planned:
                            waiting.pop(0).append(time.monotonic())
                    if len(settled) == len(by_agent):
                        done.set()
            finally:
                renewing.cancel()

    agents = asyncio.gather(*(one(f"agent{n}", each) for n, each in enumerate(by_agent)))
    for _ in by_agent:
        await asyncio.wait_for(connected.acquire(), 60)
    await asyncio.sleep(2)
    began = time.monotonic()
    go.set()
    agents.add_done_callback(lambda _: done.set())
    await asyncio.wait_for(done.wait(), 300)
    agents.cancel()
    with suppress(asyncio.CancelledError):
        await agents
    return max(answered) - began, max(settled) - began


def permutations(hosts: int, each: int) -> list[Intents]:
    """Return each host's TCP flows, one in each of several random rings."""
    by_host: list[Intents] = [[] for _ in range(hosts)]
    for turn in range(each):
        order = random.Random(turn).sample(range(hosts), hosts)
        for src, dst in zip(order, order[1:] + order[:1], strict=True):
            ends: dict[str, Any] = {
                "src": f"h{src + 1}",
                "dst": f"h{dst + 1}",
                "src_port": 1000 + turn,
                "dst_port": 9,
            }
            by_host[src].append(flow_pb2.Intent(id=f"{src}/{turn}", job="j", **ends))
    return by_host
