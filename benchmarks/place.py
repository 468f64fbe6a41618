"""`isn place`: its quality, its speed, and its advice in the lab, which needs root.

python -m benchmarks.place [exhaustive] [stream] [speed] [lab]     # stream takes half an hour
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from benchmarks import streams
from benchmarks.targets import Targets, print_table
from tests.lab import placed
from tests.support.live_lab import live_lab
from tests.support.placing import over_exhaustive, small_case

CASES, SEEDS = 60, range(20, 44)
#: Spines a pod, and each one's links up.
UPLINKS = ((8, 5), (4, 10), (2, 20))
LARGE = """version: 1
clos: {pods: 8, leaves: 64, spines: 16, cores: 64, hosts_per_leaf: 32, rails: 8,
       rate: 400Gbps, inventory: {gpus: 8, power: 700W}}"""


def exhaustive(targets: Targets) -> None:
    found = [over_exhaustive(*small_case(random.Random(seed))) for seed in range(CASES)]
    for cost, ratios in zip(("step time", "burden"), zip(*found, strict=True), strict=True):
        print(f"       mean {fmean(ratios):.4f}; {sum(r > 1.05 for r in ratios)} are over 1.05")
        targets.check(f"{cost} over exhaustive search, worst of {CASES}", max(ratios), "<=", 1.05)


def stream(targets: Targets) -> None:
    rows: list[list[object]] = [["uplinks", *streams.POLICIES]]
    for spines, cores_each in UPLINKS:
        pool = streams.cluster(spines, cores_each)
        name = f"{spines} a leaf, {spines * cores_each} a pod"
        means = [
            [streams.mean_step_seconds(pool, policy, seed) for policy in streams.POLICIES]
            for seed in SEEDS
        ]
        *others, ours = overall = [fmean(column) for column in zip(*means, strict=True)]
        rows.append([name, *(f"{mean:.4f}" for mean in overall)])
        print(
            f"       by seed, over the best other: {[round(m[-1] / min(m[:-1]), 3) for m in means]}"
        )
        targets.check(f"{name}: mean step time over the best other's", ours / min(others), "<", 1)
    print_table("Mean step time in seconds (simulated)", rows)


def speed(targets: Targets) -> None:
    rng, hosts, lines = random.Random(0), [f"h{i}" for i in range(1, 2049)], list[str]()
    while hosts:  # jobs of all kinds, with gaps between them
        size = rng.choice((1, 4, 8, 20, 40, 64))
        if rng.random() < 0.75:
            pattern = rng.choice(("ring", "ring", "all-to-all", "pipeline"))
            lines.append(f"{len(lines)} {','.join(hosts[:size])} {pattern}")
        del hosts[:size]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "large.yaml").write_text(LARGE)
        for state, jobs in (("empty", ""), ("three quarters full", "\n".join(lines))):
            for pattern in ("ring", "all-to-all"):
                Path(folder, "running").write_text(jobs)
                Path(folder, "job").write_text(
                    f"version: 1\npattern: {pattern}\nbytes: 50GB\ncompute: 300ms"
                )
                solve, whole, peak = map(
                    median, zip(*(_timed(folder) for _ in range(3)), strict=True)
                )
                print(f"       {state}, {pattern}: the whole command takes {whole:.2f} s")
                targets.check("seconds to choose 1,024 of 16,384 accelerators", solve, "<", 1)
                targets.check("the command's peak memory in MB", peak, "<", 500)


def _timed(folder: str) -> tuple[float, float, float]:
    options = "--topology large.yaml --gpus 1024 --profile job --running running --json"
    command, began = (
        [sys.executable, "-m", "isn_tools", "place", *options.split()],
        time.monotonic(),
    )
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        answer = json.loads(process.stdout.read())
        peak_mb = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
    return answer["solve_seconds"], time.monotonic() - began, peak_mb


def lab(targets: Targets) -> None:
    rows: list[list[object]] = [["placement", "hosts", "predicted", "measured", "range"]]
    with (
        tempfile.TemporaryDirectory() as folder,
        live_lab(Path(folder), "oversubscribed-8", "--link-rate", placed.RATE) as live,
    ):
        for scattered in ("h1 h5 h2 h6 h3 h7", "h1 h5 h2 h6 h3 h7 h4 h8"):
            hosts, medians = scattered.split(), {}
            advice = placed.advice(live, "--gpus", len(hosts))
            for name, ranked in (("advised", advice["hosts"]), ("scattered", hosts)):
                steps = placed.step_seconds(live, ranked, steps=8)
                medians[name] = median(steps)
                predicted = f"{advice['step_seconds']:.3f}" if name == "advised" else ""
                spread = f"{min(steps):.3f}-{max(steps):.3f}"
                rows.append([name, " ".join(ranked), predicted, f"{medians[name]:.3f}", spread])
            error = abs(advice["step_seconds"] / medians["advised"] - 1)
            targets.check(f"{len(hosts)} hosts: error of the predicted step", error, "<=", 0.1)
            gain = medians["scattered"] / medians["advised"]
            targets.check(f"{len(hosts)} hosts: scattered over advised", gain, ">", 1.1)
    print_table("Step times in seconds on oversubscribed-8 (emulated)", rows)


def main() -> None:
    parts, targets = {f.__name__: f for f in (exhaustive, stream, speed, lab)}, Targets()
    for name in sys.argv[1:] or parts:
        parts[name](targets)
    targets.exit()


if __name__ == "__main__":
    main()
