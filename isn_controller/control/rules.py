"""Switch rules and groups as plain values.

A rule's cookie and a group's id are digests of what they do, under a mark that says they are ours.
So a switch's tables are compared with the desired ones as numbers.
"""

from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from types import MappingProxyType
from typing import NamedTuple

from isn_agent import lldp

OWNER_COOKIE = 0x1534 << 48
OWNER_COOKIE_MASK = 0xFFFF << 48
OWNER_GROUP = 0xA << 28
OWNER_GROUP_MASK = 0xF << 28

IPV4, ARP, BEACON = 0x0800, 0x0806, 0x88B5
ROUTE_PRIORITY, ACK_PRIORITY, PIN_PRIORITY, PROBE_PRIORITY = 100, 200, 300, 400
#: The ports that stand for the controller, and for the one that a packet came in by.
CONTROLLER, IN_PORT = 0xFFFFFFFD, 0xFFFFFFF8
#: Those above are not physical.
MAX_PORT = 0xFFFFFF00
#: In place of a cookie: the rule is ours, and does not do what its cookie says.
UNKNOWN_COOKIE = 0


def probe_mark(tier: int) -> int:
    """Return the Ethernet destination of the probes and beacons that a switch of this tier catches.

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
    in_port: int = 0

    @property
    def is_pin(self) -> bool:
        return ACK_PRIORITY <= self.priority < PROBE_PRIORITY


LLDP_MATCH = Match(
    0, PROBE_PRIORITY, lldp.ETHER_TYPE, eth_dst=int.from_bytes(lldp.NEAREST_BRIDGE, "big")
)


# Actions are tuples, for speed. `kind` keeps those of different classes unequal.


class Output(NamedTuple):
    port: int
    kind: str = "output"


class Lookup(NamedTuple):
    """Go on to another table."""

    table: int
    kind: str = "lookup"


class Hash(NamedTuple):
    """Open vSwitch's `bundle` action: one of the live ports, by a hash of the 5-tuple."""

    ports: tuple[int, ...]
    basis: int
    kind: str = "hash"


class Select(NamedTuple):
    """A select group whose buckets watch their ports."""

    ports: tuple[int, ...]
    kind: str = "select"


class Failover(NamedTuple):
    """A fast-failover group: `port` while it is up, then `backup` while any of `ecmp` is."""

    port: int
    ecmp: Select
    backup: Select | Lookup
    kind: str = "failover"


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
    """Changes to one switch, to be applied in the order of these fields.

    Pins go first to make room, and old routes last, so that no packet finds none.
    """

    add_groups: list[Group]
    mend_groups: list[Group]
    delete_pins: list[Match]
    add_rules: list[tuple[Match, Action]]
    delete_routes: list[Match]
    delete_groups: list[int]


class Refusals(NamedTuple):
    """The additions of a batch that the switch refused, and why."""

    groups: dict[Group, str]
    rules: dict[Match, str]


class Tables(NamedTuple):
    """What a switch holds of ours."""

    #: Each rule's cookie.
    rules: dict[Match, int]
    #: By id: whether the group does what its id says.
    groups: dict[int, bool]


class Ports(NamedTuple):
    #: By number.
    names: dict[int, str]
    down: set[int]
    speeds_bps: Mapping[int, float] = MappingProxyType({})


class SwitchView(NamedTuple):
    """What a switch says about itself on connecting."""

    ports: Ports
    open_vswitch: bool
    tables: Tables
