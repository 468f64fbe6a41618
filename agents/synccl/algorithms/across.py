"""The exchange between islands: every rank at once, each with those who hold the same elements."""

from collections import Counter
from collections.abc import Sequence

from synccl.algorithms.shards import Piece
from synccl.arrays import Array
from synccl.net.schedule import Schedule, Span
from synccl.net.steps import Steps
from synccl.net.wire import Pattern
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
    steps: Steps, shard: Array, pieces: Sequence[Piece], reduction: Reduction | None, spread: bool
) -> None:
    """With a reduction, owners combine all holders' pieces. With `spread`, holders get them."""
    schedule = Schedule(steps.rank)
    schedule.use(Pattern.ACROSS)
    whole = schedule.buffer(len(shard))
    for start, part, owner, holders in pieces:
        data, others = whole[part], [holder for holder in holders if holder != owner]
        inward, outward = 2 * start, 2 * start + 1
        if owner != steps.rank:
            if reduction:
                schedule.send(owner, inward, data)
            if spread:
                schedule.expect(owner, outward, data)
        elif reduction:
            _collect(schedule, data, others, inward, others if spread else [])
        else:
            for holder in others:
                schedule.send(holder, outward, data)
    steps.run(schedule, [shard], reduction)


def _collect(
    schedule: Schedule, data: Span, sources: list[int], tag: int, targets: list[int]
) -> None:
    """Combine each slice once all have sent it, so that the order of arrival does not show."""
    theirs = [schedule.expect(source, tag, schedule.scratch(len(data))) for source in sources]
    with schedule.when(*theirs):
        for message in theirs:
            schedule.combine(data, message.place, data)
        schedule.divide(data)
        for target in targets:
            schedule.send(target, tag + 1, data)
