"""What nobody has measured, and what has gone wrong, must not look healthy."""

import json

import grpc
import pytest

from isn.v1.flow_pb2 import PROTOCOL_UDP, Intent
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import dump_topology, load_topology
from tests.support.clients import PAIRS, Operator, session
from tests.support.hashing import routed
from tests.support.http import get, samples
from tests.support.processes import daemon, eventually, run


def concerns(operator):
    return "\n".join(concern["text"] for concern in operator.status()["attention"])


@pytest.mark.slow
def test_on_routers_states_and_loads_are_unknown_and_a_drain_says_what_it_cannot_move(tmp_path):
    file = tmp_path / "routed.yaml"
    file.write_text(dump_topology(routed(Fabric(load_topology("leaf-spine-8"))).topology))
    with daemon(file, "--http", "127.0.0.1:0") as process:

        def isn(*words):
            return run("isn", *words, "--controller", process.address)

        status = isn("status").stdout
        assert (
            "16 unknown" in status and "in service" not in status and "Nothing needs" not in status
        )
        drain = isn("drain", "leaf1:5")
        assert "cannot move all traffic" in drain.stderr and "has gone" not in drain.stdout
        links = isn("links")
        assert "drained  unknown / unknown" in links.stdout and "0bps" not in links.stdout
        assert "cannot move all traffic" in links.stderr
        for link in json.loads(isn("links", "--json").stdout)["links"]:
            assert link["measured_bps"] == link["unmanaged_bps"] == [None, None]
            assert link["state"] == ("drained" if "leaf1:5" in link["endpoints"] else "unknown")
        status = json.loads(isn("status", "--json").stdout)
        assert (status["links_in_service"], status["links_unknown"]) == (0, 15)
        assert status["fullest_link_share"] is None
        metrics = samples(get(process.url + "metrics")[1])
        assert (metrics["isn_links", "up"], metrics["isn_links", "unknown"]) == (0, 15)
        assert ("isn_miswired_ports",) not in metrics
        page = get(process.url)[1]
        assert "links in an unknown state" in page and "links in service" not in page


@pytest.mark.slow
def test_flows_are_not_confirmed_through_switches_that_refuse_their_routes(bridges):
    bridges.limit_routes("leaf2", 1)
    bridges.limit_routes("spine1", 1)
    with daemon("leaf-spine-8") as process:
        operator = Operator(process.address)
        local = Intent(id="5", job="j", src="h1", dst="h2", protocol=PROTOCOL_UDP)
        operator.call("Submit", intents=[*PAIRS, local])
        assert {flow["state"] for flow in eventually(operator.flows)} == {"planned"}
        bridges.connect(process.openflow)
        eventually(
            lambda: [f["state"] for f in operator.flows()] == ["fallen_back"] * 4 + ["confirmed"]
        )
        assert operator.flows()[0]["reason"] == "leaf2 refused its routes: table full"
        assert "switch leaf2 refused its routes: table full" in concerns(operator)
        bridges.limit_routes("leaf2", 100)
        eventually(lambda: [f["state"] for f in operator.flows()].count("confirmed") > 1)
        assert operator.out_of_service() == {"leaf1:5": "refused", "leaf2:5": "refused"}
        assert all(bridges.way("h1", "h6", port) for port in range(24))


def test_status_names_two_switches_that_share_a_dpid(bridges):
    with daemon("leaf-spine-8") as process:
        operator = Operator(process.address)
        bridges.connect(process.openflow)
        eventually(operator.forwarding)
        bridges.add({"twin": 1})
        bridges.connect(process.openflow, names=["twin"])
        eventually(lambda: "share dpid 1" in concerns(operator))


def test_status_names_a_failing_store_and_standing_intents_that_a_reload_dropped(tmp_path):
    file, state = tmp_path / "fabric.yaml", tmp_path / "state" / "state.db"
    file.write_text(text := dump_topology(load_topology("leaf-spine-8")))
    with daemon(file, "--state", state) as process:
        operator = Operator(process.address)
        operator.call("Submit", intents=PAIRS)
        file.write_text(text.replace("h5", "h50"))
        operator.call("Reload")
        assert "some standing intents of j have no effect (1 of 4)" in concerns(operator)
        assert "cannot be stored" not in concerns(operator)
        state.parent.rename(tmp_path / "elsewhere")
        state.parent.touch()
        eventually(lambda: "state cannot be stored" in concerns(operator))


@pytest.mark.slow
@pytest.mark.parametrize("sends", [False, True])
def test_a_standing_intent_takes_room_only_while_it_sends(bridges, sends):
    packet = "eth(src=2:0:0:0:0:1,dst=2:0:0:0:0:2),eth_type(0x0800),ipv4(src=10.0.1.1,dst=10.0.2.1"
    packets = [f"{packet},proto=17,tos=0,ttl=64,frag=no),udp(src=1,dst=4791)", "--len", 1400] * 60
    with (
        daemon("leaf-spine-8", "--lease", 600) as process,
        grpc.insecure_channel(process.address) as channel,
        session(channel) as ask,
    ):
        operator = Operator(process.address)
        bridges.connect(process.openflow)
        operator.call("Submit", intents=PAIRS[:1])
        ask(intents=[Intent(id="a", job="tcp", src="h2", dst="h5", src_port=1, dst_port=1)])
        operator.settled(2)
        eventually(lambda: None not in operator.links()["links"][0]["measured_bps"])

        def is_as_expected():
            if sends:
                bridges.tool("ovs-appctl", "netdev-dummy/receive", "leaf1-1", *packets)
            (flow,) = operator.flows(["tcp"])
            return (flow["paced"], round(flow["rate_bps"] / 25e6, 1)) == (
                sends,
                0.5 if sends else 1,
            )

        eventually(is_as_expected, 20)
