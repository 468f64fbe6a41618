"""The real daemon under load, with Open vSwitch bridges that have no hosts. Needs an idle machine.

python -m benchmarks.load [agents] [rules] [experts]
"""

import asyncio
import os
import random
import re
import socket
import struct
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import grpc

from benchmarks.targets import Targets
from isn.v1 import agent_pb2, agent_pb2_grpc, flow_pb2
from isn_common.channels import NO_PROBES
from isn_common.descriptors import allow_more_descriptors
from tests.support.bridges import Bridges
from tests.support.clients import Operator
from tests.support.processes import daemon, eventually

Intents = list[flow_pb2.Intent]
#: An agent's channel, which shares its connection with no other in this process.
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), NO_PROBES]


@contextmanager
def fabric(clos: str, *options: object) -> Iterator[tuple[Any, Any]]:
    """Give the bridges and the daemon, which keeps its state on disk."""
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "fabric.yaml")).write_text(
            f"version: 1\nclos: {{{clos}, rate: 400Gbps}}"
        )
        with (
            Bridges(Path(name), file) as bridges,
            daemon(file, "--state", f"{name}/db", *options) as process,
        ):
            bridges.connect(process.openflow)
            eventually(Operator(process.address).forwarding, 300)
            yield bridges, process


def peak_mb(process: Any) -> float:
    return (
        int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1e3
    )


def cpu_seconds(process: Any) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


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


def agents(targets: Targets) -> None:
    with fabric("leaves: 32, spines: 8, hosts_per_leaf: 32") as (_, process):
        with echoing(process) as echoes:
            answered, settled = asyncio.run(
                announce_at_once(process.address, permutations(1024, 16))
            )
        targets.check("1,024 agents of 16 flows: the last is answered in, s", answered, "<", 2)
        targets.check("the daemon's peak memory, MB", peak_mb(process), "<", 1000)
        targets.check("the slowest OpenFlow echo, s", max(echoes), "<", 5)
        targets.check("switches that disconnected", process.said().count("disconnected"), "<=", 0)
        print(f"       all confirmed in {settled:.2f} s; median echo {1e3 * median(echoes):.1f} ms")


def pins_written(bridges: Any, process: Any) -> list[float]:
    """Wait for the daemon to rest, since asking would slow it. Return when each pin was written."""
    used, written = -1.0, []
    while (now := cpu_seconds(process)) - used > 0.4:
        used = now
        time.sleep(1)
    for name in bridges.names:
        asked_at, dump = time.monotonic(), bridges.ofctl("dump-flows", name)
        ages = re.findall(r"duration=([\d.]+)s.*priority=[23]\d\d,", dump)
        written += [asked_at - float(age) for age in ages]
    return written


def submit(bridges: Any, process: Any, intents: Intents) -> tuple[list[float], float]:
    """Return when each pin was written, and the seconds from the submission to the last."""
    began = time.monotonic()
    Operator(process.address).call("Submit", intents=intents)
    written = pins_written(bridges, process)
    print(f"{len(intents):,} flows: {len(written):,} pins in {max(written) - began:.2f} s")
    return written, max(written) - began


def per_second(written: list[float]) -> float:
    return len(written) / (max(written) - min(written))


def rules(targets: Targets) -> None:
    seconds = []
    for each in (25, 250):
        with fabric("leaves: 8, spines: 8, hosts_per_leaf: 16") as (bridges, process):
            intents = [intent for host in permutations(128, each) for intent in host]
            new, whole = submit(bridges, process, intents)
            seconds.append(whole)
            bridges.daemon.kill()
            bridges.daemon.wait()
            time.sleep(1)
            bridges.start_switch_daemon()
            eventually(Operator(process.address).forwarding)
            restored = pins_written(bridges, process)
    targets.check("pins missing after a restart of Open vSwitch", len(new) - len(restored), "<=", 0)
    targets.check("rules a second, into restarted switches", per_second(restored), ">=", 20_000)
    targets.check("rules a second, for new flows", per_second(new), ">=", 20_000)
    targets.check("ten times the flows: times as long", seconds[1] / seconds[0], "<=", 11)


def experts(targets: Targets) -> None:
    """Groups of 8 hosts under different leaves. Each NIC sends RoCE to the other hosts' 56."""
    shape = "leaves: 64, spines: 32, hosts_per_leaf: 32, rails: 8, max_rules: 2000"
    intents = [
        flow_pb2.Intent(
            id=f"{src}-{dst}-{pair}",
            job=f"experts{src % 32}",
            src=f"h{src + 1}:eth{pair // 8}",
            dst=f"h{dst + 1}:eth{pair % 8}",
            protocol=flow_pb2.PROTOCOL_UDP,
            dst_port=4791,
        )
        for src in range(256)
        for dst in range(src % 32, 256, 32)
        for pair in range(64 * (src != dst))
    ]
    with fabric(shape) as (bridges, process):
        submit(bridges, process, intents)
        print(f"       the daemon's peak memory: {peak_mb(process):.0f} MB")
        flows = (operator := Operator(process.address)).flows()
        fates = Counter(re.sub(r"leaf\d+", "a leaf", f["reason"] or f["state"]) for f in flows)
        print(f"       {dict(fates)}")
        loads = Counter(flow["path"][1] for flow in flows if flow["mechanism"] == "pin").values()
        print(
            f"       pinned flows on an uplink: {min(loads, default=0)} to {max(loads, default=0)}"
        )
        most = max(switch.pins for switch in operator.call("ListSwitches").switches)
        targets.check("the most pins in a switch", most, "<=", 2000)


def main() -> None:
    allow_more_descriptors()
    targets, parts = Targets(), {part.__name__: part for part in (agents, rules, experts)}
    for name in sys.argv[1:] or parts:
        parts[name](targets)
    targets.exit()


if __name__ == "__main__":
    main()
