"""The lab's throughput, drop and fairness targets. Needs root, an idle machine and half an hour.

python -m benchmarks.lab [allreduce] [bbr] [leaf-ring] [alltoall] [incast] [two-jobs] [phases]
                         [routed] [fat-tree] [routed-fat-tree] [private-islands] [fabric-islands]

A seed fixes ECMP's collisions, so its figures vary with the seed and little with the run. The first
mode that steers pays for the probes, and later ones find them in the cache.
"""

import json
import subprocess
import sys
from statistics import median

from benchmarks.targets import Targets, print_table
from isn_lab.results.run import Run
from isn_lab.results.summary import by_mode, table

ALL_MODES, RIVALS = "ecmp,ecmp16,lb,cc,isn,ideal", ("ecmp", "ecmp16", "lb")
#: At its own 8 Mbit/s, sixteen ranks and twenty switches fill two cores.
FAT_TREE = "--topology fat-tree-4 --link-rate 5Mbps"
ISLANDS = ("private-islands", "fabric-islands")
#: At 25 Mbit/s, the islands' own traffic and PyTorch fill two cores.
ISLAND_OPTIONS = "--modes ecmp,isn,ideal --link-rate 10Mbps --islands"
STEERED = ("allreduce", "routed", "fat-tree", "routed-fat-tree", *ISLANDS)
CASES = {
    "allreduce": f"--modes {ALL_MODES}",
    "bbr": f"--modes {ALL_MODES} --tcp bbr",
    "leaf-ring": "--modes ecmp,ecmp16,isn,ideal --ring leaf",
    "routed": "--modes ecmp,ecmp16,isn,ideal --fabric routed",
    "fat-tree": f"--modes isn,ideal {FAT_TREE}",
    "routed-fat-tree": f"--modes isn,ideal {FAT_TREE} --fabric routed",
    **{case: f"{ISLAND_OPTIONS} {case.partition('-')[0]}" for case in ISLANDS},
    **{
        workload: f"--modes {','.join(RIVALS)},isn --workload {workload}"
        for workload in ("alltoall", "incast", "two-jobs", "phases")
    },
}


def measure(options: str, topology: str = "leaf-spine-8", seeds: int = 5) -> list[Run]:
    arguments = f"run --topology {topology} " * ("--topology" not in options) or "run "
    arguments += f"--seeds {seeds} {options}"
    command = [sys.executable, "-m", "isn_lab", *arguments.split(), "--json"]
    document = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    runs = [Run(**run) for run in document["runs"]]
    print_table(f"`isn-lab {arguments}` (emulated)", table(runs))
    return runs


def judge_steering(case: str, modes: dict[str, list[Run]], targets: Targets) -> None:
    isn = modes["isn"]
    targets.check(f"{case}: efficiency", median(run.efficiency or 0 for run in isn), ">=", 0.982)
    targets.check(f"{case}: pins", max(run.pins or 0 for run in isn), "<=", 0)
    unsteered = sum(n for run in isn for name, n in run.mechanisms.items() if name != "steer")
    targets.check(f"{case}: flows that were not steered", unsteered, "<=", 0)
    start = {mode: median(run.warmup_seconds or 0 for run in modes[mode]) for mode in modes}
    cold = "lb" if "lb" in modes else "isn"  # the first to be steered finds nothing in the cache
    targets.check(f"{case}: warm-up beyond ideal's, s", start[cold] - start["ideal"], "<", 1)
    probes = median((run.probes or 0) / sum(run.mechanisms.values()) for run in modes[cold])
    print(f"       probes a flow, later checks included: {probes:.0f}")
    print(f"       warm-up, s: { {mode: round(seconds, 2) for mode, seconds in start.items()} }")


def judge(case: str, runs: list[Run], targets: Targets) -> None:
    modes = by_mode(runs)
    isn = modes["isn"]
    speed = {mode: median(run.busbw_bps for run in group) for mode, group in modes.items()}
    best_rival = max(speed.get(mode, 0) for mode in RIVALS)
    if best_rival:
        targets.check(f"{case}: isn over the best rival", speed["isn"] / best_rival, ">=", 0.97)
    if case in STEERED:
        judge_steering(case, modes, targets)
    if case == "allreduce":
        targets.check("share of the link", median(run.line_rate_share for run in isn), ">=", 0.9)
        targets.check("isn over ecmp", speed["isn"] / speed["ecmp"], ">=", 1.8)
        targets.check("isn over ecmp16", speed["isn"] / speed["ecmp16"], ">", 1)
    if case in ISLANDS:
        targets.check("share of the link", median(run.line_rate_share for run in isn), ">=", 0.85)
    if case == "incast":
        drops = {mode: sum(run.drops for run in modes[mode]) for mode in ("lb", "isn")}
        targets.check("drops of isn over lb's", drops["isn"] / drops["lb"], "<=", 0.01)
    if case == "two-jobs":
        ratio = median(run.shares_bps["heavy"] / run.shares_bps["light"] for run in isn)
        targets.check("error in the 3:1 shares", abs(ratio / 3 - 1), "<=", 0.05)
        alone = median(run.shares_bps["light_alone"] for run in isn)
        unpaced = median(run.shares_bps["light_alone"] for run in modes["lb"])
        targets.check("a job alone, over the same unpaced", alone / unpaced, ">=", 0.97)
    memory_mb = max(run.controller_memory_bytes for run in runs) / 1e6
    targets.check(f"{case}: the daemon's peak memory, MB", memory_mb, "<", 400)
    confirm_ms = median(1e3 * (run.confirm_seconds or 0) for run in isn)
    warmup = {mode: median(run.warmup_drops for run in group) for mode, group in modes.items()}
    print(f"       all ranks starting at once: paths confirmed in {confirm_ms:.0f} ms")
    print(f"       drops while warming up: {warmup}")


def main() -> None:
    targets = Targets()
    for case in sys.argv[1:] or CASES:
        judge(case, measure(CASES[case]), targets)
    targets.exit()


if __name__ == "__main__":
    main()
