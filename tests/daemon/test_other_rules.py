"""Real bridges that have rules of others. What can reach what must not change."""

import json
import re

import pytest

from isn.v1.flow_pb2 import PROTOCOL_UDP, Intent
from isn_controller.topology.file import dump_topology, load_topology
from tests.support.bridges import Bridges
from tests.support.clients import PAIRS, Operator
from tests.support.etcd import Etcd
from tests.support.processes import daemon, eventually, free_port, run

NORMAL = "priority=0,actions=NORMAL"
GATEWAY_PORT = 9
FROM_H1 = "in_port=1,dl_src=02:00:00:00:00:01"
#: The first address lies inside the smallest prefix that holds all NICs.
OUTSIDE = [
    f"{FROM_H1},arp,arp_spa=10.0.1.1,arp_tpa=10.0.1.254",
    f"{FROM_H1},ip,nw_src=10.0.1.1,nw_dst=192.0.2.1",
    f"{FROM_H1},udp,nw_src=0.0.0.0,nw_dst=255.255.255.255,udp_src=68,udp_dst=67",
]


class Rig(Bridges):
    """leaf-spine-8, with a gateway on leaf1. Rules go in before the controller starts."""

    def __init__(self, folder):
        (file := folder / "fabric.yaml").write_text(dump_topology(load_topology("leaf-spine-8")))
        super().__init__(folder, file)
        self.file, self.port = file, free_port()
        interface = ["set", "Interface", "gateway", "type=dummy", f"ofport_request={GATEWAY_PORT}"]
        self.vsctl("add-port", "leaf1", "gateway", "--", *interface)
        self.connect(f"127.0.0.1:{self.port}")

    def start(self, *options):
        self.process = self.enter_context(daemon(self.file, *options, openflow=self.port))
        self.operator = Operator(self.process.address)
        self.wait_for(lambda switch: switch.forwarding or switch.left_alone)

    def wait_for(self, holds):
        eventually(lambda: all(map(holds, self.operator.call("ListSwitches").switches)))

    def isn(self, *words):
        return run("isn", *words, "--controller", self.process.address)

    def isns(self, name):
        return [line for line in self.rules(name) if "cookie=0x1534" in line] + self.groups(name)

    def reached(self, packet, bridge="leaf1"):
        """Return the hosts' and the gateway's ports that a packet leaves by."""
        trace = self.tool("ovs-appctl", "ofproto/trace", bridge, packet)
        numbers = re.search(r"Datapath actions: (.*)", trace)[1].split(",")
        ports = re.findall(r"(\S+) \d+/(\d+):", self.tool("ovs-appctl", "dpif/show"))
        return {name for name, number in ports if number in numbers and name not in self.names}

    def between(self, src, dst, rest=""):
        port, leaf = (src - 1) % 4 + 1, (src + 3) // 4
        a, b = (self.fabric.addresses[host - 1] for host in (src, dst))
        return self.reached(f"in_port={port},udp,nw_src={a},nw_dst={b}{rest}", f"leaf{leaf}")


@pytest.fixture
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("ovs")) as rig:
        yield rig


@pytest.mark.slow
def test_a_bridge_in_use_is_left_alone_whether_its_rule_came_first_or_later(rig):
    for port, vlan in (("leaf1-1", 10), ("gateway", 10), ("leaf1-2", 20)):
        rig.vsctl("set", "Port", port, f"tag={vlan}")
    rig.ofctl("add-flow", "leaf1", NORMAL)
    before = [rig.reached(packet) for packet in OUTSIDE]
    assert all("gateway" in ports for ports in before) and "leaf1-2" not in rig.between(1, 2)

    def check():
        assert [rig.reached(packet) for packet in OUTSIDE] == before
        assert "leaf1-2" not in rig.between(1, 2) and not rig.isns("leaf1")

    rig.start()
    rig.operator.call("Submit", intents=PAIRS)
    eventually(lambda: [f["state"] for f in rig.operator.flows()] == ["fallen_back"] * 4)
    check()
    assert "leaf1 forwards by rules that are not ISN's" in rig.operator.flows()[0]["reason"]
    status = rig.isn("status").stdout
    assert "5 of 6 forwarding; 1 left alone; 1 rule of others, untouched" in status
    assert "(table 0, priority 0), so ISN leaves it alone" in status
    assert rig.between(3, 5) >= {"leaf2-1"} and rig.between(5, 3) >= {"leaf1-3"}

    rig.ofctl("del-flows", "leaf1", "--strict", "priority=0")
    eventually(lambda: rig.pins() == 4, 20)  # well before the tables are due to be read
    rig.ofctl("add-flow", "leaf1", NORMAL)
    eventually(lambda: not rig.isns("leaf1"), 20)
    check()


@pytest.mark.slow
def test_no_route_leads_to_a_spine_that_floods_nor_joins_hosts_that_a_list_keeps_apart(rig):
    rig.ofctl("add-flow", "spine1", NORMAL)
    rig.ofctl("add-flow", "leaf2", "in_port=1,actions=output:2")
    rig.start()
    assert not rig.isns("spine1") and not rig.isns("leaf2")
    assert rig.between(5, 6) == {"leaf2-2"} and rig.between(6, 7) == set()
    eventually(lambda: not any(rig.between(1, 5, f",udp_src={port}") for port in range(8)))
    rig.ofctl("del-flows", "leaf2")
    others = {"spine2", "spine3", "spine4"}
    eventually(lambda: {(rig.way("h1", "h5", port) or "??")[1] for port in range(24)} == others)
    assert rig.operator.out_of_service() == {"leaf1:5": "foreign", "leaf2:5": "foreign"}


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--standard-groups"]], ids=["ovs", "standard"])
def test_routes_take_only_traffic_between_nics_and_pins_overrule_nobody(rig, options):
    rig.ofctl("add-flow", "leaf1", f"priority=0,actions=output:{GATEWAY_PORT}")
    rig.ofctl("add-flow", "leaf1", "priority=50,ip,nw_src=10.0.1.2,nw_dst=10.0.2.0/24,actions=drop")
    rig.start(*options)
    flows = [
        Intent(id=p.id, src=p.src, dst=p.dst, protocol=PROTOCOL_UDP, src_port=7) for p in PAIRS
    ]
    rig.operator.call("Submit", intents=flows)
    flows = rig.operator.settled(4)
    assert [flow["state"] for flow in flows].count("confirmed") == 3
    assert flows[1]["reason"] == "a pin would overrule leaf1's own rule of priority 50"
    assert rig.between(2, 6, ",udp_src=7") == set()
    assert rig.between(1, 5, ",udp_src=7") == {"leaf2-1"}
    assert [rig.reached(packet) for packet in OUTSIDE] == [{"gateway"}] * 3
    assert rig.reached("in_port=1,ip,nw_src=10.0.1.77,nw_dst=10.0.1.2") == {"gateway"}
    assert rig.reached("in_port=1,ip,nw_src=10.0.2.77,nw_dst=10.0.2.2", "leaf2") == set()


@pytest.mark.slow
def test_taking_over_routes_between_nics_and_release_takes_everything_back(rig, tmp_path):
    rig.ofctl("add-flow", "leaf1", NORMAL)
    rig.ofctl("add-group", "spine1", "group_id=0xa0000001,type=all,bucket=output:1")
    before = rig.tables()
    rig.start("--take-over", "LEAF1", "--state", tmp_path / "state.db")
    rig.operator.call("Submit", intents=PAIRS)
    assert {flow["state"] for flow in rig.operator.settled(4)} == {"confirmed"}
    assert rig.between(1, 2) == {"leaf1-2"}
    assert all("gateway" in rig.reached(packet) for packet in OUTSIDE)

    done = rig.isn("release")
    assert done.returncode == 2 and "only ISN's routes forward through leaf2" in done.stderr
    assert json.loads(rig.isn("release", "leaf1", "--json").stdout)["released"] == ["leaf1"]
    assert not rig.isns("leaf1") and rig.isns("leaf2")
    assert rig.isn("release", "--force").returncode == 0 and rig.tables() == before

    rig.process.kill()
    rig.process.wait()
    rig.start("--take-over", "*", "--state", tmp_path / "state.db")
    assert rig.tables() == before and "leaf2 is released" in rig.isn("status").stdout
    assert "leaf9' is not released" in rig.isn("reclaim", "leaf9").stderr
    assert rig.isn("reclaim").returncode == 0
    eventually(lambda: rig.pins() == 4 and rig.between(1, 5) == {"leaf2-1"})

    rig.vsctl("del-controller", "spine4")
    eventually(lambda: not rig.operator.forwarding())
    done = rig.isn("release", "--force")
    assert done.returncode == 1 and "not yet confirmed by spine4" in done.stderr


@pytest.mark.slow
def test_a_leader_takes_no_role_on_a_bridge_that_it_leaves_alone(rig, tmp_path):
    def role(bridge):
        return rig.vsctl("get", "Controller", bridge, "role").strip()

    rig.ofctl("add-flow", "leaf1", "priority=0,actions=CONTROLLER")
    etcd = rig.enter_context(Etcd(tmp_path))
    rig.start("--state", f"etcd://{etcd.address}")
    eventually(lambda: role("leaf2") == role("spine4") == "master")
    assert role("leaf1") == "other" and not rig.isns("leaf1")


@pytest.mark.slow
def test_an_observer_says_what_it_would_leave_alone_and_still_plans(rig):
    rig.ofctl("add-flow", "leaf1", NORMAL)
    rig.process = rig.enter_context(daemon(rig.file, "--observe", openflow=rig.port))
    rig.operator = Operator(rig.process.address)
    rig.wait_for(lambda switch: switch.connected)
    pair = Intent(id="a", src="h1", dst="h5", protocol=PROTOCOL_UDP, dst_port=4791)
    rig.operator.call("Submit", intents=[pair])
    assert eventually(rig.operator.flows)[0]["path"]
    assert "so ISN would leave it alone" in rig.isn("status").stdout
    assert "only observes" in rig.isn("release").stderr
