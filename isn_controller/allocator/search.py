"""The cheapest path for one flow: climb from both ends, a tier at a time, until the climbs meet."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, scramble, unsigned, wide

#: A path that costs less than this overloads no link.
HARMLESS = 0.5


class Search(NamedTuple):
    """Working space. Each array has a row for the source's climb and one for the destination's."""

    cost: FloatArray
    via: IntArray
    visited: NDArray[np.int64]
    queue: IntArray
    #: One entry: the links looked at so far. It meters effort, and stamps `visited`.
    work: NDArray[np.int64]


def new_search(graph: Graph) -> Search:
    shape = (2, len(graph.tier))
    return Search(
        np.zeros(shape),
        np.zeros(shape, np.int32),
        np.zeros(shape, np.int64),
        np.zeros(shape, np.int32),
        np.zeros(1, np.int64),
    )


@leaf_kernel
def penalty(load: float, limit: float, allowed: float) -> float:
    """Return 0 up to the greater of two loads, and beyond it 1 or more, growing with the excess."""
    bound = max(limit, allowed)
    return 1.0 + 4.0 * (load - bound) / limit if load > bound else 0.0


@leaf_kernel
def _step(load: float, weight: float, limit: float, allowed: float, noise: int) -> float:
    """Return what it costs to put a weight on one link; see `cheapest_path`."""
    if load + weight > max(limit, allowed):
        step = penalty(load + weight, limit, allowed) - 0.5 * penalty(load, limit, allowed)
        return step + scramble(noise & 0xFFFFFFF) * 4e-10
    step = (load + weight) / limit
    step *= step
    step *= step
    step *= step
    return step if allowed == np.inf else 0.02 * min(step, 1.0)


@leaf_kernel
def cheapest_path(
    graph: Graph,
    search: Search,
    first: int,
    final: int,
    weight: float,
    load: FloatArray,
    allowed: FloatArray,
    level: float,
    avoid: int,
    path: IntArray,
) -> float:
    """Write the best path from NIC link `first` to NIC link `final`, and return its cost.

    With an empty `allowed`, cost rises steeply with load, in units of `level` times capacity.
    Otherwise it is the `penalty` for taking links past that load and their allowance, with a
    little noise so that repeated searches explore. Without a path the cost is infinite.
    """
    cost, via, visited, queue, work = search
    work[0] += 8
    stamp = work[0]
    src, dst = graph.head[first], graph.head[final ^ 1]
    for hop in range(len(path)):
        path[hop] = NO_LINK

    # Two leaves that are cabled alike, to top switches, need no search: their n-th uplinks meet.
    ups, downs = graph.uplink_start[src], graph.uplink_start[dst]
    degree = graph.uplink_start[src + 1] - ups
    if len(graph.pod) == 3 and src != dst and 0 < degree == graph.uplink_start[dst + 1] - downs:
        fewest, count, previous = 2, 0, -1
        for i in range(degree):  # shortlist the pairs that overload the fewest links
            up, down = graph.uplinks[unsigned(ups + i)], graph.uplinks[unsigned(downs + i)]
            spine = graph.head[unsigned(up)]
            if spine == previous or spine != graph.head[unsigned(down)]:
                break
            overloaded, previous = 0, spine
            for at in (unsigned(up), unsigned(down ^ 1)):
                limit = level * graph.capacity_bps[at]
                if limit == 0 or wide(at) == avoid:
                    overloaded = 3
                elif len(allowed):
                    overloaded += load[at] + weight > max(limit, allowed[at])
            if overloaded <= fewest:
                count = count * (overloaded == fewest) + 1
                queue[0, count - 1], fewest = i, overloaded
        else:
            work[0] += degree
            best = np.inf
            for i in queue[0, :count]:
                up, down, total = graph.uplinks[ups + i], graph.uplinks[downs + i] ^ 1, 0.0
                for link in (wide(up), wide(down)):
                    limit, allowance = level * graph.capacity_bps[link], np.inf
                    if len(allowed):
                        allowance = allowed[link]
                    total += _step(load[link], weight, limit, allowance, stamp + link)
                if total < best:
                    best, path[0], path[1], path[2], path[3] = total, first, up, down, final
            return best

    for side, end in ((0, src), (1, dst)):
        queue[side, 0], cost[side, end], via[side, end], visited[side, end] = end, 0, -1, stamp
    src_from, src_to, dst_from, dst_to = 0, 1, 0, 1
    top, best = -1, np.inf
    while src_from < src_to and dst_from < dst_to:
        gap = graph.tier[queue[0, src_from]] - graph.tier[queue[1, dst_from]]
        if gap == 0:
            for i in range(src_from, src_to):
                switch = queue[0, i]
                if visited[1, switch] == stamp and cost[0, switch] + cost[1, switch] < best:
                    top, best = switch, cost[0, switch] + cost[1, switch]
            if top >= 0:
                break
        side = 0 if gap <= 0 else 1
        begin, stop = (src_from, src_to) if side == 0 else (dst_from, dst_to)
        size = stop
        for i in range(begin, stop):
            switch = queue[side, i]
            work[0] += graph.uplink_start[switch + 1] - graph.uplink_start[switch]
            for slot in range(graph.uplink_start[switch], graph.uplink_start[switch + 1]):
                uplink = graph.uplinks[slot]
                link = uplink ^ side
                limit = level * graph.capacity_bps[link]
                if limit == 0:
                    continue
                allowance = allowed[link] if len(allowed) else np.inf
                step = _step(load[link], weight, limit, allowance, stamp + link)
                step = cost[side, switch] + (1e30 if link == avoid else step)
                parent = graph.head[uplink]
                if visited[side, parent] != stamp:
                    visited[side, parent] = stamp
                    queue[side, size] = parent
                    size += 1
                elif step >= cost[side, parent]:
                    continue
                cost[side, parent], via[side, parent] = step, uplink
        if side == 0:
            src_from, src_to = stop, size
        else:
            dst_from, dst_to = stop, size

    for hop in range(len(path)):
        path[hop] = NO_LINK
    if top < 0:
        return np.inf
    height = graph.tier[top] - graph.tier[src]
    switch = top
    for hop in range(height, 0, -1):
        path[hop] = via[0, switch]
        switch = graph.head[path[hop] ^ 1]
    switch, hop = top, height + 1
    while switch != dst:
        path[hop] = via[1, switch] ^ 1
        switch = graph.head[path[hop]]
        hop += 1
    path[0], path[hop] = first, final
    return best


@leaf_kernel
def place_greedily(
    graph: Graph,
    search: Search,
    flows: IntArray,
    src: IntArray,
    dst: IntArray,
    weight: FloatArray,
    level: float,
    load: FloatArray,
    paths: IntArray,
) -> None:
    """Give each of `flows` in turn its least loaded path, if it has one."""
    for f in flows:
        first, final = graph.nic_link[src[f]], graph.nic_link[dst[f]]
        if min(first, final) < 0 or min(graph.capacity_bps[first], graph.capacity_bps[final]) == 0:
            continue
        cheapest_path(
            graph,
            search,
            wide(first),
            wide(final ^ 1),
            weight[f],
            load,
            load[:0],
            level,
            wide(NO_LINK),
            paths[f],
        )
        for link in paths[f]:
            if link != NO_LINK:
                load[link] += weight[f]
