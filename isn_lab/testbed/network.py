"""A topology as Mininet hosts, switches and shaped links. Runs inside a sandbox.

Mininet passes names to a shell, so it is given its own (h0, s0) and never the user's.
"""

from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from typing import Any

from mininet.log import setLogLevel
from mininet.net import Mininet

from isn_controller.errors import InputError
from isn_controller.topology.addressing import other_end
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Port, Topology
from isn_lab.choices import DEFAULT_BUFFER_KB, DEFAULT_MTU, Hashing, Nics, Switching
from isn_lab.guest.machine import Guest, rdma_device
from isn_lab.testbed.adapt import MANAGEMENT_NIC
from isn_lab.testbed.bgp import BgpRouters
from isn_lab.testbed.linux import inside, run, set_network_settings
from isn_lab.testbed.openvswitch import Bridges
from isn_lab.testbed.routers import Routers, StaticRouters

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
MANAGEMENT_BRIDGE = "mgmt"
_NO_IPV6 = "ipv6/conf/default/disable_ipv6"


@dataclass(frozen=True)
class LinkSettings:
    congestion_control: str = "cubic"
    buffer_bytes: int = DEFAULT_BUFFER_KB * 1000
    mtu: int = DEFAULT_MTU
    switching: Switching = Switching.OVS
    nics: Nics = Nics.PLAIN
    hashing: Hashing = Hashing.OWN


class _Mininet(Mininet):
    inited = True  # Mininet.init would raise limits for the whole machine


class Network:
    def __init__(self, fabric: Fabric, settings: LinkSettings) -> None:
        self.fabric, self._settings = fabric, settings
        topology = fabric.topology
        no_ipv6 = {_NO_IPV6: 1} if Path("/proc/sys/net", _NO_IPV6).exists() else {}
        set_network_settings(1, no_ipv6)
        run(["ip", "link", "set", "lo", "up"])

        setLogLevel("error")
        self._net = net = _Mininet(controller=None, build=False)
        hosts = {host.name: net.addHost(f"h{i}") for i, host in enumerate(topology.hosts)}
        self.host_pids: dict[str, int] = {name: node.pid for name, node in hosts.items()}
        self.has_bgp = settings.switching is Switching.BGP
        self.switches: Routers | Bridges
        if settings.switching is Switching.OVS:
            self.switches = Bridges(net, fabric)
        else:
            routers = BgpRouters if self.has_bgp else StaticRouters
            self.switches = routers(net, fabric, settings.hashing)
        #: By host or switch: a process in its network namespace.
        self.pids = self.host_pids | self.switches.pids
        for pid in self.host_pids.values():
            set_network_settings(pid, no_ipv6 | _HOST_SETTINGS)
        for pid in set(self.switches.pids.values()) - {1}:
            set_network_settings(pid, {} if self.has_bgp else no_ipv6)
        nodes = hosts | self.switches.nodes
        for link in topology.links:
            ends = {**self._end(link.a, 1), **self._end(link.b, 2)}
            net.addLink(nodes[link.a.node], nodes[link.b.node], **ends)
        net.built = True  # building would give the hosts Mininet's own addresses
        net.start()
        self.switches.start(settings.mtu)

        self._shape_switch_ports()
        #: By host, and by router: its address on the management network.
        self._management: dict[str, str] = {}
        subnet = self._add_management_network()
        self.management_address = str(subnet[1])
        for host in self.host_pids:
            self._configure_host(host)
        #: With RoCE NICs, the hosts' programs run here.
        self.guest: Guest | None = None
        if settings.nics is Nics.ROCE:
            self.guest = Guest(
                fabric, str(subnet[254]), settings.mtu, settings.congestion_control, self.has_bgp
            )
            self.guest.plug_in(self.host_pids, MANAGEMENT_BRIDGE)
        if isinstance(self.switches, BgpRouters):
            self.switches.start_daemons(self.host_pids, self._management)

    def as_built(self) -> Topology:
        """Return the topology with the lab's own management addresses and RDMA devices."""
        topology = self.fabric.topology
        switches = tuple(
            switch._replace(management=self._management[switch.name] if self.has_bgp else None)
            for switch in topology.switches
        )
        hosts = []
        for host in topology.hosts:
            numbered = zip(self.fabric.host_nics[host.name], host.nics, strict=True)
            nics = (
                nic._replace(rdma=rdma_device(n) if self.guest else None) for n, nic in numbered
            )
            hosts.append(replace(host, nics=tuple(nics)))
        return replace(topology, switches=switches, hosts=tuple(hosts))

    def on_host(self, host: str, command: list[str]) -> list[str]:
        """Return a command line that runs `command` in a host."""
        if self.guest:
            return [*self.guest.entrance(host), *command]
        return self.beside_host(host, command)

    def beside_host(self, host: str, command: list[str]) -> list[str]:
        """Return one that runs it in the host's Mininet namespace, even where there is a guest."""
        return inside(self.host_pids[host], command)

    def interface(self, port: Port) -> str:
        return port.name if port.node in self.host_pids else self.switches.interface(port)

    def _end(self, port: Port, side: int) -> dict[str, Any]:
        end: dict[str, Any] = {f"intfName{side}": self.interface(port)}
        if isinstance(self.switches, Bridges) and port.node not in self.host_pids:
            end[f"port{side}"] = self.switches.number(port)
        return end

    def _shaper(self, link: int, queue_bytes: int) -> str:
        rate_bps = round(self.fabric.topology.links[link // 2].rate_bps)
        burst_bytes = 2 * self._settings.mtu + round(rate_bps / 8 * _SCHEDULING_DELAY_SECONDS)
        return (
            f"qdisc replace dev {self.interface(self.fabric.ports[link])} root handle 1: "
            f"tbf rate {rate_bps}bit burst {burst_bytes} limit {queue_bytes}"
        )

    def _shape_switch_ports(self) -> None:
        for pid in set(self.switches.pids.values()):
            shapers, down = [], []
            for link, port in enumerate(self.fabric.ports):
                if self.pids[port.node] == pid:
                    shapers.append(self._shaper(link, self._settings.buffer_bytes))
                    if not self.fabric.graph.capacity_bps[link]:
                        down.append(f"link set dev {self.interface(port)} down")
            run(inside(pid, ["tc", "-batch", "-"]), shapers)
            run(inside(pid, ["ip", "-batch", "-"]), down)

    def _add_management_network(self) -> IPv4Network:
        """Join hosts and routers to the controller, at the first address, by a bridge."""
        used = [IPv4Address(address) for address in self.fabric.addresses]
        subnets = IPv4Network("198.18.0.0/15").subnets(new_prefix=24)
        subnet = next(subnet for subnet in subnets if not any(a in subnet for a in used))
        bridge = MANAGEMENT_BRIDGE
        lines = [f"link add {bridge} up type bridge", f"address add {subnet[1]}/24 dev {bridge}"]
        names = [name for name, pid in self.pids.items() if pid != 1]
        pids = [self.pids[name] for name in names]
        self._management = {name: str(subnet[i + 2]) for i, name in enumerate(names)}
        for i, pid in enumerate(pids):
            lines.append(f"link add m{i} type veth peer name {MANAGEMENT_NIC} netns {pid}")
            lines.append(f"link set m{i} master {bridge} up")
        run(["ip", "-batch", "-"], lines)
        for i, pid in enumerate(pids):
            lines = [f"address add {subnet[i + 2]}/24 dev {MANAGEMENT_NIC}"]
            lines += [f"link set {name} up" for name in (MANAGEMENT_NIC, "lo")]
            run(inside(pid, ["ip", "-batch", "-"]), lines)
        return subnet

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
                self.beside_host(
                    host, ["ethtool", "-K", name, "tx", "off", "tso", "off", "gso", "off"]
                )
            )
            shapers.append(self._shaper(int(fabric.graph.nic_link[nic]), _HOST_QUEUE_BYTES))
            lines += [
                f"address add {address}/{31 if self.has_bgp else 32} dev {name}",
                f"link set dev {name} mtu {self._settings.mtu} gso_max_segs 1",
            ]
            lines.append(f"rule add from {address} table {table}")
            via = f"via {other_end(address)}" if self.has_bgp else ""
            for peer_rail, peer in peers:
                route = f"route add {peer} {via} dev {name} src {address} congctl {algorithm}"
                lines += [f"{route} table {table}"] + [route] * (peer_rail % len(own) == rail)
        run(self.beside_host(host, ["ip", "-batch", "-"]), lines)
        run(self.beside_host(host, ["tc", "-batch", "-"]), shapers)
