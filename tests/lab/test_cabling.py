"""LLDP between real Open vSwitch and real agents."""

import json
import subprocess

import pytest

from isn_controller.topology.file import load_topology
from tests.lab.cabling import swapped
from tests.lab.flows import isn
from tests.support.processes import BIN, eventually

pytestmark = pytest.mark.lab
TRUE = load_topology("leaf-spine-8")


def cables(topology):
    """Return them by dpid and address, which do not depend on who named the nodes."""
    nodes = {switch.name: switch.dpid for switch in topology.switches}
    nodes |= {host.name: host.nics[0].ip for host in topology.hosts}
    return {
        (frozenset((nodes[end.node], end.name) for end in link[:2]), link.rate_bps)
        for link in topology.links
    }


def discovered(text, folder):
    (file := folder / "found.yaml").write_text(text)
    return load_topology(str(file))


def miswired(lab, count):
    """Wait until so many ports are miswired and all other links confirmed."""

    def settled():
        rows = lab.ask("cabling") or []
        return sorted(rows) == ["confirmed"] * (16 - count // 2) + ["miswired"] * (count // 2)

    eventually(settled)


def test_swapped_cables_are_named_and_discovered_until_they_are_mended(leaf_spine, tmp_path):
    lab, log = leaf_spine, leaf_spine.folder / "controller.log"
    miswired(lab, 0)
    earlier = len(log.read_text())
    with swapped(lab, "leaf1:5", "leaf1:6"), swapped(lab, "leaf2:1", "leaf2:2"):
        miswired(lab, 8)
        done = isn(lab, "topology", "check", "--cabling", "--json")
        found = discovered(isn(lab, "topology", "discover").stdout, tmp_path)
    rows = json.loads(done.stdout)["cabling"]["miswired"]
    moved = {
        "leaf1:5": "spine2:1",
        "leaf1:6": "spine1:1",
        "leaf2:1": "h6:eth0",
        "leaf2:2": "h5:eth0",
    }
    assert done.returncode == 1
    assert {r["port"]: r["found"] for r in rows} == moved | {b: a for a, b in moved.items()}
    new = {frozenset(map(str, link[:2])) for link in set(found.links) - set(TRUE.links)}
    assert new == set(map(frozenset, moved.items())) and len(found.links) == 16
    assert (found.switches, found.hosts) == (TRUE.switches, TRUE.hosts)

    miswired(lab, 0)
    said = log.read_text()[earlier:]
    assert said.count("is miswired") == said.count("now leads to") == 8
    eventually(lambda: all(link["state"] == "up" for link in lab.links()))


def test_discovery_with_no_file_finds_the_fabric_and_leaves_no_rule(leaf_spine, tmp_path):
    lab, pipes = leaf_spine, {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    bridges = [lab.bridge(switch.name) for switch in TRUE.switches]
    command = ["topology", "discover", "--openflow=127.0.0.1:0", "--switches=6", "--rate=25Mbps"]

    def vsctl(each):
        lab.output("leaf1", "ovs-vsctl", *"".join(map(each.format, bridges)).split())

    with lab.spawn("leaf1", BIN / "isn", *command, **pipes) as process:
        target = f'target="tcp:{process.stderr.readline().split()[4].rstrip(",")}"'
        vsctl(f" -- --id=@{{0}} create Controller {target} -- add Bridge {{0}} controller @{{0}}")
        try:
            text, notes = process.communicate(timeout=60)
        finally:
            find = ["--bare", "--columns=_uuid", "find", "Controller", target]
            vsctl(" -- remove Bridge {0} controller " + lab.output("leaf1", "ovs-vsctl", *find))
    assert (process.returncode, notes) == (0, "")
    assert cables(discovered(text, tmp_path)) == cables(TRUE)
    assert all(dump.count("0x88cc") == 1 for dump in lab.dump_all("dump-flows").values())
