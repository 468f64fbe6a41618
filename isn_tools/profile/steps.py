"""Finding a job's step in the times at which its hosts send.

A step is the longest period with which a tenth of the bytes come back after a pause.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from isn_tools.profile.shapes import Pair

#: A shorter silence is part of sending.
PAUSE_SECONDS = 0.05
LEAST_STEPS = 2
_MOST_BURSTS_A_STEP = 8
#: Steps may differ by these parts of their bytes and of the time between bursts; a few by more.
_SIZE_JITTER, _JITTER, _REGULAR_SHARE = 0.05, 0.2, 0.7


class Burst(NamedTuple):
    """A stretch of sending, on its host's clock."""

    start: float
    end: float
    size: float


class Beat(NamedTuple):
    """A whole number of steps, on one host's clock."""

    start: float
    end: float
    steps: int

    @property
    def seconds(self) -> float:
        return (self.end - self.start) / self.steps


def merged(bursts: Iterable[Burst]) -> list[Burst]:
    """Return the bursts in order, with those that no pause parts joined."""
    joined: list[Burst] = []
    for burst in sorted(bursts):
        if joined and burst.start - (last := joined[-1]).end < PAUSE_SECONDS:
            joined[-1] = Burst(last.start, max(last.end, burst.end), last.size + burst.size)
        else:
            joined.append(burst)
    return joined


def within(bursts: Iterable[Burst], start: float, end: float) -> tuple[float, float]:
    """Return the seconds and the bytes of the bursts that lie between two times."""
    seconds = size = 0.0
    for burst in bursts:
        if burst.start < end and burst.end > start:
            seconds += (inside := min(burst.end, end) - max(burst.start, start))
            size += burst.size * (inside / (burst.end - burst.start) if inside else 1)
    return seconds, size


def find_beat(bursts: list[Burst], since: float, until: float) -> Beat | None:
    """Return the steps in merged bursts, if they come back regularly after their long pauses."""
    if bursts:
        least = 0.05 * median(sorted(burst.size for burst in bursts)[-LEAST_STEPS - 1 :])
        bursts = [burst for burst in bursts if burst.size >= least]
    first, last = max(bisect_left(bursts, (since,)), 1), bisect_left(bursts, (until,))
    pauses = {bursts[i].start: bursts[i].start - bursts[i - 1].end for i in range(first, last)}
    if len(pauses) <= LEAST_STEPS:
        return None
    # One or two may be a checkpoint's.
    long = 0.6 * sorted(pauses.values())[-LEAST_STEPS - 1]
    cuts = [[at for at, pause in pauses.items() if pause >= least] for least in (long, long / 3)]
    # Steps send the same however unevenly they come; failing that, they come evenly.
    totals = accumulate((burst.size for burst in bursts), initial=0.0)
    sent = dict(zip((burst.start for burst in bursts), totals, strict=False))
    for starts in cuts:
        sizes = [sent[later] - sent[start] for start, later in pairwise(starts)]
        if (usual := median(sizes)) and _alike(sizes, _SIZE_JITTER * usual) >= _REGULAR_SHARE:
            return Beat(starts[0], starts[-1], round(sum(sizes) / usual))
    for starts in cuts:
        slack = _JITTER * (starts[-1] - starts[0]) / (len(starts) - 1)
        for per_step in range(1, min(_MOST_BURSTS_A_STEP, (len(starts) - 1) // LEAST_STEPS) + 1):
            gaps = [later - start for start, later in zip(starts, starts[per_step:], strict=False)]
            if _alike(gaps, slack) >= (_REGULAR_SHARE if per_step == 1 else 1):
                steps = (len(starts) - 1) // per_step
                return Beat(starts[0], starts[steps * per_step], steps)
    return None


def _alike(values: list[float], slack: float) -> float:
    """Return the part of the values that are near their median."""
    usual = median(values)
    return sum(abs(value - usual) <= slack for value in values) / len(values)


def common_step(beats: Mapping[Pair, Beat], rates: Mapping[Pair, float]) -> dict[Pair, Beat]:
    """Return the beats that show the job's step: the slowest that a tenth of its bytes keep to.

    A pair may send several times a step, and one that sends more rarely is a logger's or the like.
    """
    total = sum(rates.values())
    if sum(rates[pair] for pair in beats) < total / 4:
        return {}
    for seconds in sorted({round(beat.seconds, 2) for beat in beats.values()}, reverse=True):
        near = {pair: b for pair, b in beats.items() if 0.8 < b.seconds / seconds < 1.2}
        if sum(rates[pair] for pair in near) >= total / 10:
            middle = median(beat.seconds for beat in near.values())
            return {pair: b for pair, b in beats.items() if 0.8 < b.seconds / middle < 1.25}
    return {}
