"""What flows and ranks have really done, for `isn explain` and `isn profile`."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from weakref import WeakValueDictionary

from isn_agent.flows.activity import BACKLOG_BYTES
from isn_agent.flows.progress import Progress
from isn_agent.protocol import Message

#: A prompt is a message this short, which comes this long after our own last data. One that comes
#: sooner is only a reply.
_PROMPT_BYTES, _PROMPT_MS = 1024, 10
MAX_BURSTS = 64
#: The slack is for the kernel, which counts in ticks.
_PAUSE_SECONDS, _SLACK_SECONDS, _RECENT_SECONDS = 0.05, 0.01, 7.0


@dataclass(slots=True)
class _Burst:
    start: float
    seconds: float = 0.0
    sent_bytes: int = 0

    @property
    def end(self) -> float:
        return self.start + self.seconds


class Meter:
    """The totals of one flow, from the samples that its `Watch` gets."""

    def __init__(self, now: float, first: Progress) -> None:
        self._began = self._then = now
        self._first = self._last = first
        self._idle, self._heard_little = True, False
        self._wakes = 0
        self._busy = self._backlogged = self._receiver_limited = self._prompted = 0.0
        self._bursts: deque[_Burst] = deque(maxlen=MAX_BURSTS)
        #: Whether the last burst's data may still be on its way.
        self._draining = False

    def observe(self, now: float, sample: Progress, idle: bool) -> None:
        last, seconds = self._last, now - self._then
        self._follow_burst(now, sample)
        self._wakes += self._idle and not idle
        self._last, self._then, self._idle = sample, now, idle
        if heard := sample.received_bytes - last.received_bytes:
            self._heard_little = heard <= _PROMPT_BYTES
        if busy_us := sample.busy_us - last.busy_us:
            # A striped flow's connections are busy at once, and the kernel counts in ticks.
            busy = min(busy_us / 1e6, seconds)
            blocked = busy * (sample.receiver_limited_us - last.receiver_limited_us) / busy_us
            self._busy += busy
            self._receiver_limited += blocked
            if sample.unsent_bytes >= BACKLOG_BYTES:
                self._backlogged += busy - blocked
        elif self._heard_little and sample.sent_ago_ms - sample.received_ago_ms >= _PROMPT_MS:
            self._prompted += min(seconds, sample.received_ago_ms / 1e3)

    def _follow_burst(self, now: float, sample: Progress) -> None:
        """Place the time spent sending since the last sample, more finely than samples come."""
        last, bursts = self._last, self._bursts
        sent = sample.sent_bytes - sample.retransmitted_bytes
        sent = max(sent - last.sent_bytes + last.retransmitted_bytes, 0)
        busy = max(min((sample.busy_us - last.busy_us) / 1e6, now - self._then), 0.0)
        if sent >= BACKLOG_BYTES or sample.unsent_bytes >= BACKLOG_BYTES:
            start = max(self._then, now - sample.sent_ago_ms / 1e3 - busy)
            if not bursts or start - bursts[-1].end >= _PAUSE_SECONDS:
                bursts.append(_Burst(start))
            bursts[-1].seconds = start + busy - bursts[-1].start
            bursts[-1].sent_bytes += sent
            self._draining = True
        elif self._draining and bursts[-1].end >= self._then - _SLACK_SECONDS:
            bursts[-1].seconds += busy
            bursts[-1].sent_bytes += sent
            self._draining = not sent  # or chatter would keep it going
        while len(bursts) > 1 and bursts[1].end < now - _RECENT_SECONDS:
            bursts.popleft()

    def totals(self) -> Message:
        """Return the fields of `Usage`."""
        again = self._last.retransmitted_bytes - self._first.retransmitted_bytes
        return {
            "sent_bytes": max(self._last.sent_bytes - self._first.sent_bytes - again, 0),
            "retransmitted_bytes": max(again, 0),
            "observed_seconds": self._then - self._began,
            "busy_seconds": self._busy,
            "bursts": self._wakes,
            "backlogged_seconds": self._backlogged,
            "receiver_limited_seconds": self._receiver_limited,
            "prompted_seconds": self._prompted,
            "clock": self._then,
            "spells": [
                {"start": each.start, "seconds": each.seconds, "sent_bytes": each.sent_bytes}
                for each in self._bursts
            ],
        }


class RankClock:
    """The time in which a rank has some operation under way, in any of its groups."""

    def __init__(self, job: str, rank: int) -> None:
        self._job, self._rank, self._lock = job, rank, threading.Lock()
        self._began = self._entered = time.monotonic()
        self._under_way, self._inside = 0, 0.0

    def enter(self) -> None:
        with self._lock:
            if not self._under_way:
                self._entered = time.monotonic()
            self._under_way += 1

    def leave(self) -> None:
        with self._lock:
            self._under_way -= 1
            if not self._under_way:
                self._inside += time.monotonic() - self._entered

    def totals(self) -> Message:
        """Return the fields of `RankTime`."""
        with self._lock:
            now = time.monotonic()
            inside = self._inside + (now - self._entered if self._under_way else 0)
        return {
            "job": self._job,
            "rank": self._rank,
            "observed_seconds": now - self._began,
            "communicating_seconds": inside,
        }


_clocks: "WeakValueDictionary[tuple[str, int], RankClock]" = WeakValueDictionary()


def clock_of(job: str, rank: int) -> RankClock:
    """Return the one clock that a rank's groups share."""
    return _clocks.setdefault((job, rank), RankClock(job, rank))
