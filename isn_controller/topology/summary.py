"""What `isn topology check` says about a valid fabric."""

from dataclasses import dataclass

import numpy as np

from isn_controller.allocator.graph import MAX_TIERS, NO_SWITCH, IntArray
from isn_controller.errors import InputError, some
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.inventory import inventory_of


@dataclass(frozen=True)
class Summary:
    name: str
    hosts: int
    nics: int
    switches_by_tier: list[int]
    links: int
    links_down: int
    #: The worst ratio of a leaf's or pod's NIC rates to its uplinks'; None without uplinks.
    oversubscription: float | None
    warnings: list[str]
    gpus: int
    #: What was inferred about NICs' roles.
    notes: list[str]


def summarise(fabric: Fabric) -> Summary:
    topology, graph = fabric.topology, fabric.graph
    return Summary(
        name=topology.name,
        hosts=len(topology.hosts),
        nics=len(fabric.nics),
        switches_by_tier=np.bincount(graph.tier)[1:].tolist(),
        links=len(topology.links),
        links_down=sum(link.down for link in topology.links),
        oversubscription=_oversubscription(fabric),
        warnings=fabric_warnings(fabric),
        gpus=sum(len(fabric.gpu_nics(host.name)) for host in topology.hosts),
        notes=fabric.role_notes(),
    )


def _gpu_links(fabric: Fabric) -> IntArray:
    """A front-end network is apart from the GPUs', and oversubscribed, by design."""
    links = fabric.graph.nic_link
    for_gpus = np.array([role == "gpu" for role in fabric.roles], np.bool_)
    return links[(links >= 0) & for_gpus]


def _oversubscription(fabric: Fabric) -> float | None:
    graph, ratios = fabric.graph, []
    nic_links, lower = graph.nic_link[graph.nic_link >= 0], graph.tail[graph.uplinks]
    gpu_leaves = graph.head[_gpu_links(fabric)]
    for tier in range(1, graph.tiers):
        pod, at = graph.pod[tier], graph.tier[lower] == tier
        below = np.bincount(pod[graph.head[nic_links]], graph.capacity_bps[nic_links], len(pod))
        above = np.bincount(pod[lower[at]], graph.capacity_bps[graph.uplinks[at]], len(pod))
        below[np.bincount(pod[gpu_leaves], minlength=len(pod)) == 0] = 0
        if np.count_nonzero(below) > 1:  # otherwise nothing needs to climb further
            ratios += (below[above > 0] / above[above > 0]).tolist()
    return max(ratios, default=None)


def fabric_warnings(fabric: Fabric) -> list[str]:
    """Return what is legal in the fabric and probably not meant."""
    graph, switches, found = fabric.graph, fabric.topology.switches, []
    if loose := [str(fabric.nics[nic]) for nic in np.flatnonzero(graph.nic_link < 0)]:
        found.append(f"NICs with no link: {some(loose)}")
    if stray := [switches[switch].name for switch in np.flatnonzero(graph.tier == 0)]:
        found.append(f"switches with no host within {MAX_TIERS} hops carry nothing: {some(stray)}")
    between = (graph.head != NO_SWITCH) & (graph.tail != NO_SWITCH)
    unused = np.flatnonzero((between & (graph.cut < 0))[::2])
    if flat := [f"{fabric.ports[2 * i]}–{fabric.ports[2 * i + 1]}" for i in unused]:
        found.append(
            f"links that do not join neighbouring tiers carry nothing: {some(flat)}; "
            "if a switch's tier was inferred wrongly, state its `tier`"
        )
    leaves = np.unique(graph.head[_gpu_links(fabric)])
    _, first = np.unique(graph.pod[-1, leaves], return_index=True)
    if len(first) > 1:
        names = some([switches[leaf].name for leaf in leaves[first]])
        found.append(f"the fabric is in {len(first)} separate parts, around {names}")
    try:
        for host in fabric.topology.hosts:
            inventory_of(host)
    except InputError as error:
        found.append(f"`isn place` and `isn energy` will refuse this file, for {error}")
    return found
