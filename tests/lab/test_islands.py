"""A Gloo island and an MPI island on the emulated fabric."""

import json
import sys

import pytest

from tests.lab.flows import fabric
from tests.support.processes import run, run_json

pytestmark = pytest.mark.lab

RANK = """
import numpy, synccl
with synccl.Communicator() as comm:
    assert comm.all_reduce(numpy.full(200_000, comm.rank)).min() == 6
    if comm.rank == 0:
        print(comm.explain(1 << 20), comm.statistics().algorithms)
"""


def test_a_command_crosses_islands_on_all_nics_in_the_fabrics_order():
    options = "--topology rail-4x2 --islands fabric --ring fabric --modes isn --seeds 1 --json"
    command = ["env", "SYNCCL_ALGORITHM=islands", sys.executable, "-c", RANK]
    done = run("isn-lab", "run", *options.split(), "--", *command)
    assert done.returncode == 0, done.stderr
    for words in ("island gloo: ranks 0, 2", "island mpi: ranks 1, 3", "{'islands': 1}"):
        assert words in done.stderr
    assert "ring: 0 2 1 3, over 2 NICs" in done.stderr  # ranks 0 and 2 share a leaf
    # The libraries use the first rail, so all that is on the second is SynCCL's.
    (measured,) = json.loads(done.stdout)["runs"]
    seconds = [measured["link_load"][f"h{i}:eth1"] * measured["seconds"] for i in (1, 2, 3, 4)]
    assert min(seconds) * 25e6 / 8 > 0.9 * 1.6e6 / 4


def test_training_divides_the_batch_by_speed(tmp_path):
    topology = fabric(tmp_path, "four-hosts")
    options = f"--topology {topology} --modes isn --speeds 0.25 --seeds 1 --step-seconds 0.2"
    balanced, even = run_json("isn-lab", "train", "--steps", 1, *options.split())["runs"]
    assert even["batch_sizes"] == [80] * 4 and sum(balanced["batch_sizes"]) == 320
    assert min(balanced["batch_sizes"][:2]) > 2 * max(balanced["batch_sizes"][2:])
    assert 0 < even["compute_share"] < 0.4 and 0 < balanced["line_rate_share"] < 1.1
