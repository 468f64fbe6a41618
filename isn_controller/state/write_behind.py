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
    def __init__(self, store: Store, on_idle: Callable[[], None]) -> None:
        self.backend = store
        self._on_idle = on_idle
        self._thread = ThreadPoolExecutor(1, "store")
        self.unwritten: dict[str, Any] = {}
        #: Done once all that is unwritten now has been written.
        self._next_write: asyncio.Future[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._maintaining: asyncio.Task[None] | None = None
        self._commits = 0
        self._lagging = False
        self._write_failure = ""
        self._upkeep_failure = ""

    @property
    def failure(self) -> str:
        """Why the store is failing. It is empty while the store works."""
        return self._upkeep_failure or self._write_failure

    @property
    def is_prompt(self) -> bool:
        """Whether what is noted now is worth waiting for."""
        return not (self._lagging or self._commits or self._write_failure)

    def start(self) -> None:
        """Look after the store from now on, so that a failure shows even with nothing to write."""
        self._maintaining = asyncio.create_task(self._maintain())

    async def load(self) -> dict[str, Any]:
        """Begin a term. What the last one left unwritten is out of date."""
        self._stop_writing()
        stored = await self._call(self.backend.load)
        self.unwritten = {}
        return stored

    def abandon(self) -> None:
        """Another controller leads, so what is unwritten here must never be written."""
        self._stop_writing()
        self.unwritten = {}

    async def commit(self, records: Mapping[str, Any]) -> None:
        """Write these for good, or raise StoreError."""
        for key in records:
            self.unwritten.pop(key, None)
        self._commits += 1
        try:
            await self._call(self.backend.write, records, True)
        finally:
            self._commits -= 1

    def note(self, records: Mapping[str, Any]) -> None:
        """Write these soon, and try until the store takes them.

        A function stands for the record that it returns, and is called in the store's thread.
        """
        if not records:
            return
        self.unwritten |= records
        self._next_write = self._next_write or asyncio.get_running_loop().create_future()
        self._writing = self._writing or asyncio.create_task(self._write())

    async def flush(self) -> None:
        """Wait for what was noted. A store that is slow or failing is not waited for."""
        if (written := self._next_write or self._writing) and not self._lagging:
            _, late = await asyncio.wait([written], timeout=PATIENCE_SECONDS)
            self._lagging = bool(late and self._writing)

    async def close(self) -> None:
        if self._maintaining:
            self._maintaining.cancel()
        await self.flush()
        if self._writing:
            self._writing.cancel()
        await self._call(self.backend.close)

    def _stop_writing(self) -> None:
        if self._writing:
            self._writing.cancel()
        self._writing = None
        self._lagging = False
        self._write_failure = ""

    async def _call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _make_and_write(self, records: Mapping[str, Any]) -> None:
        made = {key: record() if callable(record) else record for key, record in records.items()}
        self.backend.write(made, False)

    async def _write(self) -> None:
        while records := dict(self.unwritten):
            written, self._next_write = self._next_write, None
            try:
                await self._call(self._make_and_write, records)
            except StoreError as error:
                if not self._write_failure:
                    log.error("%s; a restart now could move flows", error)
                self._write_failure = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            finally:
                if written:
                    written.set_result(None)
            for key, record in records.items():
                if self.unwritten.get(key) is record:
                    self.unwritten.pop(key, None)
        if self._write_failure:
            log.info("%s takes writes again", self.backend.name)
        self._writing = self._next_write = None
        self._lagging = False
        self._write_failure = ""
        self._on_idle()

    async def _maintain(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            try:
                await self._call(self.backend.maintain)
            except StoreError as error:
                if not self.failure:
                    log.error("%s", error)
                self._upkeep_failure = str(error)
            else:
                if self._upkeep_failure:
                    log.info("%s can be used again", self.backend.name)
                self._upkeep_failure = ""
