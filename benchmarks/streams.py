"""A stream of jobs on a production cluster's shape, placed by ISN and by simpler rules.

The shape is that of the Alibaba Lingjun 2023 data set (Apache-2.0): 847 hosts in three pods. It
gives no uplinks, so those are assumed.

A stream is 150 rings, all-to-alls and pipelines of 1 to 128 hosts, which keep the cluster up to 90%
full. The rule of fewest switches is aware of pods, and puts ranks in the fabric's order.
"""

import random
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.paths import plan_paths
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_tools.place.advice import place
from isn_tools.place.jobs import Running, flows_of, joined, offered_bps
from isn_tools.place.pool import Pool
from isn_tools.place.prediction import PAYLOAD_SHARE
from isn_tools.place.request import Request
from isn_tools.profile.profile import Part, Pattern, Profile

#: For each pod, by a top-of-rack switch's number of hosts: how many such switches it has.
PODS = (
    {3: 1, 5: 1, 6: 3, 7: 8, 8: 35},
    {2: 2, 5: 1, 6: 4, 7: 7, 8: 28},
    {2: 1, 4: 2, 5: 5, 6: 8, 7: 8, 8: 5},
)
RATE_BPS, GPUS, JOBS, FULL = 400e9, 8, 150, 0.9
_SIZES = (1, 2, 2, 4, 4, 6, 8, 8, 12, 16, 16, 24, 32, 32, 48, 64, 128)
_PATTERNS = (Pattern.RING, Pattern.RING, Pattern.ALL_TO_ALL, Pattern.PIPELINE)
#: With nothing in the way, a step takes a second, and 30% of that is communication.
_COMPUTE_SECONDS, _BYTES = 0.7, 0.3 * RATE_BPS * PAYLOAD_SHARE / 8


class Ask(NamedTuple):
    hosts: int
    profile: Profile
    free: list[int]
    running: list[Running]
    rng: random.Random


def cluster(spines: int, cores_each: int) -> Pool:
    """Each leaf has a link to each spine of its pod, and each spine has `cores_each` up."""
    rng, hosts, links = random.Random(0), list[Host](), list[Link]()
    cores = [[f"core{s}-{c}" for c in range(cores_each)] for s in range(spines)]

    def join(lower: str, upper: str) -> None:
        links.append(Link(Port(lower, upper), Port(upper, lower), RATE_BPS))

    for pod, counts in enumerate(PODS):
        sizes = [size for size, count in counts.items() for _ in range(count)]
        for number, size in enumerate(rng.sample(sizes, len(sizes))):
            leaf = f"leaf{pod}-{number}"
            for slot in range(size):
                nic = Nic(leaf, f"10.{pod}.{number}.{slot + 1}")
                hosts.append(Host(f"h{len(hosts)}", (nic,), {"gpus": GPUS}))
                join(hosts[-1].name, leaf)
            for spine in range(spines):
                join(leaf, f"spine{pod}-{spine}")
        for spine in range(spines):
            for core in cores[spine]:
                join(f"spine{pod}-{spine}", core)
    switches = tuple(map(Switch, dict.fromkeys(link.b.node for link in links)))
    return Pool(Fabric(Topology("cluster", switches, tuple(hosts), tuple(links))))


def first_fit(pool: Pool, ask: Ask) -> list[int]:
    return ask.free[: ask.hosts]


def at_random(pool: Pool, ask: Ask) -> list[int]:
    return ask.rng.sample(ask.free, ask.hosts)


def fewest_switches(pool: Pool, ask: Ask) -> list[int]:
    """As Slurm's tree does: the tightest pod that fits, and in it the fewest leaves."""

    def fill(hosts: list[int], count: int, level: int) -> list[int]:
        if level < 0:
            return hosts[:count]
        groups: dict[int, list[int]] = {}
        for host in hosts:
            groups.setdefault(pool.group[level, host], []).append(host)
        left, chosen = sorted(groups.values(), key=len), list[int]()
        while len(left[-1]) < count - len(chosen):
            chosen += left.pop()
        last = next(group for group in left if len(group) >= count - len(chosen))
        return chosen + fill(last, count - len(chosen), level - 1)

    one_leaf = np.bincount(pool.group[0, ask.free]).max() >= ask.hosts
    return fill(ask.free, ask.hosts, 0 if one_leaf else 1)


def advised(pool: Pool, ask: Ask) -> list[int]:
    return list(place(pool, Request(ask.hosts * GPUS), ask.profile, ask.running).options[0].hosts)


POLICIES: dict[str, Callable[[Pool, Ask], list[int]]] = {
    "random": at_random,
    "first fit": first_fit,
    "fewest switches": fewest_switches,
    "isn place": advised,
}


def step_seconds(pool: Pool, running: list[Running]) -> list[float]:
    """Plan all jobs' flows at once, which `isn place` itself does not."""
    flows, graph = joined([job.flows for job in running]), pool.fabric.graph
    seconds = np.zeros(0)
    if len(flows.src):
        load = offered_bps(pool, flows) / RATE_BPS
        paths = plan_paths(graph, flows.src, flows.dst, load, effort=0.1).paths
        unlimited = np.full(len(paths), np.inf)
        rates = fair_rates(Routes.of_paths(paths), graph.capacity_bps, flows.weight, unlimited)
        seconds = _BYTES * flows.part * 8 / PAYLOAD_SHARE / rates.rate_bps
    by_job = np.split(seconds, np.cumsum([len(job.flows.src) for job in running])[:-1])
    return [_COMPUTE_SECONDS + float(each.max(initial=0)) for each in by_job]


def mean_step_seconds(pool: Pool, policy: str, seed: int) -> float:
    """Jobs keep coming, and others end at random to make room. Every policy sees the same ones.

    The simpler rules get their hosts in the fabric's order, as ISN would put them.
    """
    stream, running, means = random.Random(seed), list[Running](), []
    for number in range(JOBS):
        size, pattern = stream.choice(_SIZES), stream.choice(_PATTERNS)
        while size + sum(len(job.hosts) for job in running) > FULL * len(pool.names):
            running.pop(stream.randrange(len(running)))
        free = sorted(set(range(len(pool.names))).difference(*(job.hosts for job in running)))
        profile = Profile((Part(pattern, _BYTES),), _COMPUTE_SECONDS)
        hosts = POLICIES[policy](pool, Ask(size, profile, free, running, random.Random(number)))
        assert len(hosts) == len(set(hosts) & set(free)) == size
        hosts = hosts if policy == "isn place" else sorted(hosts)
        running.append(Running(str(number), hosts, flows_of(pool, hosts, pattern, 0)))
        means.append(fmean(step_seconds(pool, running)))
    return fmean(means)
