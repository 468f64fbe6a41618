"""The NICs' addresses as prefixes, so that rules can match traffic between NICs and no other."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from ipaddress import IPv4Address

import numpy as np

from isn_controller.topology.fabric import Fabric

#: An address, and how many of its bits count.
Prefix = tuple[int, int]


def exact_prefixes(addresses: Iterable[int]) -> list[Prefix]:
    """Return the fewest prefixes that hold these addresses and no other."""
    prefixes: list[Prefix] = []
    for address in sorted(set(addresses)):
        bits = 32
        while prefixes and prefixes[-1] == (address ^ 1 << (32 - bits), bits):
            address, _ = prefixes.pop()
            bits -= 1
        prefixes.append((address, bits))
    return prefixes


class NicAddresses:
    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._addresses = np.array([int(IPv4Address(ip)) for ip in fabric.addresses], np.int64)
        low = int(self._addresses.min(initial=1 << 32))
        free = min((low ^ int(self._addresses.max(initial=0))).bit_length(), 32)
        #: The smallest prefix that holds every NIC.
        self.hull: Prefix = (low & 0xFFFFFFFF) >> free << free, 32 - free

    @cached_property
    def exact(self) -> list[Prefix]:
        return exact_prefixes(self._addresses.tolist())

    def below(self, leaf: int) -> list[Prefix]:
        """Return every address of a leaf's hosts: Linux may send from any of them by any NIC."""
        return exact_prefixes(self._addresses[self._nics_below.get(leaf, [])].tolist())

    def any_within(self, address: int, mask: int) -> bool:
        return not mask or bool(((self._addresses ^ address) & mask == 0).any())

    @cached_property
    def _nics_below(self) -> dict[int, list[int]]:
        graph = self._fabric.graph
        found: dict[int, list[int]] = defaultdict(list)
        for nics in self._fabric.host_nics.values():
            links = graph.nic_link[nics]
            for leaf in set(graph.head[links[links >= 0]].tolist()):
                found[leaf] += nics
        return found
