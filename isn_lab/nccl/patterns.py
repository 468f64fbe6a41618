"""Who sends to whom in each of NCCL's patterns."""

from typing import NamedTuple

#: Split over 16 queue pairs, this is still four full packets for each.
MESSAGE_BYTES = 256 * 1024


class Stream(NamedTuple):
    """One connection. Like NCCL's, it carries data one way, and serves one pattern."""

    pattern: str
    channel: int
    sender: int
    receiver: int


def streams(pattern: str, ranks: int) -> list[Stream]:
    """Return the connections of `ring`, `tree` or `alltoall`, in the order that NCCL makes them."""
    if pattern == "tree":
        return [
            Stream(pattern, channel, *ends)
            for channel in (0, 1)
            for edge in _tree_edges(ranks, channel)
            for ends in (edge, edge[::-1])
        ]
    distances = [1] if pattern == "ring" else range(1, ranks)
    return [
        Stream(pattern, 0, rank, (rank + distance) % ranks)
        for distance in distances
        for rank in range(ranks)
    ]


def _tree_edges(ranks: int, channel: int) -> list[tuple[int, int]]:
    """Return (child, parent) in one of two binary trees. A leaf of one forwards in the other."""

    def place(rank: int) -> int:
        if channel == 0:
            return rank
        return (rank + 1) % ranks if ranks % 2 else ranks - 1 - rank

    edges = []
    for rank in range(1, ranks):
        lowest_bit = rank & -rank
        parent = (rank - lowest_bit) | (2 * lowest_bit)
        if parent >= ranks:
            parent = rank - lowest_bit
        edges.append((place(rank), place(parent)))
    return edges
