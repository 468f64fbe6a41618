"""Base forwarding: the routes that carry all traffic by ECMP, with or without a controller.

Hosts share one layer-2 network. IPv4 is forwarded by destination and ARP by target address, so
nothing is flooded and nothing is learnt.

No packet ever climbs after it has descended, so no mix of older and newer tables can make a loop.

That rules out bouncing a packet off another leaf, so a break beyond a switch's own ports waits for
the controller, which sends the new routes before it plans. Where no link in service leads to an
address, its route falls back on the links that are out. Traffic then returns with a link even while
the controller is away.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from ipaddress import IPv4Address
from itertools import accumulate, groupby, pairwise

import numpy as np

from isn_controller.allocator.graph import NO_LINK, BoolArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel
from isn_controller.routing.next_hops import Links, Routing
from isn_controller.topology.fabric import Fabric

#: An address, a prefix length, and next hops.
Prefix = tuple[int, int, Links]


def way_back(path: Links) -> Links:
    return tuple(link ^ 1 for link in reversed(path))


@leaf_kernel
def mark_rerouted(
    paths: IntArray,
    ends: IntArray,
    head: IntArray,
    targets: IntArray,
    marks: BoolArray,
    found: BoolArray,
) -> None:
    for row in range(len(paths)):
        for hop in range(paths.shape[1] - 1):
            if paths[row, hop + 1] != NO_LINK:
                changed = marks[head[paths[row, hop]]]
                found[row] |= changed[targets[ends[row, 0]]] | changed[targets[ends[row, 1]]]


def without(graph: Graph, cables: Collection[int]) -> Graph:
    capacity_bps = graph.capacity_bps.copy()
    capacity_bps.reshape(-1, 2)[list(cables)] = 0
    return graph._replace(capacity_bps=capacity_bps)


class Forwarding:
    """Where each switch sends each address, in links.

    A switch uses the cables in service. Where those lead nowhere it uses the ones that are only
    avoided, and then the dead ones, so that traffic returns with a link even with no controller.
    """

    def __init__(self, fabric: Fabric) -> None:
        self.graph = graph = fabric.graph
        self.address = [int(IPv4Address(address)) for address in fabric.addresses]
        self._nic_link, self._head = graph.nic_link.tolist(), graph.head.tolist()
        live = (graph.nic_link >= 0) & (graph.capacity_bps[graph.nic_link] > 0)
        leaf = np.where(live, graph.head[graph.nic_link], -1)
        self._leaves = np.unique(leaf[live]).astype(np.int32)
        self._leaf = leaf.tolist()
        #: By NIC: its leaf's place among the leaves, or else one past them.
        self.target: list[int] = np.where(
            live, self._leaves.searchsorted(leaf), len(self._leaves)
        ).tolist()
        by_address = sorted(range(len(self.address)), key=self.address.__getitem__)
        self._runs = [list(nics) for _, nics in groupby(by_address, self._leaf.__getitem__)]
        self._sorted = sorted(self.address)
        self._cabled = Routing(graph, self._leaves)
        self._levels = [self._cabled]
        self._targets = np.array(self.target, np.int32)
        #: The sets of next hops that have been seen, by number; and which each switch has for
        #: each target, or -1 until that is asked.
        self.hop_sets: list[Links] = []
        self._hop_set_numbers: dict[Links, int] = {}
        self._hop_set_sizes = np.zeros(0, np.int32)
        self._hop_set_at = np.full((len(graph.tier), len(self._leaves) + 1), -1, np.int32)
        #: By switch, once asked for: its next hops by target.
        self._rows: dict[int, list[Links]] = {}
        # Only with three tiers or more can a switch get round a dead downlink by climbing.
        whole = graph._replace(capacity_bps=np.ones_like(graph.capacity_bps))
        self._whole = Routing(whole, self._leaves) if graph.tiers > 2 else None

    def follow(self, dead: Collection[int], avoided: Collection[int]) -> dict[int, set[int]]:
        """Route round these cables. Return, by switch, the targets whose next hops changed."""
        outs = dict.fromkeys(filter(None, [frozenset({*dead, *avoided}), frozenset(dead)]))
        self._levels = [Routing(without(self.graph, out), self._leaves) for out in outs]
        self._levels.append(self._cabled)
        before, self._rows = self._rows, {}
        self.hop_sets = []
        self._hop_set_numbers = {}
        self._hop_set_at[:] = -1
        return {
            switch: {target for target, links in enumerate(new) if links != old[target]}
            for switch, old in before.items()
            if (new := self._row(switch)) != old
        }

    def cut_off(self, out: Collection[int], more: Collection[int]) -> tuple[int, int] | None:
        """Return two leaves that are joined without some cables, and not without more too."""
        before, after = (
            Routing(without(self.graph, cables), self._leaves).reaches(self._leaves)
            for cables in (out, {*out, *more})
        )
        pairs = self._leaves[np.argwhere(before & ~after)]
        return (int(pairs[0, 0]), int(pairs[0, 1])) if len(pairs) else None

    def exits(self, switch: int) -> Links:
        """Return all links from a switch to others, in service or not."""
        return self._cabled.exits(switch)

    def next_links(self, switch: int, nic: int) -> Links:
        if self._leaf[nic] == switch:
            return (self._nic_link[nic] ^ 1,)
        return (self._rows.get(switch) or self._row(switch))[self.target[nic]]

    def hop_set_numbers(self, switches: IntArray, nics: IntArray) -> IntArray:
        """Return each switch's next hops for a NIC that is not its own, as places in `hop_sets`.

        The numbers hold until the routes change.
        """
        numbers = self._hop_set_numbers
        unknown = self._hop_set_at[switches, 0] < 0
        if unknown.any():
            for switch in np.unique(switches[unknown]).tolist():
                row = self._row(switch)
                self._hop_set_at[switch] = [
                    numbers.setdefault(links, len(numbers)) for links in row
                ]
            self.hop_sets = list(numbers)
            self._hop_set_sizes = np.array(list(map(len, numbers)), np.int32)
        return self._hop_set_at[switches, self._targets[nics]]

    def have_choice(self, switches: IntArray, nics: IntArray) -> BoolArray:
        numbers = self.hop_set_numbers(switches, nics)
        return self._hop_set_sizes[numbers] > 1

    def are_paths(self, paths: IntArray, dst: IntArray) -> BoolArray:
        """Tell whether ECMP could send packets these ways. Each starts and ends at its NICs."""
        graph = self.graph
        rows, hops = np.nonzero(paths[:, 1:] != NO_LINK)
        link = paths[rows, hops + 1]
        switch = graph.head[paths[rows, hops]]
        good = (switch >= 0) & (switch == graph.head[link ^ 1])
        inner = np.flatnonzero(good & (graph.head[link] >= 0))
        numbers = self.hop_set_numbers(switch[inner], dst[rows[inner]]).astype(np.int64)
        members = [n << 32 | each for n, links in enumerate(self.hop_sets) for each in links]
        good[inner] = np.isin(numbers << 32 | link[inner], members, kind="sort")
        is_whole = np.bincount(rows, ~good, len(paths)) == 0
        return np.asarray(is_whole & (paths[:, 0] != NO_LINK))

    def rerouted(self, changed: dict[int, set[int]], paths: IntArray, ends: IntArray) -> BoolArray:
        """Tell which paths cross a switch whose next hops for either of their ends have changed.

        Each row of `ends` starts with a path's two NICs.
        """
        marks = np.zeros(self._hop_set_at.shape, np.bool_)
        for switch, targets in changed.items():
            marks[switch, list(targets)] = True
        found = np.zeros(len(paths), np.bool_)
        mark_rerouted(paths, ends, self.graph.head, self._targets, marks, found)
        return found

    def is_path(self, path: Links, dst: int) -> bool:
        return bool(self.are_paths(np.array([path], np.int32), np.array([dst], np.int32))[0])

    def choices(self, path: Links, nic: int) -> Iterator[tuple[int, int, int, Links]]:
        """Yield (switch, link in, link out, next hops) wherever a path to a NIC meets a choice."""
        for ingress, link in pairwise(path[:-1]):
            if len(among := self.next_links(switch := self._head[ingress], nic)) > 1:
                yield switch, ingress, link, among

    def are_detours(self, links: IntArray, nics: IntArray) -> BoolArray:
        """Tell which links climb from a switch that has the NIC below it."""
        if not self._whole:
            return np.zeros(len(links), np.bool_)
        head, tier = self.graph.head, self.graph.tier
        switches = head[links ^ 1]
        climbs = tier[head[links]] > tier[switches]
        return np.asarray(climbs & self._whole.are_above(switches, self._targets[nics]))

    def routes(self, switch: int) -> Iterator[Prefix]:
        """Yield the routes for a packet that may have come from anywhere."""
        row = list(self._row(switch))
        if detoured := self._detoured(switch):
            levels = [level.next_links(switch) for level in self._levels]
            for target in detoured:
                each = (links[target] for links in levels)
                row[target] = next((ls for ls in each if ls and not self._climbs(ls[0])), ())
        return self._prefixes(switch, row, True)

    def detours(self, switch: int) -> Iterator[Prefix]:
        """Yield the routes that climb round a failure. They are for packets from below alone."""
        if detoured := self._detoured(switch):
            row = [links if t in detoured else () for t, links in enumerate(self._row(switch))]
            yield from self._prefixes(switch, row, False)

    def _climbs(self, link: int) -> bool:
        return bool(self.graph.tier[self._head[link]] > self.graph.tier[self._head[link ^ 1]])

    def _detoured(self, switch: int) -> set[int]:
        below = np.flatnonzero(self._whole.is_above(switch)).tolist() if self._whole else ()
        row = self._row(switch)
        return {target for target in below if row[target] and self._climbs(row[target][0])}

    def _row(self, switch: int) -> list[Links]:
        if switch not in self._rows:
            row = self._levels[0].next_links(switch)
            for level in self._levels[1:]:
                if row.count(()) > (switch in self._leaves):
                    row = [a or b for a, b in zip(row, level.next_links(switch), strict=True)]
            self._rows[switch] = [*row, ()]
        return self._rows[switch]

    def _prefixes(self, switch: int, row: list[Links], own_nics: bool) -> Iterator[Prefix]:
        """Merge neighbouring addresses that go the same way.

        Each prefix is the tightest around its NICs. An unknown address inside one therefore
        follows some real NIC's route until it is dropped, and cannot loop.
        """
        hops: list[Links] = []
        starts, count = list[int](), 0
        for nics in self._runs:
            if own_nics and self._leaf[nics[0]] == switch:
                hops += [(self._nic_link[nic] ^ 1,) for nic in nics]
                starts += range(count, count + len(nics))
            else:
                hops.append(row[self.target[nics[0]]])
                starts.append(count)
            count += len(nics)
        addresses, spans = self._sorted, [(0, count)] if count else []
        changes = [0, *accumulate(int(a != b) for a, b in pairwise(hops))]
        while spans:
            start, stop = spans.pop()
            first, last = (bisect_right(starts, place) - 1 for place in (start, stop - 1))
            free = (addresses[start] ^ addresses[stop - 1]).bit_length()
            base = addresses[start] >> free << free
            if changes[first] != changes[last]:
                middle = bisect_left(addresses, base | 1 << (free - 1), start, stop)
                spans += [(middle, stop), (start, middle)]
            elif hops[first]:
                yield base, 32 - free, hops[first]
