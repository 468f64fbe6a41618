"""Rates from counters that wrap, are cleared, or are only refreshed now and then."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import BoolArray, FloatArray

#: Readings whose age is not known are averaged over up to this long.
_LONGEST_SECONDS = 60.0
#: A busy counter has moved whenever it is looked at, unless the router keeps an old value.
_BUSY_SHARE = 0.01
_BUSY_BPS = 1e6
#: Several are watched, since any one may stop.
_WATCHED = 3
#: A cache may be so old, which a wrapped counter's step must allow for.
_OLDEST_CACHE_SECONDS = 70.0


class Reading(NamedTuple):
    values: NDArray[np.uint64]
    is_known: BoolArray
    #: When each was read, or when the router refreshed them all.
    at: FloatArray
    is_timed: bool = True

    @classmethod
    def of(cls, values: Sequence[Any], at: FloatArray, is_timed: bool = True) -> "Reading":
        is_known = [type(value) is int and 0 <= value < 1 << 64 for value in values]
        kept = [value if known else 0 for value, known in zip(values, is_known, strict=True)]
        return cls(np.array(kept, np.uint64), np.array(is_known, np.bool_), at, is_timed)


def increase(old: Reading, new: Reading, bits: int, most: FloatArray | float) -> FloatArray:
    """A counter that has fallen has wrapped if it then rose by `most` or less. Otherwise it was
    cleared, and its increase is NaN."""
    step = ((new.values - old.values) & np.uint64((1 << bits) - 1)).astype(np.float64)
    is_good = old.is_known & new.is_known & ((new.values >= old.values) | (step <= most))
    return np.where(is_good, step, np.nan)


class Octets:
    """Some of one router's 64-bit counters of bytes."""

    def __init__(self, capacity_bps: FloatArray) -> None:
        #: Which counters are the busiest of those that are busy.
        self.busiest: list[int] = []
        self._capacity_bps = capacity_bps
        self._busy_bps = np.maximum(_BUSY_SHARE * capacity_bps, _BUSY_BPS)
        self._readings: deque[Reading] = deque()
        self._has_rates = False
        self._has_seen_copy = False

    def rates_bps(self, new: Reading) -> FloatArray | None:
        """Return None for a stale copy: the same as the last, though traffic may be flowing."""
        readings = self._readings
        if not readings:
            readings.append(new)
            return np.full(len(new.values), np.nan)
        last = readings[-1]
        may_flow = self.busiest or (not self._has_rates and new.values.any())
        is_stale = may_flow and np.array_equal(new.values, last.values)
        if is_stale and new.at[0] - last.at[0] < _OLDEST_CACHE_SECONDS:
            self._has_seen_copy = True
            return None
        is_of_unknown_age = self._has_seen_copy and not self._has_rates
        self._has_rates = True
        rates_bps = self._between(last, new)
        is_busy = rates_bps > self._busy_bps
        was_idle = not self.busiest
        busy = np.flatnonzero(is_busy)
        self.busiest = busy[np.argsort(-rates_bps[busy])[:_WATCHED]].tolist()
        if np.isnan(rates_bps[last.is_known & new.is_known]).any():
            readings.clear()
        if was_idle and self.busiest:  # nobody has timed these two
            readings.clear()
            if is_of_unknown_age:
                rates_bps[is_busy] = np.nan
            return np.minimum(rates_bps, self._capacity_bps)
        if readings and not (new.is_timed and last.is_timed):
            mean_bps = np.minimum(self._between(readings[0], new), self._capacity_bps)
            rates_bps = np.where(is_busy, mean_bps, rates_bps)
        readings.append(new)
        while len(readings) > 1 and new.at[0] - readings[0].at[0] > _LONGEST_SECONDS:
            readings.popleft()
        return rates_bps

    def _between(self, old: Reading, new: Reading) -> FloatArray:
        seconds = np.maximum(new.at - old.at, 1e-3)
        most_bytes = self._capacity_bps / 8 * (seconds + _OLDEST_CACHE_SECONDS)
        return np.asarray(8 * increase(old, new, 64, most_bytes) / seconds)
