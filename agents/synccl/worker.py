"""A thread that runs calls in the order given. It is a daemon, since a vendor's call may hang."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from synccl import timings

T = TypeVar("T")
MAILBOX_THREAD = "synccl-mailbox"
_EXIT_SECONDS = 2.0
_stopping: WeakSet[threading.Thread] = WeakSet()


@atexit.register  # before any group's own handler, so that it runs after them
def _let_calls_return() -> None:
    """A thread that returns from C++ once Python has begun to shut down aborts the process."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in threading.enumerate():
        if thread in _stopping:
            thread.join(max(deadline - time.monotonic(), 0))


class Outcome(Future[T]):
    """It cannot be cancelled: other ranks count on what it stands for."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.queued = time.monotonic()

    def result(self, timeout: float | None = None) -> T:
        if not self.done() and threading.current_thread().name == MAILBOX_THREAD:
            raise RuntimeError("the callback of a send or receive may start others, but not wait")
        if not timings.current:
            return super().result(timeout)
        with timings.waiting(self.queued, self.done()):
            return super().result(timeout)


def _settle(future: "Future[T]", function: Callable[[], T]) -> None:
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Worker:
    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Outcome[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.submitted = self._done = 0
        #: The number of the last call that nothing may start ahead of.
        self._held_until = 0
        self._queued = 0.0
        self._stopped, self._lock = False, threading.Lock()

    @property
    def idle(self) -> bool:
        return self.submitted == self._done

    @property
    def queued(self) -> float | None:
        """When the call under way was submitted; None to a thread that makes its own call."""
        return self._queued if threading.current_thread() is self._thread else None

    @property
    def only_follows(self) -> bool:
        """Whether all that is queued is under way already, so that more may start behind it."""
        return self._done >= self._held_until

    def submit(self, function: Callable[[], T], started: Outcome[T] | None = None) -> "Future[T]":
        """Queue a call. One made by a finished call's callback runs at once, so it may wait.

        A call that only follows what is under way already gives its own future.
        """
        future = started or Outcome()
        with self._lock:
            if not self._stopped and threading.current_thread() is not self._thread:
                if not self.submitted:
                    self._thread.start()
                self.submitted += 1
                if not started:
                    self._held_until = self.submitted
                self._calls.put((future, function))
                return future
        _settle(future, function)
        return future

    def hold(self) -> None:
        """Let nothing start until what is queued has finished, and its callbacks have run."""
        with self._lock:
            self._held_until = self.submitted

    def call(self, function: Callable[[], T]) -> T:
        """Run a call after those that are queued; with none, in the caller's own thread."""
        return function() if self.idle else self.submit(function).result()

    def stop(self) -> None:
        """End the thread once the queue is empty."""
        with self._lock:
            self._stopped = True
            self._calls.put(None)
            _stopping.add(self._thread)

    def _run(self) -> None:
        while call := self._calls.get():
            self._queued = call[0].queued
            _settle(*call)
            del call  # its buffers must not stay alive while the queue is empty
            self._done += 1


def chain(first: "Future[T]", then: Callable[[], object]) -> "Future[T]":
    """Return a future with the result of `first`, which is done once `then` has run too."""
    second: Future[T] = Outcome()

    def both() -> T:
        result = first.result()
        then()
        return result

    first.add_done_callback(lambda _: _settle(second, both))
    return second


def all_of(futures: "Sequence[Future[Any]]") -> "Future[None]":
    """Return a future that is done once these are, with the first one's error if any has one."""
    whole: Future[None] = Outcome()
    unfinished = list(range(len(futures) + 1))  # `pop` is atomic

    def check() -> None:
        for future in futures:
            if error := future.exception():
                raise error

    def count(_: object) -> None:
        if unfinished.pop() == 0:
            _settle(whole, check)

    for future in futures:
        future.add_done_callback(count)
    count(None)
    return whole
