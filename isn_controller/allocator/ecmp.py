"""Where plain ECMP sends a flow: each switch divides it evenly among its shortest next hops."""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    FloatArray,
    Graph,
    IndexArray,
    IntArray,
)
from isn_controller.allocator.jit import leaf_kernel
from isn_controller.allocator.routes import Routes


class Cones(NamedTuple):
    """Working space: the switches above a flow's source (row 0) and destination (row 1)."""

    queue: IntArray
    #: By switch: its number of next hops, which is 0 outside the cone.
    fan: IntArray
    mass: FloatArray
    #: The last flow's links, in an order that it could cross them, and its share on each.
    link: IntArray
    share: FloatArray
    #: The same links, grouped by the switch that they leave; by switch, where its group starts.
    following: IntArray
    first: IntArray


def new_cones(graph: Graph) -> Cones:
    shape, most = (2, len(graph.tier)), 2 * len(graph.uplinks) + 2
    return Cones(
        np.zeros(shape, np.int32),
        np.zeros(shape, np.int32),
        np.zeros(shape),
        np.empty(most, np.int32),
        np.empty(most),
        np.empty(most, np.int32),
        np.empty(len(graph.tier), np.int32),
    )


def ecmp_routes(graph: Graph, src: IntArray, dst: IntArray) -> Routes:
    """Return the share of each flow that each link can expect; no links where there is no path."""
    cones = new_cones(graph)
    routes = Routes(np.zeros(len(src) + 1, np.int64), np.empty(0, np.int32), np.empty(0))
    _spread_all(graph, cones, src, dst, routes)
    routes = Routes(routes.start, np.empty(routes.start[-1], np.int32), np.empty(routes.start[-1]))
    _spread_all(graph, cones, src, dst, routes)
    return routes


def _leaf_pairs(graph: Graph, src: IntArray, dst: IntArray) -> IndexArray:
    """Return a number for each flow's two leaves, or -1 if one of its NICs has no live link."""
    first, final = graph.nic_link[src], graph.nic_link[dst]
    live = np.append(graph.capacity_bps > 0, False)
    leaves = graph.head[first].astype(np.int64) << 32 | graph.head[final]
    return np.where(live[first] & live[final], leaves, -1)


class Spread:
    """Where ECMP puts many flows. Those between the same two leaves share one route."""

    def __init__(self, graph: Graph, src: IntArray, dst: IntArray) -> None:
        self._first = graph.nic_link[src]
        self._final = graph.nic_link[dst]
        pairs, self._pair = np.unique(_leaf_pairs(graph, src, dst), return_inverse=True)
        example = np.zeros(len(pairs), np.int64)
        example[self._pair] = np.arange(len(src))
        routes = ecmp_routes(graph, src[example], dst[example])
        self._between = routes._replace(share=routes.share * (graph.cut[routes.link] >= 0))
        self._links = len(graph.head)
        self.reachable = (np.diff(routes.start) > 0)[self._pair]

    def load(self, weight: FloatArray) -> FloatArray:
        """Return the total on each link."""
        by_pair = np.bincount(self._pair, weight, len(self._between.start) - 1)
        load = self._between.load(by_pair.astype(np.float64), self._links)
        for links in (self._first, self._final ^ 1):
            load += np.bincount(links[self.reachable], weight[self.reachable], self._links)
        return load

    def highest(self, level: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return by flow the highest level on any link that it may cross, and on its NICs'."""
        at_nics = np.maximum(level[self._first], level[self._final ^ 1]) * self.reachable
        routes = self._between
        between = np.zeros(len(routes.start) - 1)
        np.maximum.at(between, routes.flow, level[routes.link] * (routes.share > 0))
        return np.maximum(between[self._pair], at_nics), at_nics


@leaf_kernel
def _spread_all(graph: Graph, cones: Cones, src: IntArray, dst: IntArray, routes: Routes) -> None:
    """Fill `routes.start`, and the entries too if they have been allocated."""
    for f in range(len(src)):
        size = spread(graph, cones, src[f], dst[f])
        routes.start[f + 1] = routes.start[f] + size
        for i in range(size if len(routes.link) else 0):
            routes.link[routes.start[f] + i] = cones.link[i]
            routes.share[routes.start[f] + i] = cones.share[i]


@leaf_kernel
def spread(graph: Graph, cones: Cones, src: int, dst: int) -> int:
    """Write one flow's links and shares into `cones`, and return how many there are."""
    queue, fan, mass, links, shares = cones[:5]
    start, capacity = graph.uplink_start, graph.capacity_bps
    first, final = graph.nic_link[src], graph.nic_link[dst]
    if min(first, final) < 0 or min(capacity[first], capacity[final]) == 0:
        return 0
    for side, link in ((0, first), (1, final)):
        queue[side, 0], fan[side, graph.head[link]] = graph.head[link], 1
    src_from, src_to, dst_from, dst_to, met = 0, 1, 0, 1, False
    while src_from < src_to and dst_from < dst_to:
        gap = graph.tier[queue[0, src_from]] - graph.tier[queue[1, dst_from]]
        for i in range(src_from, src_to if gap == 0 else 0):
            met |= fan[1, queue[0, i]] > 0
        if met:
            break
        side = 0 if gap <= 0 else 1
        begin, stop = (src_from, src_to) if side == 0 else (dst_from, dst_to)
        size = stop
        for switch in queue[side, begin:stop]:
            for uplink in graph.uplinks[start[switch] : start[switch + 1]]:
                if capacity[uplink] > 0:
                    if not fan[side, graph.head[uplink]]:
                        queue[side, size] = graph.head[uplink]
                        size += 1
                    fan[side, graph.head[uplink]] += 1
        if side == 0:
            src_from, src_to = stop, size
        else:
            dst_from, dst_to = stop, size

    count = 0
    if met:
        for i in range(src_to - 1, -1, -1):  # keep only next hops that lead to the meeting tier
            switch = queue[0, i]
            fan[0, switch] = fan[1, switch] if i >= src_from else 0
            for uplink in graph.uplinks[start[switch] : start[switch + 1]]:
                if i < src_from and capacity[uplink] > 0 and fan[0, graph.head[uplink]]:
                    fan[0, switch] += 1
        links[0], shares[0], mass[0, queue[0, 0]], count = first, 1.0, 1.0, 1
        for switch in queue[0, :src_from]:
            for uplink in graph.uplinks[start[switch] : start[switch + 1]]:
                if capacity[uplink] > 0 and fan[0, graph.head[uplink]]:
                    links[count], shares[count] = uplink, mass[0, switch] / fan[0, switch]
                    mass[0, graph.head[uplink]] += shares[count]
                    count += 1
        for switch in queue[0, src_from:src_to]:
            mass[1, switch] = mass[0, switch]
        for i in range(dst_from - 1, -1, -1):
            switch = queue[1, i]
            for uplink in graph.uplinks[start[switch] : start[switch + 1]]:
                parent = graph.head[uplink]
                if capacity[uplink] > 0 and mass[1, parent] > 0:
                    links[count], shares[count] = uplink ^ 1, mass[1, parent] / fan[1, parent]
                    mass[1, switch] += shares[count]
                    count += 1
        links[count], shares[count] = final ^ 1, 1.0
        count += 1
    for side, size in ((0, src_to), (1, dst_to)):
        for i in range(size):
            fan[side, queue[side, i]], mass[side, queue[side, i]] = 0, 0.0
    return count


def hashed_paths(graph: Graph, src: IntArray, dst: IntArray, seeds: int, seed: int = 0) -> IntArray:
    """Return, by seed and flow, the path that a perfectly random hash would choose."""
    paths = np.full((seeds, len(src), 2 * graph.tiers), NO_LINK, np.int32)
    luck = np.random.default_rng(seed).integers(1 << 30, size=paths.shape, dtype=np.int32)
    pairs = _leaf_pairs(graph, src, dst)
    order = np.argsort(pairs, kind="stable")
    _hash_all(graph, new_cones(graph), src, dst, pairs, order, luck, paths)
    return paths


@leaf_kernel
def _hash_all(
    graph: Graph,
    cones: Cones,
    src: IntArray,
    dst: IntArray,
    pairs: IndexArray,
    order: IndexArray,
    luck: IntArray,
    paths: IntArray,
) -> None:
    """Flows between the same two leaves come together in `order`, and share their choices."""
    first, following = cones.first, cones.following
    size = 0
    for place in range(len(order)):
        f = order[place]
        if place == 0 or pairs[f] != pairs[order[place - 1]]:
            for i in range(1, size):
                switch = graph.head[cones.link[i] ^ 1]
                cones.fan[0, switch] = cones.fan[1, switch] = 0
            size = spread(graph, cones, src[f], dst[f])
            _group_by_switch(graph, cones, size)
        if not size:
            continue
        final = graph.nic_link[dst[f]]
        following[first[graph.head[final]]] = final ^ 1
        for seed in range(len(paths)):
            paths[seed, f, 0] = graph.nic_link[src[f]]
            for hop in range(1, paths.shape[2]):
                at = graph.head[paths[seed, f, hop - 1]]
                if at == NO_SWITCH:
                    break
                paths[seed, f, hop] = following[first[at] + luck[seed, f, hop] % cones.fan[0, at]]


@leaf_kernel
def _group_by_switch(graph: Graph, cones: Cones, size: int) -> None:
    """Fill `following` and `first` from the last flow's links."""
    for i in range(1, size):
        cones.fan[0, graph.head[cones.link[i] ^ 1]] += 1
        cones.first[graph.head[cones.link[i] ^ 1]] = -1
    free = 0
    for i in range(1, size):
        switch = graph.head[cones.link[i] ^ 1]
        if cones.first[switch] < 0:
            cones.first[switch] = free
            free += cones.fan[0, switch]
        cones.following[cones.first[switch] + cones.fan[1, switch]] = cones.link[i]
        cones.fan[1, switch] += 1
