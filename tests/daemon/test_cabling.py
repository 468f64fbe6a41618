"""Other people's LLDP, through real Open vSwitch to the real daemon and commands."""

import random
import re
import signal
import subprocess

import pytest

from isn_controller.topology.file import load_topology
from tests.support.clients import Operator
from tests.support.lldp import MAC, damaged, frame
from tests.support.processes import daemon, eventually, run, started

LLDPD = frame("h1.example.org", b"\2abcde", subtype=MAC, described="eth0", address="192.0.2.1")


def receive(bridges, port, *frames):
    bridges.tool("ovs-appctl", "netdev-dummy/receive", port, *(each.hex() for each in frames))


@pytest.mark.slow
def test_check_reports_what_strangers_say_and_damaged_frames_do_no_harm(bridges):
    add = "add-port leaf1 spare -- set Interface spare type=dummy ofport_request=9"
    bridges.vsctl(*add.split())
    with daemon("leaf-spine-8") as process:
        operator, at = Operator(process.address), f"--controller={process.address}"

        def states():
            return [cable.state for cable in operator.call("ListNeighbours").cables]

        done = run("isn", "topology", "check", at)
        assert done.returncode == 1 and "nothing could be checked" in done.stdout
        bridges.connect(process.openflow)
        eventually(lambda: states().count("confirmed") == 8 and operator.forwarding())
        receive(bridges, "leaf2-4", *damaged(frame("x" * 40, "y"), random.Random(0), 90))
        receive(bridges, "leaf1-1", LLDPD)
        receive(bridges, "leaf1-2", frame("[red]\x1b[2J", "p", chassis=2))
        receive(bridges, "spare", frame("oob", "ge-0/0/1", switch=True, chassis=3))
        eventually(lambda: "leaf1:9 leads to oob:ge-0/0/1, and is not in" in process.said())
        eventually(lambda: states().count("confirmed") == 9)
        done = run("isn", "topology", "check", "leaf-spine-8", at)
        assert done.returncode == 0 and "confirms 9 of 16 links" in done.stdout
        assert "leaf1:2 hears [red]?[2J:p, which" in done.stderr and "leaf1:9 leads" in done.stderr
        assert run("isn", "topology", "check", "--strict", at).returncode == 1

        receive(bridges, "leaf1-3", frame("h4", "eth0", chassis=4))
        eventually(lambda: "miswired" in states())
        done = run("isn", "topology", "check", at)
        assert done.returncode == 1 and "leaf1:3 leads to h4:eth0, not h3:eth0" in done.stdout
        bridges.tool("ovs-appctl", "netdev-dummy/set-admin-state", "leaf1-3", "down")
        eventually(lambda: "miswired" not in states() and "down" in states())
        assert operator.out_of_service() == {"h3:eth0": "down"}
        assert "disconnected" not in process.said()


@pytest.mark.slow
def test_discovery_says_what_it_missed_and_takes_its_rule_away(bridges, tmp_path):
    command = ["topology", "discover", "--openflow=127.0.0.1:0", "--switches=7", "--seconds=100"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with started("isn", *command, "--uplink-rate=400G", **pipes) as process:
        bridges.connect(process.stderr.readline().split()[4].rstrip(","))
        eventually(lambda: "hard_timeout=" in "".join(bridges.rules("leaf1")))
        receive(bridges, "leaf1-1", LLDPD)
        # A port that hears nothing speaks each second, so by now the others have all been heard.
        eventually(lambda: re.search("tx pkts=[4-9]", bridges.ofctl("dump-ports", "leaf2", "1")))
        process.send_signal(signal.SIGINT)
        text, notes = process.communicate(timeout=60)
    assert process.returncode == 0 and not any(bridges.tables().values())
    (file := tmp_path / "found.yaml").write_text(text)
    found, true = load_topology(str(file)), bridges.fabric.topology
    uplinks = {link._replace(rate_bps=400e9) for link in true.links if "leaf" in link.a.node}
    assert found.switches == true.switches and set(found.links[1:]) == uplinks
    assert "only 6 of 7 switches" in notes and "no neighbour was heard: leaf1:2, " in notes
    assert "so check them: h1.example.org:eth0" in notes
