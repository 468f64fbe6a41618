"""An operation under way, and its tensors as the flat buffers that SynCCL works on."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl import timings
from synccl.islands.interface import Buffer, Island
from synccl.tensors import numpy_type, to_array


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


class Work(dist.Work):
    def __init__(self, future: "Future[Any]", tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._future, self._tensors = future, list(tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._future.result(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self._future.done() and not self._future.exception()

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        def result(_: object) -> list[torch.Tensor]:
            """C++ sees only an error that a callback raises. `self.result` would record a wait."""
            if error := self._future.exception():
                raise error
            return self._tensors

        done = torch.futures.Future()
        outcome = done.then(result)
        if timings.current and torch._C._current_graph_task_id() >= 0:
            _time_wait_after_backward(timings.current, self._future)
        self._future.add_done_callback(lambda _: done.set_result(None))
        return outcome

    def source_rank(self) -> int:
        return int(self._future.result())

    _source_rank = source_rank


class Staging:
    """Make it in the caller's thread, so that it knows which of a device's work to wait for."""

    def __init__(self, tensors: Sequence[torch.Tensor], island: Island | None = None) -> None:
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise TypeError("SynCCL takes dense tensors, not sparse ones")
        if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
            raise TypeError("the tensors of one operation must have the same type")
        self._devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
        self._ready = [torch.accelerator.current_stream(d).record_event() for d in self._devices]
        self._stays = bool(
            self._devices
            and island
            and numpy_type(tensors[0].dtype)
            and all(map(island.owns, tensors))
        )
        self._copies: list[tuple[Sequence[torch.Tensor], torch.Tensor]] = []

    def read(self, *tensors: torch.Tensor) -> Buffer:
        """Return the tensors' elements, end to end."""
        return self._buffer(self._flat(tensors))

    def write(self, *tensors: torch.Tensor) -> Buffer:
        """As `read`, and by `finish` the tensors have what was written there."""
        flat = self._flat(tensors)
        if len(tensors) > 1 or flat.data_ptr() != tensors[0].data_ptr():
            self._copies.append((tensors, flat))
        return self._buffer(flat)

    def finish(self) -> None:
        for tensors, flat in self._copies:
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(part.view(tensor.shape))
        for device in self._devices:
            torch.accelerator.current_stream(device).synchronize()

    def _flat(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        while self._ready:
            self._ready.pop().synchronize()
        parts = [tensor.detach().resolve_conj().contiguous().view(-1) for tensor in tensors]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        return flat if self._stays else flat.cpu()

    def _buffer(self, flat: torch.Tensor) -> Buffer:
        # One element counts as contiguous whatever its stride, and then has no view as bytes.
        flat = flat.as_strided(flat.shape, (1,)) if len(flat) < 2 else flat
        return flat if self._stays else to_array(flat)
