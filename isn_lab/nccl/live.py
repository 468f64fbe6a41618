"""An NCCL workload in a live lab, for as long as it is wanted."""

import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.choices import ROCE_MODES, Ring, Workload
from isn_lab.live import read_state
from isn_lab.nccl import catalogue
from isn_lab.nccl.jobs import Jobs, jobs_bps, phases_bps
from isn_lab.testbed.services import TOPOLOGY_FILE


def jobs_in(folder: Path, workload: Workload, ring: Ring, mode: str) -> Jobs:
    state = read_state(folder)
    hosts = [name for name, node in state["nodes"].items() if "entrance" in node]
    if not hosts:
        raise InputError(f"the lab in {folder} has no RoCE NICs; start it with --nics roce")
    fabric = Fabric(load_topology(f"/proc/{state['pid']}/root{TOPOLOGY_FILE}"))
    entrance = ["setpriv", "--pdeathsig=KILL"]  # so that the job ends even if we are killed
    entrance += [sys.executable, "-m", "isn_lab", "exec", "--dir", str(folder), hosts[0], "--"]
    settings = ROCE_MODES[mode].environment(ROCE_MODES[mode].enforce[0])
    return Jobs(catalogue.plan(fabric, workload, ring), entrance, settings)


def turns(jobs: Jobs, seed: int, mode: str, seconds: float) -> Iterator[dict[str, Any]]:
    """Connect, and give each turn's figures without end."""
    jobs.connect(seed, shim=ROCE_MODES[mode].steers)
    for pattern in cycle(jobs.plan.patterns):
        turn = jobs.take_turn(pattern, seconds)
        yield {
            "measurement": "emulated",
            "pattern": pattern,
            "seconds": max(turn.seconds.values()),
            "busbw_bps": phases_bps(jobs.plan, [turn])[pattern],
            "jobs_bps": jobs_bps(jobs.plan, [turn]),
        }
