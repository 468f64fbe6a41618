"""Who holds which elements of a chunk, in islands of any sizes.

Each island divides a chunk into equal shards, one a member. Cutting it wherever any island does
gives pieces, each with one holder in every island. One of those is its owner, who computes it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

Islands = tuple[tuple[int, ...], ...]


class Span(NamedTuple):
    """Elements of the chunk, and where they lie when an island's shards are laid end to end."""

    start: int
    stop: int
    offset: int


class Piece(NamedTuple):
    start: int
    #: In this rank's shard.
    part: slice
    owner: int
    holders: tuple[int, ...]


class Sharding(NamedTuple):
    """One rank's view."""

    shard_length: int
    #: Of its island.
    spans: list[Span]
    #: That it holds.
    pieces: list[Piece]


_Layout = tuple[int, list[Span]]
#: Given a range and its holders, return ranges with their owners.
_Owners = Callable[[int, int, tuple[int, ...]], list[tuple[int, int, int]]]


@lru_cache(256)
def by_range(islands: Islands, rank: int, length: int, owning: int | None) -> Sharding:
    """Shard a chunk in order. One island owns all of it, or by default each an equal part."""

    def layout(members: Sequence[int]) -> _Layout:
        shard = -(-length // len(members))
        return shard, [Span(at, min(at + shard, length), at) for at in range(0, length, shard)]

    def owners(start: int, stop: int, holders: tuple[int, ...]) -> list[tuple[int, int, int]]:
        if owning is not None:
            return [(start, stop, holders[owning])]
        cuts = (start + (stop - start) * i // len(holders) for i in range(len(holders) + 1))
        return [(a, b, owner) for (a, b), owner in zip(pairwise(cuts), holders, strict=True)]

    return _cut(islands, rank, list(map(layout, islands)), owners)


@lru_cache(256)
def by_block(islands: Islands, rank: int, width: int) -> Sharding:
    """Shard a chunk that has a block for each rank, which that rank owns.

    A member's shard is its own block, then its part of the other islands' blocks.
    """

    def layout(members: Sequence[int]) -> _Layout:
        foreign = [other for island in islands if island is not members for other in island]
        part = -(-len(foreign) * width // len(members))
        shard = width + part
        spans = [Span(m * width, (m + 1) * width, i * shard) for i, m in enumerate(members)]
        for number, other in enumerate(foreign):
            start = other * width
            while (left := (other + 1) * width - start) > 0:
                member, used = divmod((number + 1) * width - left, part)
                stop = start + min(left, part - used)
                spans.append(Span(start, stop, member * shard + width + used))
                start = stop
        return shard, sorted(spans)

    layouts = list(map(layout, islands))
    return _cut(islands, rank, layouts, lambda start, stop, _: [(start, stop, start // width)])


def _cut(islands: Islands, rank: int, layouts: list[_Layout], owners: _Owners) -> Sharding:
    own = next(i for i, members in enumerate(islands) if rank in members)
    shard_length, spans = layouts[own]
    base = islands[own].index(rank) * shard_length
    pieces = []
    for span in (span for span in spans if 0 <= span.offset - base < shard_length):
        start, shift = span.start, span.offset - base - span.start
        while start < span.stop:
            there = [each[bisect_right(each, start, key=_start) - 1] for _, each in layouts]
            stop = min(other.stop for other in there)
            holders = tuple(
                members[other.offset // shard]
                for members, other, (shard, _) in zip(islands, there, layouts, strict=True)
            )
            pieces += [
                Piece(a, slice(a + shift, b + shift), owner, holders)
                for a, b, owner in owners(start, stop, holders)
                if a < b
            ]
            start = stop
    return Sharding(shard_length, spans, pieces)


def _start(span: Span) -> int:
    return span.start
