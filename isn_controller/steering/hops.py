"""The places on a path where a hash chooses, and how a probe can see what it chose."""

from typing import NamedTuple

from isn_controller.routing.forwarding import Forwarding, way_back
from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Header


class ProbeKey(NamedTuple):
    """Which link does a switch choose for this header, when it arrives by `ingress`?"""

    switch: int
    ingress: int
    header: Header
    #: For a router: the TTL that runs out at its next hop. 0 for a switch that ISN programs.
    ttl: int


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
    def __init__(self, fabric: Fabric, forwarding: Forwarding) -> None:
        self._fabric, self._forwarding = fabric, forwarding
        self._switches = fabric.topology.switches
        self._head = fabric.graph.head.tolist()
        self._routed = [switch.dpid is None for switch in self._switches]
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

    def why_unseen(self, hop: Hop) -> str:
        """Return why no probe could tell whether a packet took the hop's link, if none could."""
        here, beyond = self._switches[hop.switch], self._switches[self._head[hop.link]]
        if any(self._routed[self._head[link]] != self._routed[hop.switch] for link in hop.among):
            return f"probes cannot cross between {here.name} and a next hop of the other kind"
        parallel = sum(self._head[link] == self._head[hop.link] for link in hop.among) > 1
        if hop.ttl and not self._fabric.far_address(hop.link) and (parallel or not beyond.ip):
            needed = "" if parallel else f", or {beyond.name} an ip"
            return f"to probe {here.name}, give the link at {self.port(hop.link)} its ips{needed}"
        return ""

    def link_to(self, key: ProbeKey, address: str) -> int | None:
        """Return the link that a probe took, given the address that reported its end."""
        switch, arriving = self._owners.get(address, (None, -1))
        exits = self._forwarding.exits(key.switch)  # it may use one that ISN has given up
        links = [link for link in exits if self._head[link] == switch]
        return links[0] if len(links) == 1 else arriving if arriving in links else None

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
