"""What hosts ask for and what they are told, as plain values."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from isn_controller.defaults import MAX_STRIPES
from isn_controller.errors import InputError, plain

MAX_NAME = 256
MAX_PHASE = 15
MAX_TAKEN_PORTS = 64
#: The controller chooses source ports from here up, which is the range that RoCEv2 can produce.
FIRST_STEERED_PORT = 0xC000
WEIGHT_RANGE = (1e-6, 1e6)
MAX_SIZE_BYTES = 1e18
#: One 66-byte ACK for two 1514-byte frames.
TCP_ACK_RATIO = 66 / (2 * 1514)


class Protocol(IntEnum):
    TCP = 6
    UDP = 17


class Header(NamedTuple):
    """What switches can tell a flow by. The ends are NIC indices; port 0 stands for any."""

    src: int
    dst: int
    protocol: Protocol = Protocol.TCP
    src_port: int = 0
    dst_port: int = 0

    def reversed(self) -> "Header":
        return Header(self.dst, self.src, self.protocol, self.dst_port, self.src_port)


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
        check_range("nic_share", self.nic_share, 1e-6, 1)
        check_range("phase", self.phase, 0, MAX_PHASE)
        check_range("size", self.size_bytes, 0, MAX_SIZE_BYTES)
        check_range("weight", self.weight, *WEIGHT_RANGE)
        check_range("demand", self.demand_bps, 0, 1e15)
        check_range("ack_ratio", self.ack_ratio, 0, 1)


@dataclass(frozen=True, slots=True)
class Activity:
    idle: bool = False
    app_limited_bps: float = 0.0

    def __post_init__(self) -> None:
        check_range("app_limited_bps", self.app_limited_bps, 0, 1e15)


def check_name(field: str, value: str) -> None:
    if 0 < len(value) <= MAX_NAME and value.isprintable():
        return
    if not value:
        raise InputError(f"{field} is empty")
    if len(value) > MAX_NAME:
        raise InputError(f"{field} has {len(value)} characters; the limit is {MAX_NAME}")
    if plain(value) != value:
        raise InputError(f"{field} {value!r} holds a control character")


def check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        if math.isnan(value):
            raise InputError(f"{field} is NaN; it must be a number")
        cause = "is negative" if value < 0 else "is out of range"
        raise InputError(f"{field} {value:g} {cause}; it must be from {low:g} to {high:g}")


class State(Enum):
    PLANNED = "planned"
    CONFIRMED = "confirmed"
    FALLEN_BACK = "fallen_back"


class Mechanism(Enum):
    ECMP = "ecmp"
    PIN = "pin"
    STEER = "steer"


class Outcome(NamedTuple):
    """How far a connection is from its path. A steered one is on it once it sends from `port`."""

    confirmed: bool
    refusal: str = ""
    port: int = 0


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


class Assignment(NamedTuple):
    generation: int
    mechanism: Mechanism
    state: State
    reason: str
    stripes: tuple[Stripe, ...]
    paced: bool
