"""Sites as one fabric.

Paths climb and then descend, so a link between two sites' top switches would carry nothing. It is
modelled as two links that meet at a switch above both.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from isn_controller.allocator.graph import MAX_TIERS
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.inventory import inventory_of
from isn_controller.topology.model import Link, Port, Switch


def pooled(fabric: Fabric) -> Fabric:
    graph, topology = fabric.graph, fabric.topology
    ends = graph.head.reshape(-1, 2)
    level = np.flatnonzero((ends >= 0).all(axis=1) & (np.diff(graph.tier[ends]).ravel() == 0))
    if not len(level):
        return fabric
    sites: dict[int, set[str]] = defaultdict(set)
    for host in topology.hosts:
        for link in graph.nic_link[fabric.host_nics[host.name]]:
            if link >= 0:
                sites[graph.pod[-1, graph.head[link]]].add(inventory_of(host).site)
    links, relays = list(topology.links), []
    for cable in level.tolist():
        a, b = ends[cable]
        tier = int(graph.tier[a])
        if sites[graph.pod[-1, a]] != sites[graph.pod[-1, b]] and 0 < tier < MAX_TIERS:
            old = links[cable]
            relays.append(Switch(name := f"the link from {old.a} to {old.b}", tier=tier + 1))
            links[cable] = Link(old.a, Port(name, "1"), old.rate_bps, old.down)
            links.append(Link(old.b, Port(name, "2"), old.rate_bps, old.down))
    return Fabric(replace(topology, switches=(*topology.switches, *relays), links=tuple(links)))
