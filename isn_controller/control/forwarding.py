"""Base forwarding: the rules that carry all traffic by ECMP, with or without a controller.

Hosts share one layer-2 network. IPv4 is forwarded by destination and ARP by target address, so
nothing is flooded and nothing is learnt.
"""

from bisect import bisect_left
from collections.abc import Iterator
from hashlib import blake2b
from ipaddress import IPv4Address
from itertools import accumulate, pairwise

from isn_controller.control.rules import (
    ARP,
    IPV4,
    ROUTE_PRIORITY,
    Action,
    Failover,
    Hash,
    Lookup,
    Match,
    Output,
    Select,
)
from isn_controller.fabric.fabric import Fabric
from isn_controller.fabric.routing import Routing

Links = tuple[int, ...]


def way_back(path: Links) -> Links:
    return tuple(link ^ 1 for link in reversed(path))


class Forwarding:
    """Where each switch sends each address, in links."""

    def __init__(self, fabric: Fabric) -> None:
        self.graph = graph = fabric.graph
        self.routing = Routing(graph)
        self.address = [int(IPv4Address(address)) for address in fabric.addresses]
        self._by_address = sorted(range(len(self.address)), key=self.address.__getitem__)
        self._nic_link = graph.nic_link.tolist()
        live = (graph.nic_link >= 0) & (graph.capacity_bps[graph.nic_link] > 0)
        self._leaf = (graph.head[graph.nic_link] * live - ~live).tolist()

    def next_links(self, switch: int, nic: int) -> Links:
        leaf = self._leaf[nic]
        if leaf == switch:
            return (self._nic_link[nic] ^ 1,)
        return self.routing.next_links(switch, leaf) if leaf >= 0 else ()

    def choices(self, path: Links, nic: int) -> Iterator[tuple[int, int, int, Links]]:
        """Yield (switch, link in, link out, next hops) wherever a path to a NIC meets a choice."""
        for ingress, link in pairwise(path[:-1]):
            switch = int(self.graph.head[ingress])
            if len(among := self.next_links(switch, nic)) > 1:
                yield switch, ingress, link, among

    def routes(self, switch: int) -> Iterator[tuple[int, int, Links]]:
        """Yield (address, prefix length, next hops), merging neighbours that go the same way.

        Each prefix is the tightest around its NICs. An unknown address inside one therefore
        follows some real NIC's route until it is dropped, and cannot loop.
        """
        hops = [self.next_links(switch, nic) for nic in self._by_address]
        addresses = [self.address[nic] for nic in self._by_address]
        changes = [0, *accumulate(int(a != b) for a, b in pairwise(hops))]
        spans = [(0, len(hops))]
        while spans:
            start, stop = spans.pop()
            free = (addresses[start] ^ addresses[stop - 1]).bit_length()
            base = addresses[start] >> free << free
            if changes[start] != changes[stop - 1]:
                middle = bisect_left(addresses, base | 1 << (free - 1), start, stop)
                spans += [(middle, stop), (start, middle)]
            elif hops[start]:
                yield base, 32 - free, hops[start]


class Dialect:
    """How one switch is told to hash, and to prefer a port.

    Standard OpenFlow 1.3 uses select groups. Those of Open vSwitch ignore UDP ports and choose
    alike at every switch, which leaves cores unused, so it gets its `bundle` action with a basis of
    its own. That action cannot stand in a group, so there a pin's backup is a second table.
    """

    def __init__(self, dpid: int, open_vswitch: bool, hash_seed: int) -> None:
        digest = blake2b(f"{hash_seed}/{dpid}".encode(), digest_size=2).digest()
        self._basis = int.from_bytes(digest, "big") if open_vswitch else None
        self._route_table = 1 if open_vswitch else 0

    def base_rules(self, routes: list[tuple[int, int, tuple[int, ...]]]) -> dict[Match, Action]:
        """Return the rules for routes whose next hops are port numbers."""
        rules: dict[Match, Action] = {}
        if self._route_table:
            rules[Match(0, 1, IPV4)] = rules[Match(0, 1, ARP)] = Lookup(self._route_table)
        for address, bits, ports in routes:
            action: Action
            if len(ports) == 1:
                action = Output(ports[0])
            else:
                action = Select(ports) if self._basis is None else Hash(ports, self._basis)
            for eth_type in (IPV4, ARP):
                rules[Match(self._route_table, ROUTE_PRIORITY, eth_type, address, bits)] = action
        return rules

    def pin(self, port: int, among: tuple[int, ...]) -> Action:
        ecmp = Select(among)
        return Failover(port, ecmp, Lookup(self._route_table) if self._route_table else ecmp)
