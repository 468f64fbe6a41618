"""For large buffers: each rank sends to one neighbour, and passes a slice on as soon as it arrives.

One rank computes each result, so all hold the same bits.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from synccl.arrays import Array, split
from synccl.net.steps import Steps
from synccl.net.wire import Pattern
from synccl.reductions import Reduction


class Ring:
    def __init__(self, steps: Steps, order: Sequence[int]) -> None:
        self._steps, self._order, self._size = steps, order, len(order)
        self._at = order.index(steps.rank)
        self._left, self._right = order[self._at - 1], order[(self._at + 1) % self._size]

    def all_reduce(self, flat: Array, reduction: Reduction) -> None:
        """In the first `size - 1` turns a block gathers every rank's part; then it goes round."""
        steps, size, blocks = self._steps, self._size, split(flat, self._size)

        def add(turn: int, block: Array, part: slice, data: Array) -> None:
            reduction.combine(own := block[part], data, own)
            if turn == size - 2:
                reduction.finish(own, size)
            self._pass_on(turn, block, part, own)

        self._use(2 * flat.nbytes * (size - 1) // size)
        for turn in range(size - 1):
            block = blocks[(self._at - 2 - turn) % size]
            steps.expect_like(self._left, turn, block, partial(add, turn, block))
        self._circulate(blocks, size - 1)
        steps.send(self._right, 0, blocks[self._at - 1])
        steps.finish()

    def all_gather(self, out: Array, own: Array) -> None:
        blocks = self._by_position(out)
        blocks[self._at][:] = own
        self._use(own.nbytes * (self._size - 1))
        self._circulate(blocks, 0)
        self._steps.send(self._right, 0, blocks[self._at])
        self._steps.finish()

    def reduce_scatter(self, out: Array, flat: Array, reduction: Reduction) -> None:
        steps, size, blocks = self._steps, self._size, self._by_position(flat)

        def add(turn: int, block: Array, part: slice, data: Array) -> None:
            if turn == size - 2:
                reduction.combine(block[part], data, out[part])
                reduction.finish(out[part], size)
            else:
                reduction.combine(block[part], data, total := np.empty_like(data))
                self._pass_on(turn, block, part, total)

        self._use(out.nbytes * (size - 1))
        for turn in range(size - 1):
            block = blocks[(self._at - 2 - turn) % size]
            steps.expect_like(self._left, turn, block, partial(add, turn, block))
        steps.send(self._right, 0, blocks[self._at - 1])
        steps.finish()

    def broadcast(self, flat: Array, root: int) -> None:
        steps, last = self._steps, self._right == root

        def pass_on(part: slice, data: Array) -> None:
            steps.send_slice(self._right, 0, len(flat), part.start, data)

        self._use(0 if last else flat.nbytes)
        if steps.rank == root:
            steps.send(self._right, 0, flat)
        else:
            steps.expect(self._left, 0, flat, None if last else pass_on)
        steps.finish()

    def reduce(self, flat: Array, reduction: Reduction, root: int) -> None:
        steps = self._steps

        def add(part: slice, data: Array) -> None:
            if steps.rank == root:
                reduction.combine(own := flat[part], data, own)
                reduction.finish(own, self._size)
            else:
                reduction.combine(flat[part], data, total := np.empty_like(data))
                steps.send_slice(self._right, 0, len(flat), part.start, total)

        self._use(0 if steps.rank == root else flat.nbytes)
        if self._left == root:
            steps.send(self._right, 0, flat)
        else:
            steps.expect_like(self._left, 0, flat, add)
        steps.finish()

    def _use(self, sent_bytes: int) -> None:
        self._steps.use(Pattern.RING, {self._right: sent_bytes})

    def _by_position(self, flat: Array) -> list[Array]:
        by_rank = split(flat, self._size)
        return [by_rank[rank] for rank in self._order]

    def _circulate(self, blocks: list[Array], first_turn: int) -> None:
        """Expect every other rank's finished block, and pass on all but the neighbour's own."""
        for hop in range(self._size - 1):
            block, turn = blocks[(self._at - 1 - hop) % self._size], first_turn + hop
            then = partial(self._pass_on, turn, block) if hop < self._size - 2 else None
            self._steps.expect(self._left, turn, block, then)

    def _pass_on(self, turn: int, block: Array, part: slice, data: Array) -> None:
        self._steps.send_slice(self._right, turn + 1, len(block), part.start, data)
