"""Copies between a device and the host: through pinned memory, and on a stream of their own.

On the default stream a copy would wait for the whole backward pass that is queued before it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from synccl.arrays import Array
from synccl.staging import Chunk, DeviceBuffer
from synccl.tensors import host_type, on_stream, pinned_like, to_array, torch_type


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device, priority=-1)

    def callers_work(self) -> Any:
        """Return an event for all that this thread has queued on the device so far."""
        return torch.accelerator.current_stream(self._device).record_event()

    @contextmanager
    def after(self, event: Any) -> Iterator[None]:
        """Put the work inside on this stream, behind an event."""
        with on_stream(self._stream):
            self._stream.wait_event(event)
            yield

    def pinned(self, like: torch.Tensor) -> torch.Tensor:
        return pinned_like(like)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Any:
        """Begin a copy, and return an event for its end."""
        target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def synchronize(self) -> None:
        self._stream.synchronize()


class CopyStreams:
    """One for each device that a group meets."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, CopyStream] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> CopyStream | None:
        """None for tensors on the host."""
        if all(tensor.is_cpu for tensor in tensors):
            return None
        device = tensors[0].device
        if any(tensor.device != device for tensor in tensors):
            raise ValueError("the tensors of one operation must be on the same device")
        if device not in self._by_device:
            self._by_device[device] = CopyStream(device)
        return self._by_device[device]


class _PinnedChunk:
    def __init__(self, stream: CopyStream, on_device: torch.Tensor, read: bool) -> None:
        self._stream = stream
        self._on_device = on_device
        self._on_host = stream.pinned(on_device)
        self._fetched = stream.copy(self._on_host, on_device) if read else None

    def array(self) -> Array:
        if self._fetched is not None:
            self._fetched.synchronize()
        return to_array(self._on_host)

    def store(self) -> None:
        self._stream.copy(self._on_device, self._on_host)


class DeviceTensor(DeviceBuffer):
    """Use it inside its stream's `after`."""

    def __init__(self, flat: torch.Tensor, stream: CopyStream) -> None:
        self.dtype = host_type(flat.dtype)
        self._flat = flat
        self._stream = stream

    def __len__(self) -> int:
        return len(self._flat)

    def on_device(self) -> torch.Tensor:
        self._stream.synchronize()
        return self._flat.view(torch_type(self.dtype))  # a type that NumPy lacks is only moved

    def fetch(self, rows: int, columns: slice, read: bool) -> Chunk:
        table = self._flat.view(rows, len(self) // rows)
        return _PinnedChunk(self._stream, table[:, columns], read)
