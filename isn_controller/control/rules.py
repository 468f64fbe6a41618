"""Switch rules and groups as plain values.

A rule's cookie and a group's id are digests of what they do, under a mark that says they are ours.
So a switch's tables can be compared with the desired ones without reading any action back.
"""

from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

OWNER_COOKIE = 0x1534 << 48
OWNER_COOKIE_MASK = 0xFFFF << 48
OWNER_GROUP = 0xA << 28
OWNER_GROUP_MASK = 0xF << 28

IPV4, ARP = 0x0800, 0x0806
ROUTE_PRIORITY, ACK_PRIORITY, PIN_PRIORITY, PROBE_PRIORITY = 100, 200, 300, 400
#: The port that stands for the controller.
CONTROLLER = 0xFFFFFFFD


def probe_mark(tier: int) -> int:
    """Return the Ethernet destination of the probes that a switch of this tier catches.

    Neighbours are a tier apart, so a switch hashes the probes that are meant for the next one.
    """
    return 0x0215_3400_0000 | tier % 2


class Match(NamedTuple):
    """A rule's place and fields; 0 stands for any. For ARP, `dst` is the target address."""

    table: int
    priority: int
    eth_type: int = 0
    dst: int = 0
    dst_bits: int = 0
    src: int = 0
    protocol: int = 0
    src_port: int = 0
    dst_port: int = 0
    eth_dst: int = 0

    @property
    def is_pin(self) -> bool:
        return ACK_PRIORITY <= self.priority < PROBE_PRIORITY


@dataclass(frozen=True, slots=True)
class Output:
    port: int


@dataclass(frozen=True, slots=True)
class Lookup:
    """Go on to another table."""

    table: int


@dataclass(frozen=True, slots=True)
class Hash:
    """Open vSwitch's `bundle` action: one of the live ports, by a hash of the 5-tuple."""

    ports: tuple[int, ...]
    basis: int


@dataclass(frozen=True, slots=True)
class Select:
    """A select group whose buckets watch their ports."""

    ports: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Failover:
    """A fast-failover group: `port` while it is up, then `backup` while any of `ecmp` is."""

    port: int
    ecmp: Select
    backup: Select | Lookup


Group = Select | Failover
Action = Output | Lookup | Hash | Group


@lru_cache(maxsize=1 << 16)
def cookie(action: Action) -> int:
    digest = blake2b(repr(action).encode(), digest_size=6).digest()
    return OWNER_COOKIE | int.from_bytes(digest, "big")


def group_id(group: Group) -> int:
    return OWNER_GROUP | cookie(group) & ~OWNER_GROUP_MASK & 0xFFFFFFFF


def groups_of(action: Action) -> tuple[Group, ...]:
    """Return the groups that an action needs, each after those that it refers to."""
    if isinstance(action, Failover):
        return action.ecmp, action
    return (action,) if isinstance(action, Select) else ()


class Batch(NamedTuple):
    """Changes to one switch, to be applied in the order of these fields."""

    add_groups: list[Group]
    delete_rules: list[Match]
    add_rules: list[tuple[Match, Action]]
    delete_groups: list[int]


class Refusals(NamedTuple):
    """The additions of a batch that the switch refused, and why."""

    groups: dict[Group, str]
    rules: dict[Match, str]


class SwitchView(NamedTuple):
    """What a switch says about itself on connecting."""

    #: Port names by number.
    ports: dict[int, str]
    open_vswitch: bool
    #: Our rules' cookies, and our groups.
    rules: dict[Match, int]
    groups: set[int]
