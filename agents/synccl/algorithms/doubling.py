"""For small buffers: about log2(ranks) rounds, in each of which a rank's reach doubles."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from synccl.arrays import Array, split
from synccl.net.steps import Steps
from synccl.reductions import Reduction

_NOTHING = np.empty(0, np.uint8)


def agree(steps: Steps, ranks: Sequence[int]) -> None:
    """Keep the next step from finishing until these ranks have begun the same operation."""
    size, at = len(ranks), ranks.index(steps.rank)
    rounds, heard, told = (size - 1).bit_length(), set(), 0

    def go_on(heard_in: int, *_: object) -> None:
        nonlocal told
        heard.add(heard_in)
        while told < rounds and told - 1 in heard:
            steps.send_signature(ranks[(at + 2**told) % size], -1 - told)
            told += 1

    for turn in range(rounds):
        behind = ranks[(at - 2**turn) % size]
        steps.expect(behind, -1 - turn, _NOTHING, partial(go_on, turn))
    go_on(-1)


class Doubling:
    def __init__(self, steps: Steps, order: Sequence[int]) -> None:
        self._steps, self._order, self._size = steps, order, len(order)
        self._at = order.index(steps.rank)

    def all_reduce(self, flat: Array, reduction: Reduction) -> None:
        """Partners combine the same operands in the same order, so they get the same bits.

        Ranks beyond a power of two hand their part to another first, and are told the result.
        """
        at, other = self._at, np.empty_like(flat)
        core = 1 << self._size.bit_length() - 1
        extra = at ^ core if at ^ core < self._size else None
        if core < self._size:
            self._swap(extra, flat, None) if at >= core else self._swap(extra, None, other)
            if at < core and extra is not None:
                reduction.combine(flat, other, flat)
        for turn in range(core.bit_length() - 1):
            partner = at ^ 1 << turn if at < core else None
            self._swap(partner, flat, other)
            if partner is not None and at < partner:
                reduction.combine(flat, other, flat)
            elif partner is not None:  # which operand is overwritten decides a NaN's sign
                reduction.combine(other, flat, other)
                flat[:] = other
        if at < core:
            reduction.finish(flat, self._size)
        if core < self._size:
            self._swap(extra, None, flat) if at >= core else self._swap(extra, flat, None)

    def all_gather(self, out: Array, own: Array) -> None:
        """Bruck's algorithm: each rank collects the blocks of those after it."""
        steps, size, width = self._steps, self._size, len(own)
        collected = np.empty_like(out)
        collected[:width] = own
        for reach in (1 << turn for turn in range((size - 1).bit_length())):
            count = min(reach, size - reach) * width
            steps.send((steps.rank - reach) % size, 0, collected[:count])
            steps.expect((steps.rank + reach) % size, 0, collected[reach * width :][:count])
            steps.finish()
        first, wrapped = steps.rank * width, (size - steps.rank) * width
        out[first:], out[:first] = collected[:wrapped], collected[wrapped:]

    def reduce_scatter(self, out: Array, flat: Array, reduction: Reduction) -> None:
        self.all_reduce(total := flat.copy(), reduction)
        out[:] = split(total, self._size)[self._steps.rank]

    def broadcast(self, flat: Array, root: int) -> None:
        """A binomial tree."""
        steps, size = self._steps, self._size
        place = (steps.rank - root) % size
        reaches = (1 << turn for turn in range(place.bit_length(), (size - 1).bit_length()))
        children = [(steps.rank + reach) % size for reach in reaches if place + reach < size]

        def pass_on(part: slice, data: Array) -> None:
            for child in children:
                steps.send_slice(child, 0, len(flat), part.start, data)

        if place:
            steps.expect((steps.rank - (1 << place.bit_length() - 1)) % size, 0, flat, pass_on)
        else:
            for child in children:
                steps.send(child, 0, flat)
        steps.finish()

    def reduce(self, flat: Array, reduction: Reduction, root: int) -> None:
        self.all_reduce(flat if self._steps.rank == root else flat.copy(), reduction)

    def _swap(self, position: int | None, outgoing: Array | None, incoming: Array | None) -> None:
        if position is not None and outgoing is not None:
            self._steps.send(self._order[position], 0, outgoing)
        if position is not None and incoming is not None:
            self._steps.expect(self._order[position], 0, incoming)
        self._steps.finish()
