"""What goes over a data connection: a hello, then slices of messages, each behind a header.

A connection carries data one way. A slice names its own place, so it may take any of a channel's
connections, and the receiver need not know how the sender divides its traffic.
"""

from enum import IntEnum
from struct import Struct
from typing import NamedTuple

from synccl.arrays import even_parts
from synccl.reductions import OPS

VERSION = 5
TOKEN_BYTES = 16
#: The group's token, and the sender's rank.
HELLO = Struct(f"!{TOKEN_BYTES}sI")
_SIGNATURE = Struct("!QBB10sIQ")
#: A packed `Signature`, then the other fields of `Header`.
HEADER = Struct(f"!{_SIGNATURE.size}sIqQQI")
WIRE_OPS = ["", *OPS]
#: Enough slices to keep a pipeline full and to divide among connections.
_SLICES, MAX_SLICE_BYTES = 32, 2 << 20
#: On the fastest links: large enough to be worth its system calls, and it stays in the cache.
FAST_SLICE_BYTES = 256 << 10


class Kind(IntEnum):
    JOIN = 0
    ALL_REDUCE = 1
    ALL_TO_ALL = 2
    GATHER = 3
    BARRIER = 4
    REDUCE = 5
    BROADCAST = 6
    ALL_GATHER = 7
    REDUCE_SCATTER = 8
    SCATTER = 9
    SEND = 10


class Pattern(IntEnum):
    """Who sends to whom. Each has connections of its own, and is a phase of its own to ISN."""

    #: Sends run beside everything else, which is what phase 0 means.
    SEND = 0
    RING = 1
    ALL_TO_ALL = 2
    GATHER = 3
    SCATTER = 4
    ACROSS = 5
    #: Never announced.
    SMALL = 6


class Signature(NamedTuple):
    """What all ranks must agree on about one operation."""

    sequence: int
    kind: Kind
    op: str = ""
    dtype: str = ""
    root: int = 0
    elements: int = 0

    def pack(self) -> bytes:
        sequence, kind, op, dtype, root, elements = self
        return _SIGNATURE.pack(sequence, kind, WIRE_OPS.index(op), dtype.encode(), root, elements)

    @classmethod
    def unpack(cls, data: bytes) -> "Signature":
        sequence, kind, op, dtype, root, elements = _SIGNATURE.unpack(data)
        return cls(sequence, Kind(kind), WIRE_OPS[op], dtype.rstrip(b"\0").decode(), root, elements)

    def __str__(self) -> str:
        name = self.kind.name.lower() + f" ({self.op})" * bool(self.op)
        if not self.dtype:
            return name
        rooted = self.kind in (Kind.GATHER, Kind.SCATTER, Kind.REDUCE, Kind.BROADCAST)
        count = "" if self.kind == Kind.ALL_TO_ALL else f"{self.elements} × "
        return f"{name} of {count}{self.dtype}" + f" with root {self.root}" * rooted


class Header(NamedTuple):
    """It starts with the operation's number, so packed signatures sort in order of time."""

    signature: bytes
    step: int
    #: Names the message among those between two ranks in a step.
    tag: int
    #: In elements: the message's length, and where in it this slice lies.
    total: int
    start: int
    length: int


def slices(elements: int, itemsize: int, least_bytes: int) -> list[slice]:
    """Cut a message up. An empty one has one slice."""
    size = elements * itemsize
    count = max(min(_SLICES, size // least_bytes), -(-size // MAX_SLICE_BYTES), 1)
    return even_parts(elements, count)
