"""What a vendor implements. It says nothing of hardware, nor of how islands are joined."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from synccl.arrays import Array, DType

#: One-dimensional memory of the library's, with `len`, slices that are views, and assignment of
#: one slice to another. NumPy arrays, PyTorch tensors and CuPy arrays are such.
Buffer = Any

#: Other types and ops never reach a library.
TYPES = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64")
OPS = ("sum", "product", "min", "max")
MAX_SHARED_BYTES = 4096


@dataclass(frozen=True)
class Members:
    """The ranks of one island, as one of them sees it."""

    library: str
    rank: int
    size: int
    #: This rank's, at which the others can reach it.
    address: str
    timeout: float
    #: Takes this rank's bytes and returns every member's. Only for use in the constructor.
    share: Callable[[bytes], list[bytes]]


class Island(ABC):
    """A library's collectives among the ranks that it can reach.

    All members make the same collective calls in the same order, from a thread that is not the main
    one, and a call returns when its result is ready. The defaults suit host memory.
    """

    def __init__(self, members: Members) -> None:
        self.members = members

    def empty(self, count: int, dtype: DType) -> Buffer:
        return np.empty(count, dtype)

    def from_host(self, array: Array) -> Buffer:
        """Return a buffer with these elements. It may be the same memory."""
        return array

    def to_host(self, buffer: Buffer) -> Array:
        """Return a writable array with these elements. It may be the same memory."""
        return np.asarray(buffer)

    def owns(self, tensor: object) -> bool:
        """Tell whether a flat PyTorch tensor on a device can serve as a buffer as it is."""
        return False

    def own_stream(self) -> AbstractContextManager[object]:
        """Surrounds SynCCL's calls and copies. When it ends, the device must have done them."""
        return nullcontext()

    @abstractmethod
    def reduce_scatter(self, out: Buffer, buffer: Buffer, op: str) -> None:
        """Combine all members' buffers, and give member `i` the `i`th of its equal parts."""

    @abstractmethod
    def all_gather(self, out: Buffer, buffer: Buffer) -> None:
        """Lay all members' buffers end to end."""

    @abstractmethod
    def broadcast(self, buffer: Buffer, root: int) -> None:
        """Copy one member's buffer into all others'."""

    def close(self) -> None:  # noqa: B027
        """Free the library's resources, without waiting for others. A call may be under way."""

    def abort(self) -> None:
        """As `close`, after a failure: some member may never answer again."""
        self.close()


class Alone(Island):
    """An island of one rank, which needs no library."""

    def reduce_scatter(self, out: Buffer, buffer: Buffer, op: str) -> None:
        out[:] = buffer

    def all_gather(self, out: Buffer, buffer: Buffer) -> None:
        out[:] = buffer

    def broadcast(self, buffer: Buffer, root: int) -> None:
        return
