"""Fabrics for tests."""

from dataclasses import replace

import numpy as np

from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric


def clos(**block):
    return Fabric(Clos.model_validate({"rate": "100Gbps", **block}).build("test"))


def altered(fabric, change):
    """Return the fabric with each switch-to-switch link passed through `change`; None removes."""
    switches = fabric.switch_index
    links = (
        change(link) if link.a.node in switches and link.b.node in switches else link
        for link in fabric.topology.links
    )
    return Fabric(replace(fabric.topology, links=tuple(filter(None, links))))


def with_down(fabric, *ports):
    return altered(fabric, lambda link: link._replace(down=link.down or str(link.a) in ports))


def rough(rng):
    """Return a small random fabric: two or three tiers, with failed, missing and faster links."""
    if rng.random() < 0.4:
        spines = int(rng.integers(1, 3))
        shape = {"pods": int(rng.integers(2, 4)), "leaves": 2, "spines": spines}
        shape["cores"] = spines * int(rng.integers(1, 4))
    else:
        shape = {"leaves": int(rng.integers(2, 7)), "spines": int(rng.integers(2, 6))}
    fabric = clos(
        **shape, hosts_per_leaf=int(rng.integers(2, 6)), parallel=1 + (rng.random() < 0.2)
    )
    broken, faster = rng.choice([0, 0.1, 0.2]), rng.choice([0, 0, 0.3])

    def change(link):
        if rng.random() < broken:
            return link._replace(down=True) if rng.random() < 0.8 else None
        return (
            link._replace(rate_bps=link.rate_bps * rng.choice([2, 4]))
            if rng.random() < faster
            else link
        )

    return altered(fabric, change)


def random_flows(rng, fabric, count):
    src = rng.integers(len(fabric.nics), size=count)
    dst = (src + rng.integers(1, len(fabric.nics), size=count)) % len(fabric.nics)
    return src.astype(np.int32), dst.astype(np.int32)


def essence(topology):
    """Return what two files of one fabric share, whatever the order of their entries."""

    def ends(link):
        return frozenset(zip(link[:2], link.ips or (None, None), strict=True)), link.rate_bps

    nics = {(host.name, nic.name, nic.ip) for host in topology.hosts for nic in host.nics}
    return set(topology.switches), nics, set(map(ends, topology.links))
