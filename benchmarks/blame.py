"""Does `isn explain` name a link that is planted slow, lossy or dead under a running NCCL job?

One lab and one ring serve all of a fabric's trials. Each trial takes a link between switches that
the ring's data crosses, at random and in one direction. It counts if the first cause names that
cable and no other, and no further cause blames another. All figures are emulated.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks.targets import Targets
from tests.lab import planting
from tests.support.live_lab import LiveLab, live_lab
from tests.support.processes import eventually
from tests.support.roce_lab import blamed, busy_links, nccl_job

FAULTS: dict[str, Callable[[LiveLab, str], AbstractContextManager[None]]] = {
    "none": lambda lab, port: nullcontext(),
    "slow": lambda lab, port: planting.slow(lab, port, share=0.5),
    "lossy": lambda lab, port: planting.lossy(lab, port, share=0.02),
    "dead": planting.dead,
}
#: Between the planting and the question.
WAIT_SECONDS = 4


def trial(lab: LiveLab, fault: str, port: str) -> tuple[bool, dict[str, Any]]:
    with FAULTS[fault](lab, port):
        time.sleep(WAIT_SECONDS if fault != "none" else 0)
        answer = lab.ask("explain nccl-ring 10")
    if fault == "none":
        return not blamed(answer["causes"] + answer["notes"]), answer
    cable = set(planting.cable(lab, port))
    first = blamed(answer["causes"][:1])
    return bool(first) and blamed(answer["causes"]) <= cable, answer


def measure(targets: Targets, fabric: str, faults: list[str], count: int, seed: int) -> None:
    chance = random.Random(seed)
    options = "--nics", "roce", "--fabric", fabric
    with (
        tempfile.TemporaryDirectory() as folder,
        live_lab(Path(folder), "leaf-spine-8", *options) as lab,
        nccl_job(lab) as ring,
    ):
        for fault in faults:
            right = 0
            for _ in range(count):
                ring.await_turn()
                port = chance.choice(eventually(lambda: busy_links(lab)))
                began = time.monotonic()
                is_right, answer = trial(lab, fault, port)
                right += is_right
                print(
                    f"       {fault} {port if fault != 'none' else ''}: "
                    f"{'right' if is_right else 'WRONG'} in {time.monotonic() - began:.0f} s, with "
                    f"{answer['probes']} probes. {answer['summary']}",
                    flush=True,
                )
                for finding in answer["causes"] + ([] if is_right else answer["notes"]):
                    print(f"         {finding['text']}", flush=True)
            if fault == "none":
                targets.check(
                    f"{fabric}: healthy, of {count}, with no link blamed", right, ">=", count
                )
            else:
                targets.check(
                    f"{fabric}: {fault} links named, of {count}", right, ">=", 0.9 * count
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/benchmark blame", description=__doc__)
    parser.add_argument("--fabric", nargs="+", choices=["routed", "ovs"], default=["routed", "ovs"])
    parser.add_argument("--fault", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--count", type=int, default=10, help="trials of each fault")
    parser.add_argument("--seed", type=int, default=0, help="chooses the links")
    arguments = parser.parse_args()
    targets = Targets()
    for fabric in arguments.fabric:
        measure(targets, fabric, arguments.fault, arguments.count, arguments.seed)
    targets.exit()
