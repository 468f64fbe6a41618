"""The last minute of what agents and switches have measured. It is decoded only when asked for."""

from collections import deque
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.defaults import MAX_EXPLAIN_SECONDS

#: An agent's last few reports are kept, and before those, one in each long gap.
_RECENT, _LEAST_GAP_SECONDS, _LONG_GAP_SECONDS = 6, 1.0, 10.0
FRESH_SECONDS = 10.0


class Totals(NamedTuple):
    at: float
    encoded: bytes


class Telemetry:
    """One agent's reports."""

    def __init__(self, nics: list[int]) -> None:
        self.nics = nics
        #: Oldest first. It is replaced and never changed, so other threads may read it.
        self.reports: tuple[Totals, ...] = ()

    def wants(self, now: float) -> bool:
        return not self.reports or now - self.reports[-1].at >= _LEAST_GAP_SECONDS

    def add(self, encoded: bytes, now: float) -> None:
        kept = [*self.reports, Totals(now, encoded)]
        if len(kept) > _RECENT + 1:
            if kept[-_RECENT - 1].at - kept[-_RECENT - 2].at < _LONG_GAP_SECONDS:
                del kept[-_RECENT - 1]
            if now - kept[1].at > MAX_EXPLAIN_SECONDS:
                del kept[0]
        self.reports = tuple(kept)

    def span(self, seconds: float, now: float) -> tuple[Totals, Totals] | None:
        """Return the report nearest this long before the latest, and the latest, if it is fresh."""
        reports = self.reports
        if not reports or now - (last := reports[-1]).at > FRESH_SECONDS:
            return None
        return min(reports[:-1] or reports, key=lambda r: abs(last.at - r.at - seconds)), last


class Loads:
    """What each link has carried, by the switches' counters."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, FloatArray]] = deque()

    def add(self, measured_bps: FloatArray, now: float) -> None:
        self._samples.append((now, measured_bps.copy()))
        while now - self._samples[0][0] > MAX_EXPLAIN_SECONDS:
            self._samples.popleft()

    def mean_bps(self, seconds: float, links: int) -> FloatArray:
        recent = [bps for at, bps in self._samples if self._samples[-1][0] - at < seconds]
        return sum(recent, np.zeros(links)) / max(len(recent), 1)
