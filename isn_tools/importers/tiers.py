"""Switches' tiers, where the distance from the nearest host would give the wrong ones.

That happens to a spine or core with a service host on it, and to a leaf with no host yet.
"""

import re
from collections import defaultdict

from isn_controller.allocator.graph import MAX_TIERS
from isn_controller.topology.model import Topology

_LEAF_NAME = re.compile(r"leaf|(?<![a-z])tor(?![a-z])", re.IGNORECASE)
_UPPER_NAME = re.compile(r"spine|core|agg", re.IGNORECASE)

Sets = dict[str, set[str]]


def correct_tiers(topology: Topology) -> tuple[dict[str, int], list[str]]:
    """Return each switch's tier, and the switches for which it is not that distance."""
    peers: Sets = {switch.name: set() for switch in topology.switches}
    hosts: Sets = defaultdict(set)
    for link in topology.links:
        for near, far in ((link.a.node, link.b.node), (link.b.node, link.a.node)):
            if near in peers:
                (peers if far in peers else hosts)[near].add(far)
    hosts = dict(hosts)
    leaves = hosts.keys() - _spines(hosts, peers)
    most_hosts = max((len(hosts[leaf]) for leaf in leaves), default=0)
    few = [leaf for leaf in leaves if 2 * len(hosts[leaf]) <= most_hosts]
    leaves -= {leaf for leaf in few if _is_core(leaf, leaves, hosts, peers)}

    uplinks = {frozenset(peers[leaf]) for leaf in leaves}
    for switch, tier in _distances(leaves, peers).items():
        unused = tier == 3 and switch not in hosts and not _UPPER_NAME.search(switch)
        if unused and peers[switch] in uplinks:
            leaves.add(switch)
    tiers = _distances(leaves, peers)
    plain = _distances(set(hosts), peers)
    return tiers, [switch for switch in peers if tiers.get(switch) != plain.get(switch)]


def _distances(leaves: set[str], peers: Sets) -> dict[str, int]:
    tiers: dict[str, int] = {}
    level = leaves
    for tier in range(1, MAX_TIERS + 1):
        tiers |= dict.fromkeys(level, tier)
        level = {peer for switch in level for peer in peers[switch]} - tiers.keys()
    return tiers


def _spines(hosts: Sets, peers: Sets) -> set[str]:
    """Return the switches with hosts that join others with more. A pair of leaves is not such."""
    outnumbered = {}
    for switch, own in hosts.items():
        others = peers[switch] & hosts.keys()
        if len(others) > 1:
            below = {host for other in others for host in hosts[other]} - own
            outnumbered[switch] = len(below) / len(own) * _weight_of_name(switch)
    spines: set[str] = set()
    for switch in sorted(outnumbered, key=lambda name: (-outnumbered[name], name)):
        if outnumbered[switch] > 1 and spines.isdisjoint(peers[switch]):
            spines.add(switch)
    return spines


def _weight_of_name(switch: str) -> float:
    """A name settles only what the numbers of hosts leave close."""
    if _UPPER_NAME.search(switch):
        return 2.0
    return 0.5 if _LEAF_NAME.search(switch) else 1.0


def _is_core(switch: str, leaves: set[str], hosts: Sets, peers: Sets) -> bool:
    """Whether each of its neighbours is a spine of another pod."""
    seen: set[str] = set()
    for spine in peers[switch]:
        below = {leaf for leaf in peers[spine] & leaves if not hosts[leaf] & hosts[switch]}
        if not below or below & seen or spine in leaves:
            return False
        seen |= below
    return len(peers[switch]) > 1
