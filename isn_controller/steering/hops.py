"""The places on a path where a hash chooses, and how a probe can see what it chose."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import IntArray
from isn_controller.routing.forwarding import Forwarding, way_back
from isn_controller.routing.health import Health
from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol


class ProbeKey(NamedTuple):
    """Which link does a switch choose for this header, when it arrives by `ingress`?"""

    switch: int
    ingress: int
    header: Header
    #: For a router: the TTL that runs out at its next hop. 0 for a switch that ISN programs.
    ttl: int
    #: That of a RoCE probe's queue pair. With 0 each probe has a new one.
    qp_number: int = 0


class Hop(NamedTuple):
    switch: int
    ingress: int
    #: The planned link, and all that the hash chooses among.
    link: int
    among: Links
    ttl: int
    #: The hop is on the ACKs' way back.
    backward: bool

    def key(self, header: Header, port: int) -> ProbeKey:
        header = Header(header.src, header.dst, header.protocol, port, header.dst_port)
        asked = header.reversed() if self.backward else header
        return ProbeKey(self.switch, self.ingress, asked, self.ttl)


class Hops:
    def __init__(self, fabric: Fabric, forwarding: Forwarding, health: Health) -> None:
        #: By NIC: that of its latest queue pair, which its RoCE probes have too.
        self.traffic_class: dict[int, int] = {}
        #: That of all NICs, while an acceptance test has chosen one.
        self.tested_class: int | None = None
        self._fabric = fabric
        self._forwarding = forwarding
        self._health = health
        self._switches = fabric.topology.switches
        self._head = fabric.graph.head.tolist()
        self._routed = [switch.dpid is None for switch in self._switches]
        self._exits: dict[int, dict[int, list[int]]] = {}
        #: By router, and the tier that it sends to.
        self._answerers: dict[tuple[int, int], IntArray] = {}
        #: The routers whose answers name the port that a probe came in by.
        self._naming: set[int] = set()
        #: By address: the router that has it, and the link that arrives there if it is a port's.
        self._owners = {switch.ip: (i, -1) for i, switch in enumerate(self._switches) if switch.ip}
        for cable, link in enumerate(fabric.topology.links):
            for arriving, ip in zip((2 * cable + 1, 2 * cable), link.ips or (), strict=False):
                self._owners[ip] = self._head[arriving], arriving

    def of_path(self, header: Header, path: Links, backward: bool = False) -> list[Hop]:
        """Return the hops at which the flow's data, or else its ACKs, meet a choice."""
        if backward:
            header, path = header.reversed(), way_back(path)
        hops = []
        for switch, ingress, link, among in self._forwarding.choices(path, header.dst):
            ttl = self.ttl(path[: path.index(link)])
            hops.append(Hop(switch, ingress, link, among, ttl, backward))
        return hops

    def ttl(self, so_far: Links) -> int:
        """Return the TTL that runs out one hop after these links; 0 if they end at no router."""
        if not self._routed[self._head[so_far[-1]]]:
            return 0
        return 1 + sum(self._routed[self._head[link]] for link in so_far)

    def traffic(self, header: Header) -> int:
        """Return a number for the kind of traffic: RoCE's traffic class, or else -1."""
        if header.dst_port == ROCE_PORT and header.protocol is Protocol.UDP:
            own = self.traffic_class.get(header.src, 0)
            return own if self.tested_class is None else self.tested_class
        return -1

    def why_unseen(self, hop: Hop) -> str:
        """Return why no probe could tell which switch a packet went on to, if none could."""
        here = self._switches[hop.switch]
        beyond = self._switches[self._head[hop.link]]
        is_routed = self._routed[hop.switch]
        if any(self._routed[far] != is_routed for far in map(self._head.__getitem__, hop.among)):
            return f"probes cannot cross between {here.name} and a next hop of the other kind"
        if hop.ttl and not self._fabric.far_address(hop.link) and not beyond.ip:
            port = self.port(hop.link)
            return f"to probe {here.name}, give the link at {port} its ips, or {beyond.name} an ip"
        return ""

    def why_blurred(self, links: Iterable[int]) -> str:
        """Return why probes cannot tell one of these links from those beside it, if so."""
        for link in links:
            if len(alike := self._alike(link)) > 1:
                return (
                    f"{self.name(self._head[link])} answers from one address for its {len(alike)} "
                    f"links from {self.name(self._head[link ^ 1])}, so probes cannot tell them "
                    "apart"
                )
        return ""

    def seen_as(self, link: int) -> int:
        """Return the link that stands in probes' answers for this one, and any that look alike."""
        return self._alike(link)[0]

    def link_to(self, key: ProbeKey, address: str, port: str) -> int | None:
        """Return the link that a probe took, given the address and port that reported its end."""
        switch, arriving = self._owners.get(address, (-1, -1))
        links = self._exits_of(key.switch).get(switch)
        if not links:
            return None
        if len(links) == 1 or arriving in links:
            return links[0] if len(links) == 1 else arriving
        for link in links:
            if self._fabric.ports[link ^ 1].name == port:
                self._naming.add(switch)
                return link
        if switch in self._naming or self._fabric.far_address(links[0]):
            return None
        up = [link for link in links if not self._health.is_down(link // 2)]
        return up[0] if up else None

    def answerers(self, key: ProbeKey) -> IntArray:
        """Return the routers at which a probe may end."""
        if key.ttl == 1:
            return np.array([key.switch], np.int32)
        tier = self._fabric.graph.tier
        members = self.members(key)
        way = key.switch, int(tier[self._head[members[0]]]) if members else 0
        if way not in self._answerers:
            beyond = [far for far in self._exits_of(key.switch) if way[1] in (0, tier[far])]
            self._answerers[way] = np.array(beyond, np.int32)
        return self._answerers[way]

    def _exits_of(self, switch: int) -> dict[int, list[int]]:
        """Return its links by where they lead. It may use one that ISN has given up."""
        if switch not in self._exits:
            exits: dict[int, list[int]] = {}
            for link in self._forwarding.exits(switch):
                exits.setdefault(self._head[link], []).append(link)
            self._exits[switch] = exits  # only when whole: diagnosis reads it in another thread
        return self._exits[switch]

    def _alike(self, link: int) -> list[int]:
        near = self._head[link ^ 1]
        far = self._head[link]
        if min(near, far) < 0 or not self._routed[near] or far in self._naming:
            return [link]
        parallel = self._exits_of(near).get(far, [])
        if len(parallel) < 2 or self._fabric.far_address(link):
            return [link]
        return [each for each in parallel if not self._health.is_down(each // 2)] or [link]

    def next_links(self, so_far: Links, dst: int) -> Links:
        return self._forwarding.next_links(self._head[so_far[-1]], dst)

    def members(self, key: ProbeKey) -> Links:
        return self._forwarding.next_links(key.switch, key.header.dst)

    def fields(self, header: Header) -> dict[str, int]:
        """Return a header as a CRC sees it."""
        src, dst, protocol, src_port, dst_port = header
        addresses = {
            "src_ip": self._forwarding.address[src],
            "dst_ip": self._forwarding.address[dst],
        }
        return addresses | {"protocol": protocol, "src_port": src_port, "dst_port": dst_port}

    def head(self, link: int) -> int:
        return int(self._head[link])

    def name(self, switch: int) -> str:
        return self._switches[switch].name

    def port(self, link: int) -> str:
        return str(self._fabric.ports[link])
