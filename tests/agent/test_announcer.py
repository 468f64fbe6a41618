"""The agent's LLDP, on real veths and beside a real lldpd."""

import socket
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from struct import pack

import pytest

from isn_agent.linux.interfaces import ethernet_interfaces
from isn_common import lldp, netlink
from tests.support.lldp import frame
from tests.support.processes import daemon, eventually, started

pytestmark = pytest.mark.root

SWITCH = lldp.encode(lldp.Advert("c", "1", 20, description=lldp.SWITCH), b"\2abcde")
TOPOLOGY = """
version: 1
switches: [{name: s}]
hosts:
  - {name: a, nics: [{name: eth0, ip: 10.0.0.1}]}
  - {name: b, nics: [{name: eth0, ip: 10.0.0.9}]}
links:
  - {endpoints: ["a:eth0", "s:1"], rate: 1Gbps}
  - {endpoints: ["b:eth0", "s:2"], rate: 1Gbps}
"""


def packet_socket(name):
    sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
    sock.bind((name, lldp.ETHER_TYPE))
    return sock


class Switch:
    """The far ends of eth0, the port under test, and of eth1, where nothing is in the way."""

    def __init__(self, cables, stack, folder):
        self.stack, self.folder = stack, folder
        for number in (0, 1):
            cables.add(number, f"10.0.{number}.1/24")
        self.ports = [
            stack.enter_context(cables.at_far_end(packet_socket, f"far{n}")) for n in (0, 1)
        ]
        self._heard = [[], []]

    def serve(self, *options):
        log = self.folder / "agent.log"
        command = ["isn-agent", "serve", "--socket", self.folder / "agent.sock", *options]
        with log.open("w") as file:
            agent = self.stack.enter_context(started(*command, stderr=file))
        agent.said = log.read_text
        eventually(lambda: "controller at" in agent.said())
        return agent

    def heard(self, port):
        with suppress(BlockingIOError):
            while True:
                self._heard[port].append(lldp.decode(self.ports[port].recv(2000)))
        return self._heard[port]

    def from_agent(self, port):
        return [each for each in self.heard(port) if each.description == lldp.AGENT]

    def ask(self, *ports):
        """Speak as ISN's switch, and return when the agent has had time to answer on all ports."""
        for port in ports:
            self.ports[port].send(SWITCH)
        for _ in range(3):
            before = len(self.from_agent(1))
            self.ports[1].send(SWITCH)
            eventually(lambda before=before: len(self.from_agent(1)) > before)


@pytest.fixture
def switch(cables, tmp_path):
    with ExitStack() as stack:
        yield Switch(cables, stack, tmp_path)


@contextmanager
def lldpd():
    """With a /run of its own, and no configuration but the default."""
    script = "mount -t tmpfs tmpfs /run && mkdir /run/lldpd && exec lldpd -d -I eth0 -O /dev/null"
    apart = ["--mount-proc", "--pid", "--kill-child"]
    with (
        tempfile.TemporaryFile() as log,
        started("/usr/bin/unshare", *apart, "sh", "-c", script, stderr=log) as process,
    ):
        yield process


def test_it_answers_only_isns_switches_and_takes_its_word_back(switch):
    agent = switch.serve()
    switch.ports[0].send(frame("a stranger", "1"))
    switch.ask()
    agent.terminate()
    eventually(lambda: switch.heard(1)[-1].ttl == 0)
    first = switch.heard(1)[0]
    assert (first.port, first.ttl, first.addresses) == ("eth1", 120, ("10.0.1.1",))
    assert switch.heard(0) == []


def test_with_no_lldp_it_does_not_even_listen(switch):
    switch.serve("--no-lldp")
    assert "88cc" not in Path("/proc/thread-self/net/packet").read_text()


def test_it_does_not_speak_first_on_a_nic_that_the_controller_names(switch, tmp_path):
    (topology := tmp_path / "fabric.yaml").write_text(TOPOLOGY)
    with daemon(topology) as controller:
        agent = switch.serve("--controller", controller.address)
        eventually(lambda: "connected to" in agent.said())
        switch.ask()
    assert switch.heard(0) == []


@pytest.mark.parametrize("field", ["0080c20b0808", "001b2102"], ids=["IEEE PFC", "CEE"])
def test_it_keeps_silent_where_the_switch_negotiates_dcbx(switch, field):
    agent = switch.serve()
    switch.ports[0].send(frame("leaf", "1", switch=True, extension=bytes.fromhex(field)))
    switch.ask(0)
    assert switch.heard(0) == [] and "eth0 by LLDP: its switch negotiates DCBX" in agent.said()


def test_a_switchs_own_lldp_without_dcbx_is_no_obstacle(switch):
    switch.serve()
    switch.ports[0].send(frame("leaf", "1", switch=True, extension=bytes.fromhex("0080c2010001")))
    switch.ask(0)
    assert len(switch.from_agent(0)) == 1


def test_it_never_speaks_beside_lldpd(switch):
    with lldpd():
        eventually(lambda: switch.heard(0))
        agent = switch.serve()
        switch.ask(0)
    assert switch.from_agent(0) == [] and "not announcing eth0" in agent.said()


def test_it_gives_way_to_an_lldpd_that_starts_later(switch):
    switch.serve()
    switch.ask(0)
    (ours,) = switch.heard(0)
    with lldpd():
        eventually(lambda: len(switch.heard(0)) > 1)
        switch.ask(0)
        switch.ask(0)
        assert switch.from_agent(0) == [ours]
        assert lldp.Advert(ours.chassis, "eth0", 0, port_is_name=True) in switch.heard(0)


def test_it_never_speaks_beside_networkd_which_holds_no_socket(cables, switch):
    settings = "[Match]\\nName=eth0\\n[Network]\\nEmitLLDP=yes\\nLLDP=no\\nKeepConfiguration=yes\\n"
    steps = [
        "mount -t tmpfs tmpfs /run",
        "mount -t tmpfs tmpfs /etc/systemd",
        "mount -t sysfs -o ro sysfs /sys",  # so that it does not wait for udev
        "mkdir -p /run/systemd/network",
        f"printf '{settings}' >/run/systemd/network/0.network",
        "exec /lib/systemd/systemd-networkd",
    ]
    with started("/usr/bin/unshare", "--mount", "sh", "-c", " && ".join(steps)):
        eventually(lambda: switch.heard(0))
        agent = switch.serve()
        switch.ports[0].send(SWITCH)
        eventually(lambda: "eth0 by LLDP" in agent.said())
        cables.ip("link set eth0 down", "link set eth0 up")  # it speaks again at once

        def is_heard():
            with suppress(OSError):  # the link is still down
                switch.ports[0].send(SWITCH)
            return "another program speaks" in agent.said()

        eventually(is_heard)
    assert switch.from_agent(0) == []


def test_it_is_not_its_own_second_speaker_on_a_macvlan(cables, switch):
    cables.ip("link add link eth0 name child up type macvlan mode bridge")
    switch.serve()
    switch.ask(0)
    assert [advert.port for advert in switch.heard(0)] == ["eth0"]


@pytest.mark.parametrize("mode", [0x0D, 0x0C, 0x0A], ids=["host", "mlx5 firmware", "firmware"])
def test_a_nic_whose_driver_reports_dcbx_is_left_silent(switch, monkeypatch, mode):
    """No virtual NIC has DCB: the kernel's "not supported" is real, and the modes are samples."""
    from isn_agent.lldp import speakers

    (nic,) = [each for each in ethernet_interfaces() if each.name == "eth0"]
    with packet_socket("eth0") as listener:
        port = speakers.Port(nic, listener, 0)
        switch.stack.callback(port.close)
        assert port.objection(nic, 0) is None
        answer = pack("=IHH8xxB2xHHB3x", 28, 78, 0, 22, 5, 14, mode)
        monkeypatch.setattr(netlink, "ask", lambda *_: answer)
        assert "DCBX" in port.objection(nic, 0)
