"""Choosing which queue pairs to read, within a budget of CPU time and of the NIC's firmware.

A rate takes samples in quick succession. So most of each round goes to a few active queue pairs,
which keep their place for some rounds and then make way. The rest of it visits the quiet ones
in turn.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import islice

from isn_agent.rdma import netlink
from isn_agent.rdma.messages import Facts
from isn_agent.rdma.netlink import Address, Reading
from isn_agent.rdma.queue_pair import IDLE_SHARE, QueuePair
from isn_agent.rdma.shares import update_shares

log = logging.getLogger(__name__)

#: The first is well inside the horizon of a hardware NIC's PSN; the second, of Soft-RoCE's.
_FAST_ROUND_SECONDS, _SLOW_ROUND_SECONDS, _SLOW_PPS = 0.1, 0.5, 10e6
#: A quiet queue pair is read no more often than this.
_VISIT_SECONDS = 0.45
_FOCUS_ROUNDS, _FOCUS_PART = 3, 0.6
#: Parts of all time that reading may take: of a core, and of waiting for the drivers.
_CPU_PART, _DRIVER_PART = 0.009, 0.1
_MIN_READS_PER_SECOND, _MAX_READS_PER_SECOND = 160.0, 2000.0
#: Shares are worked out this often, or less often if there are many.
_SHARE_SECONDS, _SHARES_PER_SECOND = 1.0, 200
_LIST_SECONDS = 1.0
#: Changes are passed on together, since a request to the controller costs far more than a reading.
_TELL_SECONDS = 0.95
#: Readings that share a time.
_BATCH = 32


class Sampler:
    def __init__(self, on_change: Callable[[QueuePair], None]) -> None:
        self._on_change = on_change
        #: Those whose PSNs stand still, and when each was last asked for, the longest ago first.
        self._quiet: OrderedDict[QueuePair, float] = OrderedDict()
        #: The others, in the order in which they will have the focus.
        self._active: OrderedDict[QueuePair, None] = OrderedDict()
        #: Those that have woken or gone idle, and have not been passed on yet.
        self._changed: list[QueuePair] = []
        #: Those that are not idle. They share their NICs.
        self._busy: set[QueuePair] = set()
        self._speeds: Counter[float] = Counter()
        self._has_work = asyncio.Event()
        self._indexes: dict[str, int] = {}
        self._listed_at = -_LIST_SECONDS
        self._warned = False
        self._reads_per_second = _MIN_READS_PER_SECOND

    def address_of(self, facts: Facts) -> Address | None:
        now = time.monotonic()
        if now - self._listed_at >= _LIST_SECONDS:  # a device that is reset gets a new index
            self._listed_at = now
            try:
                self._indexes = netlink.device_indexes()
            except OSError as error:
                self._warn(error)
        if facts.device not in self._indexes:
            return None
        return Address(self._indexes[facts.device], facts.port, facts.number)

    def add(self, pair: QueuePair) -> None:
        pair.address = self.address_of(pair.facts)
        if not pair.address or not pair.max_pps:  # unknown is not idle
            pair.idle = False
            self._busy.add(pair)
        if pair.address:
            self._quiet[pair] = 0.0
            self._quiet.move_to_end(pair, last=False)
            self._speeds[pair.max_pps] += 1
        self._has_work.set()

    def remove(self, pair: QueuePair) -> None:
        self._active.pop(pair, None)
        self._busy.discard(pair)
        self._quiet.pop(pair, None)
        if pair.address:
            pair.address = None
            self._speeds[pair.max_pps] -= 1

    async def run(self) -> None:
        focus: list[QueuePair] = []
        rounds = 0
        shared_at = told_at = 0.0
        while True:
            if not (self._quiet or self._active or self._busy):
                self._has_work.clear()
                await self._has_work.wait()
            began = time.monotonic()
            is_fast = max(+self._speeds, default=0) > _SLOW_PPS
            period = _FAST_ROUND_SECONDS if is_fast else _SLOW_ROUND_SECONDS
            reads = int(self._reads_per_second * period)
            room = max(int(reads * _FOCUS_PART), reads - len(self._quiet))
            if not is_fast or rounds % _FOCUS_ROUNDS == 0 or len(self._active) <= room:
                focus = self._next_active(room)
            rounds += 1
            chosen = [pair for pair in focus if pair in self._active]
            chosen += self._next_quiet(max(reads - len(chosen), 1), began)
            if chosen:
                await self._sample(chosen)
            if began - shared_at >= max(_SHARE_SECONDS, len(self._busy) / _SHARES_PER_SECOND):
                shared_at = began
                self._changed += update_shares(self._busy)
            if began - told_at >= _TELL_SECONDS:
                told_at = began
                while self._changed:
                    self._on_change(self._changed.pop())
            await asyncio.sleep(max(began + period - time.monotonic(), period / 2))

    def _next_active(self, count: int) -> list[QueuePair]:
        chosen = list(islice(self._active, count))
        for pair in chosen:
            self._active.move_to_end(pair)
        return chosen

    def _next_quiet(self, count: int, now: float) -> list[QueuePair]:
        oldest = islice(self._quiet.items(), count)
        due = [pair for pair, visited_at in oldest if now - visited_at >= _VISIT_SECONDS]
        for pair in due:
            self._quiet[pair] = now
            self._quiet.move_to_end(pair)
        return due

    async def _sample(self, pairs: list[QueuePair]) -> None:
        addresses = [pair.address for pair in pairs if pair.address]
        try:
            readings, cpu, waited = await asyncio.to_thread(_read, addresses)
        except OSError as error:
            self._warn(error)
            return
        began = time.thread_time()
        for pair, (reading, at, slack) in zip(pairs, readings, strict=True):
            if reading and pair.address:  # or it has ended meanwhile
                self._observe(pair, reading, at, slack)
        cpu += time.thread_time() - began
        affordable = len(pairs) / max(cpu / _CPU_PART, waited / _DRIVER_PART, 1e-6)
        affordable = min(max(affordable, _MIN_READS_PER_SECOND), _MAX_READS_PER_SECOND)
        self._reads_per_second += (affordable - self._reads_per_second) / 4

    def _observe(self, pair: QueuePair, reading: Reading, at: float, slack: float) -> None:
        was_idle = pair.idle
        pair.observe(reading, at, slack)
        if pair.is_active():
            self._quiet.pop(pair, None)
            self._active.setdefault(pair)
        elif pair in self._active:
            del self._active[pair]
            self._quiet[pair] = at
        if pair.idle and not was_idle:
            self._busy.discard(pair)
            pair.load = None
            pair.describe({"nic_share": IDLE_SHARE})
            self._changed.append(pair)
        elif was_idle and not pair.idle:
            self._busy.add(pair)
            self._changed.append(pair)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "cannot read queue pairs by RDMA netlink, so their rates are unknown: %s", error
            )


def _read(
    addresses: list[Address],
) -> tuple[list[tuple[Reading | None, float, float]], float, float]:
    """Return each reading with its time and that time's error; and the CPU and wall time taken."""
    cpu = time.thread_time()
    began = before = time.monotonic()
    timed = []
    for start in range(0, len(addresses), _BATCH):
        readings = netlink.read(addresses[start : start + _BATCH])
        after = time.monotonic()
        timed += [(reading, (before + after) / 2, (after - before) / 2) for reading in readings]
        before = after
    return timed, time.thread_time() - cpu, before - began
