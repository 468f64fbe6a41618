"""Destination-based ECMP next hops: down where the destination lies below, otherwise up."""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, BoolArray, Graph, IntArray

Links = tuple[int, ...]
_FAR = 100


class Routing:
    """The next hops of every switch towards each of some target switches, over live links."""

    def __init__(self, graph: Graph, targets: IntArray) -> None:
        self._graph, self._target_tier = graph, graph.tier[targets]
        up = graph.uplinks[graph.capacity_bps[graph.uplinks] > 0]
        live, tail = np.sort(np.concatenate([up, up ^ 1])), graph.tail
        live = live[np.argsort(tail[live], kind="stable")]
        self._out = np.split(live, np.searchsorted(tail[live], np.arange(1, len(graph.tier))))
        #: By switch and target.
        self._hops = hops = np.full((len(graph.tier), len(targets)), _FAR, np.int8)
        hops[targets, np.arange(len(targets))] = 0
        rising = np.argsort(graph.tier, kind="stable").tolist()
        for order, side in ((rising, -1), (rising[::-1], 1)):
            for switch in order:
                ends = graph.head[self._out[switch]]
                if len(ends := ends[graph.tier[ends] == graph.tier[switch] + side]):
                    np.minimum(hops[switch], hops[ends].min(axis=0) + 1, out=hops[switch])

    def reaches(self, switches: IntArray) -> BoolArray:
        """Return, by switch and target, whether there is a path."""
        return self._hops[switches] < _FAR

    def exits(self, switch: int) -> Links:
        return tuple(self._out[switch].tolist())

    def is_above(self, switch: int) -> BoolArray:
        """Return, by target, whether the switch can reach it by going down alone."""
        above: BoolArray = self._hops[switch] == self._graph.tier[switch] - self._target_tier
        return above

    def are_above(self, switches: IntArray, targets: IntArray) -> BoolArray:
        height = self._graph.tier[switches] - self._target_tier[targets]
        return np.asarray(self._hops[switches, targets] == height)

    def next_links(self, switch: int) -> list[Links]:
        """Return, by target, the links by which `switch` may forward. Equal ones are one object."""
        graph, out = self._graph, self._out[switch]
        ends = graph.head[out]
        right_way = (graph.tier[ends] < graph.tier[switch])[:, None] == self.is_above(switch)
        usable = (right_way & (self._hops[ends] == self._hops[switch] - 1)).T
        keys = list(map(bytes, np.ascontiguousarray(np.packbits(usable, axis=1))))
        some_target = {key: target for target, key in enumerate(keys)}
        links = {key: tuple(out[usable[target]].tolist()) for key, target in some_target.items()}
        return [links[key] for key in keys]


def links_of(path: IntArray) -> Links:
    """Return a row of a path matrix without its padding."""
    return tuple(link for link in path.tolist() if link != NO_LINK)
