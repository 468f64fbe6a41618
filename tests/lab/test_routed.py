"""Real packets through Linux routers that ISN does not program, judged by their counters."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.lab import planting
from tests.lab.flows import (
    TRAFFIC,
    check_steering,
    isn,
    lab_with_sink,
    uplinks_in_use,
)
from tests.support.processes import ROOT, eventually

pytestmark = pytest.mark.lab

two_tiers_only = pytest.mark.parametrize("lab", ["leaf-spine-8"], indirect=True)
both = pytest.mark.parametrize("lab", ["leaf-spine-8", "three-tiers"], indirect=True)


@pytest.fixture(scope="module")
def lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    hashing = "crc" if request.param == "three-tiers" else "own"
    with lab_with_sink(folder, request.param, "--fabric", "routed", "--hash", hashing) as lab:
        yield lab


@both
def test_steered_flows_take_their_planned_links(lab):
    check_steering(lab)


@two_tiers_only
def test_the_example_announces_and_steers(lab):
    example = [sys.executable, ROOT / "examples/announce.py", "10.0.1.1", lab.addresses[lab.last]]
    assert " by h1:eth0 leaf1:" in lab.output("h1", *example)


@two_tiers_only
def test_acceptance_steers_across_every_link_and_names_the_two_that_it_cannot_tell_apart(lab):
    with planting.wrong_mtu(lab, "leaf2:7"):
        result = json.loads(isn(lab, "accept", *planting.QUICK, "--json").stdout)
    assert [(fault["check"], fault["links"]) for fault in result["faults"]] == [
        ("MTU", [["leaf1:7", "spine3:1"], ["leaf2:7", "spine3:2"]])
    ]
    assert result["untested"] == []


@two_tiers_only
def test_acceptance_sees_by_the_hosts_own_counters_that_it_would_disturb_traffic(lab):
    with lab.spawn("h7", *TRAFFIC, "blast", "10.0.2.4", 5e6):
        eventually(lambda: "udp" in lab.output("h7", "ss", "-Htua"))
        done = isn(lab, "accept", *planting.QUICK)
    assert done.returncode == 2 and "would disturb traffic from h7:eth0" in done.stderr


@two_tiers_only
def test_synccl_moves_when_a_group_changes_its_port_is_taken_or_its_spine_fails(lab):
    def steered():
        flows = {flow["src"]: flow for flow in lab.flows() if flow["state"] == "confirmed"}
        planned = {flow["path"][1] for flow in flows.values() if flow["mechanism"] == "steer"}
        return len(planned) == 2 and uplinks_in_use(lab) == planned and flows

    def keeps_no_connection_from_an_earlier_steered_port():
        (flow,) = [flow for flow in lab.flows() if flow["src"] == "h1:eth0"]
        table = lab.output(
            "h1", "ss", "-Htn", "state", "established", f"dport = {flow['dst_port']}"
        )
        # The other two are the first one that it made, and that of small messages.
        return table.count("\n") == 3 and f"10.0.1.1:{flow['src_port']} " in table

    def fail(spine):
        for port in (1, 2):
            stack.enter_context(planting.cut(lab, f"{spine}:{port}"))

    with ExitStack() as stack:
        ranks = [
            stack.enter_context(lab.spawn(host, *TRAFFIC, "rank", rank))
            for rank, host in enumerate(("h1", lab.last))
        ]
        before = eventually(steered)
        port = before["h1:eth0"]["src_port"]
        squatter = lab.spawn("h1", *TRAFFIC, "squat", port, stdout=subprocess.PIPE)
        stack.enter_context(squatter).stdout.readline()
        used = {flow["path"][2].partition(":")[0] for flow in before.values()}
        fail(min({"spine1", "spine2", "spine3"} - used))
        log = lab.folder / "controller.log"
        eventually(lambda: all(f"leaf{i} hashes differently" in log.read_text() for i in (1, 2)))
        assert eventually(steered)["h1:eth0"]["path"] == before["h1:eth0"]["path"]
        eventually(keeps_no_connection_from_an_earlier_steered_port)

        fail(failed := before["h1:eth0"]["path"][2].partition(":")[0])
        eventually(lambda: (flows := steered()) and failed not in str(flows))
        assert "unused" in {link["state"] for link in lab.links() if failed in link["endpoints"][1]}
        assert [rank.poll() for rank in ranks] == [None, None]
    eventually(lambda: not lab.flows())
