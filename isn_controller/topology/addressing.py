"""Addresses for the links between routers, where a topology gives none."""

from dataclasses import replace
from ipaddress import IPv4Network

from isn_controller.topology.model import Topology

_SHARED_SPACE = IPv4Network("100.64.0.0/10")


def numbered(topology: Topology) -> Topology:
    """Return the topology with a /31 on each link between switches that has no addresses."""
    used = {nic.ip for host in topology.hosts for nic in host.nics}
    used |= {ip for link in topology.links for ip in link.ips or ()}
    used |= {switch.ip for switch in topology.switches if switch.ip}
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
