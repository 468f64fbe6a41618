"""Counting packets by a packet sequence number, which has 24 bits and sometimes goes back.

At 400 Gbit/s it comes round in 1.4 s. So a step is counted only if the samples are too close for
that at the NIC's top speed. From samples further apart, all that is known is whether it moved.
"""

import math

_RANGE = 1 << 24
#: A sender goes back by at most what it has in flight.
_MAX_REWIND = 1 << 17
_WINDOW_SECONDS = 2.0
_TENTHS = 64


def horizon(max_pps: float) -> float:
    """Return how far apart two samples may be for the packets between them to be counted."""
    return (_RANGE - _MAX_REWIND) / max_pps


def _tenths(since: float, now: float) -> int:
    return min(max(int(now * 10) - int(since * 10), 0), _TENTHS)


class PacketCounter:
    __slots__ = (
        "_furthest",
        "_horizon",
        "_packets",
        "_paused",
        "_seconds",
        "_seen_at",
        "_timed_at",
        "moved_after",
        "moved_at",
        "pps",
        "psn",
        "rewinds",
    )

    def __init__(self, max_pps: float) -> None:
        self._horizon = horizon(max_pps)
        self.psn: int | None = None
        #: New packets a second, over the latest samples that were close enough; None if unknown.
        self.pps: float | None = None
        #: It last moved between these two samples.
        self.moved_after = 0.0
        self.moved_at: float | None = None
        self.rewinds = 0
        self._furthest = 0
        self._seen_at = 0.0
        #: Bit n: it stood still n tenths of a second before `_seen_at`.
        self._paused = 0
        self._timed_at = -math.inf
        self._packets = self._seconds = 0.0

    @property
    def counted_pps(self) -> float | None:
        """Return the rate between close samples, whatever was sent in the gaps before them."""
        return self._packets / self._seconds if self._seconds else None

    def observe(self, psn: int, now: float, slack: float = 0.0) -> None:
        """Take a PSN that was read within `slack` seconds of `now`, which may be infinite."""
        psn %= _RANGE
        previous = self.psn
        seconds = now - self._timed_at
        previous_at = self._seen_at
        self._note_pause(psn == previous, now)
        self.psn = psn
        self._timed_at = now if slack < self._horizon / 4 else -math.inf
        if previous is None:
            self._furthest = psn
            return
        step = (psn - self._furthest) % _RANGE
        close = seconds + 2 * slack < self._horizon
        if step > _RANGE - _MAX_REWIND:
            step = 0
            if not close:  # it may as well have come all the way round
                self._furthest = psn
        if close and (psn - previous) % _RANGE > _RANGE - _MAX_REWIND:
            self.rewinds += 1
        if step:
            self._furthest = psn
            self.moved_after = previous_at
            self.moved_at = now
        if close and seconds > 4 * slack:
            self._count(step, seconds)
        elif slack < math.inf:
            self._packets = self._seconds = 0.0
            self.pps = 0.0 if psn == previous else None

    def pauses(self, now: float) -> int:
        """Return a bit for each of the last 64 tenths of a second in which it stood still."""
        tenths = _tenths(self._seen_at, now)
        if self.moved_at is None or _tenths(self.moved_at, now) == _TENTHS:
            return 0
        paused = self._paused << tenths
        if self._paused & 1:  # as far as is known, it still does
            paused |= (1 << tenths) - 1
        return paused % (1 << _TENTHS)

    def _note_pause(self, is_still: bool, now: float) -> None:
        tenths = _tenths(self._seen_at, now)
        self._seen_at = now
        self._paused = (self._paused << tenths) % (1 << _TENTHS)
        if is_still:
            self._paused |= (1 << tenths) - 1

    def _count(self, packets: int, seconds: float) -> None:
        kept = max(_WINDOW_SECONDS - seconds, 0.0)
        if self._seconds > kept:
            self._packets *= kept / self._seconds
            self._seconds = kept
        self._packets += packets
        self._seconds += seconds
        quiet_for = math.inf if self.moved_at is None else self._timed_at - self.moved_at
        if quiet_for >= _WINDOW_SECONDS:
            self._packets = 0.0
            self.pps = 0.0
        else:  # with no packets here, it sent in a gap between the samples
            self.pps = self._packets / self._seconds or None
