"""What goes over a data connection: a hello, then slices, each behind a header.

A connection carries data one way. A slice names its own place, so it may take any of a channel's
connections, and the receiver need not know how the sender divides its traffic.
"""

from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from synccl.rendezvous import TOKEN_BYTES

#: The group's token, and the sender's rank.
HELLO = Struct(f"!{TOKEN_BYTES}sI")
#: A `Signature`, then the slice's index and length.
HEADER = Struct("!QB7sIQQI")


class Kind(IntEnum):
    """An operation. Each has connections of its own, and is a phase of its own to ISN."""

    CLOSE = 0
    ALL_REDUCE = 1
    ALL_TO_ALL = 2
    GATHER = 3
    BARRIER = 4
    #: Not an operation: the sender has moved to another connection, and this one ends here.
    MOVED = 255


class Signature(NamedTuple):
    """What all ranks must agree on about one operation."""

    sequence: int
    kind: int
    dtype: bytes = bytes(7)
    root: int = 0
    elements: int = 0

    def __str__(self) -> str:
        name = Kind(self.kind).name.lower()
        if self.kind in (Kind.CLOSE, Kind.BARRIER):
            return name
        dtype = self.dtype.rstrip(b"\0").decode(errors="replace")
        root = f" to rank {self.root}" if self.kind == Kind.GATHER else ""
        return f"{name} of {self.elements} × {dtype}{root}"
