"""The future of a collective that C runs, which is done as soon as C says so.

The worker thread follows such a collective too, to time it out and to keep the books. It needs
the GIL for that, so it may lag, and nobody waits for it unless the collective has failed.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from synccl.net.native import NativeRun
from synccl.net.wire import Signature
from synccl.worker import Outcome, Worker


class Ahead(Outcome[None]):
    def __init__(self, signature: Signature, run: NativeRun, worker: Worker) -> None:
        super().__init__()
        self.signature = signature
        self.run = run
        self._worker = worker

    def done(self) -> bool:
        return self.run.succeeded or super().done()

    def result(self, timeout: float | None = None) -> None:
        left = self._wait(timeout)
        return None if self.run.succeeded else super().result(left)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        left = self._wait(timeout)
        return None if self.run.succeeded else super().exception(left)

    def add_done_callback(self, fn: Callable[["Future[None]"], object]) -> None:
        """A callback may start a collective, which must come at the same place on every rank."""
        if self.run.succeeded:
            fn(self)
        else:
            self._worker.hold()
            super().add_done_callback(fn)

    def _wait(self, timeout: float | None) -> float | None:
        """Wait for C, and return what is left of the timeout."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.run.wait(deadline)
        return None if timeout is None else max(deadline - time.monotonic(), 0)
