"""Telling bulk connections from chatter, by the kernel's counters.

A job that is seen from outside has no phases, and one connection may serve several patterns. So a
flow weighs the part of its NIC's traffic that it is while it sends: about 1 in a ring, and 1/n in
an all-to-all. That keeps a ring's flows apart among the others. Throughput would not do as a
weight, since a flow that collides would grow lighter, and stay where it is.
"""

import math
from collections import Counter
from collections.abc import Iterable

from isn_agent.tcp.connections import QUEUED, SENT, UNSENT, Reading

#: Within a window, a bulk connection is given the first amount and has a queue of the second; or
#: it is given the third, however easily that leaves; or it has unsent data at both its ends.
_WINDOW_SECONDS = 1.0
_BULK_BYTES, _QUEUE_BYTES, _STREAM_BYTES = 64 << 10, 32 << 10, 1 << 20
_UNSENT_BYTES = 8 << 10

_SHARE_SECONDS, _SHARE_MEMORY = 0.25, 0.95
_SHARE_CHANGE, _MIN_SHARE = 1.8, 2**-10


class BulkFilter:
    def __init__(self) -> None:
        self._marks: dict[int, int] = {}
        self._held_up: set[int] = set()
        self._window_end = 0.0

    def bulk(self, readings: dict[int, Reading], now: float) -> list[int]:
        """Return the inodes of the connections that are moving bulk data."""
        found = []
        marks = self._marks
        for inode, reading in readings.items() if self._window_end else ():
            given = reading[SENT] + reading[UNSENT] - marks.get(inode, 0)
            if given >= _BULK_BYTES and (reading[QUEUED] >= _QUEUE_BYTES or given >= _STREAM_BYTES):
                found.append(inode)
        if now >= self._window_end:
            self._window_end = now + _WINDOW_SECONDS
            self._marks = {inode: reading[SENT] for inode, reading in readings.items()}
            held_up = {inode for inode, each in readings.items() if each[UNSENT] >= _UNSENT_BYTES}
            found += held_up & self._held_up
            self._held_up = held_up
        return found


class NicShare:
    """What part of its NIC's traffic a flow is while it sends, as a mean over its recent bytes.

    A ring's flow comes out near 1, and one of an all-to-all's n flows near 1/n. So the ring's flows
    are kept apart, though the same connections serve both. Being slowed changes neither figure.
    """

    def __init__(self, nic: str, sent_bytes: int, guess: float = 1.0) -> None:
        self.nic = nic
        self.value = rounded(guess)
        self.sent_bytes = self._counted = sent_bytes
        self._bytes = self._weighted = 0.0

    @property
    def fresh_bytes(self) -> int:
        return self.sent_bytes - self._counted

    def count(self, nic_bytes: int) -> None:
        if fresh := self.fresh_bytes:
            self._counted = self.sent_bytes
            self._bytes = self._bytes * _SHARE_MEMORY + fresh
            self._weighted = self._weighted * _SHARE_MEMORY + fresh * fresh / nic_bytes
            mean = self._weighted / self._bytes
            if not 1 / _SHARE_CHANGE < mean / self.value < _SHARE_CHANGE:
                self.value = rounded(mean)


class NicShares:
    def __init__(self) -> None:
        self._count_at = 0.0

    def update(self, shares: Iterable[NicShare], now: float) -> None:
        if now >= self._count_at:
            self._count_at = now + _SHARE_SECONDS
            shares = list(shares)
            totals: Counter[str] = Counter()
            for share in shares:
                totals[share.nic] += share.fresh_bytes
            for share in shares:
                share.count(totals[share.nic])


def rounded(share: float) -> float:
    """Return the nearest power of two, so that flows that are alike weigh the same."""
    return float(2.0 ** round(math.log2(max(share, _MIN_SHARE))))
