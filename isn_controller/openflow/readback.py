"""A switch's lists of rules, groups and counters, from OpenFlow 1.3 bytes.

os-ken's parser is too slow for whole tables. What each rule and group does is decoded as well, so
one that somebody has edited is not taken at its cookie's word. Bad bytes raise `MALFORMED`.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from struct import Struct, unpack_from

from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_controller.control.rules import (
    OWNER_COOKIE,
    OWNER_COOKIE_MASK,
    OWNER_GROUP,
    OWNER_GROUP_MASK,
    UNKNOWN_COOKIE,
    Failover,
    Hash,
    Lookup,
    Match,
    Output,
    Select,
    Tables,
    cookie,
    group_id,
)
from isn_controller.openflow.wire import NICIRA, NX_BUNDLE, NX_RESUBMIT_TABLE

LISTS = (ofp.OFPMP_FLOW, ofp.OFPMP_GROUP_DESC, ofp.OFPMP_PORT_STATS)
MALFORMED = (ValueError, struct.error)
MAX_ENTRIES = 1 << 22

_RULE, _PORT = Struct("!2xB9xH10xQ16x2xH"), Struct("!I4x16xQQ72x")
_FIELDS = {
    oxm: Match._fields.index(name)
    for name, oxms in {
        "in_port": [ofp.OXM_OF_IN_PORT],
        "eth_dst": [ofp.OXM_OF_ETH_DST],
        "eth_type": [ofp.OXM_OF_ETH_TYPE],
        "protocol": [ofp.OXM_OF_IP_PROTO],
        "src": [ofp.OXM_OF_IPV4_SRC],
        "dst": [ofp.OXM_OF_IPV4_DST, ofp.OXM_OF_IPV4_DST_W],
        "src_port": [ofp.OXM_OF_TCP_SRC, ofp.OXM_OF_UDP_SRC],
        "dst_port": [ofp.OXM_OF_TCP_DST, ofp.OXM_OF_UDP_DST],
    }.items()
    for oxm in oxms
}
_DST, _DST_BITS = Match._fields.index("dst"), Match._fields.index("dst_bits")
_FIELDS |= {ofp.OXM_OF_ARP_TPA: _DST, ofp.OXM_OF_ARP_TPA_W: _DST}

#: An action other than a group, or a group's id, or None for something that ISN never writes.
_Does = Output | Lookup | Hash | int | None
#: The port and the group that it watches, and its action.
_Bucket = tuple[int, int, _Does]


class Readback:
    """Gathers the pages of one answer."""

    def __init__(self) -> None:
        #: By port: the bytes sent and received.
        self.counters: dict[int, tuple[int, int]] = {}
        self._rules: dict[Match, int] = {}
        self._groups: dict[int, tuple[int, list[_Bucket]]] = {}

    def add(self, kind: int, page: bytes) -> None:
        if kind == ofp.OFPMP_PORT_STATS:
            self.counters |= {port: (sent, got) for port, got, sent in _PORT.iter_unpack(page)}
        elif kind == ofp.OFPMP_FLOW:
            for entry in _entries(page, 0):
                self._add_rule(entry)
        else:
            for entry in _entries(page, 0):
                group_type, number = unpack_from("!2xBxI", entry)
                if number & OWNER_GROUP_MASK == OWNER_GROUP:
                    self._groups[number] = group_type, list(map(_bucket, _entries(entry[8:], 0)))
        if len(self._rules) + len(self._groups) + len(self.counters) > MAX_ENTRIES:
            raise ValueError(f"it lists more than {MAX_ENTRIES:,} entries")

    def tables(self) -> Tables:
        groups = {number: self._group(number) for number in self._groups}
        intact = {n: group is not None and group_id(group) == n for n, group in groups.items()}
        return Tables(self._rules, intact)

    def _add_rule(self, entry: bytes) -> None:
        table, priority, mark, length = _RULE.unpack_from(entry)
        match = _match(table, priority, entry[52 : 48 + length])
        if match and mark & OWNER_COOKIE_MASK == OWNER_COOKIE:
            true = _is_true(mark, entry[48 + length + -length % 8 :])
            self._rules[match] = mark if true else UNKNOWN_COOKIE

    def _select(self, number: int) -> Select | None:
        group_type, buckets = self._groups.get(number, (None, []))
        watched = all(does == Output(port) for port, _, does in buckets)
        ports = tuple(port for port, _, _ in buckets)
        return Select(ports) if group_type == ofp.OFPGT_SELECT and watched else None

    def _group(self, number: int) -> Select | Failover | None:
        match self._groups[number]:
            case ofp.OFPGT_FF, [(port, _, first), (_, watched, second)] if first == Output(port):
                ecmp = self._select(watched)
                backup = ecmp if second == watched else second
                if ecmp and isinstance(backup, Select | Lookup):
                    return Failover(port, ecmp, backup)
        return self._select(number)


def _entries(data: bytes, length_at: int) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        (length,) = unpack_from("!H", data, at + length_at)
        if not 8 <= length <= len(data) - at:
            raise ValueError(f"an entry claims to be {length} bytes long")
        yield data[at : at + length]
        at += length


def _match(table: int, priority: int, fields: bytes) -> Match | None:
    """Return None if it has a field that ISN never writes, which makes the rule another's."""
    values, at = [table, priority, *[0] * (len(Match._fields) - 2)], 0
    while at < len(fields):
        (oxm,) = unpack_from("!I", fields, at)
        if (index := _FIELDS.get(oxm)) is None:
            return None
        start, at = at + 4, at + 4 + (oxm & 0xFF)
        values[index] = int.from_bytes(fields[start:at], "big")
        if index == _DST and oxm & 0x100:
            values[_DST], mask = divmod(values[_DST], 1 << 32)
            values[_DST_BITS] = mask.bit_count()
        elif index == _DST:
            values[_DST_BITS] = 32
    return Match._make(values)


@lru_cache(maxsize=1 << 14)
def _is_true(mark: int, instructions: bytes) -> bool:
    does: _Does = None
    match [(unpack_from("!H", entry)[0], entry) for entry in _entries(instructions, 2)]:
        case [(ofp.OFPIT_GOTO_TABLE, entry)]:
            does = Lookup(entry[4])
        case [(ofp.OFPIT_APPLY_ACTIONS, entry)]:
            does = _action(entry[8:])
    if isinstance(does, int):
        return does == OWNER_GROUP | mark & ~OWNER_GROUP_MASK & 0xFFFFFFFF
    return does is not None and cookie(does) == mark


def _bucket(entry: bytes) -> _Bucket:
    port, group = unpack_from("!4xII", entry)
    return port, group, _action(entry[16:])


def _action(actions: bytes) -> _Does:
    if len(list(_entries(actions, 2))) != 1:
        return None
    kind, value = unpack_from("!H2xI", actions)
    if kind == ofp.OFPAT_OUTPUT:
        return Output(value)
    if kind == ofp.OFPAT_GROUP:
        return int(value)
    if (kind, value) == (ofp.OFPAT_EXPERIMENTER, NICIRA):
        (subtype,) = unpack_from("!8xH", actions)
        if subtype == NX_RESUBMIT_TABLE:
            return Lookup(*unpack_from("!12xB", actions))
        if subtype == NX_BUNDLE:
            basis, count = unpack_from("!14xH4xH", actions)
            return Hash(unpack_from(f"!32x{count}H", actions), basis)
    return None
