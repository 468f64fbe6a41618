"""Running the lab's steps as a job in a live lab, to profile it. Tests and benchmarks share it."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tests.support.processes import BIN

RANK = [sys.executable, Path(__file__).with_name("profiled.py")]
_numbers = count()


@contextmanager
def running(lab, fabric, job, team, gloo=False):
    """Give the first rank's output, which has a line for each round."""
    root = f"{fabric.addresses[team.nics[0]]}:{29_600 + (number := next(_numbers))}"
    with ExitStack() as stack:
        ranks = []
        for rank, nic in enumerate(team.nics):
            orders = {"rank": rank, "size": len(team.nics), "job": job, "weight": team.weight}
            orders |= {"steps": team.steps, "gloo": gloo, "address": fabric.addresses[nic]}
            orders["rendezvous"] = f"{lab.folder}/store-{number}" if gloo else root
            host, name = fabric.nics[nic]
            command = ["env", "SYNCCL_RING=rank", "SYNCCL_ALGORITHM=ring"]
            if gloo:
                command = ["env", f"GLOO_SOCKET_IFNAME={name}", BIN / "isn-agent", "run"]
                command += ["--job", job, "--"]
            start = lab.start if gloo else lab.spawn  # the sidecar must pass on a signal
            process = start(host, *command, *RANK, json.dumps(orders), stdout=subprocess.PIPE)
            ranks.append(stack.enter_context(process))
        for process in ranks * gloo:
            stack.callback(process.wait, 30)
        for process in ranks:
            stack.callback(process.terminate if gloo else process.kill)
        yield ranks[0].stdout


def profile(lab, job, *options):
    return json.loads(lab.output("h1", BIN / "isn", "profile", job, "--json", *options))
