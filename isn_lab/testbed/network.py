"""A topology as Mininet hosts, Open vSwitch bridges and shaped links. Runs inside a sandbox.

Mininet passes names to a shell, so it is given its own (h0, s0) and never the user's.
"""

from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address, IPv4Network
from itertools import count
from pathlib import Path
from typing import Any

from mininet.log import setLogLevel
from mininet.net import Mininet
from mininet.node import OVSSwitch, RemoteController

from isn_controller.errors import InputError
from isn_controller.fabric.fabric import Fabric
from isn_controller.fabric.topology import Port
from isn_lab.choices import DEFAULT_BUFFER_KB, DEFAULT_MTU
from isn_lab.testbed import openvswitch
from isn_lab.testbed.adapt import MANAGEMENT_NIC
from isn_lab.testbed.linux import run

OPENFLOW_PORT = 6653
#: A veth frame has the Ethernet header, and no preamble, checksum or gap.
FRAME_OVERHEAD_BYTES = 14
#: A shaper that was kept waiting for the CPU may catch up on this much.
_SCHEDULING_DELAY_SECONDS = 0.004
_HOST_QUEUE_BYTES = 1_500_000
_HOST_SETTINGS = {
    "ipv4/conf/all/arp_ignore": 1,
    "ipv4/conf/all/arp_announce": 2,
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    # A run must not inherit the last one's state, and must be able to use its ports.
    "ipv4/tcp_no_metrics_save": 1,
    "ipv4/tcp_max_tw_buckets": 0,
}
_NO_IPV6 = "ipv6/conf/default/disable_ipv6"


@dataclass(frozen=True)
class LinkSettings:
    congestion_control: str = "cubic"
    buffer_bytes: int = DEFAULT_BUFFER_KB * 1000
    mtu: int = DEFAULT_MTU


class _Mininet(Mininet):
    inited = True  # Mininet.init would raise limits for the whole machine


class _Controller(RemoteController):
    def checkListening(self) -> None:
        """The daemon starts later."""


class Network:
    def __init__(self, fabric: Fabric, settings: LinkSettings) -> None:
        self.fabric, self._settings = fabric, settings
        topology = fabric.topology
        if (no_ipv6 := Path("/proc/sys/net", _NO_IPV6)).exists():
            no_ipv6.write_text("1")
        run(["ip", "link", "set", "lo", "up"])
        self.vswitchd_pid = openvswitch.start()

        setLogLevel("error")
        bridge = partial(OVSSwitch, datapath="user", protocols="OpenFlow13", batch=True)
        self._net = net = _Mininet(switch=bridge, controller=None, build=False)
        net.addController("c0", _Controller, ip="127.0.0.1", port=OPENFLOW_PORT)
        self._nodes = {host.name: net.addHost(f"h{i}") for i, host in enumerate(topology.hosts)}
        self.host_pids: dict[str, int] = {name: node.pid for name, node in self._nodes.items()}
        for host in self.host_pids:
            values = {**_HOST_SETTINGS, **({_NO_IPV6: 1} if no_ipv6.exists() else {})}
            script = [f"echo {value} > /proc/sys/net/{key}" for key, value in values.items()]
            run(self.on_host(host, ["sh", "-e"]), script)
        self.bridges = {switch.name: f"s{i}" for i, switch in enumerate(topology.switches)}
        for name, dpid, *_ in topology.switches:
            self._nodes[name] = net.addSwitch(self.bridges[name], dpid=f"{dpid:016x}")
        for link in topology.links:
            ends = {**self._end(link.a, 1), **self._end(link.b, 2)}
            net.addLink(self._nodes[link.a.node], self._nodes[link.b.node], **ends)
        net.built = True  # building would give the hosts Mininet's own addresses
        net.start()
        ports = [self.interface(port) for port in fabric.ports if port.node in self.bridges]
        openvswitch.set_mtu(ports, settings.mtu)
        openvswitch.widen_packet_sockets(self.vswitchd_pid, ports[0].partition("-")[0])

        self._shape_switch_ports()
        self.management_address = self._add_management_network()
        for host in self.host_pids:
            self._configure_host(host)

    def on_host(self, host: str, command: list[str]) -> list[str]:
        """Return a command line that runs `command` in a host."""
        return ["mnexec", "-a", str(self.host_pids[host]), *command]

    def interface(self, port: Port) -> str:
        return f"{self.bridges[port.node]}-{port.name}" if port.node in self.bridges else port.name

    def _end(self, port: Port, side: int) -> dict[str, Any]:
        end: dict[str, Any] = {f"intfName{side}": self.interface(port)}
        if port.node in self.bridges:
            names = [other.name for other in self.fabric.ports if other.node == port.node]
            free = (number for number in count(1) if str(number) not in names)
            numbers = {name: int(name) if name.isdecimal() else next(free) for name in names}
            end[f"port{side}"] = numbers[port.name]
        return end

    def _shaper(self, link: int, queue_bytes: int) -> str:
        rate_bps = round(self.fabric.topology.links[link // 2].rate_bps)
        burst_bytes = 2 * self._settings.mtu + round(rate_bps / 8 * _SCHEDULING_DELAY_SECONDS)
        return (
            f"qdisc replace dev {self.interface(self.fabric.ports[link])} root "
            f"tbf rate {rate_bps}bit burst {burst_bytes} limit {queue_bytes}"
        )

    def _shape_switch_ports(self) -> None:
        ports = {
            link: port for link, port in enumerate(self.fabric.ports) if port.node in self.bridges
        }
        run(
            ["tc", "-batch", "-"],
            [self._shaper(link, self._settings.buffer_bytes) for link in ports],
        )
        down = [port for link, port in ports.items() if not self.fabric.graph.capacity_bps[link]]
        run(["ip", "-batch", "-"], [f"link set dev {self.interface(port)} down" for port in down])

    def _add_management_network(self) -> str:
        """Join hosts to the controller by a bridge of their own, and return its address."""
        used = [IPv4Address(address) for address in self.fabric.addresses]
        subnets = IPv4Network("198.18.0.0/15").subnets(new_prefix=24)
        subnet = next(subnet for subnet in subnets if not any(a in subnet for a in used))
        lines = ["link add mgmt up type bridge", f"address add {subnet[1]}/24 dev mgmt"]
        for i, pid in enumerate(self.host_pids.values()):
            lines.append(f"link add m{i} type veth peer name {MANAGEMENT_NIC} netns {pid}")
            lines.append(f"link set m{i} master mgmt up")
        run(["ip", "-batch", "-"], lines)
        for i, host in enumerate(self.host_pids):
            lines = [f"address add {subnet[i + 2]}/24 dev {MANAGEMENT_NIC}"]
            lines += [f"link set {name} up" for name in (MANAGEMENT_NIC, "lo")]
            run(self.on_host(host, ["ip", "-batch", "-"]), lines)
        return str(subnet[1])

    def _configure_host(self, host: str) -> None:
        """Send a bound socket's packets by its own NIC, and others by the destination's rail."""
        fabric, algorithm = self.fabric, self._settings.congestion_control
        if (
            algorithm
            not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text().split()
        ):
            raise InputError(
                f"this kernel has no TCP {algorithm}; try: sudo modprobe tcp_{algorithm}"
            )
        own = [nic for nic in fabric.host_nics[host] if fabric.graph.nic_link[nic] >= 0]
        peers = [
            (rail, fabric.addresses[nic])
            for other, nics in fabric.host_nics.items()
            if other != host
            for rail, nic in enumerate(nics)
        ]
        lines, shapers = [], []
        for rail, nic in enumerate(own):
            name, address, table = fabric.nics[nic].name, fabric.addresses[nic], 1000 + rail
            run(
                self.on_host(host, ["ethtool", "-K", name, "tx", "off", "tso", "off", "gso", "off"])
            )
            shapers.append(self._shaper(int(fabric.graph.nic_link[nic]), _HOST_QUEUE_BYTES))
            lines += [
                f"address add {address}/32 dev {name}",
                f"link set dev {name} mtu {self._settings.mtu} gso_max_segs 1",
            ]
            lines.append(f"rule add from {address} table {table}")
            for peer_rail, peer in peers:
                route = f"route add {peer} dev {name} src {address} congctl {algorithm}"
                lines += [f"{route} table {table}"] + [route] * (peer_rail % len(own) == rail)
        run(self.on_host(host, ["ip", "-batch", "-"]), lines)
        run(self.on_host(host, ["tc", "-batch", "-"]), shapers)
