"""How good the allocator's plans are (computed).

python -m benchmarks.quality

The fabrics are small, and have failures, mixed rates or three tiers. The optimum is from SciPy's
MILP solver; where that takes more than 2 s, its lower bound stands in. ECMP is simulated, and first
fit is as in Hedera.
"""

from statistics import mean

import numpy as np

from benchmarks.targets import Targets, print_table
from isn_controller.allocator.paths import no_paths, plan_paths
from tests.support.fabrics import clos, random_flows
from tests.support.optimality import peaks

CASES = 200


def small_cases(targets: Targets) -> None:
    results = {
        kind: [peaks(seed, kind == "equal") for seed in range(CASES)]
        for kind in ("equal", "unequal")
    }
    methods = list(results["equal"][0])[:-1]
    ratios = {
        kind: [mean(c[m] / c["optimum"] for c in cases) for m in methods]
        for kind, cases in results.items()
    }
    rows = [[kind, *(f"{ratio:.3f}" for ratio in row)] for kind, row in ratios.items()]
    print_table(
        f"Busiest link over the MILP optimum, mean of {CASES} cases", [["flows", *methods], *rows]
    )
    optimal = mean(case["ISN"] <= case["optimum"] * (1 + 1e-4) for case in results["equal"])
    targets.check("equal flows: share of cases at the optimum", optimal, ">=", 0.95)
    targets.check("unequal flows: mean over the optimum", ratios["unequal"][-1], "<=", 1.05)
    worse = sum(
        case["ISN"] > min(case["first fit"], case["least loaded"]) * (1 + 1e-9)
        for cases in results.values()
        for case in cases
    )
    targets.check("cases worse than either greedy method", worse, "<=", 0)


def churn(seed: int) -> tuple[bool, int, int]:
    """Make 1,000 changes. Return whether the plan matches a fresh one, its moves and admissions."""
    rng = np.random.default_rng(seed)
    fabric = clos(leaves=16, spines=8, hosts_per_leaf=8)
    graph = healthy = fabric.graph
    src, dst = random_flows(rng, fabric, 0)
    paths, job, down = no_paths(graph, 0), np.empty(0, np.int64), list[int]()
    moves = admitted = 0
    for change in range(1000):
        if rng.random() < 0.1:
            if down and rng.random() < len(down) / 6:
                down.pop(rng.integers(len(down)))
            else:
                down.append(int(rng.choice(graph.uplinks)))
            capacity_bps = healthy.capacity_bps.copy()
            capacity_bps[[link ^ side for link in down for side in (0, 1)]] = 0
            graph = healthy._replace(capacity_bps=capacity_bps)
        elif rng.random() < len(src) / 256:
            keep = job != rng.choice(job)
            src, dst, paths, job = src[keep], dst[keep], paths[keep], job[keep]
        else:
            ring = rng.choice(len(fabric.nics), rng.integers(2, 17), replace=False).astype(np.int32)
            src, dst = np.append(src, ring), np.append(dst, np.roll(ring, 1))
            paths = np.vstack([paths, no_paths(graph, len(ring))])
            job, admitted = np.append(job, np.full(len(ring), change)), admitted + len(ring)
        plan = plan_paths(graph, src, dst, np.ones(len(src)), previous=paths)
        moves += int(((paths != plan.paths).any(axis=1) & (paths[:, 0] >= 0)).sum())
        paths = plan.paths
    return (
        plan.peak <= plan_paths(graph, src, dst, np.ones(len(src))).peak * (1 + 1e-9),
        moves,
        admitted,
    )


def main() -> None:
    targets = Targets()
    small_cases(targets)
    as_good, moves, admitted = np.array([churn(seed) for seed in range(40)]).sum(axis=0)
    targets.check(
        "after 1,000 changes: share of 40 runs as good as a fresh plan", as_good / 40, ">=", 0.95
    )
    print(f"       running flows moved, per flow admitted: {moves / admitted:.2f}")
    targets.exit()


if __name__ == "__main__":
    main()
