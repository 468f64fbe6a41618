"""The page and the metrics at 2,048 hosts and 16,384 flows. Needs an idle machine.

The daemon is real, and its Open vSwitch bridges have no hosts.
"""

import asyncio
import gzip
import time
from statistics import median, quantiles
from typing import Any

import aiohttp

from benchmarks.load import cpu_seconds, pins_written
from benchmarks.targets import Targets
from tests.support.browser import browser, texts
from tests.support.clients import Operator
from tests.support.crowd import fabric, permutations
from tests.support.processes import eventually

HOSTS, JOBS, VIEWERS, SECONDS = 2048, 8, 100, 15


async def watch(process: Any, viewers: int) -> tuple[float, list[float]]:
    """Return the daemon's share of a core, and the round trips of a call that its loop answers."""
    operator, trips = Operator(process.address), list[float]()

    async def poll(*paths: str) -> None:
        while True:
            for path in paths:
                async with session.get(process.url + path, raise_for_status=True) as response:
                    await response.read()
            await asyncio.sleep(1)

    def call() -> None:
        while time.monotonic() < began + SECONDS:
            asked = time.monotonic()
            operator.call("ListAgents")
            trips.append(time.monotonic() - asked)
            time.sleep(0.02)

    async with aiohttp.ClientSession(auto_decompress=False) as session:
        routes = [("", f"job?name=ring{n % JOBS}") for n in range(viewers // 2)]
        routes += [("", f"place?name=leaf{n % 8 + 1}") for n in range(viewers // 2)]
        tasks = [asyncio.create_task(poll(*each)) for each in routes]
        tasks += [asyncio.create_task(poll("metrics"))] if viewers else []
        began, used = time.monotonic(), cpu_seconds(process)
        await asyncio.to_thread(call)
        for task in tasks:
            if not task.cancel():
                task.result()  # raises what ended it
    return (cpu_seconds(process) - used) / SECONDS, trips


async def weigh(url: str) -> float:
    async with aiohttp.ClientSession(auto_decompress=False) as session:
        began = time.monotonic()
        zipped = await (await session.get(url)).read()
        seconds = time.monotonic() - began
    sizes = f"{len(gzip.decompress(zipped)) / 1e3:,.0f} kB, sent as {len(zipped) / 1e3:,.0f} kB"
    print(f"       {url}: {sizes}, in {seconds:.2f} s")
    return seconds


def main() -> None:
    targets, intents = Targets(), [i for host in permutations(HOSTS, JOBS) for i in host]
    for intent in intents:
        intent.job = f"ring{intent.src_port % JOBS}"
    # Reading the switches' tables would fall in one of the two periods, and not in the other.
    options = ["--http", "127.0.0.1:0", "--reconcile", "3600"]
    with fabric("leaves: 64, spines: 32, hosts_per_leaf: 32", *options) as (bridges, process):
        Operator(process.address).call("Submit", intents=intents)
        pins_written(bridges, process)
        for path in ("", "job?name=ring0", "place?name=spine1", "search?name=leaf", "metrics"):
            targets.check(f"/{path}, s", asyncio.run(weigh(process.url + path)), "<", 1)
        for viewers in (0, VIEWERS):
            share, trips = asyncio.run(watch(process, viewers))
            figures = median(trips), quantiles(trips, n=100)[-1], max(trips)
            waits = "median {:.1f}, 99% {:.0f}, longest {:.0f}".format(*(1e3 * f for f in figures))
            print(f"       {viewers} viewers: {share:.0%} of a core; a call's ms: {waits}")
        targets.check("the longest call among viewers, s", max(trips), "<", 0.25)
        with browser() as chromium:
            began = time.monotonic()
            chromium.get(f"{process.url}#job=ring0")
            eventually(lambda: texts(chromium, "#detail tr"))
            targets.check("Chromium shows a job's paths in, s", time.monotonic() - began, "<", 5)
    targets.exit()


if __name__ == "__main__":
    main()
