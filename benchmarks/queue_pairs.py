"""Queue pairs planned as they connect, against ECMP and against a plan that knows them all.

python -m benchmarks.queue_pairs [GPUS...]

Simulated. The controller's own planner gets the requests that ranks would make, and every planned
path is taken to have a port. Each pattern runs alone. Its time is the load of its fullest link,
NICs' links included, over that on a perfect switch.

Ranks connect their tensor, expert, pipeline and data-parallel patterns in turn. A figure is that of
the worst pattern and layout.
"""

import heapq
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from benchmarks.targets import Targets, print_table
from isn_controller.allocator.ecmp import hashed_paths
from isn_controller.allocator.graph import NO_LINK, Graph, IntArray
from isn_controller.allocator.paths import no_paths, plan_paths
from isn_controller.flows.births import GROUP, Births, PortRequest
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric

#: By GPUs. Hosts have 8, each with a NIC on its own rail. Neither is oversubscribed.
FABRICS = {
    1024: {"leaves": 32, "spines": 32, "hosts_per_leaf": 32},
    16_384: {"pods": 16, "leaves": 32, "spines": 32, "cores": 1024, "hosts_per_leaf": 32},
}
QUEUE_PAIRS = (1, 2, 4, 16)
ECMP_SEEDS = 5
#: Ranks begin up to this long apart. A step of the controller and its answer take the second time.
SKEW_SECONDS = 2.0
STEP_SECONDS = 0.005


class Layout(NamedTuple):
    tp: int
    pp: int
    ep: int = 1
    #: Hosts are drawn at random, and not taken in the order of their leaves.
    scattered: bool = False

    def __str__(self) -> str:
        return f"tp={self.tp} pp={self.pp} ep={self.ep}" + (", scattered" if self.scattered else "")


LAYOUTS = [Layout(8, 1), Layout(8, 4), Layout(16, 8), Layout(2, 2, 32), Layout(8, 2, 8)]
LAYOUTS += [layout._replace(scattered=True) for layout in (LAYOUTS[1], LAYOUTS[4])]
#: A pattern's name, and the two ranks of each of the connections that are made in one go.
Round = tuple[str, IntArray, IntArray]


def rounds(layout: Layout, gpus: int) -> Iterator[Round]:
    """Ranks are numbered as by Megatron-LM. Each pattern connects when a first step reaches it."""
    rank = np.arange(gpus, dtype=np.int32).reshape(layout.pp, -1, layout.tp)
    yield "tensor", rank, np.roll(rank, -1, axis=2)
    experts = rank.reshape(layout.pp, -1, layout.ep, layout.tp)
    for step in range(1, layout.ep):
        yield "expert", experts, np.roll(experts, -step, axis=2)
    yield "pipeline", rank[:-1], rank[1:]
    yield "pipeline back", rank[1:], rank[:-1]
    yield "data", rank, np.roll(rank, -1, axis=1)


def connections(layout: Layout, gpus: int) -> list[Round]:
    """Return the rounds by NIC, without what stays inside a host."""
    hosts = np.arange(gpus // 8)
    if layout.scattered:
        np.random.default_rng(0).shuffle(hosts)
    nic = (8 * hosts[:, None] + np.arange(8)).ravel().astype(np.int32)
    found = []
    for name, src, dst in rounds(layout, gpus):
        if (leaves_host := src // 8 != dst // 8).any():
            found.append((name, nic[src[leaves_host]], nic[dst[leaves_host]]))
    return found


def plan_as_they_come(graph: Graph, made: list[Round], size: int) -> list[IntArray]:
    """Return each round's paths. A connection is made once both its ranks have reached it."""
    held: dict[int, tuple[IntArray, IntArray]] = defaultdict(
        lambda: (np.zeros(0, np.int32), no_paths(graph, 0))
    )
    births, load = Births(graph, lambda first, _: held[first]), np.zeros(len(graph.head) + 1)
    ends = [(a, b) for _, src, dst in made for a, b in zip(src.tolist(), dst.tolist(), strict=True)]
    starts = np.cumsum([0, *(len(src) for _, src, _ in made)])
    # By NIC: for each round that it has yet to finish, its connections that are still to be made.
    work: dict[int, list[set[int]]] = defaultdict(list)
    for first, last in pairwise(starts):
        own = defaultdict(set)
        for number in range(first, last):
            for nic in ends[number]:
                own[nic].add(number)
        for nic, numbers in own.items():
            work[nic].append(numbers)
    random = np.random.default_rng(1)
    arrivals = sorted((random.uniform(0, SKEW_SECONDS), nic) for nic in work)
    reached, ordinal = np.zeros(len(ends), np.int8), defaultdict[int, int](int)
    paths = np.empty((len(ends), size, 2 * graph.tiers), np.int32)
    now = 0.0
    while arrivals or len(births):
        now += STEP_SECONDS
        while arrivals and arrivals[0][0] <= now:
            for number in work[heapq.heappop(arrivals)[1]][0]:
                reached[number] += 1
                if reached[number] == 2:
                    src, dst = ends[number]
                    births.ask(PortRequest("", number, "job", src, dst, size, 0, ordinal[src]), now)
                    ordinal[src] += 1
        born = defaultdict(list)
        for request, turn, own_paths in births.plan(graph, load[:-1], now):
            paths[request.id] = own_paths
            born[turn - GROUP].append(own_paths)
            for nic in ends[request.id]:
                work[nic][0].remove(request.id)
                if not work[nic][0]:
                    del work[nic][0]
                    if work[nic]:
                        heapq.heappush(arrivals, (now, nic))
        for first, new in born.items():
            turns = np.tile(np.arange(first, first + size, dtype=np.int32), len(new))
            held[first] = np.append(held[first][0], turns), np.concatenate([held[first][1], *new])
            np.add.at(load, np.concatenate(new), 1)
    assert reached.min() == 2
    return np.split(paths, starts[1:-1])


def slowdown(graph: Graph, paths: IntArray) -> float:
    load = np.bincount(paths[paths != NO_LINK], minlength=len(graph.head))
    return float(load.max() / load[graph.cut < 0].max())


def compare(
    graph: Graph, made: list[Round], size: int
) -> Iterator[tuple[str, float, float, float]]:
    """Yield each pattern, and its slowdown under ECMP, under ISN and when planned offline."""
    planned = plan_as_they_come(graph, made, size)
    for name in dict.fromkeys(name for name, _, _ in made):
        own = [number for number, each in enumerate(made) if each[0] == name]
        src, dst = (np.repeat(np.concatenate([made[n][end] for n in own]), size) for end in (1, 2))
        hashed = [slowdown(graph, paths) for paths in hashed_paths(graph, src, dst, ECMP_SEEDS)]
        online = slowdown(graph, np.concatenate([planned[number] for number in own]))
        offline = slowdown(graph, plan_paths(graph, src, dst, np.ones(len(src))).paths)
        yield name, float(np.median(hashed)), online, offline


def main() -> None:
    targets = Targets()
    for gpus in map(int, sys.argv[1:] or FABRICS):
        clos = Clos.model_validate(FABRICS[gpus] | {"rails": 8, "rate": "400Gbps"})
        graph = Fabric(clos.build("fabric")).graph
        cells = defaultdict(list)
        over_ecmp, over_offline = 0.0, defaultdict[bool, float](float)
        for layout, size in product(LAYOUTS, QUEUE_PAIRS):
            for name, ecmp, online, offline in compare(graph, connections(layout, gpus), size):
                cells[f"{layout}: {name}"].append(f"{ecmp:.2f}, {online:.2f}, {offline:.2f}")
                over_ecmp = max(over_ecmp, online / ecmp)
                over_offline[layout.scattered] = max(
                    over_offline[layout.scattered], online / offline
                )
        rows = [
            ["queue pairs", *map(str, QUEUE_PAIRS)],
            *([key, *row] for key, row in cells.items()),
        ]
        print_table(f"{gpus:,} GPUs (simulated): slowdown under ECMP, ISN, an offline plan", rows)
        targets.check(f"{gpus:,} GPUs: time over ECMP's, at worst", over_ecmp, "<=", 1)
        for scattered, worst in over_offline.items():
            hosts = "scattered" if scattered else "in order"
            targets.check(
                f"hosts {hosts}: time over the offline plan's, at worst", worst, "<=", 1.1
            )
    targets.exit()


if __name__ == "__main__":
    main()
