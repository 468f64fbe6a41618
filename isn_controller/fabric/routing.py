"""Destination-based ECMP next hops: down where the destination lies below, otherwise up."""

import numpy as np

from isn_controller.allocator.graph import Graph, IntArray

FAR = 1 << 20


class Routing:
    """The next hops of every switch, worked out for a destination when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        tail = graph.tail
        up = graph.uplinks[graph.capacity_bps[graph.uplinks] > 0]
        by_tier = (up[graph.tier[tail[up]] == level] for level in range(1, graph.tiers))
        self._cables = [(tail[links], graph.head[links]) for links in by_tier]
        live = np.sort(np.concatenate([up, up ^ 1]))
        live = live[np.argsort(tail[live], kind="stable")]
        self._out = np.split(live, np.searchsorted(tail[live], np.arange(1, len(graph.tier))))
        self._hops: dict[int, IntArray] = {}
        self._next: dict[tuple[int, int], tuple[int, ...]] = {}
        self._distinct: dict[tuple[int, ...], tuple[int, ...]] = {}

    def hops_to(self, target: int) -> IntArray:
        """Return each switch's distance to the target switch, or FAR."""
        if (hops := self._hops.get(target)) is None:
            hops = self._hops[target] = np.full(len(self._graph.tier), FAR, np.int32)
            hops[target] = 0
            for lower, upper in self._cables:
                np.minimum.at(hops, upper, hops[lower] + 1)
            for lower, upper in reversed(self._cables):
                np.minimum.at(hops, lower, hops[upper] + 1)
        return hops

    def next_links(self, switch: int, target: int) -> tuple[int, ...]:
        """Return the links by which `switch` may forward towards another switch."""
        if (links := self._next.get((switch, target))) is None:
            links = self._closer(switch, target)
            links = self._next[switch, target] = self._distinct.setdefault(links, links)
        return links

    def _closer(self, switch: int, target: int) -> tuple[int, ...]:
        graph, hops, out = self._graph, self.hops_to(target), self._out[switch]
        below = hops[switch] == graph.tier[switch] - graph.tier[target]
        far_end = graph.head[out]
        right_way = (graph.tier[far_end] < graph.tier[switch]) == below
        return tuple(out[right_way & (hops[far_end] == hops[switch] - 1)].tolist())
