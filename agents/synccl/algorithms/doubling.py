"""For small buffers: about log2(ranks) rounds, in each of which a rank's reach doubles."""

from collections.abc import Sequence

from synccl.arrays import split
from synccl.net.schedule import NOTHING, Message, Schedule, Span


def agree(schedule: Schedule, ranks: Sequence[int]) -> None:
    """Keep this step from finishing until these ranks have begun the same operation."""
    size, at = len(ranks), ranks.index(schedule.rank)
    heard: list[Message] = []
    for turn in range((size - 1).bit_length()):
        with schedule.when(*heard):
            schedule.send(ranks[(at + 2**turn) % size], -1 - turn, NOTHING)
        heard.append(schedule.expect(ranks[(at - 2**turn) % size], -1 - turn, NOTHING))


class Doubling:
    def __init__(self, schedule: Schedule, order: Sequence[int]) -> None:
        self._schedule, self._order, self._size = schedule, order, len(order)
        self._at = order.index(schedule.rank)

    def all_reduce(self, flat: Span) -> None:
        """Partners combine the same operands in the same order, so they get the same bits.

        Ranks beyond a power of two hand their part to another first, and are told the result.
        """
        schedule, at = self._schedule, self._at
        other = schedule.scratch(len(flat))
        core = 1 << self._size.bit_length() - 1
        extra = at ^ core if at ^ core < self._size else None
        if core < self._size:
            self._swap(extra, flat, None) if at >= core else self._swap(extra, None, other)
            if at < core and extra is not None:
                schedule.combine(flat, other, flat)
        for turn in range(core.bit_length() - 1):
            partner = at ^ 1 << turn if at < core else None
            self._swap(partner, flat, other)
            if partner is not None and at < partner:
                schedule.combine(flat, other, flat)
            elif partner is not None:  # which operand is overwritten decides a NaN's sign
                schedule.combine(other, flat, other)
                schedule.copy(other, flat)
        if at < core:
            schedule.divide(flat)
        if core < self._size:
            self._swap(extra, None, flat) if at >= core else self._swap(extra, flat, None)

    def all_gather(self, out: Span, own: Span) -> None:
        """Bruck's algorithm: each rank collects the blocks of those after it."""
        schedule, size, width = self._schedule, self._size, len(own)
        rank = schedule.rank
        collected = schedule.scratch(len(out))
        schedule.copy(own, collected[:width])
        for reach in (1 << turn for turn in range((size - 1).bit_length())):
            count = min(reach, size - reach) * width
            schedule.send((rank - reach) % size, 0, collected[:count])
            schedule.expect((rank + reach) % size, 0, collected[reach * width :][:count])
            schedule.finish()
        wrapped = (size - rank) * width
        schedule.copy(collected[:wrapped], out[rank * width :])
        schedule.copy(collected[wrapped:], out[: rank * width])

    def reduce_scatter(self, out: Span, flat: Span) -> None:
        self.all_reduce(total := self._copy(flat))
        self._schedule.copy(split(total, self._size)[self._schedule.rank], out)

    def broadcast(self, flat: Span, root: int) -> None:
        """A binomial tree."""
        schedule, size, rank = self._schedule, self._size, self._schedule.rank
        place = (rank - root) % size
        from_parent = []
        if place:
            parent = (rank - (1 << place.bit_length() - 1)) % size
            from_parent.append(schedule.expect(parent, 0, flat))
        with schedule.when(*from_parent):
            for turn in range(place.bit_length(), (size - 1).bit_length()):
                if place + 2**turn < size:
                    schedule.send((rank + 2**turn) % size, 0, flat)

    def reduce(self, flat: Span, root: int) -> None:
        self.all_reduce(flat if self._schedule.rank == root else self._copy(flat))

    def _copy(self, flat: Span) -> Span:
        self._schedule.copy(flat, copy := self._schedule.scratch(len(flat)))
        return copy

    def _swap(self, position: int | None, outgoing: Span | None, incoming: Span | None) -> None:
        if position is not None and outgoing is not None:
            self._schedule.send(self._order[position], 0, outgoing)
        if position is not None and incoming is not None:
            self._schedule.expect(self._order[position], 0, incoming)
        self._schedule.finish()
