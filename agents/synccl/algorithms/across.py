"""The exchange between islands: every rank at once, each with those who hold the same elements."""

from collections import Counter
from collections.abc import Sequence

from synccl.algorithms.shards import Piece
from synccl.arrays import Array, split
from synccl.net.steps import Steps
from synccl.reductions import Reduction
from synccl.scratch import Scratch


def sent_elements(rank: int, pieces: Sequence[Piece], collect: bool, spread: bool) -> Counter[int]:
    """Return what `cross` sends, by peer."""
    sent: Counter[int] = Counter()
    for _, part, owner, holders in pieces:
        for peer in holders * spread if owner == rank else [owner] * collect:
            sent[peer] += part.stop - part.start
    del sent[rank]
    return sent


class Across:
    def __init__(self, steps: Steps, ranks: int) -> None:
        self._steps, self._ranks, self._scratch = steps, ranks, Scratch()

    def cross(
        self, shard: Array, pieces: Sequence[Piece], reduction: Reduction | None, spread: bool
    ) -> None:
        """With a reduction, owners combine all holders' pieces. With `spread`, holders get them."""
        steps = self._steps
        for number, (start, part, owner, holders) in enumerate(pieces):
            data, others = shard[part], [holder for holder in holders if holder != owner]
            inward, outward = 2 * start, 2 * start + 1
            if owner != steps.rank:
                if reduction:
                    steps.send(owner, inward, data)
                if spread:
                    steps.expect(owner, outward, data)
            elif reduction:
                theirs = self._scratch.take(number, len(others) * len(data), data.dtype)
                sources = dict(zip(others, split(theirs, len(others)), strict=True))
                self._collect(data, sources, inward, reduction, others * spread)
            else:
                for holder in others:
                    steps.send(holder, outward, data)
        steps.finish()

    def _collect(
        self,
        data: Array,
        sources: dict[int, Array],
        tag: int,
        reduction: Reduction,
        targets: list[int],
    ) -> None:
        """Combine each slice once all have sent it, so that the order of arrival does not show."""
        arrivals: Counter[int] = Counter()

        def arrived(part: slice, _: Array) -> None:
            arrivals[part.start] += 1
            if arrivals[part.start] == len(sources):
                reduction.fold([own := data[part], *(each[part] for each in sources.values())], own)
                reduction.finish(own, self._ranks)
                for target in targets:
                    self._steps.send_slice(target, tag + 1, len(data), part.start, own)

        for source, into in sources.items():
            self._steps.expect(source, tag, into, arrived)
        if not sources:
            reduction.finish(data, self._ranks)
