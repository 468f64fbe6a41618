"""Two hosts in namespaces, each with two NICs in one subnet, and no `ip rule`."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.processes import BIN, ORDINARY_USER, started
from tests.synccl.test_moves import RestlessAgent

pytestmark = pytest.mark.root
RANK = Path(__file__).with_name("two_nics.py")
CAREFUL_ARP = {"arp_ignore": 1, "arp_announce": 2}
SECOND_NICS = [(0, "10.9.0.11"), (1, "10.9.0.21")]


class Network:
    """Host `h` has 10.9.0.{h + 1}{n} on eth{n}, and 10.8.0.{h + 1} on lo."""

    def __init__(self, stack):
        self.stack = stack
        self.hosts = [self.namespace(), self.namespace()]
        self.switch = self.namespace()

    def namespace(self):
        command = ["/usr/bin/unshare", "--net", "sh", "-c", "echo; exec cat"]
        process = started(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self.stack.enter_context(process)
        process.stdout.readline()
        return process.pid

    def inside(self, pid):
        return ["/usr/bin/nsenter", f"--net=/proc/{pid}/ns/net"]

    def shell(self, pid, *lines):
        subprocess.run([*self.inside(pid), "sh", "-ec", "\n".join(lines)], check=True)

    def build(self, segments, **settings):
        self.shell(self.switch, *(f"ip link add br{n} up type bridge" for n in range(segments)))
        settings = {"rp_filter": 0, "arp_ignore": 0, "arp_announce": 0} | settings
        for host, pid in enumerate(self.hosts):
            for nic in range(2):
                port = f"h{host}n{nic}"
                self.shell(
                    self.switch,
                    f"ip link add {port} type veth peer name eth{nic} netns {pid}",
                    f"ip link set {port} up master br{nic % segments}",
                )
                self.shell(
                    pid,
                    f"ip address add 10.9.0.{host + 1}{nic}/24 dev eth{nic}",
                    f"ip link set eth{nic} up gso_max_segs 1",
                )
            self.shell(
                pid,
                "ip link set lo up",
                f"ip address add 10.8.0.{host + 1}/32 dev lo",
                f"ip route add 10.8.0.{2 - host} via 10.9.0.{2 - host}0",
                *(
                    f"echo {value} > /proc/sys/net/ipv4/conf/{device}/{name}"
                    for name, value in settings.items()
                    for device in ("all", "eth0", "eth1")
                ),
            )

    def run(self, ranks, timeout=20, rounds=2, agent=os.devnull):
        """Run a rank, as an ordinary user, for each host and its addresses."""
        processes = []
        for rank, (host, address) in enumerate(ranks):
            variables = {"RANK": str(rank), "WORLD_SIZE": str(len(ranks)), "ISN_AGENT": agent}
            variables |= {"MASTER_ADDR": "10.9.0.10", "MASTER_PORT": "29500"}
            variables |= {"SYNCCL_ADDRESS": address, "SYNCCL_SECRET": "s"}
            variables |= {"SYNCCL_ALGORITHM": "ring"}
            command = [*self.inside(self.hosts[host]), *ORDINARY_USER, BIN / "python", RANK]
            options = {"env": os.environ | variables, "stdout": subprocess.PIPE}
            processes.append(
                self.stack.enter_context(started(*command, timeout, rounds, **options))
            )
        return [json.loads(process.communicate(timeout=120)[0]) for process in processes]


@pytest.fixture
def network():
    with ExitStack() as stack:
        yield Network(stack)


def assert_only_eth1_sent(found):
    for rank in found:
        # A rank sends about 5,500 packets of data, and hundreds of ACKs.
        assert rank["eth1"] > 5000 and rank["eth0"] < 20, found
        assert not rank["warned"]


@pytest.mark.parametrize(
    ("segments", "settings"),
    [(2, {}), (2, {"rp_filter": 2}), (1, CAREFUL_ARP)],
    ids=["stock", "loose rp_filter", "one switch"],
)
def test_data_and_acks_leave_by_their_addresss_nic(network, segments, settings):
    network.build(segments, **settings)
    found = network.run(SECOND_NICS)
    assert_only_eth1_sent(found)
    assert [rank["planned"] for rank in found] == [["10.9.0.11"], ["10.9.0.21"]]


def test_steered_connections_leave_by_the_same_nic(network, tmp_path):
    network.build(1, **CAREFUL_ARP)
    agent = RestlessAgent(tmp_path / "agent")
    (tmp_path / "agent").chmod(0o666)
    with agent.server, agent.squatter:
        found = network.run(SECOND_NICS, rounds=20, agent=str(tmp_path / "agent"))
    assert_only_eth1_sent(found)
    assert all(rank["ports"] > 4 for rank in found), found  # a ring has four of its own


def test_a_rank_with_both_nics_uses_them_alike(network):
    network.build(1, **CAREFUL_ARP)
    for rank in network.run([(0, "10.9.0.10,10.9.0.11"), (1, "10.9.0.20,10.9.0.21")]):
        assert min(rank["eth0"], rank["eth1"]) > 2500, rank


def test_ranks_of_one_host_reach_each_other_from_different_nics(network):
    network.build(1, **CAREFUL_ARP)
    found = network.run([(0, "10.9.0.10"), (0, "10.9.0.11"), (1, "10.9.0.20"), (1, "10.9.0.21")])
    for rank in found:
        assert rank["eth1"] > 5000 and not rank["warned"], found
    assert [rank["planned"] for rank in found] == [[], ["10.9.0.11"], [], ["10.9.0.21"]]


def test_an_address_on_lo_follows_the_routes(network):
    network.build(1)
    for rank in network.run([(0, "10.8.0.1"), (1, "10.8.0.2")]):
        assert rank["eth0"] > 5000 and not rank["warned"], rank


@pytest.mark.parametrize(
    ("segments", "settings", "cure"),
    [(1, {}, "arp_ignore=1"), (2, {"rp_filter": 1}, "rp_filter=2")],
    ids=["ARP flux", "strict rp_filter"],
)
def test_where_binding_would_break_the_job_it_runs_unplanned(network, segments, settings, cure):
    network.build(segments, **settings)
    for rank in network.run(SECOND_NICS):
        assert cure in rank["warned"][0] and not rank["planned"], rank


def test_a_nic_without_a_route_is_not_planned_on(network):
    network.build(1, **CAREFUL_ARP)
    network.shell(network.hosts[1], "ip route del 10.9.0.0/24 dev eth1")
    first, second = network.run(SECOND_NICS)
    assert first["planned"] and first["eth1"] > 5000, first
    assert "no route to 10.9.0.11" in second["warned"][0] and not second["planned"], second


def test_a_nic_that_does_not_reach_the_peer_is_given_up(network):
    network.build(2)
    network.shell(network.switch, "ip link set h1n1 nomaster")
    for rank in network.run(SECOND_NICS, timeout=8):
        assert "does not answer by that NIC" in rank["warned"][0] and not rank["planned"], rank
