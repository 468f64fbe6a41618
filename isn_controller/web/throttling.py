"""Keeping viewers from taking the controller's time, however many they are."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from isn_common.rate_limit import RateLimit

_Made = TypeVar("_Made")
#: Seconds of rest for each second of work, which leaves it a tenth of a core.
_REST = 9
_LEAST_AGE_SECONDS = 0.1
_working = threading.Lock()


class Turns:
    """Lets requests through in order, at a rate, and with no bursts."""

    def __init__(self, per_second: float) -> None:
        self._limit = RateLimit(per_second, 1)
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            while not self._limit.take(now := time.monotonic()):
                await asyncio.sleep(self._limit.delay(now))


class Throttle:
    """Does work in a thread of its own, and rests after each piece."""

    def __init__(self) -> None:
        self._thread, self.rested_at = ThreadPoolExecutor(1, "web"), 0.0

    async def do(self, work: Callable[[], _Made]) -> _Made:
        def timed() -> _Made:
            time.sleep(max(0, self.rested_at - time.monotonic()))
            with _working:
                began = time.thread_time()
                try:
                    return work()
                finally:
                    self.rested_at = time.monotonic() + _REST * (time.thread_time() - began)

        return await asyncio.wrap_future(self._thread.submit(timed))


class Shared(Generic[_Made]):
    """Something that is made on demand, and given to all who ask until its maker has rested."""

    def __init__(self, prepare: Callable[[], Awaitable[Callable[[], _Made]]]) -> None:
        """`prepare` runs on the event loop, and returns the work that is left for the thread."""
        self._prepare, self._throttle = prepare, Throttle()
        self._making: asyncio.Task[_Made] | None = None
        self._asked_at = 0.0

    async def get(self) -> _Made:
        now = time.monotonic()
        stale = now >= max(self._throttle.rested_at, self._asked_at + _LEAST_AGE_SECONDS)
        if not self._making or (stale and self._making.done()):
            self._making, self._asked_at = asyncio.create_task(self._make()), now
        return await asyncio.shield(self._making)  # others still want it if this one hangs up

    async def _make(self) -> _Made:
        return await self._throttle.do(await self._prepare())
