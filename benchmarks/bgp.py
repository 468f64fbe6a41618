"""ISN on FRR's routers and Soft-RoCE, from their management addresses alone. All is emulated.

Needs root and an idle machine. `scripts/benchmark nccl cut --fabric bgp` cuts a link under a job.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.lab import measure
from benchmarks.targets import Targets
from isn_lab.results.summary import by_mode
from tests.lab import planting
from tests.lab.cabling import swapped_in_router
from tests.support.live_lab import LiveLab, live_lab
from tests.support.processes import BIN, eventually
from tests.support.roce_lab import follow_bgp_guide, nccl_job

CUTS = 6
RING_SECONDS = 6
#: Agents in the emulated machine are too slow for the usual limits on latency and the all-reduce.
ACCEPT = "accept", "--json", "--max-latency=1s", "--min-throughput=20%"
FAULTS: dict[str, tuple[Callable[[LiveLab, str], AbstractContextManager[None]], str, str]] = {
    "slow": (planting.slow, "spine2:1", "pair bandwidth"),
    "lossy": (planting.lossy, "leaf2:7", "packet loss"),
    "cut": (planting.cut, "leaf1:8", "link state"),
}


@contextmanager
def lab_of(*options: str) -> Iterator[LiveLab]:
    with (
        tempfile.TemporaryDirectory() as folder,
        live_lab(Path(folder), "leaf-spine-8", *options) as lab,
    ):
        yield lab


def ring_over_ideal(fabric: str, seeds: int, targets: Targets) -> float:
    """Return the ideal's speed."""
    runs = measure(f"--nics roce {fabric} --modes isn,ideal --seconds {RING_SECONDS}", seeds=seeds)
    speed = {mode: median(run.busbw_bps for run in own) for mode, own in by_mode(runs).items()}
    targets.check(
        f"nccl-ring with {fabric}: isn over ideal", speed["isn"] / speed["ideal"], ">=", 0.97
    )
    return float(speed["ideal"])


def guide(seeds: int, targets: Targets) -> None:
    ideal_bps = ring_over_ideal("--fabric bgp", seeds, targets)
    with lab_of("--nics", "roce", "--fabric", "bgp") as lab:
        follow_bgp_guide(lab)
        with nccl_job(lab, "nccl-ring", "isn", f"--seconds={RING_SECONDS}") as job:
            speed_bps = median(job.turn()["busbw_bps"] for _ in range(5))
            targets.check("the same on the discovered topology", speed_bps / ideal_bps, ">=", 0.97)
            compare_loads(lab, targets)
        time_cuts(lab, targets)
        with swapped_in_router(lab, "leaf1:5", "leaf1:6"):
            began = time.monotonic()
            eventually(lambda: lab.ask("cabling").count("miswired") == 2)
            print(f"       two swapped cables are named after {time.monotonic() - began:.1f} s")


def compare_loads(lab: LiveLab, targets: Targets) -> None:
    """Hold the mean of ISN's figures over half a minute against the kernel's counts."""
    time.sleep(10)
    shown: dict[str, list[float]] = {}
    began = time.monotonic()
    with lab.counting() as sent:
        for _ in range(30):
            time.sleep(1)
            for link in lab.links():
                for port, bps in zip(link["endpoints"], link["measured_bps"], strict=True):
                    shown.setdefault(port, []).append(bps)
    seconds = time.monotonic() - began
    ratios = [
        [bps / (8 * sent[port] / seconds) for bps in shown[port]]
        for port in shown.keys() & sent.keys()
    ]
    worst = max(abs(ratio - 1) for own in ratios for ratio in own)
    print(f"       of {len(ratios)} ports, the worst figure is {worst:.2%} from the kernel's mean")
    error = max(abs(sum(own) / len(own) - 1) for own in ratios)
    targets.check("the worst port's load, off the kernel's by", error, "<=", 0.03)


def time_cuts(lab: LiveLab, targets: Targets) -> None:
    def state(port: str) -> str:
        return str(next(link["state"] for link in lab.links() if port in link["endpoints"]))

    chance = random.Random(0)
    seconds = []
    for number in range(CUTS):
        port = f"leaf{1 + number % 2}:{5 + number % 4}"
        time.sleep(chance.uniform(0, 3))
        began = time.monotonic()
        with planting.cut(lab, port):
            eventually(lambda port=port: state(port) == "down")
            seconds.append(time.monotonic() - began)
    print(f"       {CUTS} cuts show after {min(seconds):.1f} to {max(seconds):.1f} s")
    targets.check("the longest until a cut shows, s", max(seconds), "<=", 10)
    planting.recovered(lab)


def crc(seeds: int, targets: Targets) -> None:
    ring_over_ideal("--fabric routed --hash crc", seeds, targets)
    with lab_of("--fabric", "routed", "--hash", "crc") as lab:
        probes = []
        for number, queue_pairs in enumerate((1, 1, 1, 4, 16, 16)):
            time.sleep(2.5)  # the last ports lapse, and with them their checks
            probes.append(lab.ask(f"probes h{2 + number % 3} h{6 + number // 2} {queue_pairs}"))
    print(f"       probes for new pairs of NICs with 1, 1, 1, 4, 16 and 16 queue pairs: {probes}")
    targets.check("the most probes for a pair's one hop", max(probes), "<=", 4)


def accept(_: int, targets: Targets) -> None:
    with lab_of("--nics", "roce", "--fabric", "bgp") as lab:

        def run_test() -> Any:
            result = json.loads(lab.run("leaf1", BIN / "isn", *ACCEPT, timeout=600).stdout)
            print(
                f"       {result['rounds']} rounds in {result['seconds']:.0f} s: {result['faults']}"
            )
            return result

        healthy = run_test()
        targets.check("faults on a healthy fabric", len(healthy["faults"]), "<=", 0)
        own_bps = healthy["checks"]["pair bandwidth"]["figures"]["median_bps"]
        targets.check(
            "its rate, off plain ib_write_bw's by", abs(own_bps / plain_bps(lab) - 1), "<=", 0.03
        )
        for name, (plant, port, check) in FAULTS.items():
            cable = planting.cable(lab, port)
            with plant(lab, port):
                found = [
                    (each["check"], each["links"]) for each in run_test()["faults"] if each["links"]
                ]
            targets.check(
                f"a {name} link is named, and no other", found == [(check, [cable])], ">=", 1
            )


def plain_bps(lab: LiveLab) -> float:
    line = "ib_write_bw -d $ISN_LAB_RDMA_DEVICE -x $ISN_LAB_GID_INDEX -u 18 -t 16 -n 150 -F"
    line += " --report_gbits --output=bandwidth"
    with lab.start("h5", "sh", "-c", line, stdout=subprocess.DEVNULL):
        done = lab.run("h1", "sh", "-c", f"sleep 3; {line} 10.0.2.1")
    return 1e9 * float(done.stdout.split()[-1])


PARTS = {"guide": guide, "crc": crc, "accept": accept}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark bgp", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    all_targets = Targets()
    for part in arguments.parts or PARTS:
        PARTS[part](arguments.seeds, all_targets)
    all_targets.exit()
