"""`isn status`, `explain` and `flows` as whole commands, while 1,024 agents renew 16,384 flows and
send their evidence. Needs an idle machine.

python -m benchmarks.diagnosis
"""

import asyncio
import itertools
import json
import subprocess
import time
from collections.abc import Iterator
from statistics import median

import grpc

from benchmarks.load import Intents, cpu_seconds, fabric, permutations
from benchmarks.targets import Targets
from isn.v1 import agent_pb2, evidence_pb2, flow_pb2
from isn_agent.processes import allow_more_descriptors
from tests.support.processes import BIN

AGENTS, FLOWS_EACH = 1024, 16


def requests(name: str, intents: Intents, testify: asyncio.Event) -> Iterator[bytes]:
    """A second apart. They are encoded once where they can be, to leave the daemon the machine."""
    yield agent_pb2.SessionRequest(agent=name, intents=intents).SerializeToString()
    flows = [evidence_pb2.Usage(id=intent.id) for intent in intents]
    request = agent_pb2.SessionRequest(evidence=evidence_pb2.Evidence(flows=flows))
    for second in itertools.count():
        if second % 2 or not testify.is_set():
            yield b""
            continue
        for usage in request.evidence.flows:  # an uplink's share, with 32 hosts on 8
            usage.observed_seconds = usage.busy_seconds = usage.backlogged_seconds = second
            usage.sent_bytes = int(second * 0.95 * 400e9 / 8 / 4 / FLOWS_EACH)
        yield request.SerializeToString()


async def agent(
    address: str, number: int, intents: Intents, testify: asyncio.Event, confirmed: set[str]
) -> None:
    async def read() -> None:
        async for response in call:
            states = ((each.id, each.state) for each in response.assignments)
            confirmed.update(name for name, state in states if state == flow_pb2.STATE_CONFIRMED)

    own_connection = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    await asyncio.sleep(2 * number / AGENTS)
    async with grpc.aio.insecure_channel(address, own_connection) as channel:
        decode = agent_pb2.SessionResponse.FromString
        call = channel.stream_stream("/isn.v1.AgentService/Session", None, decode)()
        reading = asyncio.create_task(read())
        try:
            for request in requests(f"agent{number}", intents, testify):
                await call.write(request)
                await asyncio.sleep(1)
        finally:
            reading.cancel()


async def timed(address: str, runs: int, *arguments: str) -> tuple[list[float], str]:
    seconds, command = list[float](), [str(BIN / "isn"), *arguments, "--controller", address]
    for _ in range(runs):
        began = time.monotonic()
        text = await asyncio.to_thread(lambda: subprocess.check_output(command, text=True))
        seconds.append(time.monotonic() - began)
    print(f"       isn {' '.join(arguments)}: {min(seconds):.2f} to {max(seconds):.2f} s")
    return seconds, text


async def measure(targets: Targets) -> None:
    with fabric("leaves: 32, spines: 8, hosts_per_leaf: 32", "--lease", 30) as (_, process):
        address, testify, confirmed = process.address, asyncio.Event(), set[str]()
        by_agent = enumerate(permutations(AGENTS, FLOWS_EACH))
        agents = asyncio.gather(*(agent(address, *each, testify, confirmed) for each in by_agent))
        while len(confirmed) < AGENTS * FLOWS_EACH and not agents.done():
            await asyncio.sleep(1)
        for case in ("without", "with"):
            before = cpu_seconds(process)
            await asyncio.sleep(12)
            used = (cpu_seconds(process) - before) / 12
            print(f"       the daemon {case} evidence: {used:.0%} of a core")
            testify.set()
        seconds, _ = await timed(address, 9, "status")
        targets.check("isn status with 16,384 flows: the median of 9, s", median(seconds), "<", 1)
        answer = json.loads((await timed(address, 3, "explain", "j", "--json"))[1])
        targets.check("flows that explain had evidence of", answer["measured_flows"], ">=", 16_384)
        await timed(address, 3, "flows")
        agents.cancel()
        await asyncio.gather(agents, return_exceptions=True)


if __name__ == "__main__":
    allow_more_descriptors()
    asyncio.run(measure(targets := Targets()))
    targets.exit()
