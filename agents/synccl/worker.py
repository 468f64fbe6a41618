"""A thread that runs calls in the order given. It is a daemon, since a vendor's call may hang."""

import atexit
import threading
import time
from collections.abc import Callable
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


class _Future(Future[T]):
    def __init__(self) -> None:
        super().__init__()
        self.queued = time.monotonic()

    def result(self, timeout: float | None = None) -> T:
        if not self.done() and threading.current_thread().name == MAILBOX_THREAD:
            raise RuntimeError("the callback of a send or receive may start others, but not wait")
        if not timings.current:
            return super().result(timeout)
        with timings.waiting(self.queued, self.done()):
            return super().result(timeout)


def new_future() -> "_Future[Any]":
    """Return a future that cannot be cancelled: other ranks count on what it stands for."""
    future: _Future[Any] = _Future()
    future.set_running_or_notify_cancel()
    return future


def _settle(future: "Future[T]", function: Callable[[], T]) -> None:
    try:
        result = function()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Worker:
    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[_Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._submitted = self._done = 0
        self._queued = 0.0
        self._stopped, self._lock = False, threading.Lock()

    @property
    def idle(self) -> bool:
        return self._submitted == self._done

    @property
    def queued(self) -> float | None:
        """When the call under way was submitted; None to a thread that makes its own call."""
        return self._queued if threading.current_thread() is self._thread else None

    def submit(self, function: Callable[[], T]) -> "Future[T]":
        """Queue a call. One made by a finished call's callback runs at once, so it may wait."""
        future = new_future()
        with self._lock:
            if not self._stopped and threading.current_thread() is not self._thread:
                if not self._submitted:
                    self._thread.start()
                self._submitted += 1
                self._calls.put((future, function))
                return future
        _settle(future, function)
        return future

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
    second: Future[T] = new_future()

    def both() -> T:
        result = first.result()
        then()
        return result

    first.add_done_callback(lambda _: _settle(second, both))
    return second
