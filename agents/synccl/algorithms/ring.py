"""For large buffers: each rank sends to one neighbour, and passes a slice on as soon as it arrives.

One rank computes each result, so all hold the same bits.
"""

from collections.abc import Sequence

from synccl.arrays import split
from synccl.net.schedule import Schedule, Span
from synccl.net.wire import Pattern


class Ring:
    def __init__(self, schedule: Schedule, order: Sequence[int]) -> None:
        self._schedule, self._order, self._size = schedule, order, len(order)
        self._at = order.index(schedule.rank)
        self._left, self._right = order[self._at - 1], order[(self._at + 1) % self._size]

    def all_reduce(self, flat: Span) -> None:
        """In the first `size - 1` turns a block gathers every rank's part; then it goes round."""
        schedule, size, blocks = self._schedule, self._size, split(flat, self._size)
        self._use(2 * len(flat) * (size - 1) // size)
        schedule.send(self._right, 0, blocks[self._at - 1])
        for turn in range(size - 1):
            block = blocks[(self._at - 2 - turn) % size]
            theirs = schedule.borrow(self._left, turn, len(block))
            with schedule.when(theirs):
                schedule.combine(block, theirs.place, block)
                if turn == size - 2:
                    schedule.divide(block)
                schedule.send(self._right, turn + 1, block)
        self._circulate(blocks, size - 1)

    def all_gather(self, whole: Span, own: Span) -> None:
        blocks = self._by_position(whole, len(own))
        self._use(len(own) * (self._size - 1))
        self._schedule.copy(own, blocks[self._at])
        self._schedule.send(self._right, 0, blocks[self._at])
        self._circulate(blocks, 0)

    def reduce_scatter(self, out: Span, whole: Span) -> None:
        schedule, size, blocks = self._schedule, self._size, self._by_position(whole, len(out))
        self._use(len(out) * (size - 1))
        schedule.send(self._right, 0, blocks[self._at - 1])
        for turn in range(size - 1):
            block = blocks[(self._at - 2 - turn) % size]
            self._add(turn, block, out if turn == size - 2 else None, turn + 1)

    def broadcast(self, flat: Span, root: int) -> None:
        schedule = self._schedule
        self._use(0 if self._right == root else len(flat))
        from_left = [] if schedule.rank == root else [schedule.expect(self._left, 0, flat)]
        if self._right != root:
            with schedule.when(*from_left):
                schedule.send(self._right, 0, flat)

    def reduce(self, flat: Span, root: int) -> None:
        is_root = self._schedule.rank == root
        self._use(0 if is_root else len(flat))
        if self._left == root:
            self._schedule.send(self._right, 0, flat)
        else:
            self._add(0, flat, flat if is_root else None, 0)

    def _use(self, sent_elements: int) -> None:
        self._schedule.use(Pattern.RING, {self._right: sent_elements})

    def _by_position(self, whole: Span, width: int) -> list[Span]:
        """Ranks' blocks lie at equal distances. They need not touch, so this may be a chunk."""
        stride = (len(whole) - width) // (self._size - 1)
        return [whole[rank * stride :][:width] for rank in self._order]

    def _add(self, tag: int, own: Span, result: Span | None, next_tag: int) -> None:
        """Combine the left neighbour's sum with `own`: into the result, or to be passed on."""
        schedule = self._schedule
        theirs = schedule.borrow(self._left, tag, len(own))
        with schedule.when(theirs):
            if result is None:
                schedule.combine(own, theirs.place, theirs.place)
                schedule.send(self._right, next_tag, theirs.place)
            else:
                schedule.combine(own, theirs.place, result)
                schedule.divide(result)

    def _circulate(self, blocks: list[Span], first_turn: int) -> None:
        """Expect every other rank's finished block, and pass on all but the neighbour's own."""
        for hop in range(self._size - 1):
            block = blocks[(self._at - 1 - hop) % self._size]
            message = self._schedule.expect(self._left, first_turn + hop, block)
            if hop < self._size - 2:
                with self._schedule.when(message):
                    self._schedule.send(self._right, first_turn + hop + 1, block)
