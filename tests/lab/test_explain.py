"""`isn explain` on real jobs, with each cause planted in turn. The tests share their jobs."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.lab.faults import set_link
from tests.lab.flows import TRAFFIC
from tests.support.processes import BIN, eventually

pytestmark = pytest.mark.lab

TRAINER = [sys.executable, Path(__file__).with_name("trainer.py")]
SIDECAR = [BIN / "isn-agent", "run", "--job"]
HOSTS = {"synccl": ("h1", "h5", "h2", "h6"), "gloo": ("h3", "h7", "h4")}


def start_job(lab, stack, backend, delay_file):
    hosts = HOSTS[backend]
    settings = ["env", f"ISN_JOB={backend}", "SYNCCL_RING=rank", "GLOO_SOCKET_IFNAME=eth0"]
    command = [*settings, *[*SIDECAR, backend, "--"] * (backend == "gloo"), *TRAINER, backend]
    root = f"{lab.addresses[hosts[0]]}:29510"
    for rank, host in enumerate(hosts):
        start = lab.start if backend == "gloo" else lab.spawn  # the sidecar must pass on a signal
        process = stack.enter_context(start(host, *command, rank, len(hosts), root, delay_file))
        stack.callback(process.wait, 30)
        stack.callback(process.terminate if backend == "gloo" else process.kill)


@pytest.fixture(scope="module")
def lab(leaf_spine, tmp_path_factory):
    leaf_spine.delay_file = tmp_path_factory.mktemp("explain") / "delay"
    with ExitStack() as stack:
        for backend, flows in (("gloo", 3), ("synccl", 7)):  # traffic would slow PyTorch's start
            start_job(leaf_spine, stack, backend, leaf_spine.delay_file)
            eventually(lambda flows=flows: len(leaf_spine.flows()) == flows, 120)
        yield leaf_spine
    eventually(lambda: not leaf_spine.flows() and leaf_spine.pins() == 0)


def explained(lab, job, verdict, holds=lambda answer: True):
    """Wait until the window holds only what was planted, and return the answer."""
    deadline = time.monotonic() + 60
    while True:
        answer = lab.ask(f"explain {job} 2")
        if answer["verdict"] == verdict and holds(answer):
            return answer
        assert time.monotonic() < deadline, answer
        time.sleep(0.2)


def test_nothing_is_blamed_for_healthy_jobs_and_their_bytes_are_counted(lab):
    def has_all_its_evidence(answer):
        return ("SynCCL reports" in str(answer["unseen"])) == (job == "gloo")

    eventually(lambda: all(flow["usage"] and flow["usage"]["bursts"] for flow in lab.flows()))
    for job in HOSTS:
        answer = explained(lab, job, "none", has_all_its_evidence)
        assert answer["summary"].startswith("The network is not the limit")
        assert not answer["causes"] and not answer["notes"]
        assert "Pause counters" in str(answer["unseen"])
    for flow in lab.flows():
        usage = flow["usage"]
        assert 0 < usage["busy_seconds"] <= usage["observed_seconds"] and usage["bursts"]
        assert 0 < usage["sent_bytes"] * 8 / usage["observed_seconds"] < 25e6


def test_unmodified_gloo_is_profiled_as_a_ring(lab):
    eventually(lambda: all(flow["usage"] for flow in lab.flows()))
    profile = json.loads(lab.output("h1", BIN / "isn", "profile", "gloo", "--seconds=4", "--json"))
    assert [part["pattern"] for part in profile["parts"]] == ["ring"] and profile["hosts"] == 3


def test_a_rank_that_computes_slowly_is_named_with_synccl_and_with_gloo(lab):
    lab.delay_file.touch()
    try:
        (cause,) = explained(lab, "synccl", "slow_rank", lambda a: len(a["causes"]) == 1)["causes"]
        assert (cause["ranks"], cause["hosts"]) == ([1], ["h5"])
        assert explained(lab, "gloo", "slow_rank")["causes"][0]["hosts"] == ["h7"]
    finally:
        lab.delay_file.unlink()


def test_a_shared_bottleneck_is_named_with_the_job_and_the_traffic_that_share_it(lab):
    with ExitStack() as stack:
        sink = stack.enter_context(lab.spawn("h5", *TRAFFIC, "sink", stdout=subprocess.PIPE))
        sink.stdout.readline()
        sender = [*SIDECAR, "backup", "--", *TRAFFIC, "send", "10.0.2.4", "10.0.2.1", 0, 10**8]
        stack.callback((backup := stack.enter_context(lab.start("h8", *sender))).wait, 30)
        stack.callback(backup.terminate)
        stack.enter_context(lab.spawn("h8", *TRAFFIC, "blast", "10.0.2.3", 12e6))
        shared = explained(lab, "synccl", "bottleneck", lambda a: a["causes"][0]["jobs"])
        assert (shared["causes"][0]["links"], shared["causes"][0]["jobs"]) == (
            ["leaf2:1"],
            ["backup"],
        )
        noisy = explained(lab, "gloo", "bottleneck", lambda a: a["causes"][0]["unmanaged_bps"])
        assert (noisy["causes"][0]["links"], noisy["causes"][0]["jobs"]) == (["leaf2:3"], [])


def test_failed_links_are_named_before_the_crowding_that_they_cause(lab):
    cut = ["leaf1:5", "leaf1:6", "leaf1:7"]
    with ExitStack() as stack:
        stack.callback(eventually, lambda: all(link["state"] == "up" for link in lab.links()))
        for port in cut:
            stack.callback(set_link, lab, port, "up")
            set_link(lab, port, "down")
        for job in HOSTS:
            causes = explained(lab, job, "failed_link", lambda a: len(a["causes"]) > 1)["causes"]
            assert causes[0]["links"] == cut and causes[1]["kind"] == "bottleneck"
        status = json.loads(lab.output("h1", BIN / "isn", "status", "--json"))
    assert sorted(c["subject"] for c in status["attention"] if c["kind"] == "link") == cut
    assert {job["name"]: job["hosts"] for job in status["jobs"]} == {"synccl": 4, "gloo": 3}
    assert (status["forwarding_switches"], status["hosts_with_agents"]) == (6, 8)


def test_the_agent_reads_a_nics_statistics_as_ethtool_does(lab):
    code = "from isn_agent.linux import nics\nfor each in nics.statistics('eth0').items():"
    code += " print(*each, sep=': ')"
    ours = lab.output("h8", sys.executable, "-c", code).splitlines()
    theirs = [line.strip() for line in lab.output("h8", "ethtool", "-S", "eth0").splitlines()[1:]]
    assert ours == theirs and ours[0].startswith("peer_ifindex")
