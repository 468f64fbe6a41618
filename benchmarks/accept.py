"""`isn accept` in the lab, with its default limits. Needs root, an idle machine and 20 minutes.

python -m benchmarks.accept [healthy] [faults] [--seeds N]
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.targets import Targets, print_table
from tests.lab import planting
from tests.lab.cabling import swapped
from tests.lab.flows import isn
from tests.support.live_lab import live_lab

HEALTHY_RUNS = 10
KINDS: dict[str, Any] = {
    "slow, to 70%": planting.slow,
    "losing 2%": planting.lossy,
    "MTU 1,400": planting.wrong_mtu,
    "cut": planting.cut,
    "swapped": swapped,
}


def accept(lab: Any) -> tuple[dict[str, Any], float]:
    began = time.monotonic()
    done = isn(lab, "accept", "--json")
    if not done.stdout:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout), time.monotonic() - began


def iperf3_bps(lab: Any, src: str, dst: str, address: str) -> float:
    server = ["iperf3", "--server", "--one-off", "--forceflush"]
    with lab.spawn(dst, *server, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        report = lab.output(src, "iperf3", "--json", "--time=4", "--omit=1", "--client", address)
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"])


def healthy(lab: Any, targets: Targets) -> None:
    results, seconds = zip(*(accept(lab) for _ in range(HEALTHY_RUNS)), strict=True)
    for fault in (fault for result in results for fault in result["faults"]):
        print(f"       a healthy run found {fault}")
    targets.check("healthy runs that pass", sum(r["passed"] for r in results), ">=", HEALTHY_RUNS)
    targets.check("seconds for the longest healthy run", max(seconds), "<", 60)
    print(f"       median {median(seconds):.1f} s; rounds {[r['rounds'] for r in results]}")
    last, gaps = results[-1], []
    addresses = {host["name"]: host["nics"][0]["ip"] for host in last["environment"]["hosts"]}
    for pair in last["pairs"]:
        src, dst = (planting.cable(lab, pair["path"][end])[0].partition(":")[0] for end in (0, -1))
        gaps.append(abs(pair["payload_bps"] / iperf3_bps(lab, src, dst, addresses[dst]) - 1))
    targets.check(f"largest gap to iperf3 over {len(gaps)} pairs", max(gaps), "<=", 0.03)


def faults(lab: Any, targets: Targets, seeds: int) -> None:
    ports = [port for link in lab.links() for port in link["endpoints"]]
    rows, right, times = [("fault", "at", "named", "check", "rounds", "seconds")], 0, []
    for seed in range(seeds):
        for kind, plant in KINDS.items():
            rng = random.Random(f"{seed}/{kind}")
            places = [rng.choice(ports)]
            if plant is swapped:
                switch = rng.choice([port for port in ports if port[0] != "h"]).partition(":")[0]
                places = rng.sample([port for port in ports if port.startswith(f"{switch}:")], 2)
            with plant(planting.recovered(lab), *places):
                result, seconds = accept(lab)
            named = sorted(ends for fault in result["faults"] for ends in fault["links"])
            right += named == sorted(planting.cable(lab, port) for port in places)
            times.append(seconds)
            checks = ", ".join(sorted({fault["check"] for fault in result["faults"]}))
            links = "; ".join(map(" - ".join, named))
            rows.append(
                (kind, ", ".join(places), links, checks, result["rounds"], f"{seconds:.0f}")
            )
    print_table("Planted faults on leaf-spine-8 (emulated)", rows)
    targets.check("faults with just the right links named", right, ">=", len(times))
    targets.check("seconds for the longest run with a fault", max(times), "<", 60)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", type=int, default=4)
    arguments, targets = parser.parse_args(), Targets()
    parts = arguments.parts or ["healthy", "faults"]
    with tempfile.TemporaryDirectory() as folder, live_lab(Path(folder), "leaf-spine-8") as lab:
        if "healthy" in parts:
            healthy(planting.recovered(lab), targets)
        if "faults" in parts:
            faults(lab, targets, arguments.seeds)
    targets.exit()


if __name__ == "__main__":
    main()
