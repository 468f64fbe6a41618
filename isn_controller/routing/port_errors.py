"""The errors and discards that routers count on each link."""

from collections import deque
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray

#: Errors are rising if so many came within this time, or some in two readings.
RISING_SECONDS = 60.0
_MANY = 10
_SENDER, _RECEIVER = 0, 1
_ERRORS, _DISCARDS = 0, 1


class Rising(NamedTuple):
    link: int
    errors: int


class PortErrors:
    def __init__(self, links: int) -> None:
        #: By kind, by the end that counted them, and by link.
        self._per_second = np.full((2, 2, links), np.nan)
        self._known_until = np.full((2, links), -np.inf)
        #: By link: when errors were last counted, and how many.
        self._recent: dict[int, deque[tuple[float, int]]] = {}

    def count(
        self, links: IntArray, counts: FloatArray, seconds: float, fresh_until: float, now: float
    ) -> None:
        """Take what the ports that these links leave by have counted: errors out and in, and
        discards out and in."""
        counts = counts.reshape(2, 2, -1)
        for end, own in ((_SENDER, links), (_RECEIVER, links ^ 1)):
            self._per_second[:, end, own] = counts[:, end] / seconds
            self._known_until[end, own] = fresh_until
            for at in np.flatnonzero(counts[_ERRORS, end] > 0).tolist():
                recent = self._recent.setdefault(int(own[at]), deque(maxlen=64))
                recent.append((now, int(counts[_ERRORS, end, at])))

    def forget(self, links: IntArray) -> None:
        self._known_until[_SENDER, links] = self._known_until[_RECEIVER, links ^ 1] = -np.inf

    def per_second(self, now: float) -> tuple[FloatArray, FloatArray]:
        """Return errors and discards by link. They are NaN where neither end counts them."""
        known = np.where(self._known_until > now, self._per_second, np.nan)
        errors, discards = np.where(np.isnan(known).all(axis=1), np.nan, np.nansum(known, axis=1))
        return errors, discards

    def rising(self, now: float) -> list[Rising]:
        """Return the links whose errors are, the worst first."""
        found = []
        for link, recent in list(self._recent.items()):
            counts = [count for at, count in recent if at > now - RISING_SECONDS]
            if len(counts) > 1 or sum(counts) >= _MANY:
                found.append(Rising(link, sum(counts)))
        return sorted(found, key=lambda each: -each.errors)
