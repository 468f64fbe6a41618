"""The traffic of the tests that load the whole fabric at once, on the paths that ISN would plan."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest

from isn_common.framing import ETHERNET_OVERHEAD_BYTES, Framing
from isn_controller.allocator.graph import NO_LINK
from isn_controller.allocator.paths import plan_paths
from isn_controller.topology.fabric import Fabric
from isn_tools.accept.covering import Way, loads
from isn_tools.plan.solution import Options, Solution
from isn_tools.plan.traffic import Demand, Traffic

#: A longer ring would measure latency.
MAX_RANKS = 64
#: An agent sums and checks in Python, on one connection, so no more is expected of it.
MAX_RING_BPS = 1e9


class FullFabricTest:
    def __init__(self, fabric: Fabric, usable: Collection[int], mtu: int) -> None:
        """`usable` are cables."""
        self._ack_ratio = Framing.of_mtu(mtu, ETHERNET_OVERHEAD_BYTES).ack_ratio
        links = (ln._replace(down=i not in usable) for i, ln in enumerate(fabric.topology.links))
        self._fabric = fabric = Fabric(replace(fabric.topology, links=tuple(links)))
        #: The pairs of NICs that were to send, and have no path.
        self.parted: list[tuple[int, int]] = []
        rails: dict[int, list[tuple[list[int], int]]] = defaultdict(list)
        for nic in range(len(fabric.nics)):
            if found := fabric.location(nic):
                rails[found[0]].append((found[1], nic))
        #: For each rail: the NICs of the fabric's two halves.
        self._halves = [
            (nics[: (len(nics) + 1) // 2], nics[(len(nics) + 1) // 2 :])
            for rail in rails.values()
            if len(nics := [nic for _, nic in sorted(rail)]) > 1
        ]

    def bisection(self) -> list[Way]:
        """Each NIC sends to its opposite in the other half."""
        pairs = [pair for one, other in self._halves for pair in zip(one, other, strict=False)]
        return [way for way in self._planned(pairs + [(b, a) for a, b in pairs]) if way.path]

    def rings(self) -> list[list[Way]]:
        """Rings whose hops go from one half to the other and back."""
        rings = []
        for halves in self._halves:
            order = [nic for pair in zip_longest(*halves) for nic in pair if nic is not None]
            count = -(-len(order) // MAX_RANKS)
            cuts = [len(order) * part // count for part in range(count + 1)]
            rings += [order[start:stop] for start, stop in pairwise(cuts)]
        hops = [
            (nic, ring[(rank + 1) % len(ring)]) for ring in rings for rank, nic in enumerate(ring)
        ]
        ways = iter(self._planned(hops))
        planned = [[next(ways) for _ in ring] for ring in rings]
        return [
            [Way(way.path, min(MAX_RING_BPS, *(each.load for each in ring))) for way in ring]
            for ring in planned
            if all(way.path for way in ring)
        ]

    def _planned(self, pairs: Sequence[tuple[int, int]]) -> list[Way]:
        if not pairs:
            return []
        traffic = Traffic([Demand(src, dst, "", "") for src, dst in pairs])
        solution = Solution(self._fabric, traffic, Options(0.0, 1.0, 1, False), plan_paths)
        paths = solution.allocation.paths[solution.aggregate].tolist()
        ways = [
            Way(tuple(link for link in path if link != NO_LINK), rate_bps)
            for path, rate_bps in zip(paths, solution.rate_bps.tolist(), strict=True)
        ]
        self.parted += [pair for pair, way in zip(pairs, ways, strict=True) if not way.path]
        used = loads(ways)
        return [
            Way(path, load / (1 + self._ack_ratio * any(link ^ 1 in used for link in path)))
            for path, load in ways
        ]
