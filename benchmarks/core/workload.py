"""The fabric, and flows in random rings."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path

from isn.v1.flow_pb2 import Intent
from isn.v1.operator_pb2 import SubmitRequest

LEAVES = 66
SPINES = 32
HOSTS_PER_LEAF = 32
HOSTS = LEAVES * HOSTS_PER_LEAF
JOB_FLOWS = 65_536
#: Each kind of flow has its own destination port, so that no two flows share a header.
STANDING_PORT = 5000
AGENT_PORT = 4000


def write_topology(file: Path, leaves: int = LEAVES) -> None:
    shape = f"leaves: {leaves}, spines: {SPINES}, hosts_per_leaf: {HOSTS_PER_LEAF}"
    file.write_text(f"version: 1\nclos: {{{shape}, rate: 400Gbps}}\n")


def some_hosts(number: int, seed: int = 0) -> list[int]:
    return random.Random(seed).sample(range(1, HOSTS + 1), number)


def rings(job: str, flows: int, hosts: Sequence[int], dst_port: int) -> list[Intent]:
    """Return TCP flows in rings through the hosts. Each ring has its own order and source port."""
    rng = random.Random(job)

    def endless() -> Iterator[Intent]:
        for ring in count():
            order = rng.sample(hosts, len(hosts))
            for src, dst in zip(order, order[1:] + order[:1], strict=True):
                yield Intent(
                    id=f"{job}/{ring}/{src}",
                    job=job,
                    src=f"h{src}",
                    dst=f"h{dst}",
                    src_port=1024 + ring,
                    dst_port=dst_port,
                )

    return list(islice(endless(), flows))


def small_job(number: int, flows: int) -> list[Intent]:
    """Return one ring. No two numbers below 1,000 give flows with the same header."""
    return rings(f"small{number}", flows, some_hosts(flows, number), 10_000 + number % 1000)


def by_source(intents: Sequence[Intent]) -> dict[str, list[Intent]]:
    found: dict[str, list[Intent]] = {}
    for intent in intents:
        found.setdefault(intent.src, []).append(intent)
    return found


def standing_jobs(flows: int, job_flows: int = JOB_FLOWS) -> list[bytes]:
    """Return encoded submissions of `job0`, `job1` and so on. Only the first may be short."""
    whole_jobs, rest = divmod(flows, job_flows)
    sizes = [rest] if rest else []
    sizes += [job_flows] * whole_jobs
    return [_submission(number, size) for number, size in enumerate(sizes)]


@cache
def _submission(number: int, flows: int) -> bytes:
    intents = rings(f"job{number}", flows, range(1, HOSTS + 1), STANDING_PORT + number)
    return SubmitRequest(intents=intents).SerializeToString()
