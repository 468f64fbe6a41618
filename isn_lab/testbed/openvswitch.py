"""A private Open vSwitch with the user-space datapath, which needs no kernel module."""

import os
import socket
import struct
from itertools import count
from pathlib import Path
from typing import Any

from mininet.node import OVSSwitch, RemoteController

from isn_agent.linux.processes import copy_descriptor
from isn_controller.errors import UnavailableError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Port
from isn_lab.testbed.linux import FAVOURED, run
from isn_lab.testbed.sandbox import RUN_DIR

OPENFLOW_PORT = 6653
OVS_DIR = RUN_DIR / "ovs"
ENVIRONMENT = {f"OVS_{name}DIR": str(OVS_DIR) for name in ("RUN", "DB", "LOG", "SYSCONF")}
_INERT_FRAME = "020000000001" * 2 + "88b5" + "00" * 46
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33


class _Controller(RemoteController):
    def checkListening(self) -> None:
        """The daemon starts later."""


class Bridges:
    """A fabric's switches as bridges of one Open vSwitch, in the lab's own network."""

    def __init__(self, net: Any, fabric: Fabric) -> None:
        self._fabric, switches = fabric, fabric.topology.switches
        self.vswitchd_pid = _start_daemons()
        net.addController("c0", _Controller, ip="127.0.0.1", port=OPENFLOW_PORT)
        options = {"cls": OVSSwitch, "datapath": "user", "protocols": "OpenFlow13", "batch": True}
        self.nodes = {
            switch.name: net.addSwitch(f"s{i}", dpid=f"{switch.dpid:016x}", **options)
            for i, switch in enumerate(switches)
        }
        self.pids = dict.fromkeys(self.nodes, 1)

    def interface(self, port: Port) -> str:
        return f"{self.nodes[port.node].name}-{port.name}"

    def number(self, port: Port) -> int:
        names = [other.name for other in self._fabric.ports if other.node == port.node]
        free = (number for number in count(1) if str(number) not in names)
        return {name: int(name) if name.isdecimal() else next(free) for name in names}[port.name]

    def environment(self, switch: str) -> dict[str, str]:
        return ENVIRONMENT | {"ISN_BRIDGE": self.nodes[switch].name}

    def start(self, mtu: int) -> None:
        ports = [self.interface(port) for port in self._fabric.ports if port.node in self.nodes]
        each = (["--", "set", "Interface", name, f"mtu_request={mtu}"] for name in ports)
        run(["ovs-vsctl", *(word for words in each for word in words)])
        _widen_packet_sockets(self.vswitchd_pid, ports[0].partition("-")[0])

    def seed(self, seed: int) -> None:
        """The controller sets the bridges' hashes."""


def _start_daemons() -> int:
    """Start the database and the switch daemon, and return the daemon's process id."""
    os.environ.update(ENVIRONMENT)
    OVS_DIR.mkdir()
    daemon = ["--detach", "--pidfile", "--log-file"]
    run(["ovsdb-tool", "create", f"{OVS_DIR}/conf.db"])
    run(["ovsdb-server", f"{OVS_DIR}/conf.db", f"--remote=punix:{OVS_DIR}/db.sock", *daemon])
    run(["ovs-vsctl", "--no-wait", "init"])
    run([*FAVOURED, "ovs-vswitchd", "--disable-system", *daemon])
    return int((OVS_DIR / "ovs-vswitchd.pid").read_text())


def _widen_packet_sockets(pid: int, bridge: str) -> None:
    """Make each port's queue the only place where the switch drops packets.

    The daemon sends on all ports through one packet socket, and a queued packet counts against
    that socket's buffer. At its default size, two full ports would cause drops on all others.
    """
    # That socket is opened by the first packet sent.
    first = f"in_port=controller packet={_INERT_FRAME} actions=all"
    run(["ovs-ofctl", "--protocols=OpenFlow13", "packet-out", bridge, first])
    try:
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            if entry.is_socket():
                with socket.socket(fileno=copy_descriptor(pid, int(entry.name))) as sock:
                    if sock.family == socket.AF_PACKET:
                        sock.setsockopt(
                            socket.SOL_SOCKET, _SO_SNDBUFFORCE, struct.pack("i", 1 << 28)
                        )
                        sock.setsockopt(
                            socket.SOL_SOCKET, _SO_RCVBUFFORCE, struct.pack("i", 1 << 21)
                        )
    except OSError as error:
        raise UnavailableError(f"cannot size Open vSwitch's buffers: {error}") from None
