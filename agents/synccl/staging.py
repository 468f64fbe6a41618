"""Buffers on a device, which cross the network by way of host memory, a chunk at a time."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

from synccl.arrays import Array, DType


class Chunk(Protocol):
    """The same columns of each row of a buffer, on the host."""

    def array(self) -> Array:
        """Wait for the copy, and return the elements from the first row's to the last row's."""

    def store(self) -> None:
        """Begin to copy the array back."""


class DeviceBuffer(ABC):
    """Flat memory on a device. Whoever made it waits for the last copies, after the operation."""

    dtype: DType

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def on_device(self) -> Any:
        """Return the memory itself, once any thread may use it."""

    @abstractmethod
    def fetch(self, rows: int, columns: slice, read: bool) -> Chunk:
        """Begin to copy to the host. Without `read`, only find room there."""


Buffer = Array | DeviceBuffer


class _InPlace(NamedTuple):
    view: Array

    def array(self) -> Array:
        return self.view

    def store(self) -> None:
        return


def fetch(buffer: Buffer, rows: int = 1, columns: slice | None = None, read: bool = True) -> Chunk:
    width = len(buffer) // rows
    columns = columns or slice(0, width)
    if isinstance(buffer, DeviceBuffer):
        return buffer.fetch(rows, columns, read)
    return _InPlace(buffer[columns.start : (rows - 1) * width + columns.stop])


def copy(source: Buffer, out: Buffer) -> None:
    target = fetch(out, read=False)
    target.array()[:] = fetch(source).array()
    target.store()
