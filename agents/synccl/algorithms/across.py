"""The exchange between islands: every rank at once, each with those who hold the same elements."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from synccl.algorithms.shards import Piece
from synccl.arrays import Array
from synccl.net.steps import Steps
from synccl.reductions import Reduction


def sent_elements(rank: int, pieces: Sequence[Piece], collect: bool, spread: bool) -> Counter[int]:
    """Return what `cross` sends, by peer."""
    sent: Counter[int] = Counter()
    for _, part, owner, holders in pieces:
        for peer in holders * spread if owner == rank else [owner] * collect:
            sent[peer] += part.stop - part.start
    del sent[rank]
    return sent


def cross(
    steps: Steps,
    ranks: int,
    shard: Array,
    pieces: Sequence[Piece],
    reduction: Reduction | None,
    spread: bool,
) -> None:
    """With a reduction, owners combine all holders' pieces. With `spread`, holders get theirs."""
    for start, part, owner, holders in pieces:
        data, others = shard[part], [holder for holder in holders if holder != owner]
        inward, outward = 2 * start, 2 * start + 1
        if owner != steps.rank:
            if reduction:
                steps.send(owner, inward, data)
            if spread:
                steps.expect(owner, outward, data)
        elif reduction:
            _collect(steps, ranks, data, others, inward, reduction, others * spread)
        else:
            for holder in others:
                steps.send(holder, outward, data)
    steps.finish()


def _collect(
    steps: Steps,
    ranks: int,
    data: Array,
    sources: list[int],
    tag: int,
    reduction: Reduction,
    targets: list[int],
) -> None:
    """Combine each slice once all have sent it, so that the order of arrival does not show."""
    if not sources:
        reduction.finish(data, ranks)
    theirs, arrivals = np.empty((len(sources), len(data)), data.dtype), Counter[int]()

    def arrived(part: slice, _: Array) -> None:
        arrivals[part.start] += 1
        if arrivals[part.start] == len(sources):
            reduction.fold([own := data[part], *theirs[:, part]], own)
            reduction.finish(own, ranks)
            for target in targets:
                steps.send_slice(target, tag + 1, len(data), part.start, own)

    for source, into in zip(sources, theirs, strict=True):
        steps.expect(source, tag, into, arrived)
