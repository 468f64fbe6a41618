"""A switch's lists of rules, groups and counters, from OpenFlow 1.3 bytes.

os-ken's parser is too slow for whole tables. What each rule and group does is decoded as well, so
one that somebody has edited is not taken at its cookie's word. Bad bytes raise `MALFORMED`.
"""

import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import itemgetter
from struct import Struct, unpack_from
from typing import NamedTuple

from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_controller.southbound.openflow.rules import (
    ACK_PRIORITY,
    ANY_PORT,
    CONTROLLER,
    IN_PORT,
    IPV4,
    MAX_PORT,
    OWNER_COOKIE,
    OWNER_COOKIE_MASK,
    OWNER_GROUP,
    OWNER_GROUP_MASK,
    PIN_PRIORITY,
    UNKNOWN_COOKIE,
    UNKNOWN_GROUP,
    Failover,
    ForeignRule,
    GroupEntry,
    Hash,
    Lookup,
    Match,
    Output,
    RuleAction,
    Select,
    Tables,
    ToGroup,
    cookie,
)
from isn_controller.southbound.openflow.wire import (
    NICIRA,
    NX_BUNDLE,
    NX_RESUBMIT_TABLE,
    OXM_HAS_MASK,
)

LISTS = (ofp.OFPMP_FLOW, ofp.OFPMP_GROUP_DESC, ofp.OFPMP_PORT_STATS, ofp.OFPMP_TABLE)
MALFORMED = (ValueError, struct.error)
MAX_ENTRIES = 1 << 22

_RULE, _PORT = Struct("!2xB9xH10xQ8xQ2xH"), Struct("!I4x16xQQ72x")
_TABLE = Struct("!4xI16x")
#: A switch gives this for a counter that it does not keep.
_NOT_KEPT = (1 << 64) - 1
_ALL_BITS = 0xFFFFFFFF
#: By the class and field of an OXM header.
_FIELDS = {
    oxm >> 9: name
    for name, oxms in {
        "in_port": [ofp.OXM_OF_IN_PORT],
        "eth_dst": [ofp.OXM_OF_ETH_DST],
        "eth_type": [ofp.OXM_OF_ETH_TYPE],
        "protocol": [ofp.OXM_OF_IP_PROTO],
        "src": [ofp.OXM_OF_IPV4_SRC, ofp.OXM_OF_ARP_SPA],
        "dst": [ofp.OXM_OF_IPV4_DST, ofp.OXM_OF_ARP_TPA],
        "src_port": [ofp.OXM_OF_TCP_SRC, ofp.OXM_OF_UDP_SRC],
        "dst_port": [ofp.OXM_OF_TCP_DST, ofp.OXM_OF_UDP_DST],
    }.items()
    for oxm in oxms
}
_PLACE = {name: place for place, name in enumerate(Match._fields)}

_PIN_PRIORITIES = {first + more for first in (ACK_PRIORITY, PIN_PRIORITY) for more in range(4)}
#: As in `PIN_KEY`, after the priority.
_PIN_FIELDS = {"src": "I", "dst": "I", "protocol": "B", "src_port": "H", "dst_port": "H"}
_PIN_FIELDS["in_port"] = "I"
_PIN_KEY = Struct("!H" + "".join(_PIN_FIELDS.values()))
_PIN_NEEDS = {"eth_type", "src", "dst", "protocol"}


class _Layout(NamedTuple):
    """It unpacks a header and a value for each field."""

    struct: Struct
    headers: tuple[int, ...]
    eth_type: int
    pick: Callable[[tuple[int, ...]], tuple[int, ...]]


#: By length.
_PIN_LAYOUTS: dict[int, deque[_Layout]] = {}

#: The port and the group that it watches, and its action, unless ISN never writes such a one.
_Bucket = tuple[int, int, RuleAction | None]


class Readback:
    """Gathers the pages of one answer."""

    def __init__(self) -> None:
        #: By port: the bytes sent and received.
        self.counters: dict[int, tuple[int, int]] = {}
        #: In all tables, if the switch has said.
        self.rule_count: int | None = None
        self._rules: dict[Match, int] = {}
        self._pins: dict[bytes, int] = {}
        self._pin_bytes: dict[bytes, int] = {}
        self._foreign_rules: list[ForeignRule] = []
        self._groups: dict[int, tuple[int, list[_Bucket]]] = {}
        self._used_groups: set[int] = set()

    def add(self, kind: int, page: bytes) -> None:
        if kind == ofp.OFPMP_PORT_STATS:
            for port, received, sent in _PORT.iter_unpack(page):
                if _NOT_KEPT not in (sent, received):
                    self.counters[port] = sent, received
        elif kind == ofp.OFPMP_TABLE:
            self.rule_count = (self.rule_count or 0) + sum(n for (n,) in _TABLE.iter_unpack(page))
        elif kind == ofp.OFPMP_FLOW:
            for entry in _entries(page, 0):
                self._add_rule(entry)
        else:
            for entry in _entries(page, 0):
                group_type, number = unpack_from("!2xBxI", entry)
                if number & OWNER_GROUP_MASK == OWNER_GROUP:
                    self._groups[number] = group_type, list(map(_bucket, _entries(entry[8:], 0)))
        rules = len(self._pins) + len(self._rules) + len(self._foreign_rules)
        if rules + len(self._groups) + len(self.counters) > MAX_ENTRIES:
            raise ValueError(f"it lists more than {MAX_ENTRIES:,} entries")

    def tables(self) -> Tables:
        """A group is ours if it has one of our forms, or one of our rules uses it."""
        self._used_groups.update(self._pins.values())
        found = {number: self._group(number) for number in self._groups}
        ours = {n: entry for n, entry in found.items() if entry or n in self._used_groups}
        foreign_groups = frozenset(found.keys() - ours.keys())
        foreign_rules = tuple(self._foreign_rules)
        return Tables(self._pins, self._rules, ours, foreign_rules, foreign_groups, self._pin_bytes)

    def _add_rule(self, entry: bytes) -> None:
        table, priority, mark, matched_bytes, length = _RULE.unpack_from(entry)
        fields = entry[52 : 48 + length]
        instructions = entry[48 + length + -length % 8 :]
        is_ours = mark & OWNER_COOKIE_MASK == OWNER_COOKIE
        may_be_pin = is_ours and not table and priority in _PIN_PRIORITIES
        if may_be_pin and (key := _pin_key(priority, fields)):
            self._pins[key] = _pin_group(mark, instructions)
            if priority >= PIN_PRIORITY and matched_bytes != _NOT_KEPT:
                self._pin_bytes[key] = matched_bytes
        elif is_ours and (match := _match(table, priority, fields)):
            action = _rule_action(instructions)
            self._rules[match] = mark if action and cookie(action) == mark else UNKNOWN_COOKIE
            if isinstance(action, ToGroup):
                self._used_groups.add(action.id)
        else:
            self._foreign_rules.append(_foreign_rule(table, priority, fields, instructions))

    def _select(self, number: int) -> Select | None:
        group_type, buckets = self._groups.get(number, (None, []))
        watched = all(does == Output(port) for port, _, does in buckets)
        ports = tuple(port for port, _, _ in buckets)
        return Select(ports) if group_type == ofp.OFPGT_SELECT and watched else None

    def _group(self, number: int) -> GroupEntry | None:
        match self._groups[number]:
            case ofp.OFPGT_FF, [(port, _, first), (_, watched, second)] if first == Output(port):
                ecmp = self._select(watched)
                backup = ecmp if second == ToGroup(watched) else second
                if ecmp and isinstance(backup, Select | Lookup):
                    return GroupEntry(Failover(port, ecmp, backup), watched)
        select = self._select(number)
        return GroupEntry(select) if select else None


def _entries(data: bytes, length_at: int) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        (length,) = unpack_from("!H", data, at + length_at)
        if not 8 <= length <= len(data) - at:
            raise ValueError(f"an entry claims to be {length} bytes long")
        yield data[at : at + length]
        at += length


def _fields(fields: bytes) -> Iterator[tuple[str | None, int, int | None]]:
    """Yield each field's name if `Match` has it, its value, and its mask if it has one."""
    at = 0
    while at < len(fields):
        (oxm,) = unpack_from("!I", fields, at)
        size = oxm & 0xFF
        value = int.from_bytes(fields[at + 4 : at + 4 + size], "big")
        at += 4 + size
        mask = None
        if oxm & OXM_HAS_MASK:
            value, mask = divmod(value, 1 << 4 * size)
        yield _FIELDS.get(oxm >> 9), value, mask


def _match(table: int, priority: int, fields: bytes) -> Match | None:
    """Return None if it has a field that ISN never writes, which makes the rule another's."""
    values = [table, priority, *[0] * (len(Match._fields) - 2)]
    for name, value, mask in _fields(fields):
        if name in ("src", "dst"):
            values[_PLACE[f"{name}_bits"]] = 32 if mask is None else mask.bit_count()
        elif name is None or mask is not None:
            return None
        values[_PLACE[name]] = value
    return Match._make(values)


def _pin_key(priority: int, fields: bytes) -> bytes | None:
    """Pins are many, and their fields lie in only a few ways. Each way is worked out once."""
    for layout in _PIN_LAYOUTS.get(len(fields), ()):
        values = layout.struct.unpack(fields)
        if values[::2] == layout.headers and values[layout.eth_type] == IPV4:
            return _PIN_KEY.pack(priority, *layout.pick((*values, 0)))
    found = list(_fields(fields))
    names = [name for name, _, mask in found if mask is None]
    if len(set(names)) < len(found) or not _PIN_NEEDS <= set(names) <= {*_PIN_FIELDS, "eth_type"}:
        return None
    layout_struct = Struct("!" + "".join("I" + _PIN_FIELDS.get(name or "", "H") for name in names))
    place = {name: 2 * at + 1 for at, name in enumerate(names)}
    if layout_struct.size != len(fields) or layout_struct.unpack(fields)[place["eth_type"]] != IPV4:
        return None
    pick = itemgetter(*(place.get(name, -1) for name in _PIN_FIELDS))
    layouts = _PIN_LAYOUTS.setdefault(len(fields), deque(maxlen=16))
    layouts.append(
        _Layout(layout_struct, layout_struct.unpack(fields)[::2], place["eth_type"], pick)
    )
    return _pin_key(priority, fields)


@lru_cache(maxsize=1 << 14)
def _pin_group(mark: int, instructions: bytes) -> int:
    action = _rule_action(instructions)
    return action.id if isinstance(action, ToGroup) and cookie(action) == mark else UNKNOWN_GROUP


def _foreign_rule(table: int, priority: int, fields: bytes, instructions: bytes) -> ForeignRule:
    """Fields that it cannot hold are left out, so the rule may seem wider than it is."""
    values: dict[str, int] = {}
    narrow = False
    for name, value, mask in _fields(fields):
        narrow |= name != "eth_type"
        if name in ("src", "dst"):
            values[name] = value & _ALL_BITS
            values[f"{name}_mask"] = _ALL_BITS if mask is None else mask & _ALL_BITS
        elif name and name != "eth_dst" and mask is None:
            values[name] = value
    return ForeignRule(table, priority, _outputs(instructions), narrow=narrow, **values)


@lru_cache(maxsize=1 << 10)
def _outputs(instructions: bytes) -> frozenset[int]:
    ports = set()
    for instruction in _entries(instructions, 2):
        (kind,) = unpack_from("!H", instruction)
        if kind in (ofp.OFPIT_GOTO_TABLE, ofp.OFPIT_EXPERIMENTER):
            ports.add(ANY_PORT)
        elif kind in (ofp.OFPIT_APPLY_ACTIONS, ofp.OFPIT_WRITE_ACTIONS):
            for action in _entries(instruction[8:], 2):
                kind, port = unpack_from("!H2xI", action)
                if kind == ofp.OFPAT_OUTPUT:
                    is_one_port = port <= MAX_PORT or port in (CONTROLLER, IN_PORT, ofp.OFPP_LOCAL)
                    ports.add(port if is_one_port else ANY_PORT)
                elif kind in (ofp.OFPAT_GROUP, ofp.OFPAT_EXPERIMENTER):
                    ports.add(ANY_PORT)
    return frozenset(ports)


@lru_cache(maxsize=1 << 14)
def _rule_action(instructions: bytes) -> RuleAction | None:
    match [(unpack_from("!H", entry)[0], entry) for entry in _entries(instructions, 2)]:
        case [(ofp.OFPIT_GOTO_TABLE, entry)]:
            return Lookup(entry[4])
        case [(ofp.OFPIT_APPLY_ACTIONS, entry)]:
            return _action(entry[8:])
    return None


def _bucket(entry: bytes) -> _Bucket:
    port, group = unpack_from("!4xII", entry)
    return port, group, _action(entry[16:])


def _action(actions: bytes) -> RuleAction | None:
    if len(list(_entries(actions, 2))) != 1:
        return None
    kind, value = unpack_from("!H2xI", actions)
    if kind == ofp.OFPAT_OUTPUT:
        return Output(value)
    if kind == ofp.OFPAT_GROUP:
        return ToGroup(value)
    if (kind, value) == (ofp.OFPAT_EXPERIMENTER, NICIRA):
        (subtype,) = unpack_from("!8xH", actions)
        if subtype == NX_RESUBMIT_TABLE:
            return Lookup(*unpack_from("!12xB", actions))
        if subtype == NX_BUNDLE:
            basis, count = unpack_from("!14xH4xH", actions)
            return Hash(unpack_from(f"!32x{count}H", actions), basis)
    return None
