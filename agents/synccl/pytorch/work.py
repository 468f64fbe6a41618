"""An operation under way."""

import threading
import time
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl import timings
from synccl.pytorch.observers import uncompiled
from synccl.worker import Worker


def _time_wait_after_backward(recording: timings.Timings, future: "Future[Any]") -> None:
    """DDP waits for its buckets in C++, in a callback that it queues after this one."""
    began: list[float] = []

    def end(_: object) -> None:
        if began:
            queued = getattr(future, "queued", began[0])
            recording.add(timings.Wait(queued, began[0], time.monotonic()))

    def begin() -> None:
        recording.synchronize()
        began.append(time.monotonic())
        if future.done():
            end(future)

    future.add_done_callback(end)
    torch.autograd.Variable._execution_engine.queue_callback(begin)


DONE: "Future[None]" = Future()
DONE.set_result(None)


class Work(dist.Work):
    def __init__(
        self, future: "Future[Any]", tensors: Sequence[torch.Tensor], worker: Worker | None = None
    ) -> None:
        """A collective gives its group's `worker`."""
        super().__init__()
        self.future = future
        self.worker = worker
        self._number = worker.submitted if worker else 0
        self._tensors = list(tensors)
        #: For each future that has been taken: set once its callbacks have run.
        self._called_back: list[threading.Event] = []

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a timeout the operation goes on, and may be waited for again."""
        seconds = timeout.total_seconds() if timeout else None
        try:
            self.future.result(seconds)
        except futures.TimeoutError:
            if not self.future.done():
                message = f"Operation timed out! It did not complete within {seconds:g} s"
                raise dist.DistBackendError(message) from None
            self.future.result()
        if self._called_back and not timings.in_own_thread():
            for event in self._called_back:
                event.wait()
        return True

    def synchronize(self) -> None:
        """A device has the result by the time that the operation completes."""
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self.future.done()

    def is_success(self) -> bool:
        return self.future.done() and not self.future.exception()

    def exception(self) -> BaseException | None:
        return self.future.exception() if self.future.done() else None

    @uncompiled
    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    @uncompiled
    def get_future(self) -> Any:
        def result(_: object) -> list[torch.Tensor]:
            """C++ sees only an error that a callback raises. `self.result` would record a wait."""
            if error := self.future.exception():
                raise error
            return self._tensors

        # With devices, PyTorch orders the callbacks' kernels before those of whoever waits.
        devices = {each.device for each in self._tensors if each.is_cuda}
        done = torch.futures.Future(devices=[] if self.future is DONE else list(devices))
        outcome = done.then(result)
        if timings.current and torch._C._current_graph_task_id() >= 0:
            _time_wait_after_backward(timings.current, self.future)
        called_back = threading.Event()

        def complete(_: object) -> None:
            try:
                done.set_result(None)
            finally:
                called_back.set()

        if self.worker and self.worker.submitted > self._number and not self.future.done():
            # In the worker, a callback's collective would come before those that have been started
            # meanwhile. On a rank where this one is done already, it comes after them.
            apart = threading.Thread(None, complete, "synccl-callbacks", [None], daemon=True)
            self.future.add_done_callback(lambda _: apart.start())
        else:
            self.future.add_done_callback(complete)
        self._called_back.append(called_back)
        return outcome

    def source_rank(self) -> int:
        return int(self.future.result())

    _source_rank = source_rank
