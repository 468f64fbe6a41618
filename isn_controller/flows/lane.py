"""Work that is too large for one step.

It is written as a generator. Between two yields it runs inside a step, and may touch the flow
table. What takes long it hands to another thread, on arrays that nobody else has.
"""

from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")
#: It yields what it waits for, or None to go on in the next step.
Work = Generator[Future[Any] | None, None, _Result]


class Lane:
    """Does one piece of work at a time."""

    def __init__(self, threads: Executor) -> None:
        self._threads = threads
        self._work: Work[None] | None = None
        self._awaited: Future[Any] | None = None
        self._began_at = 0.0
        self._took = 0.0

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    @property
    def can_go_on(self) -> bool:
        return self.is_busy and (self._awaited is None or self._awaited.done())

    def has_rested(self, now: float, times: float, most_seconds: float) -> bool:
        """Tell whether it has been idle for so many times as long as its last work took."""
        rest_seconds = min(times * self._took, most_seconds)
        return not self.is_busy and now >= self._began_at + self._took + rest_seconds

    def start(self, work: Work[None], now: float) -> None:
        self._work = work
        self._began_at = now
        self.go_on(now)

    def go_on(self, now: float) -> None:
        if self._work and self.can_go_on:
            try:
                self._awaited = next(self._work)
            except StopIteration:
                self._work = self._awaited = None
                self._took = now - self._began_at

    def in_thread(self, function: Callable[[], _Result]) -> Work[_Result]:
        future = self._threads.submit(function)
        yield future
        return future.result()
