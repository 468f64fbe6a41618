"""A host with two NICs in one subnet. By the main table, everything leaves by eth0."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from isn.v1 import acceptance_pb2, agent_pb2, flow_pb2
from isn_agent import Client
from isn_agent.acceptance.bench import Bench
from isn_agent.daemon.prober import Prober
from isn_agent.tcp.announced import AnnouncedFlow
from tests.support.processes import (
    BIN,
    ORDINARY_USER,
    agent,
    daemon,
    eventually,
    run_json,
    started,
)

pytestmark = pytest.mark.root

ETH0, ETH1, FAR, PORT = "10.0.0.1", "10.0.0.2", "10.0.0.9", 5001
TOPOLOGY = f"""
version: 1
switches: [{{name: s, dpid: 1}}]
hosts:
  - {{name: a, nics: [{{name: eth0, ip: {ETH0}}}, {{name: eth1, ip: {ETH1}}}]}}
  - {{name: b, nics: [{{name: eth0, ip: {FAR}}}]}}
links:
  - {{endpoints: ["a:eth0", "s:1"], rate: 10Mbps}}
  - {{endpoints: ["a:eth1", "s:2"], rate: 10Mbps}}
  - {{endpoints: ["b:eth0", "s:3"], rate: 10Mbps}}
"""
SENDER = [sys.executable, Path(__file__).with_name("sender.py")]


@pytest.fixture
def stack(cables):
    cables.add(0, f"{ETH0}/24")
    cables.add(1, f"{ETH1}/24")
    for name, value in {"arp_ignore": 1, "arp_announce": 2, "rp_filter": 0}.items():
        for scope in ("all", "eth0", "eth1"):
            Path("/proc/sys/net/ipv4/conf", scope, name).write_text(str(value))
    bridge = ["link add br0 up type bridge", "link set far0 master br0", "link set far1 master br0"]
    cables.at_far_end(cables.ip, *bridge, f"address add {FAR}/24 dev br0")
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def controller(stack, tmp_path):
    (topology := tmp_path / "fabric.yaml").write_text(TOPOLOGY)
    with daemon(topology) as process:
        yield process


def listen(cables, stack, *ports):
    """The far end never reads, so senders stay backed up, which is bulk, at no cost."""
    for port in ports:
        stack.enter_context(cables.at_far_end(socket.create_server, (FAR, port)))


def planned(controller):
    flows = run_json("isn", "flows", "--controller", controller.address)["flows"]
    return {flow["dst_port"]: flow["src"] for flow in flows}


def watch(cables, stack, name):
    """Return a function that tells whether a packet from ETH1 has come by this cable."""
    sock = stack.enter_context(
        cables.at_far_end(socket.socket, socket.AF_PACKET, socket.SOCK_DGRAM)
    )
    sock.bind((name, 3))
    sock.setblocking(False)

    def came():
        with suppress(BlockingIOError):
            while True:
                packet, (_, kind, direction, *_) = sock.recvfrom(2000)
                incoming = kind == 0x800 and direction != socket.PACKET_OUTGOING
                if incoming and packet[12:16] == socket.inet_aton(ETH1):
                    return True
        return False

    return came


def run_sender(stack, controller, *specs, user=ORDINARY_USER, **environment):
    command = [*user, BIN / "isn-agent", "run", "--", *SENDER, *specs]
    environment = os.environ | environment | {"ISN_CONTROLLER": controller.address}
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    return stack.enter_context(started(*command, env=environment, **pipes))


@pytest.mark.parametrize("undumpable", ["", "1"], ids=["paceable", "hidden"])
def test_a_discovered_flow_is_planned_only_on_the_nic_that_it_uses(
    cables, stack, controller, undumpable
):
    listen(cables, stack, 5001, 5003, 5004)
    stack.enter_context(socket.create_server((ETH1, 5005)))
    by_eth0 = watch(cables, stack, "far0")
    specs = [f"{ETH1}>{FAR}:5001", f"{ETH0}>{ETH1}:5005"]
    specs += [f"{ETH0}>{FAR}:5003", f"{ETH1}>{FAR}:5004,device=eth1"]
    job = run_sender(stack, controller, *specs, UNDUMPABLE=undumpable)
    eventually(lambda: {5003, 5004} <= planned(controller).keys())
    assert by_eth0()
    assert planned(controller) == {5003: "a:eth0", 5004: "a:eth1"}
    assert f"packets from {ETH1} leave by eth0, not eth1" in job.communicate(timeout=60)[1]


def test_marks_ports_and_later_rules_are_followed(cables, stack, controller):
    listen(cables, stack, 5001, 5002, 5003, 5004)
    cables.ip(
        "route add 10.0.0.0/24 dev eth1 table 7",
        "rule add fwmark 7 table 7",
        "rule add ipproto tcp dport 5003 table 7",
    )
    specs = [f"{ETH0}>{FAR}:5001,mark=7", f"{ETH1}>{FAR}:5002,mark=7"]
    specs += [f"{ETH1}>{FAR}:5003", f"{ETH0}>{FAR}:5004"]
    run_sender(stack, controller, *specs, user=["/usr/bin/env"])
    eventually(lambda: {5002, 5003, 5004} <= planned(controller).keys())
    assert planned(controller) == {5002: "a:eth1", 5003: "a:eth1", 5004: "a:eth0"}
    cables.ip(f"rule add from {ETH0} table 7")
    eventually(lambda: planned(controller) == {5002: "a:eth1", 5003: "a:eth1"})


def connected(stack, source, port, device=b""):
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
    sock.bind((source, 0))
    sock.connect((FAR, port))
    return sock


def test_an_announced_socket_is_planned_only_while_it_uses_its_nic(
    cables, stack, controller, tmp_path, monkeypatch
):
    listen(cables, stack, 5001, 5002)
    monkeypatch.setenv("ISN_AGENT", str(path := tmp_path / "agent.sock"))
    with agent(controller.address, path), Client("job") as client:
        client.announce(connected(stack, ETH1, 5001))
        client.announce(connected(stack, ETH1, 5002, b"eth1"))
        assert eventually(lambda: planned(controller)) == {5002: "a:eth1"}
        cables.ip("route add 10.0.0.0/24 dev eth1 table 7", f"rule add from {ETH1} table 7")
        eventually(lambda: planned(controller) == {5001: "a:eth1", 5002: "a:eth1"})
        cables.ip(f"rule del from {ETH1} table 7")
        eventually(lambda: planned(controller) == {5002: "a:eth1"})


def test_a_steered_connection_leaves_by_the_nic_of_the_one_that_it_replaces(cables, stack):
    listen(cables, stack, PORT)
    by_eth0, by_eth1 = watch(cables, stack, "far0"), watch(cables, stack, "far1")
    flow = AnnouncedFlow(connected(stack, ETH1, PORT, b"eth1"), (), {}, 0)
    stripe = {"src_port": 20000, "share": 1.0, "payload_bps": None}
    flow.take({"state": "confirmed", "reason": "", "stripes": [stripe]})
    eventually(lambda: flow.dial(0) or flow.connected)
    stack.enter_context(*flow.switch())
    assert by_eth1() and not by_eth0()


@pytest.mark.parametrize("protocol", [flow_pb2.PROTOCOL_TCP, flow_pb2.PROTOCOL_UDP])
def test_a_probe_leaves_by_its_sources_nic(cables, stack, protocol):
    by_eth0, by_eth1 = watch(cables, stack, "far0"), watch(cables, stack, "far1")

    async def send():
        ends = {"src": ETH1, "dst": FAR, "src_port": 20000, "dst_port": PORT}
        Prober(print).send(agent_pb2.Probe(ttl=1, protocol=protocol, **ends))
        await asyncio.sleep(0.6)

    asyncio.run(send())
    assert by_eth1() and not by_eth0()


@pytest.mark.parametrize("may_bind", [True, False], ids=["Linux 5.7", "older"])
def test_acceptance_traffic_never_tests_another_nics_cable(cables, stack, monkeypatch, may_bind):
    class Unprivileged(socket.socket):
        def setsockopt(self, level, option, value):
            if (level, option) == (socket.SOL_SOCKET, socket.SO_BINDTODEVICE):
                raise PermissionError
            super().setsockopt(level, option, value)

    by_eth0, by_eth1 = watch(cables, stack, "far0"), watch(cables, stack, "far1")
    if not may_bind:
        monkeypatch.setattr(socket, "socket", Unprivileged)
    transfer = acceptance_pb2.Transfer(token=bytes(16), src=ETH1, dst=FAR, payload_bps=1e6)
    traffic = acceptance_pb2.TRAFFIC_DATAGRAMS
    round_ = acceptance_pb2.Round(traffic=traffic, port=PORT, seconds=0.1, transfers=[transfer])
    bench = Bench(round_, {ETH0: "eth0", ETH1: "eth1"})
    bench.send()
    (found,) = bench.collect()
    assert (by_eth0(), by_eth1()) == (False, may_bind)
    assert ("leave by eth0" in found.error) != may_bind
