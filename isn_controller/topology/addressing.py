"""Addresses for routers and their links, where a topology gives none."""

from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network

from isn_controller.topology.model import Topology

_SHARED_SPACE = IPv4Network("100.64.0.0/10")


def numbered(topology: Topology) -> Topology:
    """Return the topology with a /31 on each link between switches that has no addresses."""
    used = _used(topology)
    pairs = ((str(net[0]), str(net[1])) for net in _SHARED_SPACE.subnets(new_prefix=31))
    free = filter(used.isdisjoint, pairs)
    switches = {switch.name for switch in topology.switches}
    links = tuple(
        link._replace(ips=link.ips or next(free))
        if link.a.node in switches and link.b.node in switches
        else link
        for link in topology.links
    )
    return replace(topology, links=links)


def unnumbered(topology: Topology) -> Topology:
    """Return the topology with an address for each switch, and none on the links between them."""
    used = _used(topology)
    free = (ip for ip in map(str, _SHARED_SPACE.hosts()) if ip not in used)
    switches = tuple(switch._replace(ip=switch.ip or next(free)) for switch in topology.switches)
    links = tuple(link._replace(ips=None) for link in topology.links)
    return replace(topology, switches=switches, links=links)


def other_end(address: str) -> str:
    """Return the second address of its /31."""
    return str(IPv4Address(int(IPv4Address(address)) ^ 1))


def _used(topology: Topology) -> set[str]:
    used = {nic.ip for host in topology.hosts for nic in host.nics}
    used |= {ip for link in topology.links for ip in link.ips or ()}
    return used | {switch.ip for switch in topology.switches if switch.ip}
