"""Keeping viewers from taking the controller's time, however many they are."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_Made = TypeVar("_Made")
#: Seconds of rest for each second of work, which leaves it a tenth of a core.
_REST = 9
_LEAST_AGE_SECONDS = 0.1


class Ration:
    """Does work in another thread, one piece at a time, and rests in between."""

    def __init__(self) -> None:
        self._lock, self.rested_at = asyncio.Lock(), 0.0

    async def do(self, work: Callable[[], _Made]) -> _Made:
        def timed() -> _Made:
            began = time.thread_time()
            try:
                return work()
            finally:
                self.rested_at = time.monotonic() + _REST * (time.thread_time() - began)

        async with self._lock:
            await asyncio.sleep(self.rested_at - time.monotonic())
            return await asyncio.to_thread(timed)


class Shared(Generic[_Made]):
    """Something that is made on demand, and given to all who ask until its maker has rested."""

    def __init__(self, prepare: Callable[[], Awaitable[Callable[[], _Made]]]) -> None:
        """`prepare` runs on the event loop, and returns the work that is left for the thread."""
        self._prepare, self._ration, self._lock = prepare, Ration(), asyncio.Lock()
        self._good_until = 0.0

    async def get(self) -> _Made:
        asked_at = time.monotonic()
        async with self._lock:
            if asked_at >= self._good_until:
                self._made = await self._ration.do(await self._prepare())
                self._good_until = max(self._ration.rested_at, asked_at + _LEAST_AGE_SECONDS)
            return self._made
