"""Telling from a socket's progress whether it is busy, idle, or limited by its application.

Throughput alone cannot say: a paced flow is slow because it was told to be. What counts is whether
data is waiting for the network.
"""

import math
from collections import deque
from typing import NamedTuple

from isn_agent.flows.progress import Progress

#: A flow keeps its rate through gaps shorter than this; or the longer time, while its rank is
#: waiting for others inside an operation and will soon send again.
HOLD_SECONDS, WAITING_HOLD_SECONDS = 0.06, 0.25
#: How often to take samples, while some flow is busy and while none is.
BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.03, 0.1
BACKLOG_BYTES = 2048
_BULK_BYTES_PER_HOLD = 8192
_WINDOW_SECONDS = 0.5
_HUNGRY_SECONDS = 0.15
_HUNGRY_SHARE = 0.6
_MARGIN = 1.15


class Activity(NamedTuple):
    idle: bool = False
    #: Payload bits per second that an application-limited flow needs; otherwise 0.
    app_limited_bps: float = 0.0


class Watch:
    """The activity of one socket, from samples taken a few times per hold."""

    def __init__(self, now: float) -> None:
        self.activity = Activity()
        self._busy_at = self._hungry_since = self._waited_at = now
        self._finished = False
        self._mark = (now, 0)
        self._samples: deque[tuple[float, Progress, bool]] = deque()

    def wake(self, now: float) -> None:
        """The application is about to send."""
        self._busy_at, self._finished = now, False
        if self.activity.idle:
            self.activity = Activity()

    def finish(self) -> None:
        """The application has moved on: the flow is idle as soon as its data has left."""
        self._finished = True

    def observe(self, now: float, sample: Progress, waiting: bool = False) -> Activity:
        backlog = sample.unsent_bytes >= BACKLOG_BYTES
        bulk = sample.sent_bytes - self._mark[1] >= _BULK_BYTES_PER_HOLD
        if bulk or now - self._mark[0] >= HOLD_SECONDS:
            self._mark = (now, sample.sent_bytes)
        if backlog or (bulk and not self._finished):
            self._busy_at = now
        if waiting:
            self._waited_at = now
            # A rank that has sent its part and waits for others does not limit itself. Counted so,
            # it would begin its next operation unpaced.
            if (
                not backlog
                and self._samples
                and self._samples[-1][1].sent_bytes == sample.sent_bytes
            ):
                self._samples.clear()
        hold = min(self._waited_at - self._busy_at + HOLD_SECONDS, WAITING_HOLD_SECONDS)
        if now - self._busy_at > (0 if self._finished else max(hold, HOLD_SECONDS)):
            self._samples.clear()
            self._busy_at, self._finished = -math.inf, False
            self._mark = self._mark if self.activity.idle else (now, sample.sent_bytes)
            self.activity = Activity(idle=True)
        else:
            self.activity = Activity(app_limited_bps=self._need_bps(now, sample, backlog))
        return self.activity

    def _need_bps(self, now: float, sample: Progress, backlog: bool) -> float:
        samples = self._samples
        if samples:
            then, before, _ = samples[-1]
            blocked = (sample.receiver_limited_us - before.receiver_limited_us) / 1e6
            backlog &= blocked <= (now - then) / 2
        if not backlog or not samples:
            self._hungry_since = now
        samples.append((now, sample, backlog))
        while len(samples) > 1 and now - samples[1][0] >= _WINDOW_SECONDS:
            samples.popleft()
        then, before, _ = samples[0]
        if (
            now - self._hungry_since >= _HUNGRY_SECONDS
            or now - then < _WINDOW_SECONDS
            or sum(hungry for _, _, hungry in samples) >= _HUNGRY_SHARE * len(samples)
        ):
            return 0.0
        need = max(1.0, (sample.sent_bytes - before.sent_bytes) * 8 / (now - then) * _MARGIN)
        reported = self.activity.app_limited_bps
        return reported if abs(need - reported) < 0.1 * reported else need
