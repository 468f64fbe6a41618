"""How fast the allocator and `isn plan` are. Needs an idle machine.

python -m benchmarks.speed

The flows are a random permutation, with 64 spines, or 32 a pod on three tiers. Figures are medians
of 7.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import rustworkx

from benchmarks.targets import Targets, print_table
from isn_controller.allocator.graph import FloatArray, Graph, IntArray
from isn_controller.allocator.paths import Placement, no_paths, plan_paths
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_controller.warmup import compile_allocator
from tests.support.fabrics import clos

RADIX = 64


def timed(work: Callable[[], object], repeat: int = 7) -> float:
    seconds = []
    for _ in range(repeat):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def solve(
    graph: Graph, src: IntArray, dst: IntArray, weight: FloatArray, previous: IntArray | None = None
) -> Placement:
    placement = plan_paths(graph, src, dst, weight, previous=previous)
    fair_rates(Routes.of_paths(placement.paths), graph.capacity_bps, weight, weight * np.inf)
    return placement


def permutation(count: int) -> tuple[IntArray, IntArray]:
    order = np.random.default_rng(0).permutation(count).astype(np.int32)
    dst = np.empty_like(order)
    dst[order] = np.roll(order, 1)
    return np.arange(count, dtype=np.int32), dst


def two_tiers(nics: int) -> Graph:
    graph: Graph = clos(leaves=nics // RADIX, spines=RADIX, hosts_per_leaf=RADIX).graph
    return graph


def without(graph: Graph, links: IntArray) -> Graph:
    capacity_bps = graph.capacity_bps.copy()
    capacity_bps[links] = capacity_bps[links ^ 1] = 0
    return graph._replace(capacity_bps=capacity_bps)


def fresh_plans(count: int, targets: Targets) -> None:
    rng, graph, (src, dst), ones = (
        np.random.default_rng(0),
        two_tiers(count),
        permutation(count),
        np.ones(count),
    )
    leaves, crossing = count // RADIX, src // RADIX != dst // RADIX
    bipartite = rustworkx.PyGraph()
    bipartite.add_nodes_from(range(2 * leaves))
    pairs = np.stack([src // RADIX, leaves + dst // RADIX], axis=1)[crossing]
    bipartite.add_edges_from_no_data(list(map(tuple, pairs.tolist())))
    rival = timed(partial(rustworkx.graph_bipartite_edge_color, bipartite))
    tall = clos(pods=count // 1024, leaves=32, spines=32, cores=1024, hosts_per_leaf=32).graph
    cases = {
        "healthy": (graph, ones),
        "three tiers": (tall, ones),
        "5% of links failed": (without(graph, graph.uplinks[rng.random(count) < 0.05]), ones),
        "unequal flows": (graph, rng.uniform(0.1, 1, count)),
    }
    rows, seconds = [["rustworkx, colours only", f"{1e3 * rival:.1f}", ""]], {}
    for name, (fabric, weight) in cases.items():
        seconds[name] = timed(partial(solve, fabric, src, dst, weight))
        plan = solve(fabric, src, dst, weight)
        rows.append([name, f"{1e3 * seconds[name]:.1f}", f"{plan.peak / plan.lower_bound:.3f}"])
    print_table(
        f"A permutation of {count:,} flows: paths and rates",
        [["case", "ms", "peak over bound"], *rows],
    )
    targets.check(
        f"{count:,} flows: times faster than rustworkx", rival / seconds["healthy"], ">=", 5
    )
    for name in list(cases)[1:]:
        targets.check(
            f"{name}: time over the healthy case's", seconds[name] / seconds["healthy"], "<=", 20
        )


def changes(targets: Targets) -> None:
    count, rng = 16_384, np.random.default_rng(1)
    src, dst = permutation(count + 64)
    held_back = rng.permutation(count + 64)
    jobs = {
        "on busy hosts": (
            two_tiers(count),
            *np.append(
                np.stack(permutation(count)), rng.permutation(count)[:128].reshape(2, 64), 1
            ),
        ),
        "filling the fabric's last places": (two_tiers(count + 64), src[held_back], dst[held_back]),
    }
    for name, (graph, src, dst) in jobs.items():
        src, dst = src.astype(np.int32), dst.astype(np.int32)
        running = plan_paths(graph, src[:count], dst[:count], np.ones(count)).paths
        admit = partial(
            solve, graph, src, dst, np.ones(count + 64), np.vstack([running, no_paths(graph, 64)])
        )
        targets.check(f"admitting 64 flows {name}: ms", 1e3 * timed(admit), "<", 10)
        plan = admit()
        moved = (plan.paths[:count] != running).any(axis=1).sum()
        print(f"       {moved} flows moved; peak over bound {plan.peak / plan.lower_bound:.2f}")

    graph, (src, dst), worst = two_tiers(count), permutation(count), 0.0
    running = plan_paths(graph, src, dst, np.ones(count)).paths
    for link in rng.choice(graph.uplinks, 50):
        after = plan_paths(
            without(graph, np.array([link])), src, dst, np.ones(count), previous=running
        ).paths
        crossed = np.isin(running, (link, link ^ 1)).sum()
        worst = max(worst, (after != running).any(axis=1).sum() / max(crossed, 1))
    targets.check(
        "a failed link: flows moved per flow that crossed it, worst of 50", worst, "<=", 3
    )


def million() -> None:
    """Run in a process of its own, and print seconds and peak megabytes."""
    compile_allocator()
    graph, (src, dst) = two_tiers(131_072), permutation(1 << 20)
    keep = src // 8 != dst // 8
    seconds = timed(partial(solve, graph, src[keep] // 8, dst[keep] // 8, np.ones(keep.sum())), 1)
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)


def commands(targets: Targets) -> None:
    def run(*arguments: object) -> str:
        return subprocess.check_output([sys.executable, "-m", *map(str, arguments)], text=True)

    seconds, megabytes = map(float, run("benchmarks.speed", "million").split())
    targets.check("a million flows: seconds", seconds, "<", 5)
    targets.check("a million flows: peak MB, with the fabric", megabytes, "<", 2000)
    plan = partial(run, "isn_tools", "plan", "--topology")
    small = timed(partial(plan, "leaf-spine-8", "--flows", "examples/flows.csv"), 3)
    targets.check("isn plan on 8 flows: seconds from start to exit", small, "<", 2)
    with tempfile.TemporaryDirectory() as folder:
        fabric, flows = Path(folder, "fabric.yaml"), Path(folder, "flows.csv")
        fabric.write_text(
            run(
                "isn_tools",
                "topology",
                "generate",
                "--leaves=256",
                "--spines=64",
                "--hosts-per-leaf=64",
            )
        )
        flows.write_text(
            "src,dst\n"
            + "".join(f"h{a + 1},h{b + 1}\n" for a, b in zip(*permutation(16_384), strict=True))
        )
        solves = []
        large = timed(
            lambda: solves.append(
                json.loads(plan(fabric, "--flows", flows, "--json"))["solve_seconds"]
            ),
            3,
        )
    targets.check("isn plan on 16,384 flows: seconds from start to exit", large, "<", 10)
    print(f"       its solve_seconds: {1e3 * median(solves):.1f} ms")


def main() -> None:
    compile_allocator()
    targets = Targets()
    for count in (16_384, 131_072):
        fresh_plans(count, targets)
    changes(targets)
    commands(targets)
    targets.exit()


if __name__ == "__main__":
    million() if sys.argv[1:] == ["million"] else main()
