import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from isn_controller.errors import UnavailableError
from isn_controller.warmup import compile_allocator
from isn_lab.testbed.requirements import check_machine

settings.register_profile(
    "isn",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # many tests run on whatever CPU is left
)
settings.load_profile("isn")
# A shell starts background jobs with Ctrl-C ignored, and the tested commands would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Idle OpenMP threads spin, which made two ranks on two cores ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def compiled():
    """Fill the kernels' cache once, so that the daemons that tests start do not each compile."""
    compile_allocator()


@pytest.fixture(scope="session", autouse=True)
def state_stays_out_of_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def state_of_its_own(monkeypatch, tmp_path_factory):
    """A daemon will not start afresh beside the orders that another test left."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def pytest_collection_finish():
    """Or each full collection walks all of PyTorch, and stops tests that wait only a second."""
    gc.freeze()


def pytest_runtest_setup(item):
    cannot_run = pytest.fail if os.environ.get("CI") else pytest.skip
    if item.get_closest_marker("root") and os.geteuid():
        cannot_run("this test needs root")
    if (marker := item.get_closest_marker("sysctl")) and not Path(
        "/proc/sys", *marker.args
    ).exists():
        cannot_run(f"this kernel lacks {marker.args[0]}")
    if item.get_closest_marker("lab"):
        try:
            check_machine()
        except UnavailableError as error:
            cannot_run(str(error))
