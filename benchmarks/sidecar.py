"""Unmodified programs under `isn-agent run`. Needs root, an idle machine and half an hour.

python -m benchmarks.sidecar [gloo] [mixed] [iperf3]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.live import LAB, LiveLab, next_line
from benchmarks.targets import Targets, print_table
from isn_controller.topology.file import dump_topology, load_topology
from isn_lab.testbed.adapt import one_switch

SEEDS = 5
SIDECAR = [sys.executable, "-m", "isn_agent", "run", "--"]
GLOO_JOB = [sys.executable, str(Path(__file__).parents[1] / "examples/gloo_job.py")]
IPERF3 = ["iperf3", "--json", "--time", "4", "--client"]


def gloo_runs(modes: str, *options: str, topology: str = "leaf-spine-8") -> dict[str, list[Any]]:
    """Return the job's own reports, by mode and seed. In `ecmp` the sidecar only starts the job."""
    label = 'exec "$@" 2>/dev/null | sed "s/^/$ISN_LAB_MODE $ISN_LAB_SEED /"'
    lab = [*LAB, "run", "--topology", topology, "--modes", modes, "--seeds", str(SEEDS), "--"]
    command = [*lab, "sh", "-c", label, "sh", *SIDECAR, *GLOO_JOB, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    best: dict[str, dict[str, Any]] = defaultdict(dict)
    for line in (line for line in done.stderr.splitlines() if '{"rounds"' in line):
        mode, seed, text = line.split(maxsplit=2)
        tries = [json.loads(text), *filter(None, [best[mode].get(seed)])]  # `ideal` has two
        best[mode][seed] = max(tries, key=speed)
    assert all(len(best[mode]) == SEEDS for mode in modes.split(",")), done.stderr
    return {mode: list(by_seed.values()) for mode, by_seed in best.items()}


def speed(report: Any, after: float = 0.0, until: float = float("inf")) -> float:
    """Return the bus bandwidth in Mbit/s of the rounds that end between these times."""
    rounds = [(began, end) for began, end in report["rounds"] if after < end and began < until]
    return float(8e-6 * report["bus_bytes"] * len(rounds) / (rounds[-1][1] - rounds[0][0]))


def show(title: str, speeds: dict[str, list[float]]) -> None:
    rows = [[name, *(f"{v:.2f}" for v in (median(each), *each))] for name, each in speeds.items()]
    print_table(f"{title}: Mbit/s (emulated)", [["", "median", *range(SEEDS)], *rows])


def gloo(targets: Targets) -> None:
    runs = gloo_runs("ecmp,isn,ideal")
    speeds = {mode: [speed(report, 1.0) for report in reports] for mode, reports in runs.items()}
    speeds["isn, the round under way at 1 s"] = [speed(r, 1.0, 1.0) for r in runs["isn"]]
    speeds["isn, from the start"] = list(map(speed, runs["isn"]))
    show("Gloo all-reduce, from 1 s on", speeds)
    ecmp, isn, ideal, early, _ = map(median, speeds.values())
    targets.check("gloo: over ecmp", isn / ecmp, ">=", 1.8)
    targets.check("gloo: of ideal", isn / ideal, ">=", 0.95)
    targets.check("gloo: of ideal, at 1 s", early / ideal, ">=", 0.95)


def mixed(targets: Targets) -> None:
    for topology in ("leaf-spine-8", "oversubscribed-8"):
        runs = gloo_runs("ecmp,isn", "--mixed", "--rounds=6", topology=topology)
        speeds = {mode: list(map(speed, reports)) for mode, reports in runs.items()}
        show(f"Gloo in phases on {topology}", speeds)
        worst = min(speeds["isn"]) / max(speeds["ecmp"])
        targets.check(
            f"{topology}: the slowest run with, over the fastest without", worst, ">=", 0.97
        )


def iperf3_rates(lab: LiveLab, prefix: list[str], kill_controller: bool = False) -> list[float]:
    """Run eight crossing streams at once. Return the slowest one's rate in each second."""
    pairs = [(f"h{i}", f"h{i + 4}", f"10.0.2.{i}") for i in range(1, 5)]
    pairs += [(f"h{i + 4}", f"h{i % 4 + 1}", f"10.0.1.{i % 4 + 1}") for i in range(1, 5)]
    servers = [
        lab.start(dst, "iperf3", "--server", "--one-off", "--forceflush") for _, dst, _ in pairs
    ]
    for server in servers:
        next_line(server)
    wait = ["sh", "-c", 'echo ready; read go; exec "$@"', "sh"]
    clients = [lab.start(src, *prefix, *wait, *IPERF3, address) for src, _, address in pairs]
    for client in clients:
        next_line(client)
    for client in clients:
        print(file=client.stdin, flush=True)
    if kill_controller:
        time.sleep(1)
        lab.output("leaf1", "sh", "-c", f"kill -9 {lab.state['controller_pid']}")
    for client in clients:
        client.communicate()
    seconds = []
    for server in servers:  # what arrived; a sender counts what it has only buffered
        rows = [line.split() for line in server.communicate()[0].splitlines() if "bits/sec" in line]
        scale = {"Mbits/sec": 1.0, "Kbits/sec": 1e-3, "bits/sec": 1e-6}
        seconds.append([float(row[6]) * scale[row[7]] for row in rows[:4]])
    return [min(second) for second in zip(*seconds, strict=True)]


def iperf3(targets: Targets) -> None:
    speeds = defaultdict(list)
    for seed in range(SEEDS):
        with LiveLab("--seed", seed) as lab:
            speeds["ecmp"].append(iperf3_rates(lab, [])[1])
            speeds["isn"].append(iperf3_rates(lab, SIDECAR)[1])
            speeds["controller killed at 1 s"].append(iperf3_rates(lab, SIDECAR, True)[3])
    with tempfile.NamedTemporaryFile("w") as file:
        print(dump_topology(one_switch(load_topology("leaf-spine-8"))), file=file, flush=True)
        with LiveLab("--topology", file.name) as lab:
            speeds["ideal"] = [iperf3_rates(lab, [])[1] for _ in range(SEEDS)]
    show("The slowest of 8 iperf3 streams, in its second second", speeds)
    ecmp, isn, killed, ideal = map(median, speeds.values())
    targets.check("iperf3: over ecmp", isn / ecmp, ">=", 1.8)
    targets.check("iperf3: of ideal", isn / ideal, ">=", 0.95)
    targets.check("iperf3: over ecmp, the controller killed", killed / ecmp, ">=", 1)


def main() -> None:
    targets, cases = Targets(), {case.__name__: case for case in (gloo, mixed, iperf3)}
    for name in sys.argv[1:] or cases:
        cases[name](targets)
    targets.exit()


if __name__ == "__main__":
    main()
