"""Taking load off one link by a chain of moves.

A flow leaves the link; if that crowds another link, a flow leaves that one, and so on. The chain
is kept only if it ends with every link that it raised below the first link's old level, so each
success improves the sorted list of loads. On a regular Clos a chain is the alternating path of edge
colouring; elsewhere it is a random walk that prefers the least overload.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.jit import leaf_kernel, scramble, wide
from isn_controller.allocator.search import HARMLESS, Search, cheapest_path, penalty

MAX_STEPS = 4096
_SLACK = 1 + 1e-9
_CANDIDATES = 6


class Chains(NamedTuple):
    """The flows on each link, as rings of slots (flow × path width + hop), and an undo log."""

    paths: IntArray
    weight: FloatArray
    movable: BoolArray
    #: By flow: it is running and has not been moved yet, so a move counts against `moves_left`.
    costly: BoolArray
    moves_left: NDArray[np.int64]
    load: FloatArray
    #: By link: the load before the present chain, which the chain may leave as it is.
    allowed: FloatArray
    first: IntArray
    following: IntArray
    preceding: IntArray
    moved: IntArray
    #: A row a step, with the path that the moved flow left; then two rows of working space.
    undo: IntArray
    crowded: IntArray


def new_chains(
    graph: Graph,
    paths: IntArray,
    weight: FloatArray,
    movable: BoolArray,
    costly: BoolArray,
    max_moves: int,
    load: FloatArray,
) -> Chains:
    width = paths.shape[1]
    chains = Chains(
        paths,
        weight,
        movable,
        costly.copy(),
        np.array([max_moves], np.int64),
        load,
        load * _SLACK,
        np.full(len(graph.head), -1, np.int32),
        np.empty(paths.size, np.int32),
        np.empty(paths.size, np.int32),
        np.empty(MAX_STEPS, np.int32),
        np.empty((MAX_STEPS + 2, width), np.int32),
        np.empty(MAX_STEPS * width + 1, np.int32),
    )
    _list_all(graph, chains)
    return chains


@leaf_kernel
def _list_all(graph: Graph, chains: Chains) -> None:
    for f in range(len(chains.paths)):
        if chains.movable[f]:
            _list(graph, chains, f)


@leaf_kernel
def _list(graph: Graph, chains: Chains, f: int) -> None:
    width = chains.paths.shape[1]
    for hop in range(1, width - 1):
        link, slot = chains.paths[f, hop], f * width + hop
        if link == NO_LINK or graph.cut[link] < 0:
            break
        head = chains.first[link]
        if head < 0:
            chains.first[link] = chains.following[slot] = chains.preceding[slot] = slot
        else:
            tail = chains.preceding[head]
            chains.following[slot], chains.preceding[slot] = head, tail
            chains.following[tail] = chains.preceding[head] = slot


@leaf_kernel
def _move(graph: Graph, chains: Chains, f: int, path: IntArray) -> None:
    width = chains.paths.shape[1]
    for hop in range(1, width - 1):
        link, slot = chains.paths[f, hop], f * width + hop
        if link == NO_LINK or graph.cut[link] < 0:
            break
        after, before = chains.following[slot], chains.preceding[slot]
        chains.following[before], chains.preceding[after] = after, before
        if chains.first[link] == slot:
            chains.first[link] = -1 if after == slot else after
        chains.load[link] -= chains.weight[f]
        chains.load[path[hop]] += chains.weight[f]
        chains.paths[f, hop] = path[hop]
    _list(graph, chains, f)


@leaf_kernel
def _choose(
    graph: Graph, search: Search, chains: Chains, link: int, level: float, step: int
) -> int:
    """Return the best of a few flows to take off the link, with its path in the last undo row."""
    load, allowed, width = chains.load, chains.allowed, chains.paths.shape[1]
    trial, chosen = chains.undo[MAX_STEPS], chains.undo[MAX_STEPS + 1]
    best, best_score = -1, 1e29
    wander = step > 2 and scramble(search.work[0] & 0xFFFFFFF) % 6 == 0  # breaks cycles
    start = slot = chains.first[link]
    for _ in range(_CANDIDATES if slot >= 0 else 0):
        f = slot // width
        slot = chains.first[link] = chains.following[slot]
        if step == 0 or f != chains.moved[step - 1]:
            path, weight, score, hops = chains.paths[f], chains.weight[f], 0.0, 1
            while graph.cut[path[hops]] >= 0:
                on, limit = path[hops], level * graph.capacity_bps[path[hops]]
                score -= penalty(load[on], limit, allowed[on])
                load[on] -= weight
                score += penalty(load[on], limit, allowed[on])
                hops += 1
            cured = load[link] <= max(level * graph.capacity_bps[link], allowed[link])
            ends = wide(path[0]), wide(path[hops])
            cost = cheapest_path(
                graph, search, ends[0], ends[1], weight, load, allowed, level, link, trial
            )
            for hop in range(1, hops):
                load[path[hop]] += weight
            score += cost + 0.1 * chains.costly[f]
            if score < best_score:
                best, best_score = f, score
                for hop in range(width):
                    chosen[hop] = trial[hop]
                if wander or (cured and cost < HARMLESS and not chains.costly[f]):
                    break
        if slot == start:
            break
    return best


@leaf_kernel
def relieve(
    graph: Graph, search: Search, chains: Chains, target: int, level: float, max_steps: int
) -> bool:
    """Try to bring the target link's load per capacity down to `level`; undo all on failure."""
    load, allowed, crowded, undo = chains.load, chains.allowed, chains.crowded, chains.undo
    allowed[target] = 0.0
    crowded[0], pending, steps, cost, stuck = target, 1, 0, 0, 0
    while pending and stuck < 4:
        pick = scramble(search.work[0] + stuck & 0xFFFFFFF) % pending
        link = wide(crowded[pick])
        if load[link] <= max(level * graph.capacity_bps[link], allowed[link]):
            pending -= 1
            crowded[pick] = crowded[pending]
            continue
        if steps == max_steps:
            break
        f = _choose(graph, search, chains, link, level, steps)
        if f < 0:
            stuck += 1 if pending > 1 else 4
            continue
        cost += chains.costly[f]
        if cost > chains.moves_left[0]:
            break
        chains.moved[steps], stuck = f, 0
        for hop in range(undo.shape[1]):
            undo[steps, hop] = chains.paths[f, hop]
        steps += 1
        _move(graph, chains, f, undo[MAX_STEPS + 1])
        for on in chains.paths[f]:
            if on == NO_LINK or graph.cut[on] < 0:
                continue
            if load[on] > max(level * graph.capacity_bps[on], allowed[on]):
                crowded[pending] = on
                pending += 1

    for step in range(steps - 1, -1, -1):
        f = wide(chains.moved[step])
        if pending:
            _move(graph, chains, f, undo[step])
            continue
        chains.moves_left[0] -= chains.costly[f]
        chains.costly[f] = False
        for hop in range(undo.shape[1]):
            for on in (undo[step, hop], chains.paths[f, hop]):
                if on != NO_LINK:
                    allowed[on] = load[on] * _SLACK
    allowed[target] = load[target] * _SLACK
    return pending == 0
