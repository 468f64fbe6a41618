"""Where SynCCL tells the process's recorder, if it has one, of its operations and of waits."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

#: Beyond this many in one step, the rest are not kept.
MAX_EVENTS = 100_000


class Operation(NamedTuple):
    """Times are those of `time.monotonic`."""

    kind: str
    size_bytes: int
    ranks: int
    #: When it was started in the background; None if its caller waited for all of it.
    queued: float | None
    began: float
    ended: float


class Wait(NamedTuple):
    #: That of the operation which was waited for.
    queued: float
    began: float
    ended: float


class Timings:
    """Any thread may add to it."""

    def __init__(self, synchronize: Callable[[], object]) -> None:
        self.synchronize = synchronize
        self._events: list[Operation | Wait] = []
        #: This rank's address, and the rank that it sends to in the ring of all ranks.
        self.place: tuple[str, int] | None = None
        self.widest = 0

    def add(self, event: Operation | Wait) -> None:
        if len(self._events) < MAX_EVENTS:
            self._events.append(event)

    def take(self) -> list[Operation | Wait]:
        taken = self._events[:]
        del self._events[: len(taken)]
        return taken


current: Timings | None = None


def in_own_thread() -> bool:
    """Tell whether this is one of SynCCL's threads, and not the program's."""
    return threading.current_thread().name.startswith("synccl")


@contextmanager
def waiting(queued: float, done: bool) -> Iterator[None]:
    """Time a wait for an operation, from when the device has nothing left to compute.

    A wait of no length is kept too: it tells where a slower network would hold the loop up.
    """
    if not (timings := current) or in_own_thread():
        yield
        return
    if not done:
        timings.synchronize()
    began = time.monotonic()
    try:
        yield
    finally:
        timings.add(Wait(queued, began, time.monotonic()))
