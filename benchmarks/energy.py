"""Phase times that `isn energy` predicts, beside those of lab runs. Needs root and an idle machine.

python -m benchmarks.energy [blocking] [overlapped] [ddp] [saving]

Links run at 10 Mbit/s, and timed waits stand in for loading and computing.
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.live import LiveLab
from benchmarks.targets import Targets, print_table
from isn_controller.topology.file import dump_topology, load_topology
from isn_tools.energy.figures import PHASES

EXAMPLE = Path(__file__).parents[1] / "examples/energy.py"
TOPOLOGY, RATE_BPS = "leaf-spine-8", 10e6
#: Every hop of a ring in this order crosses leaves.
HOSTS = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]
JOB = {"--steps": 11, "--load": 0.1, "--compute": 0.4, "--bytes": 600_000}
#: In the first steps ISN finds the paths, TCP its window, and DDP its buckets.
SKIP = 3
#: The ranks of the run that predictions are made from, and then of those that they are held to.
SIZES = {"blocking": (3, 2, 6), "overlapped": (3, 2, 6), "ddp": (2, 4)}


def record(lab: LiveLab, job: str, ranks: int, enforce: str = "both") -> Path:
    folder = lab.folder / f"{job}-{ranks}-{enforce}"
    address = load_topology(TOPOLOGY).hosts[0].nics[0].ip
    port = 29500 + len(list(lab.folder.iterdir()))
    shared = [f"WORLD_SIZE={ranks}", f"MASTER_ADDR={address}", f"MASTER_PORT={port}"]
    shared += ["SYNCCL_ALGORITHM=ring", "SYNCCL_RING=rank", "OMP_NUM_THREADS=1"]
    shared += [f"ISN_ENFORCE={enforce}", f"ISN_JOB={folder.name}", sys.executable]
    words: list[object] = ["-m", "benchmarks.energy_ddp", folder, *JOB.values()]
    if job != "ddp":
        words = [EXAMPLE, folder, *(f"{option}={value}" for option, value in JOB.items())]
        words.append(f"--buckets={4 if job == 'overlapped' else 1}")
    started = [lab.start(HOSTS[r], "env", f"RANK={r}", *shared, *words) for r in range(ranks)]
    if any(process.wait() for process in started):
        sys.exit("a rank failed")
    return folder


def energy(*options: object) -> Any:
    command = [sys.executable, "-m", "isn_tools", "energy", "--skip", SKIP, "--json"]
    return json.loads(subprocess.check_output(list(map(str, [*command, *options]))))


def scaling(lab: LiveLab, job: str, sizes: Sequence[int], targets: Targets) -> None:
    source = record(lab, job, sizes[0])
    rows: list[list[object]] = [["ranks", "phase", "predicted, ms", "measured, ms", "error"]]
    worst = 0.0
    for ranks in sizes[1:]:
        predicted = energy(source, "--ranks", ranks)["prediction"]["step_seconds"]
        run = energy(record(lab, job, ranks))
        for phase in PHASES:
            ours = predicted[phase]["value"] * 1e3
            real = run["phases"][phase]["seconds"]["value"] / run["steps"] * 1e3
            rows.append([ranks, phase, f"{ours:.1f}", f"{real:.1f}", f"{ours / real - 1:+.1%}"])
            worst = max(worst, abs(ours / real - 1))
    print_table(f"{job}: a step, from a run of {sizes[0]} ranks (emulated)", rows)
    targets.check(f"{job}: worst error in a phase's time", worst, "<=", 0.05)


def saving(lab: LiveLab) -> None:
    isn, ecmp = (record(lab, "blocking", len(HOSTS), enforce) for enforce in ("both", "none"))
    shipped, file = load_topology(TOPOLOGY), lab.folder / "slow.yaml"
    links = tuple(link._replace(rate_bps=RATE_BPS) for link in shipped.links)
    file.write_text(dump_topology(replace(shipped, links=links)))
    rows = [["", "ECMP, s", "ISN, s", "saved, s"]]
    for name, options in (
        ("two runs, under one hash (emulated)", ["--ecmp", ecmp]),
        ("predicted, under the median hash", ["--topology", file, "--saving"]),
    ):
        found = energy(isn, *options)["saving"]
        seconds = (found[side]["seconds"]["value"] for side in ("ecmp", "isn", "saved"))
        rows.append([name, *(f"{each:.2f}" for each in seconds)])
    print_table("ISN against ECMP, on eight ranks", rows)


def main() -> None:
    targets = Targets()
    with LiveLab("--topology", TOPOLOGY, "--link-rate", f"{RATE_BPS:.0f}bps") as lab:
        for job in sys.argv[1:] or [*SIZES, "saving"]:
            if job == "saving":
                saving(lab)
            else:
                scaling(lab, job, SIZES[job], targets)
    targets.exit()


if __name__ == "__main__":
    main()
