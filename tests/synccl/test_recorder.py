"""The recorder in real loops. A wait lasts at least as long as it was asked to, under any load."""

import os
import signal
import time
from contextlib import ExitStack

import pytest

import synccl
from synccl import timings
from tests.support.processes import ROOT, eventually, free_port, started
from tests.support.recordings import by_phase, energy


@pytest.fixture(autouse=True)
def no_recorder_is_left():
    yield
    timings.current = None


def test_the_example_is_accounted_for_after_it_was_killed(tmp_path):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"ISN_AGENT": os.devnull}
    with ExitStack() as stack:
        for rank, compute in enumerate((0.02, 0.2)):
            job = [ROOT / "examples/energy.py", tmp_path, "--steps", 10**6, "--compute", compute]
            environment = os.environ | shared | {"RANK": str(rank)}
            last = stack.enter_context(started("python", *job, env=environment))
        file = tmp_path / "rank-1.jsonl"
        eventually(lambda: file.exists() and file.read_text().count("\n") > 5)
    assert last.returncode == -signal.SIGKILL
    found = energy(tmp_path, "--ranks", 4)
    quick, slow = (by_phase(rank, "seconds") for rank in found["ranks"])
    steps = found["steps"]
    assert steps >= 4 and slow[0] >= 0.05 * steps and slow[1] >= 0.2 * steps
    assert quick[2] > slow[2] > 0 and found["overlapped_seconds"]["value"] > 0
    assert found["prediction"]["step_seconds"]["communicating"]["value"] > 0


def test_work_that_is_queued_on_a_device_counts_in_the_phase_that_queued_it(tmp_path):
    queued = []

    def synchronize():
        while queued:
            time.sleep(queued.pop())

    recorder = synccl.Recorder(tmp_path, rank=0, size=1, synchronize=synchronize)
    for _ in range(2):
        for _ in recorder.steps(range(2)):
            with recorder.preprocessing():
                queued.append(0.01)
            queued.append(0.04)
            with recorder.communicating(1000):
                queued.append(0.02)
    found = energy(tmp_path)
    assert found["steps"] == 4
    for seconds, least in zip(by_phase(found, "seconds"), (0.04, 0.16, 0.08), strict=True):
        assert seconds >= least


def test_an_earlier_run_is_kept_and_a_failing_disk_does_not_stop_the_loop(tmp_path):
    for steps in (3, 2):
        assert len(list(synccl.Recorder(tmp_path, rank=0, size=1).steps(range(steps)))) == steps
    assert [energy(folder)["steps"] for folder in (tmp_path / "earlier-1", tmp_path)] == [3, 2]
    recorder = synccl.Recorder(tmp_path / "gone", rank=0, size=1)
    (tmp_path / "gone").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="recording stops"):
        assert list(recorder.steps("ab")) == ["a", "b"]
