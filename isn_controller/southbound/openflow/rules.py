"""Switch rules and groups as plain values.

A rule's cookie is a digest of what it does, under a mark that says it is ours. So a switch's rules
are compared with the desired ones as numbers.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_common import lldp

OWNER_COOKIE = 0x1534 << 48
OWNER_COOKIE_MASK = 0xFFFF << 48
OWNER_GROUP = 0xA << 28
OWNER_GROUP_MASK = 0xF << 28

IPV4, ARP, BEACON = 0x0800, 0x0806, 0x88B5
#: Rules of the lowest priority that is not a table miss lead from table 0 to the routes.
ENTRY_PRIORITY, ROUTE_TABLE = 1, 1
ROUTE_PRIORITY, ACK_PRIORITY, PIN_PRIORITY, PROBE_PRIORITY = 100, 200, 300, 400
#: The ports that stand for the controller, and for the one that a packet came in by.
CONTROLLER, IN_PORT = 0xFFFFFFFD, 0xFFFFFFF8
#: Stands for `NORMAL`, a flood, a group, another table, and whatever else may pick any port.
ANY_PORT = 0xFFFFFFFC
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
    """A rule's place and fields; 0 stands for any. ARP's addresses are sender and target."""

    table: int
    priority: int
    eth_type: int = 0
    dst: int = 0
    dst_bits: int = 0
    src: int = 0
    src_bits: int = 0
    protocol: int = 0
    src_port: int = 0
    dst_port: int = 0
    eth_dst: int = 0
    in_port: int = 0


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


class ToGroup(NamedTuple):
    id: int
    kind: str = "group"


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
#: What a rule in a switch does. There, a group goes by its id.
RuleAction = Output | Lookup | Hash | ToGroup
Action = RuleAction | Group


class GroupEntry(NamedTuple):
    """A group as a switch holds it."""

    group: Group
    #: Of a fast-failover group: the id of its select group.
    ecmp_id: int = 0


@lru_cache(maxsize=1 << 16)
def cookie(action: Action) -> int:
    digest = blake2b(repr(action).encode(), digest_size=6).digest()
    return OWNER_COOKIE | int.from_bytes(digest, "big")


#: A pin's match. There are too many pins for a `Match` each, so each is the bytes of one of these.
PIN_KEY = np.dtype(
    [
        ("priority", ">u2"),
        ("src", ">u4"),
        ("dst", ">u4"),
        ("protocol", "u1"),
        ("src_port", ">u2"),
        ("dst_port", ">u2"),
        ("in_port", ">u4"),
    ]
)
#: In place of a group's id: the pin does something that ISN did not write.
UNKNOWN_GROUP = 0


def pin_fields(keys: Iterable[bytes]) -> NDArray[np.void]:
    return np.frombuffer(b"".join(keys), PIN_KEY)


def pin_match(key: bytes) -> Match:
    priority, src, dst, *transport, in_port = pin_fields([key]).item()
    return Match(0, priority, IPV4, dst, 32, src, 32, *transport)._replace(in_port=in_port)


class Batch(NamedTuple):
    """Changes to one switch, to be applied in the order of these fields.

    Pins go first to make room, and old routes last, so that no packet finds none.
    """

    add_groups: list[tuple[int, GroupEntry]]
    mend_groups: list[tuple[int, GroupEntry]]
    delete_pins: list[bytes]
    add_rules: list[tuple[Match, RuleAction]]
    #: With each, the id of its group.
    add_pins: dict[bytes, int]
    delete_rules: list[Match]
    delete_groups: list[int]


class Refusals(NamedTuple):
    """The additions of a batch that the switch refused, and why."""

    groups: dict[int, str]
    rules: dict[Match, str]
    pins: dict[bytes, str]


class ForeignRule(NamedTuple):
    """A rule that is not ours. 0 stands for any, as in `Match`."""

    table: int
    priority: int
    #: Where it may send a packet. Empty if it drops.
    outputs: frozenset[int]
    eth_type: int = 0
    in_port: int = 0
    src: int = 0
    src_mask: int = 0
    dst: int = 0
    dst_mask: int = 0
    protocol: int = 0
    src_port: int = 0
    dst_port: int = 0
    #: It matches on something besides its Ethernet type, which may not be among the above.
    narrow: bool = False


class Tables(NamedTuple):
    """What a switch holds."""

    #: Each of our pins' group, and each of our other rules' cookie.
    pins: dict[bytes, int]
    rules: dict[Match, int]
    #: Ours, by id. None is one that somebody has edited.
    groups: dict[int, GroupEntry | None]
    foreign_rules: tuple[ForeignRule, ...] = ()
    #: Ids in our range that others have taken.
    foreign_groups: frozenset[int] = frozenset()
    #: How many bytes each pin has matched.
    pin_bytes: Mapping[bytes, int] = MappingProxyType({})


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
