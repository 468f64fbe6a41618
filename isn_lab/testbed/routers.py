"""Linux routers with kernel multipath. ISN has no hand in their routes."""

import random
from abc import ABC, abstractmethod
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from isn_controller.routing.forwarding import Forwarding
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Port
from isn_lab.choices import Hashing
from isn_lab.testbed.adapt import HASH_SEED
from isn_lab.testbed.crc import CrcHash
from isn_lab.testbed.linux import inside, run, set_network_settings

_FIVE_TUPLE = 0x37
_SETTINGS = {
    "ipv4/ip_forward": 1,
    # Policy 1 would reuse the hash that the sender's socket drew, which a veth passes along.
    "ipv4/fib_multipath_hash_policy": 3,
    "ipv4/fib_multipath_hash_fields": _FIVE_TUPLE,
    "ipv4/conf/all/ignore_routes_with_linkdown": 1,
    "ipv4/conf/all/rp_filter": 0,
    # Answer every expired packet, from the address of the port that it came in by if that has one.
    "ipv4/icmp_ratemask": 0,
    "ipv4/icmp_errors_use_inbound_ifaddr": 1,
}


class Routers(ABC):
    """A fabric's switches, each in a network of its own. Interfaces have the ports' names."""

    vswitchd_pid = None

    def __init__(self, net: Any, fabric: Fabric, hashing: Hashing) -> None:
        self._fabric = fabric
        self.nodes = {s.name: net.addHost(f"r{i}") for i, s in enumerate(fabric.topology.switches)}
        self.pids: dict[str, int] = {name: node.pid for name, node in self.nodes.items()}
        self._crcs: dict[str, CrcHash] = {}
        if hashing is Hashing.CRC:
            tiers = zip(self.pids.items(), fabric.graph.tier.tolist(), strict=True)
            self._crcs = {name: CrcHash(pid, tier) for (name, pid), tier in tiers}

    def interface(self, port: Port) -> str:
        return port.name

    def environment(self, switch: str) -> dict[str, str]:
        return {}

    def start(self, mtu: int) -> None:
        for index, (name, pid) in enumerate(self.pids.items()):
            address = self._fabric.topology.switches[index].ip or "169.254.0.1"
            lines = ["link set lo up", f"address add {address} dev lo"]
            settings = dict(_SETTINGS)
            for link in self._links_of(name):
                port = self._fabric.ports[link]
                lines.append(f"link set dev {port.name} mtu {mtu}")
                settings[f"ipv4/conf/{port.name}/rp_filter"] = 0
            self._configure(index, lines, settings)
            set_network_settings(pid, settings)
            run(inside(pid, ["ip", "-batch", "-"]), lines)

    def seed(self, seed: int) -> None:
        """Give each router a hash of its own. The kernel's has a seed from Linux 6.11."""
        for name, pid in self.pids.items():
            value = random.Random(f"{seed}/{name}").randrange(1, 1 << 31)
            if self._crcs:
                self._crcs[name].start(value)
            elif Path("/proc/sys/net", HASH_SEED).exists():
                set_network_settings(pid, {HASH_SEED: value})

    def _links_of(self, name: str) -> list[int]:
        return [link for link, port in enumerate(self._fabric.ports) if port.node == name]

    @abstractmethod
    def _configure(self, router: int, lines: list[str], settings: dict[str, int]) -> None:
        """Add to its `ip` commands and kernel settings."""


class StaticRouters(Routers):
    """Each sees only its own ports, so traffic for a link that fails further on is lost."""

    def __init__(self, net: Any, fabric: Fabric, hashing: Hashing) -> None:
        super().__init__(net, fabric, hashing)
        self._forwarding = Forwarding(fabric)

    def _configure(self, router: int, lines: list[str], settings: dict[str, int]) -> None:
        fabric = self._fabric
        for link in self._links_of(fabric.topology.switches[router].name):
            device = fabric.ports[link].name
            if peer := fabric.far_address(link):
                lines.append(f"address add {fabric.far_address(link ^ 1)} peer {peer} dev {device}")
            else:  # hosts take one another to be on-link
                settings[f"ipv4/conf/{device}/proxy_arp"] = 1
                settings[f"ipv4/neigh/{device}/proxy_delay"] = 0
        routes = *self._forwarding.routes(router), *self._forwarding.detours(router)
        for address, bits, links in routes:
            hops = " ".join(map(self._next_hop, links))
            lines.append(f"route add {IPv4Address(address)}/{bits} {hops}")

    def _next_hop(self, link: int) -> str:
        device = self._fabric.ports[link].name
        peer = self._fabric.far_address(link)
        return f"nexthop via {peer} dev {device}" if peer else f"dev {device}"
