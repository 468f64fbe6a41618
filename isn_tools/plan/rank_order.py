"""The same jobs on the same hosts, with their ranks in the order of the fabric's leaves."""

from collections import Counter, defaultdict

import numpy as np

from isn_controller.allocator.graph import IntArray
from isn_controller.topology.fabric import Fabric
from isn_tools.plan.traffic import Traffic


def in_leaf_order(traffic: Traffic, fabric: Fabric) -> IntArray | None:
    """Return the NIC that takes each one's place, or None if none would change.

    A job stays as it is if it shares a host, if its hosts have unequal numbers of NICs, or if
    one of them only receives, as in a copy to a given place.
    """
    hosts = [nic.node for nic in fabric.nics]
    #: By job and host: the hosts that it sends to, and the first NIC that it uses.
    peers: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    used: dict[str, int] = {}
    for src, dst, job, *_ in traffic.flows:
        peers[job][hosts[src]][hosts[dst]] = None
        peers[job].setdefault(hosts[dst], {})
        used[hosts[src]] = min(used.get(hosts[src], src), src)
        used[hosts[dst]] = min(used.get(hosts[dst], dst), dst)
    jobs_on = Counter(host for own in peers.values() for host in own)
    graph = fabric.graph

    def place(host: str) -> list[int]:
        return [*graph.pod[::-1, graph.head[graph.nic_link[used[host]]]].tolist(), used[host]]

    new_nic = np.arange(len(hosts), dtype=np.int32)
    for job, own in peers.items():
        ranked = traffic.hosts.get(job) or _along_ring(own)
        sizes = {len(fabric.host_nics[host]) for host in own}
        if len(sizes) == 1 and all(own.values()) and all(jobs_on[host] == 1 for host in own):
            for old, new in zip(ranked, sorted(ranked, key=place), strict=True):
                new_nic[fabric.host_nics[old]] = fabric.host_nics[new]
    return new_nic if (new_nic != np.arange(len(hosts))).any() else None


def _along_ring(peers: dict[str, dict[str, None]]) -> list[str]:
    """Go from each host to the first that it sends to, and has not been met."""
    met: dict[str, None] = {}
    for start in peers:
        host: str | None = start
        while host is not None and host not in met:
            met[host] = None
            host = next((peer for peer in peers[host] if peer not in met), None)
    return list(met)
