"""`isn status`, `explain` and `flows` as whole commands, while agents renew 16,384 flows and
send their evidence. Needs an idle machine.

python -m benchmarks.diagnosis [AGENTS…]      # powers of two up to 1024; by default 128 and 1024
"""

import asyncio
import json
import subprocess
import sys
import time
from statistics import median
from typing import Any

import grpc

from benchmarks.load import Intents, cpu_seconds
from benchmarks.targets import Targets
from isn.v1 import agent_pb2, agent_pb2_grpc, evidence_pb2, flow_pb2
from isn_common.descriptors import allow_more_descriptors
from tests.support.crowd import OWN_CONNECTION, fabric, permutations
from tests.support.processes import BIN

HOSTS, FLOWS_EACH = 1024, 16
RENEWAL = agent_pb2.SessionRequest()


class Fleet:
    """Agents that connect, then announce together, and then renew once a second."""

    def __init__(self, address: str, size: int) -> None:
        self.address, self.testifying, self.confirmed = address, False, set[str]()
        self._size, self._connected, self._go = size, 0, asyncio.Event()

    async def agent(self, number: int, intents: Intents) -> None:
        async with grpc.aio.insecure_channel(self.address, OWN_CONNECTION) as channel:
            call = agent_pb2_grpc.AgentServiceStub(channel).Session()
            await call.write(agent_pb2.SessionRequest(agent=f"agent{number}"))
            await call.read()
            self._connected += 1
            if self._connected == self._size:
                self._go.set()
            await self._go.wait()
            await call.write(agent_pb2.SessionRequest(intents=intents))
            await asyncio.gather(self._read(call), self._renew(call, number, intents))

    async def _read(self, call: Any) -> None:
        while True:
            states = ((each.id, each.state) for each in (await call.read()).assignments)
            self.confirmed.update(key for key, state in states if state == flow_pb2.STATE_CONFIRMED)

    async def _renew(self, call: Any, number: int, intents: Intents) -> None:
        began, flows = time.monotonic(), [evidence_pb2.Usage(id=each.id) for each in intents]
        report = agent_pb2.SessionRequest(evidence=evidence_pb2.Evidence(flows=flows))
        await asyncio.sleep(2 * number / self._size)
        while True:
            seconds = time.monotonic() - began
            for usage in report.evidence.flows:  # an uplink's share, with 32 hosts on 8
                usage.observed_seconds = usage.busy_seconds = usage.backlogged_seconds = seconds
                usage.sent_bytes = int(seconds * 0.95 * 400e9 / 8 / 4 / FLOWS_EACH)
            for request in (report if self.testifying else RENEWAL, RENEWAL):
                await call.write(request)
                await asyncio.sleep(1)


async def timed(address: str, runs: int, *arguments: str) -> tuple[list[float], str]:
    seconds, command = list[float](), [str(BIN / "isn"), *arguments, "--controller", address]
    for _ in range(runs):
        began = time.monotonic()
        text = await asyncio.to_thread(lambda: subprocess.check_output(command, text=True))
        seconds.append(time.monotonic() - began)
    print(f"       isn {' '.join(arguments)}: {min(seconds):.2f} to {max(seconds):.2f} s")
    return seconds, text


async def measure(targets: Targets, size: int) -> None:
    with fabric("leaves: 32, spines: 8, hosts_per_leaf: 32", "--lease", 30) as (_, process):
        fleet = Fleet(address := process.address, size)
        by_host = permutations(HOSTS, FLOWS_EACH)
        by_agent = ((n, [i for host in by_host[n::size] for i in host]) for n in range(size))
        agents = asyncio.gather(*(fleet.agent(*each) for each in by_agent))
        while len(fleet.confirmed) < HOSTS * FLOWS_EACH:
            if agents.done():
                agents.result()
            await asyncio.sleep(1)
        for case in ("without", "with"):
            before = cpu_seconds(process)
            await asyncio.sleep(6)
            used = (cpu_seconds(process) - before) / 6
            print(f"       the daemon {case} evidence: {used:.0%} of a core")
            fleet.testifying = True
        seconds, _ = await timed(address, 9, "status")
        targets.check(f"isn status, {size:,} agents: the median of 9, s", median(seconds), "<", 1)
        answer = json.loads((await timed(address, 2, "explain", "j", "--json"))[1])
        targets.check("flows that explain had evidence of", answer["measured_flows"], ">=", 16_384)
        print(f"       {answer['summary']} The evidence covers {answer['seconds']:.0f} s.")
        await timed(address, 1, "flows")
        agents.cancel()
        await asyncio.gather(agents, return_exceptions=True)


if __name__ == "__main__":
    allow_more_descriptors()
    targets = Targets()
    for size in map(int, sys.argv[1:] or (128, 1024)):
        asyncio.run(measure(targets, size))
    targets.exit()
