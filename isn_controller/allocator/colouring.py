"""Exact paths for equal flows on a regular Clos, by edge colouring.

Flows are the edges of a bipartite graph between source and destination switches, and a colour is
an uplink. Colouring so that no switch sees a colour more than ceil(flows / colours) times is
optimal, and always possible. An even number of colours is halved by walking Euler trails, which
is linear; the odd factor that remains is coloured with alternating paths. Each tier is coloured
in turn.
"""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, Graph, IntArray
from isn_controller.allocator.jit import kernel, leaf_kernel, scramble, unsigned, wide


def colour_paths(graph: Graph, src: IntArray, dst: IntArray, paths: IntArray) -> None:
    """Fill `paths` as if every link were up. A flow that the colours do not fit is left empty.

    Flows that are neighbours in the input go different ways, so heavy ones should come first.
    """
    flow, ends, last = (np.empty(len(src) * n, np.int32) for n in (1, 2, 1))
    climbing = _enter(graph, src, dst, paths, flow, ends, last)
    degree = np.diff(graph.uplink_start)
    for tier in range(1, graph.tiers):
        colours = max(1, int(degree[graph.tier == tier].max(initial=0)))
        colour = colour_edges(ends[: 2 * climbing], len(degree), colours)
        climbing = _climb(graph, tier, colour, paths, flow, ends, last)


def colour_edges(ends: IntArray, vertices: int, colours: int) -> IntArray:
    """Colour edge `e`, from left vertex `ends[2e]` to right vertex `ends[2e + 1]`."""
    colour = np.zeros(len(ends) // 2, np.int32)
    parts = 1
    none = len(ends)
    mate, half = np.empty(none + 1, np.uint32), np.empty(len(colour), np.uint8)
    slots = np.empty(2 * vertices * (colours & -colours), np.uint32)
    while (colours // parts) % 2 == 0:
        slots[: 2 * vertices * parts] = none
        _halve(ends.view(np.uint32), parts, colour.view(np.uint32), slots, mate, half)
        parts *= 2
    if colours > parts:
        _colour_odd(ends, vertices, parts, colours // parts, colour)
    return colour


@leaf_kernel
def _halve(
    ends: np.ndarray,
    parts: int,
    part: np.ndarray,
    waiting: np.ndarray,
    mate: np.ndarray,
    half: np.ndarray,
) -> None:
    """Split each part in two: pair the edges at every vertex, and alternate along the pairs.

    Most of a plan's time is spent here. Indices are unsigned, which spares a check for negative
    ones at each access, and an end with no mate points at a spare last entry.
    """
    none, one, unset = unsigned(len(ends)), unsigned(1), 2
    for end in range(none):
        slot = (unsigned(ends[end]) << one | end & one) * unsigned(parts) + part[end >> one]
        other = unsigned(waiting[slot])
        mate[end], mate[other] = other, end
        waiting[slot] = end if other == none else none
        half[end >> one] = unset
    for edge in range(none >> one):
        if half[edge] == unset:
            half[edge] = first = scramble(wide(edge) + parts) & 1
            for start in (edge << one, edge << one | one):
                side, end = first, unsigned(mate[start])
                while end != none and end >> one != edge:
                    side ^= 1
                    half[end >> one] = side
                    end = unsigned(mate[end ^ one])
                if end != none:
                    break  # the trail came round to its start
        part[edge] = 2 * part[edge] + half[edge]


@kernel
def _colour_odd(ends: IntArray, vertices: int, parts: int, colours: int, part: IntArray) -> None:
    """Split each part into `colours`, after cutting vertices into pieces of that many edges."""
    seen = np.zeros(2 * vertices * parts, np.int32)
    current = np.zeros(2 * vertices * parts, np.int32)
    row = np.zeros(len(ends), np.int32)
    size = 0
    for end in range(len(ends)):
        slot = (2 * ends[end] + (end & 1)) * parts + part[end >> 1]
        if seen[slot] % colours == 0:
            current[slot] = size
            size += colours
        seen[slot] += 1
        row[end] = current[slot]

    holder = np.zeros(size, np.int32)  # by piece and colour: 1 + the end that has it
    for edge in range(len(part)):
        left, right = row[2 * edge], row[2 * edge + 1]
        a = b = colour = scramble(edge) % colours
        for _ in range(colours):
            if not holder[left + colour]:
                a = colour
            if not holder[right + colour]:
                b = colour
                if a == b and not holder[left + a]:
                    break
            colour = colour + 1 if colour + 1 < colours else 0
        piece, wanted = right, a
        while a != b:  # free `a` on the right by swapping a and b along their path
            held = holder[piece + wanted]
            holder[piece + a], holder[piece + b] = holder[piece + b], holder[piece + a]
            if not held:
                break
            piece, wanted = row[(held - 1) ^ 1], a + b - wanted
        holder[left + a], holder[right + a] = 2 * edge + 1, 2 * edge + 2
    for slot in range(size):
        if holder[slot] & 1:
            part[holder[slot] >> 1] = part[holder[slot] >> 1] * colours + slot % colours


@leaf_kernel
def _enter(
    graph: Graph,
    src: IntArray,
    dst: IntArray,
    paths: IntArray,
    flow: IntArray,
    ends: IntArray,
    last: IntArray,
) -> int:
    """Write the NIC links, and list the flows that must leave their leaf."""
    for f in range(len(src)):  # in loops of their own, these scattered reads overlap
        last[f] = graph.nic_link[unsigned(dst[f])]
    for f in range(len(src)):
        flow[f] = graph.head[last[f]]
    climbing = 0
    for f in range(len(src)):
        first, final = graph.nic_link[unsigned(src[f])], last[f]
        if first == NO_LINK or final == NO_LINK:
            continue
        a, b = graph.head[unsigned(first)], flow[f]
        height = 1
        while height < len(graph.pod) and graph.pod[height, a] != graph.pod[height, b]:
            height += 1
        if height == len(graph.pod) or graph.tier[a] != 1 or graph.tier[b] != 1:
            continue
        paths[f, 0], paths[f, 2 * height - 1] = first, final ^ 1
        if height > 1:
            flow[climbing], last[climbing] = f, 2 * height - 1
            ends[2 * climbing], ends[2 * climbing + 1] = a, b
            climbing += 1
    return climbing


@leaf_kernel
def _climb(
    graph: Graph,
    tier: int,
    colour: IntArray,
    paths: IntArray,
    flow: IntArray,
    ends: IntArray,
    last: IntArray,
) -> int:
    """Take both ends of each flow up its colour, and keep listed those that have yet to meet."""
    climbing = 0
    start = graph.uplink_start
    for i in range(len(colour)):
        f, a, b = flow[i], ends[2 * i], ends[2 * i + 1]
        fits = start[a] + colour[i] < start[a + 1] and start[b] + colour[i] < start[b + 1]
        if fits:
            up, down = graph.uplinks[start[a] + colour[i]], graph.uplinks[start[b] + colour[i]]
            paths[f, tier], paths[f, last[i] - tier] = up, down ^ 1
            a, b = graph.head[up], graph.head[down]
            if last[i] > 2 * tier + 1:
                flow[climbing], last[climbing] = f, last[i]
                ends[2 * climbing], ends[2 * climbing + 1] = a, b
                climbing += 1
                continue
        if not fits or a != b:
            for hop in range(paths.shape[1]):
                paths[f, hop] = NO_LINK
    return climbing
