"""`isn accept` on real packets. benchmarks/accept.py plants each fault alone, in many places."""

import json
import random
import subprocess
from xml.etree import ElementTree

import pytest

from tests.lab import planting
from tests.lab.cabling import swapped
from tests.lab.flows import TRAFFIC, announced, isn
from tests.support import manual
from tests.support.processes import BIN, eventually

pytestmark = pytest.mark.lab


@pytest.fixture
def lab(leaf_spine):
    yield planting.recovered(leaf_spine)
    planting.recovered(leaf_spine)


def test_a_healthy_fabric_passes_in_every_form_and_keeps_no_rule(lab, tmp_path):
    page, junit = tmp_path / "acceptance.html", tmp_path / "acceptance.xml"
    (command,) = manual.commands("docs/acceptance.md")
    done = lab.run("h1", *f"{BIN}/{command}".split(), *planting.QUICK, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1,000 ms" in page.read_text()
    assert "16 of 16 links" in done.stdout and "leaf-spine-8 passed" in done.stdout
    assert all(
        "not test RDMA" in text for text in (done.stdout, page.read_text(), junit.read_text())
    )
    assert "veth" in page.read_text()
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["12", "0", "0"]
    eventually(lambda: lab.pins() == 0)


def test_a_slow_a_lossy_a_narrow_and_a_corrupting_link_are_each_named(lab, tmp_path):
    rng = random.Random(7)
    slow, lossy, narrow = (f"spine{n}:{rng.choice('12')}" for n in rng.sample(range(1, 5), 3))
    with (
        planting.slow(lab, slow, 0.3),
        planting.lossy(lab, lossy, 0.05),
        planting.wrong_mtu(lab, narrow),
        planting.corrupting(lab, "leaf2:3"),
    ):
        done = isn(lab, "accept", *planting.QUICK, "--json", "--junit", tmp_path / "junit.xml")
    assert done.returncode == 1, done.stderr
    faults = {fault["check"]: fault["links"] for fault in json.loads(done.stdout)["faults"]}
    planted = {"pair bandwidth": slow, "packet loss": lossy, "MTU": narrow}
    planted["data accuracy"] = "leaf2:3"
    assert faults == {check: [planting.cable(lab, port)] for check, port in planted.items()}
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == 4


def test_swapped_and_cut_cables_and_a_hosts_mtu_are_named(lab):
    with (
        swapped(lab, "leaf2:6", "leaf2:8"),
        planting.cut(lab, "leaf1:7"),
        planting.wrong_mtu(lab, "h2:eth0"),
    ):
        eventually(lambda: lab.ask("cabling").count("miswired") == 2)
        done = isn(lab, "accept", *planting.QUICK, "--json", "--hosts", "h1,h2,h3,h5,h6")
    result = json.loads(done.stdout)
    assert [(fault["check"], fault["links"]) for fault in result["faults"]] == [
        (check, [planting.cable(lab, port)])
        for check, port in [
            ("cabling", "leaf2:6"),
            ("cabling", "leaf2:8"),
            ("link state", "leaf1:7"),
            ("MTU", "h2:eth0"),
        ]
    ]
    assert "leaf2:6 leads to spine4:2" in result["faults"][0]["symptom"]
    assert [link["endpoints"][0] for link in result["untested"]] == [
        "h4:eth0",
        "h7:eth0",
        "h8:eth0",
    ]


def test_it_refuses_to_disturb_work_unless_forced_and_an_interrupted_test_leaves_nothing(lab):
    with lab.spawn("h7", *TRAFFIC, "blast", "10.0.2.4", 5e6):
        eventually(lambda: any(link["measured_bps"][0] > 2e6 for link in lab.links()))
        assert "would disturb traffic from h7:eth0" in isn(lab, "accept").stderr
    with announced(lab, [31_500], job="<script>", can_pin=False):
        done = isn(lab, "accept")
        assert done.returncode == 2 and "would disturb these jobs: <script>" in done.stderr
        command = [BIN / "isn", "accept", "--force", "--seconds=60"]
        with lab.spawn("h1", *command, stderr=subprocess.DEVNULL):
            eventually(lambda: ":19515" in lab.output("h5", "ss", "-Hanu"))
            assert "another acceptance test is running" in isn(lab, "accept", "--force").stderr
        eventually(lambda: not lab.pins() and ":19515" not in lab.output("h5", "ss", "-Hanu"), 10)


def test_a_drained_link_may_be_unplugged_and_a_taken_port_is_named(lab):
    assert isn(lab, "drain", "leaf1:5").returncode == 0
    try:
        with planting.cut(lab, "leaf1:5"):
            done = isn(lab, "accept", *planting.QUICK, "--json", "--port=7000", "--hosts=h1,h8")
    finally:
        isn(lab, "undrain", "leaf1:5")
    result = json.loads(done.stdout)
    assert "h8 cannot listen on 10.0.2.4:7000" in result["faults"][0]["symptom"]
    assert {"endpoints": ["leaf1:5", "spine1:1"], "reason": "drained"} in result["untested"]
