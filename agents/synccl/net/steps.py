"""Running one rank's schedules, and giving up on ranks that are silent or gone."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import numpy as np

from isn_agent.flows.usage import RankClock
from synccl.arrays import Array
from synccl.errors import timed_out
from synccl.net import native
from synccl.net.connections import Connections, Ends
from synccl.net.native import NativePump, NativeRun
from synccl.net.pump import Pump, PythonPump, Run
from synccl.net.schedule import Schedule
from synccl.net.watch import GRACE_SECONDS, Watch
from synccl.net.wire import FAST_SLICE_BYTES, Pattern, Signature
from synccl.reductions import Reduction
from synccl.scratch import Scratch
from synccl.settings import Settings

T = TypeVar("T")
_STEPS_APART = 1 << 20
_BYTE = np.dtype(np.uint8)


class StalledError(Exception):
    """The operation cannot complete. The text says who is at fault."""


class Steps:
    """An operation is one schedule or several. A group that runs none opens no connection."""

    def __init__(self, ends: Ends, settings: Settings, watch: Watch, clock: RankClock) -> None:
        self.rank = ends.rank
        self.timeout = settings.timeout
        #: While false, ISN is told nothing.
        self.announcing = True
        self.least_slice_bytes = FAST_SLICE_BYTES
        self._ends = ends
        self._settings = settings
        self._watch = watch
        self._clock = clock
        self._signature = b""
        self._step = 0
        self._scratch = Scratch()
        self._pump: Pump | None = None
        self._news = threading.Event()
        watch.on_news.append(self._wake)

    @cached_property
    def connections(self) -> Connections:
        connections = Connections(self._ends, self._settings)
        connections.isn.clock = self._clock
        self._pump = NativePump(connections) if native.is_built() else PythonPump(connections)
        return connections

    def begin(self, signature: Signature) -> None:
        self._signature = signature.pack()
        self._step = 0
        self._watch.entered = signature

    def end(self) -> None:
        self._watch.completed += 1
        if self._pump:
            self.connections.isn.in_operation = False

    def check_departures(self) -> None:
        watch = self._watch
        if watch.departures and (cause := watch.failure or watch.doom(watch.entered.sequence)):
            raise StalledError(cause)

    def announce(self, pattern: Pattern, bytes_by_peer: Mapping[int, int]) -> None:
        if self.announcing:
            self.connections.announce(pattern, bytes_by_peer)

    def run(
        self, schedule: Schedule, buffers: Sequence[Array] = (), reduction: Reduction | None = None
    ) -> None:
        run = self._new_run(schedule, buffers, reduction, self._signature, self._step)
        self._step += len(schedule.steps)
        pump = self._announced(run)
        pump.start(run)
        self._until(pump.advance, pump)

    def start_ahead(
        self,
        signature: Signature,
        schedule: Schedule,
        buffers: Sequence[Array],
        reduction: Reduction | None,
    ) -> NativeRun | None:
        """Start a whole operation behind those under way, if C can. In its turn, `follow` it."""
        if not isinstance(self._pump, NativePump):
            return None
        run = self._new_run(schedule, buffers, reduction, signature.pack(), 0)
        return self._pump.start_ahead(run)

    def follow(self, started: NativeRun) -> None:
        pump = self._announced(started.run)
        if not pump.advance(0):
            self._until(pump.advance, pump)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Let ranks take different numbers of steps here, with those who take the same."""
        resume_at = self._step + _STEPS_APART
        yield
        self._step = resume_at

    def wait(self, future: "Future[T]") -> T:
        """Between schedules, wait for the island's library, but not for a rank that is gone."""

        def sleep(seconds: float) -> bool:
            self._news.wait(seconds)
            self._news.clear()
            return future.done()

        if not future.done():
            future.add_done_callback(lambda _: self._news.set())
            self._until(sleep, None)
        return future.result()

    def received_bytes(self) -> int:
        return self._pump.received_bytes() if self._pump else 0

    def confirm_seconds(self) -> list[float]:
        return self.connections.isn.confirm_seconds if self._pump else []

    def close(self) -> None:
        if self._pump:
            self._pump.close()
        for listener in self._ends.listeners:
            listener.close()

    def _wake(self) -> None:
        self._news.set()
        if self._pump:
            self._pump.wake()

    def _new_run(
        self,
        schedule: Schedule,
        buffers: Sequence[Array],
        reduction: Reduction | None,
        signature: bytes,
        first_step: int,
    ) -> Run:
        dtype = buffers[0].dtype if buffers else _BYTE
        buffers = [self._scratch.take("", schedule.scratch_length, dtype), *buffers]
        return Run(schedule, buffers, reduction, signature, first_step, self.least_slice_bytes)

    def _announced(self, run: Run) -> Pump:
        """Tell ISN of a run whose turn has come, and return the pump for it."""
        self.connections.isn.in_operation = True
        if (elements := run.schedule.announced) is not None:
            itemsize = run.buffers[0].itemsize
            sizes = {peer: count * itemsize for peer, count in elements.items()}
            self.announce(run.schedule.pattern, sizes)
        assert self._pump
        return self._pump

    def _until(self, advance: Callable[[float], bool], pump: Pump | None) -> None:
        watch, timeout = self._watch, self.timeout
        notice = min(GRACE_SECONDS, timeout / 2)
        since = time.monotonic()
        asked = False
        while True:
            quiet = time.monotonic() - since
            patience = timeout if asked else timeout - notice
            if watch.departures:
                if cause := watch.doom(watch.entered.sequence):
                    raise StalledError(cause)
                if any(departure.after is None for departure in watch.departures.values()):
                    if quiet >= notice:
                        raise StalledError(watch.failure)
                    patience = notice
            if quiet >= patience and asked:
                raise StalledError(timed_out(self._culprit(pump), timeout))
            if quiet >= patience:
                watch.call_roll(notice)
                asked = True
            elif advance(patience - quiet):
                return
            elif pump and pump.heard_at > since:
                since = pump.heard_at
                asked = False

    def _culprit(self, pump: Pump | None) -> str:
        if absentees := self._watch.absentees():
            return absentees
        if silent := pump and pump.awaited():
            return f"rank {min(silent)} was not heard"
        return "its island's library did not return"
