"""The calls that NCCL logs under `NCCL_DEBUG_SUBSYS=COLL`, one line each, as they are queued."""

import math
import re
from array import array
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

MAX_CALLS = 5_000_000
_LINE = re.compile(
    r"(\w{1,40}): opCount \w+ sendbuff \S+ recvbuff \S+ (?:acc \S+ )?"
    r"count (\d{1,18}) datatype (\d{1,9}) op \S+ root (-?\d{1,9}) comm (0x[0-9a-f]+) "
)
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T_](\d\d:\d\d:\d\d)(?:[.,](\d{1,9}))?")
#: By ncclDataType_t: integers of 8, 32 and 64 bits, floats of 16, 32 and 64, bfloat16, two of 8.
_ELEMENT_BYTES = dict(enumerate((1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)))
#: The fields of a call's line, and its time.
TimedCall = tuple[tuple[str, ...], float]


class Comm(NamedTuple):
    """A communicator, as one process has it."""

    pointer: str
    rank: int
    size: int
    #: What all of a communicator's ranks have in common, as far as the log tells.
    identity: str
    #: The identity is a `commId`, which no other communicator has.
    has_id: bool
    gpu: str
    bus: str


class Call(NamedTuple):
    #: In lower case.
    name: str
    #: The bytes of its count; None for a type that is not known.
    size: int | None
    #: The root, or the other rank of a send or a receive.
    peer: int
    comm: Comm | None


class Calls:
    """One process's, in order. A time is NaN where the line has none."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.times = array("d")
        #: By pointer, which a later communicator may use again.
        self.comms: dict[str, Comm] = {}
        self._alike: dict[Call, Call] = {}

    def __len__(self) -> int:
        return len(self.calls)

    def add(self, fields: tuple[str, ...], at: float) -> None:
        name, count, datatype, root, pointer = fields
        size = (each := _ELEMENT_BYTES.get(int(datatype))) and each * int(count)
        call = Call(name.lower(), size, int(root), self.comms.get(pointer))
        self.calls.append(self._alike.setdefault(call, call))
        self.times.append(at)


def call_fields(text: str) -> tuple[str, ...] | None:
    """Return what `Calls.add` takes. Lines that are alike share one tuple."""
    return _shared(match.groups()) if (match := _LINE.match(text)) else None


@lru_cache(1 << 16)
def _shared(fields: tuple[str, ...]) -> tuple[str, ...]:
    return fields


def time_in(prefix: str) -> float:
    """Return the seconds in NCCL's own timestamp or a launcher's, from any fixed moment."""
    with suppress(ValueError):
        if found := _TIME.findall(prefix):
            day, clock, fraction = max(found, key=lambda each: len(each[2]))
            since = datetime.fromisoformat(f"{day} {clock}") - datetime(2000, 1, 1)
            return since.total_seconds() + float(f"0.{fraction}")
    return math.nan
