"""The allocator beside simpler methods and the exact optimum, on small hard cases."""

import numpy as np

from isn_controller.allocator.paths import plan_paths
from tests.support import baselines
from tests.support.checker import Checker
from tests.support.fabrics import random_flows, rough


def peaks(seed: int, equal: bool, solver_seconds: float = 2) -> dict[str, float]:
    """Return each method's busiest link on a fabric with failures, mixed rates or 3 tiers."""
    rng = np.random.default_rng(seed)
    while True:
        fabric = rough(rng)
        checker, graph = Checker(fabric.topology), fabric.graph
        src, dst = random_flows(rng, fabric, int(rng.integers(8, 41 if equal else 25)))
        ways = [
            checker.all_paths(str(fabric.nics[a]), str(fabric.nics[b]))
            for a, b in zip(src, dst, strict=True)
        ]
        regular = graph.tiers == 2 and len(set(graph.capacity_bps[graph.uplinks])) == 1
        if not regular and any(len(paths) > 1 for paths in ways):
            break
    weight = np.ones(len(src)) if equal else rng.uniform(0.1, 1, len(src))
    planned = [fabric.path_names(path) for path in plan_paths(graph, src, dst, weight).paths]
    capacity = {port: rate / 100e9 for port, rate in checker.rate.items() if rate}
    choices = [[path[1:-1] for path in paths] or [[]] for paths in ways]
    problem = choices, weight.tolist(), capacity
    return {
        **{f"ECMP ×{n}": baselines.random_ecmp(*problem, n, rng) for n in (1, 4, 16)},
        "first fit": baselines.greedy(*problem, first_fit=True),
        "least loaded": baselines.greedy(*problem, first_fit=False),
        "ISN": float(checker.peak(planned, weight)) * 100e9,
        "optimum": baselines.optimum(*problem, solver_seconds),
    }
