"""What hosts ask for and what they are told, as plain values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from operator import attrgetter, length_hint
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.defaults import MAX_STRIPES
from isn_controller.errors import InputError, check_name, check_range
from isn_controller.topology.headers import FIRST_STEERED_PORT, Header

MAX_PHASE = 15
MAX_TAKEN_PORTS = 64
WEIGHT_RANGE = (1e-6, 1e6)
MAX_SIZE_BYTES = 1e18
#: One 66-byte ACK for two 1514-byte frames.
TCP_ACK_RATIO = 66 / (2 * 1514)
MAX_RATE_BPS = 1e15
#: A job's standing intents are held under its name behind this, which no agent's name can have.
STANDING = "\0"
#: No job has this name.
ALL_JOBS = ""
#: The `nic_share` that an agent gives a queue pair which is not sending.
IDLE_SHARE = 0.001
OBSERVING = "the controller only observes"
WHY_DISABLED = "ISN is disabled for this job"

#: Arrays of one length, by name.
Columns = dict[str, NDArray[Any]]
#: By field of `Intent`. A header is a row of five numbers.
INTENT_TYPES: dict[str, Any] = {
    **dict.fromkeys(("id", "job", "collective", "stripe_ports", "taken_ports"), object),
    **dict.fromkeys(("size_bytes", "weight", "demand_bps", "ack_ratio", "nic_share"), np.float64),
    **dict.fromkeys(("can_pin", "can_pace", "immovable", "can_reconnect", "discovered"), np.bool_),
    **dict.fromkeys(("qp_number", "peer_qp_number", "turn"), np.int32),
    "why_no_offer": object,
    "phase": np.int8,
    "header": np.int32,
}
#: By field of `Intent`: its name in messages, and its least and greatest value.
INTENT_RANGES = {
    "nic_share": ("nic_share", 1e-6, 1),
    "phase": ("phase", 0, MAX_PHASE),
    "size_bytes": ("size", 0, MAX_SIZE_BYTES),
    "weight": ("weight", *WEIGHT_RANGE),
    "demand_bps": ("demand", 0, MAX_RATE_BPS),
    "ack_ratio": ("ack_ratio", 0, 1),
}
#: The columns of a header.
SRC, DST, PROTOCOL, SRC_PORT, DST_PORT = range(5)
#: The same, for the packets that go the other way.
REVERSED = [DST, SRC, PROTOCOL, DST_PORT, SRC_PORT]


# Never changed once it is held, but a frozen one takes three times as long to make.
@dataclass(slots=True, unsafe_hash=True)
class Intent:
    """A checked request for one flow. Sizes and demands of 0 are unknown and unlimited."""

    id: str
    job: str
    collective: str
    header: Header
    phase: int = 0
    size_bytes: float = 0.0
    weight: float = 1.0
    demand_bps: float = 0.0
    ack_ratio: float = 0.0
    can_pin: bool = True
    can_pace: bool = True
    immovable: bool = False
    stripe_ports: tuple[int, ...] = ()
    can_reconnect: bool = False
    taken_ports: frozenset[int] = frozenset()
    nic_share: float = 1.0
    discovered: bool = False
    #: As in the API's `QueuePair`. Any other flow has number 0.
    qp_number: int = 0
    peer_qp_number: int = 0
    turn: int = 0
    why_no_offer: str = ""

    def __post_init__(self) -> None:
        check_name("id", self.id)
        check_name("job", self.job)
        check_name("collective", self.collective)
        if self.header.src == self.header.dst:
            raise InputError("src and dst are the same NIC")
        check_range("src_port", self.header.src_port, 0, 65535)
        check_range("dst_port", self.header.dst_port, 0, 65535)
        if len(self.stripe_ports) >= MAX_STRIPES:
            raise InputError(
                f"{len(self.stripe_ports)} stripe_ports; the limit is {MAX_STRIPES - 1}"
            )
        if self.stripe_ports and not self.header.src_port:
            raise InputError("stripe_ports needs a src_port")
        for port in self.stripe_ports:
            check_range("stripe port", port, 1, 65535)
        if self.can_reconnect and not self.header.dst_port:
            raise InputError("can_reconnect needs a dst_port")
        if len(self.taken_ports) > MAX_TAKEN_PORTS:
            raise InputError(f"{len(self.taken_ports)} taken_ports; the limit is {MAX_TAKEN_PORTS}")
        for field, (name, low, high) in INTENT_RANGES.items():
            if not low <= (value := getattr(self, field)) <= high:
                check_range(name, value, low, high)


class Activity(NamedTuple):
    idle: bool = False
    app_limited_bps: float = 0.0


def objects(values: Iterable[Any]) -> NDArray[np.object_]:
    return np.fromiter(values, object, length_hint(values) or -1)


def columns_of(intents: Sequence[Intent]) -> Columns:
    columns = {
        field: np.fromiter(map(attrgetter(field), intents), kind, len(intents))
        for field, kind in INTENT_TYPES.items()
        if field != "header"
    }
    headers = chain.from_iterable(intent.header for intent in intents)
    columns["header"] = np.fromiter(headers, np.int32, 5 * len(intents)).reshape(-1, 5)
    return columns


def select(columns: Columns, rows: Any) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def joined(parts: Sequence[Columns]) -> Columns:
    """This empties the parts, so that no more than one column is held twice."""
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}


class State(IntEnum):
    PLANNED = 1
    CONFIRMED = 2
    FALLEN_BACK = 3


class Mechanism(IntEnum):
    ECMP = 1
    PIN = 2
    STEER = 3


def flow_label(port: int) -> int:
    """Return a label that RoCEv2 turns into this source port. Label 0 means none."""
    if port < FIRST_STEERED_PORT:
        return 0
    return port - FIRST_STEERED_PORT or 1 << 14 | 1


class Stripe(NamedTuple):
    """One connection's part of a flow. The path is in links, and empty when ECMP chooses."""

    path: tuple[int, ...]
    src_port: int
    share: float
    rate_bps: float
    #: If the controller chose the port.
    flow_label: int = 0


class Assignment(NamedTuple):
    generation: int
    mechanism: Mechanism
    state: State
    reason: str
    stripes: tuple[Stripe, ...]
    paced: bool
