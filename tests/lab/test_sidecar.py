"""Programs that know nothing of ISN, under `isn-agent run` on Open vSwitch."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.lab.flows import uplinks_in_use
from tests.support.processes import BIN, ORDINARY_USER, ROOT, eventually

pytestmark = pytest.mark.lab

SIDECAR = [*ORDINARY_USER, BIN / "isn-agent", "run", "--"]


@pytest.fixture
def lab(leaf_spine):
    return leaf_spine


def uplinks_of_pinned(lab, count):
    flows = [flow for flow in lab.flows() if flow["state"] == "confirmed"]
    return len(flows) == count and {flow["path"][1] for flow in flows}


def test_iperf3_streams_are_pinned_apart_and_their_pins_go_with_them(lab):
    server = ["iperf3", "-s", "-1", "--forceflush"]
    with lab.start("h5", *server, stdout=subprocess.PIPE) as listening:
        listening.stdout.readline()
        client = ["iperf3", "-c", "10.0.2.1", "-P", 4, "-t", 60]
        with lab.start("h1", *SIDECAR, *client, stdout=subprocess.DEVNULL) as job:
            planned = eventually(lambda: uplinks_of_pinned(lab, 4))
            assert len(planned) == 4 and uplinks_in_use(lab) == planned
            assert {flow["job"] for flow in lab.flows()} == {"iperf3"}
            job.terminate()
            eventually(lambda: not lab.flows() and lab.pins() == 0)


def test_a_gloo_ring_under_torchrun_is_pinned_apart_and_outlives_the_controller(lab):
    with ExitStack() as stack:
        jobs = []
        for rank, host in enumerate(("h1", "h5", "h2", "h6")):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=4"]
            torchrun += [f"--node-rank={rank}", "--master-addr=10.0.1.1", "--rdzv-id=ring"]
            command = ["env", "GLOO_SOCKET_IFNAME=eth0", *SIDECAR, *torchrun]
            command += [ROOT / "examples/gloo_job.py", "--rounds=10"]
            jobs.append(stack.enter_context(lab.start(host, *command, stdout=subprocess.PIPE)))
        planned = eventually(lambda: uplinks_of_pinned(lab, 4), 120)
        assert len(planned) == 4 and uplinks_in_use(lab) == planned
        assert {flow["job"] for flow in lab.flows()} == {"ring"}
        lab.kill_controller()
        stack.callback(lab.start_controller)
        assert len(json.loads(jobs[0].stdout.readline())["rounds"]) == 10
        assert [job.wait(60) for job in jobs] == [0] * 4
