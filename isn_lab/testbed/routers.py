"""Linux routers with kernel multipath and static routes. ISN has no hand in them."""

import random
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from isn_controller.routing.forwarding import Forwarding
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Port
from isn_lab.testbed.adapt import HASH_SEED
from isn_lab.testbed.linux import inside, run, set_network_settings

_FIVE_TUPLE = 0x37
_SETTINGS = {
    "ipv4/ip_forward": 1,
    # Policy 1 would reuse the hash that the sender's socket drew, which a veth passes along.
    "ipv4/fib_multipath_hash_policy": 3,
    "ipv4/fib_multipath_hash_fields": _FIVE_TUPLE,
    "ipv4/conf/all/ignore_routes_with_linkdown": 1,
    "ipv4/conf/all/rp_filter": 0,
    # Answer every expired packet, from the address of the port that it came in by.
    "ipv4/icmp_ratemask": 0,
    "ipv4/icmp_errors_use_inbound_ifaddr": 1,
}


class Routers:
    """A fabric's switches, each in a network of its own. Interfaces have the ports' names."""

    vswitchd_pid = None

    def __init__(self, net: Any, fabric: Fabric) -> None:
        self._fabric = fabric
        self.nodes = {s.name: net.addHost(f"r{i}") for i, s in enumerate(fabric.topology.switches)}
        self.pids: dict[str, int] = {name: node.pid for name, node in self.nodes.items()}

    def interface(self, port: Port) -> str:
        return port.name

    def environment(self, switch: str) -> dict[str, str]:
        return {}

    def start(self, mtu: int) -> None:
        fabric, forwarding = self._fabric, Forwarding(self._fabric)
        for index, (name, pid) in enumerate(self.pids.items()):
            settings, lines = dict(_SETTINGS), ["link set lo up"]
            lines.append(
                f"address add {fabric.topology.switches[index].ip or '169.254.0.1'} dev lo"
            )
            for link, port in enumerate(fabric.ports):
                if port.node != name:
                    continue
                lines.append(f"link set dev {port.name} mtu {mtu}")
                settings[f"ipv4/conf/{port.name}/rp_filter"] = 0
                if peer := fabric.far_address(link):
                    own = fabric.far_address(link ^ 1)
                    lines.append(f"address add {own} peer {peer} dev {port.name}")
                else:  # hosts take one another to be on-link
                    settings[f"ipv4/conf/{port.name}/proxy_arp"] = 1
                    settings[f"ipv4/neigh/{port.name}/proxy_delay"] = 0
            for address, bits, links in (*forwarding.routes(index), *forwarding.detours(index)):
                hops = " ".join(map(self._next_hop, links))
                lines.append(f"route add {IPv4Address(address)}/{bits} {hops}")
            set_network_settings(pid, settings)
            run(inside(pid, ["ip", "-batch", "-"]), lines)

    def seed(self, seed: int) -> None:
        """Give each router a hash of its own, where the kernel can: from Linux 6.11."""
        if Path("/proc/sys/net", HASH_SEED).exists():
            for name, pid in self.pids.items():
                value = random.Random(f"{seed}/{name}").randrange(1, 1 << 31)
                set_network_settings(pid, {HASH_SEED: value})

    def _next_hop(self, link: int) -> str:
        device, peer = self._fabric.ports[link].name, self._fabric.far_address(link)
        return f"nexthop via {peer} dev {device}" if peer else f"dev {device}"
