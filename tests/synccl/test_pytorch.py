"""One PyTorch job, half of it started by torchrun and half by mpirun. job.py has the checks."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import BIN, free_port, run, started
from tests.support.ranks import MPI_ENVIRONMENT

JOB = Path(__file__).with_name("job.py")


@pytest.fixture(scope="module")
def outcomes():
    rest = ["--world-size", 4, "--rendezvous", f"127.0.0.1:{free_port()}", JOB]
    mpirun = ["mpirun", "--oversubscribe", "-n", 2, BIN / "synccl", "join", "--first-rank", 2]
    torchrun = ["--standalone", "--nproc-per-node", 2, "-m", "synccl", "join", "--first-rank", 0]
    # On loopback the model would choose the ring, and leave both libraries out.
    variables = {"SYNCCL_ALGORITHM": "islands", "SYNCCL_CHUNK_KB": "16"}
    environment = os.environ | MPI_ENVIRONMENT | variables
    options = {"env": environment, "stdin": subprocess.DEVNULL}
    with started("/usr/bin/env", *mpirun, *rest, **options) as mpi:
        done = run("torchrun", *torchrun, *rest, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        assert mpi.wait(60) == 0
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.slow
def test_each_launcher_makes_an_island(outcomes):
    for text in outcomes["islands"]:
        assert "island gloo:127.0.0.1: ranks 0, 1" in text and ": ranks 2, 3" in text
        assert "island mpi" in text and "islands in chunks" in text


@pytest.mark.parametrize(
    "check",
    [
        "operations",
        "uneven_and_point_to_point",
        "queued_work",
        "ddp",
        "fsdp",
        "zero",
        "unequal",
        "extreme_averages",
        "skipping",
        "resuming",
        "recorded",
        "asking_for_a_finished_future_is_no_wait",
        "uneven_inputs",
        "sub_groups_and_a_backend_by_name",
        "an_error_reaches_backward",
    ],
)
@pytest.mark.slow
def test_a_gloo_island_and_an_mpi_island(outcomes, check):
    assert outcomes[check] == [None] * 4, next(filter(None, outcomes[check]))
