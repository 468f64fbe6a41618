"""A store as the event loop uses it: one call at a time, in order, in another thread."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from isn_controller.state.interface import Store, StoreError

log = logging.getLogger(__name__)

#: Hosts wait this long at most for their assignments to be stored.
PATIENCE_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_UPKEEP_SECONDS = 1.0
_Result = TypeVar("_Result")


class WriteBehindStore:
    def __init__(self, store: Store) -> None:
        self.store, self._thread = store, ThreadPoolExecutor(1, "store")
        self.unwritten: dict[str, Any] = {}
        self._writing: asyncio.Task[None] | None = None
        self._lagging = False
        self._maintaining: asyncio.Task[None] | None = None
        self._write_failure = ""
        self._upkeep_failure = ""

    @property
    def failure(self) -> str:
        """Why the store is failing. It is empty while the store works."""
        return self._upkeep_failure or self._write_failure

    @property
    def failing(self) -> bool:
        return bool(self.failure)

    def start(self) -> None:
        """Look after the store from now on, so that a failure shows even with nothing to write."""
        self._maintaining = asyncio.create_task(self._maintain())

    async def load(self) -> dict[str, Any]:
        """Begin a term. What the last one left unwritten is out of date."""
        if self._writing:
            self._writing.cancel()
        self._writing, self._lagging, self._write_failure = None, False, ""
        stored = await self._call(self.store.load)
        self.unwritten = {}
        return stored

    async def commit(self, records: Mapping[str, Any]) -> None:
        """Write these for good, or raise StoreError."""
        for key in records:
            self.unwritten.pop(key, None)
        await self._call(self.store.write, records, True)

    def note(self, records: Mapping[str, Any]) -> None:
        """Write these soon, and try until the store takes them."""
        self.unwritten |= records
        if self.unwritten and not self._writing:
            self._writing = asyncio.create_task(self._write())

    async def flush(self) -> None:
        """Wait for what was noted. A store that is slow or failing is not waited for."""
        if self._writing and not self._lagging:
            _, late = await asyncio.wait([self._writing], timeout=PATIENCE_SECONDS)
            self._lagging = bool(late and self._writing)

    async def close(self) -> None:
        if self._maintaining:
            self._maintaining.cancel()
        await self.flush()
        if self._writing:
            self._writing.cancel()
        await self._call(self.store.close)

    async def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _write(self) -> None:
        while records := dict(self.unwritten):
            try:
                await self._call(self.store.write, records, False)
            except StoreError as error:
                if not self._write_failure:
                    log.error("%s; a restart now could move flows", error)
                self._write_failure = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for key, record in records.items():
                if self.unwritten.get(key) is record:
                    self.unwritten.pop(key, None)
        if self._write_failure:
            log.info("%s takes writes again", self.store.name)
        self._writing, self._lagging, self._write_failure = None, False, ""

    async def _maintain(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            try:
                await self._call(self.store.maintain)
            except StoreError as error:
                if not self.failure:
                    log.error("%s", error)
                self._upkeep_failure = str(error)
            else:
                if self._upkeep_failure:
                    log.info("%s can be used again", self.store.name)
                self._upkeep_failure = ""
