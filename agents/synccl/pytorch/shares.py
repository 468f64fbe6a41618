"""Dividing a batch among ranks so that they finish together."""

import heapq
from collections.abc import Sequence

#: A new division must promise a step this much shorter, so that noise does not reshape batches.
_WORTH_A_CHANGE = 0.98


def divide(samples: int, speeds: Sequence[float], limits: Sequence[int]) -> list[int]:
    """Return each rank's count, such that the slowest finishes soonest and none is over its limit.

    Every rank gets a sample while there are enough, since its speed is otherwise unknown.
    """
    ranks = range(len(speeds))
    if samples < len(speeds):
        fastest = sorted(ranks, key=lambda rank: -speeds[rank])[:samples]
        return [int(rank in fastest) for rank in ranks]
    per_speed = (samples - len(speeds)) / sum(speeds)
    counts = [min(max(1, int(per_speed * speeds[rank])), limits[rank]) for rank in ranks]
    ends = [((counts[r] + 1) / speeds[r], r) for r in ranks if counts[r] < limits[r]]
    heapq.heapify(ends)
    for _ in range(samples - sum(counts)):
        rank = heapq.heappop(ends)[1]
        counts[rank] += 1
        if counts[rank] < limits[rank]:
            heapq.heappush(ends, ((counts[rank] + 1) / speeds[rank], rank))
    return counts


def is_better(new: Sequence[int], old: Sequence[int], speeds: Sequence[float]) -> bool:
    def seconds(counts: Sequence[int]) -> float:
        return max(count / speed for count, speed in zip(counts, speeds, strict=True))

    return seconds(new) < _WORTH_A_CHANGE * seconds(old)
