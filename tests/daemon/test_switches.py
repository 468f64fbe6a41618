"""The real daemon and real Open vSwitch: reconciliation, orders, reloads and bad switches."""

import json
import re
import signal
import socket
import struct
from contextlib import contextmanager, suppress
from dataclasses import replace

import grpc
import pytest

from isn.v1.flow_pb2 import MECHANISM_ECMP, PROTOCOL_UDP, Intent
from isn_controller.southbound.openflow.rules import Failover, Lookup, Select, cookie
from isn_controller.topology.file import dump_topology, load_topology
from tests.support.bridges import Bridges
from tests.support.clients import PAIRS, Operator, session
from tests.support.processes import daemon, eventually, run

OTHERS = {"spine1", "spine3", "spine4"}
FOREIGN = "cookie=0x7, priority=999,udp,tp_dst=53 actions=group:7"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Each test leaves the four pairs pinned, as it found them."""
    folder = tmp_path_factory.mktemp("rig")
    (file := folder / "fabric.yaml").write_text(dump_topology(load_topology("leaf-spine-8")))
    options = ["--reconcile", 0.5, "--switch-timeout", 3]
    with Bridges(folder, file) as bridges, daemon(file, *options) as process:
        bridges.connect(process.openflow)
        bridges.process, bridges.file, bridges.operator = process, file, Operator(process.address)
        bridges.isn = lambda *words: run("isn", *words, "--controller", process.address)
        bridges.operator.call("Submit", intents=PAIRS)
        bridges.operator.settled(4)
        yield bridges


def spines(rig):
    return [way and way[1] for way in (rig.way(pair.src, pair.dst) for pair in PAIRS)]


def test_tables_that_are_right_are_read_and_left_alone(rig):
    assert sorted(spines(rig)) == ["spine1", "spine2", "spine3", "spine4"]
    eventually(lambda: rig.youngest() > 1.5)
    assert "differed" not in rig.process.said() and not rig.operator.out_of_service()


@pytest.mark.slow
def test_rules_and_groups_that_somebody_edits_are_mended_and_their_own_are_kept(rig):
    rig.ofctl("add-group", "leaf1", "group_id=7,type=all,bucket=output:1")
    rig.ofctl("add-flow", "leaf1", FOREIGN)
    before = rig.tables()
    failover = next(group for group in rig.groups("leaf1") if "type=ff" in group).split(",")[0]
    rig.ofctl("mod-group", "leaf1", f"{failover.strip()},type=all,bucket=output:2")
    rig.ofctl("mod-flows", "leaf2", "table=1,arp,actions=drop")
    rig.ofctl("del-flows", "spine1", "table=1,ip")
    rig.ofctl("add-flow", "spine2", "cookie=0x1534000000000001,priority=300,udp,actions=drop")
    eventually(lambda: rig.tables() == before)
    rig.ofctl("del-groups", "leaf1", "group_id=7")


def test_a_restarted_switch_daemon_gets_its_tables_back(rig):
    before = rig.tables()
    rig.daemon.kill()
    rig.daemon.wait()
    eventually(lambda: not rig.operator.forwarding())
    rig.start_switch_daemon()
    rig.operator.settled(4)
    eventually(lambda: rig.tables() == before)


@pytest.mark.slow
def test_a_switch_that_stops_reading_is_dropped_and_holds_nobody_up(rig):
    before = rig.tables()
    rig.daemon.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: rig.process.said().count("no answer in 3 s") == 6)
        assert len(rig.operator.flows()) == 4
    finally:
        rig.daemon.send_signal(signal.SIGCONT)
    rig.operator.settled(4)
    assert rig.tables() == before and not rig.operator.out_of_service()


@pytest.mark.slow
def test_a_link_that_silently_drops_is_avoided_until_it_works_again(rig):
    rig.ofctl("add-flow", "spine2", "priority=9999,in_port=2,actions=drop")
    eventually(lambda: rig.operator.out_of_service() == {"leaf2:6": "silent"})
    eventually(lambda: {rig.way("h5", "h1", port)[1] for port in range(24)} == OTHERS)
    assert "leaf2:6 - spine2:2  silent" in rig.isn("links").stdout
    rig.ofctl("del-flows", "spine2", "--strict", "priority=9999,in_port=2")
    eventually(lambda: len(set(spines(rig))) == 4 and rig.pins() == 4)


@pytest.mark.slow
def test_a_drain_empties_a_switch_and_cannot_part_the_fabric(rig):
    assert rig.isn("drain", "SPINE2").stdout.startswith("draining spine2")
    eventually(lambda: {rig.way("h1", "h5", port)[1] for port in range(24)} <= OTHERS)
    assert "spine2" not in spines(rig) and rig.operator.links()["drained"] == ["spine2"]
    for words, cause in [
        ("drain leaf1", "no path between leaf1 and leaf2"),
        ("drain leaf1:1", "no port '1' to another switch"),
        ("undrain spine3", "is not drained"),
    ]:
        done = rig.isn(*words.split())
        assert done.returncode == 2 and cause in done.stderr
    assert rig.isn("undrain", "spine2").returncode == 0
    eventually(lambda: len(set(spines(rig))) == 4 and rig.pins() == 4)


def test_disable_takes_pins_away_and_enable_brings_them_back(rig):
    assert "4 flows left to ECMP" in rig.isn("disable").stdout
    eventually(lambda: rig.pins() == 0)
    assert all(spines(rig)) and "all jobs are disabled" in rig.isn("enable", "j").stderr
    rig.operator.call("Enable")
    rig.operator.call("Disable", job="other")
    eventually(lambda: rig.pins() == 4)
    assert rig.isn("enable", "other").returncode == 0


def test_a_reload_takes_a_good_file_and_keeps_the_old_one_over_a_bad(rig):
    good, before, topology = rig.file.read_text(), rig.tables(), rig.fabric.topology
    rig.file.write_text(good.replace("25Mbps", "fast", 1))
    done = rig.isn("reload")
    assert done.returncode == 2 and "fabric.yaml:" in done.stderr and rig.tables() == before
    links = tuple(link._replace(down=link.b.node == "spine2") for link in topology.links)
    rig.file.write_text(dump_topology(replace(topology, links=links)))
    rig.process.send_signal(signal.SIGHUP)
    eventually(lambda: {rig.way("h5", "h1", port)[1] for port in range(24)} == OTHERS)
    rig.file.write_text(good)
    rig.operator.call("Reload")
    eventually(lambda: len(set(spines(rig))) == 4 and rig.pins() == 4)


def test_an_unknown_dpid_is_left_alone_and_a_repeated_one_turned_away(rig):
    rig.add({"stranger": 999, "twin": 1})
    rig.connect(rig.process.openflow, names=["stranger", "twin"])
    eventually(lambda: all(s in rig.process.said() for s in ("dpid 999", "share dpid 1;")))
    assert rig.rules("stranger") == rig.rules("twin") == [] and rig.operator.forwarding()
    rig.vsctl("del-br", "stranger", "--", "del-br", "twin")


def message(kind, body=b""):
    return struct.pack("!BBHI", 4, kind, 8 + len(body), 1) + body


@contextmanager
def peer(process, data):
    host, port = process.openflow.split(":")
    with socket.create_connection((host, int(port)), timeout=8) as sock:
        sock.sendall(data)
        yield sock


def until_closed(sock):
    with suppress(ConnectionResetError):
        while sock.recv(4096):
            pass


def greeting(dpid):
    features = message(6, struct.pack("!Q16x", dpid))
    return message(0) + features + message(19, struct.pack("!H6x", 13))


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        message(0, bytes(8)),
        message(0) + b"\4\2\0\0\0\0\0\0",
        message(0) + message(6, b"short"),
        greeting(77) + message(12, bytes(9)),
        greeting(77) + message(19, struct.pack("!H6x", 1) + bytes(64)),
        greeting(77) + message(19, struct.pack("!H6x", 12) + bytes(64)),
    ],
    ids=["http", "hello", "length", "features", "port", "rules", "unasked"],
)
def test_malformed_bytes_close_only_that_connection(rig, data):
    before = rig.process.said().count("disconnected")
    with peer(rig.process, data) as sock:
        until_closed(sock)
    assert rig.operator.forwarding() and rig.process.said().count("disconnected") == before


def test_a_switch_that_reconnects_before_its_old_connection_closes_is_taken(rig):
    rig.vsctl("del-controller", "spine4")
    eventually(lambda: not rig.operator.forwarding())
    with peer(rig.process, greeting(rig.fabric.topology.switches[-1].dpid)) as stale:
        received = b""
        while b"\4\x12" + struct.pack("!H", 56) not in received:  # it is asked for its rules
            received += stale.recv(4096)
        timeouts = rig.process.said().count("no answer")
        rig.connect(rig.process.openflow, names=["spine4"])
        until_closed(stale)
    rig.operator.settled(4)
    assert rig.process.said().count("no answer") == timeouts


def test_tables_that_take_many_pages_are_read_whole(rig):
    many = [Intent(id=str(p), job="k", src="h1", dst="h5", src_port=p) for p in range(1, 1501)]
    rig.operator.call("Submit", intents=many)
    eventually(lambda: rig.pins() >= 3000)
    mended = rig.process.said().count("differed")
    eventually(lambda: rig.youngest() > 1.5)
    assert rig.process.said().count("differed") == mended
    rig.operator.call("Withdraw", job="k")
    eventually(lambda: rig.pins() == 4)


def foreign_rules(operator, name):
    return next(s.foreign_rules for s in operator.call("ListSwitches").switches if s.name == name)


def test_an_observer_plans_and_changes_nothing(bridges):
    with (
        daemon("leaf-spine-8", "--observe", "--reconcile", 0.5) as process,
        grpc.insecure_channel(process.address) as channel,
        session(channel) as ask,
    ):
        bridges.connect(process.openflow)
        bridges.ofctl("add-flow", "leaf1", "cookie=0x1534000000000001,ip,actions=drop")
        before, operator = bridges.tables(), Operator(process.address)
        eventually(lambda: all(s.connected for s in operator.call("ListSwitches").switches))
        incast = [Intent(id=h, src=h, dst="h5", src_port=1, dst_port=1) for h in ("h1", "h2")]
        told = ask(intents=incast).assignments
        assert [(a.mechanism, a.paced) for a in told] == [(MECHANISM_ECMP, False)] * 2
        assert [round(f["rate_bps"] / 1e6) for f in operator.flows() if f["path"]] == [12, 12]
        # It has planned. A switch answers in order, so once a later reading of its table has come
        # back, whatever was written for that plan has arrived.
        for count in (1, 2):
            bridges.ofctl("add-flow", "leaf1", f"cookie=0x7,udp,tp_dst={count},actions=drop")
            eventually(lambda count=count: foreign_rules(operator, "leaf1") == count)
        bridges.ofctl("del-flows", "leaf1", "cookie=0x7/-1")
        assert bridges.tables() == before
        assert "tx pkts=0," in bridges.ofctl("dump-ports", "leaf1", "1")  # not even LLDP


@pytest.mark.slow
def test_groups_whose_digests_collide_each_keep_their_own_port(tmp_path_factory):
    uplinks = (*range(177, 240), 727)
    digests = {cookie(Failover(port, Select(uplinks), Lookup(1))) & 0xFFFFFFF for port in uplinks}
    assert len(digests) == len(uplinks) - 1
    links = [(f"leaf1:{port}", f"spine1:{port}") for port in uplinks]
    links += [("h1:eth0", "leaf1:1"), ("h2:eth0", "leaf2:1"), ("leaf2:2", "spine1:1")]
    topology = {
        "version": 1,
        "switches": [{"name": n, "dpid": i} for i, n in enumerate(["leaf1", "leaf2", "spine1"], 1)],
        "hosts": [
            {"name": f"h{i}", "nics": [{"name": "eth0", "ip": f"10.0.0.{i}"}]} for i in (1, 2)
        ],
        "links": [{"endpoints": list(ends), "rate": "1Gbps"} for ends in links],
    }
    (file := (folder := tmp_path_factory.mktemp("ovs")) / "wide.yaml").write_text(
        json.dumps(topology)
    )
    with Bridges(folder, file) as bridges, daemon(file) as process:
        bridges.connect(process.openflow)
        operator = Operator(process.address)
        ends = {"src": "h1", "dst": "h2", "protocol": PROTOCOL_UDP}
        operator.call("Submit", intents=[Intent(id=str(p), src_port=p, **ends) for p in uplinks])
        flows = operator.settled(64)
        assert len({flow["path"][1] for flow in flows}) == 64
        for flow in flows:
            packet = f"in_port=1,udp,nw_src=10.0.0.1,nw_dst=10.0.0.2,udp_src={flow['src_port']}"
            trace = bridges.tool("ovs-appctl", "ofproto/trace", "leaf1", packet)
            assert "leaf1:" + re.search(r"output:(\d+)", trace)[1] == flow["path"][1]
