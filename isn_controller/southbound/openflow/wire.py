"""Batches and requests as OpenFlow 1.3 bytes.

Building os-ken message objects is some thirty times slower than a switch takes them, so rules are
packed directly. A message's xid is its place in the batch, which is how errors find their rule.
"""

from functools import cache, lru_cache
from struct import Struct, pack
from typing import Any

import numpy as np
from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_controller.southbound.openflow.rules import (
    ARP,
    CONTROLLER,
    IPV4,
    OWNER_COOKIE,
    OWNER_COOKIE_MASK,
    PIN_KEY,
    ROUTE_TABLE,
    Batch,
    GroupEntry,
    Hash,
    Lookup,
    Match,
    Output,
    Refusals,
    RuleAction,
    Select,
    ToGroup,
    cookie,
    pin_fields,
)

#: The xids of requests, which lie beyond those of any batch.
TABLES_XID, ROLE_XID = 0xFFFFFFFF, 0xFFFFFFFE

HEADER = Struct("!BBHI")
_FLOW_MOD = Struct("!BBHIQQBBHHHIIIH2x")
NICIRA, NX_BUNDLE, NX_RESUBMIT_TABLE = 0x2320, 12, 14
_NX_HIGHEST_RANDOM_WEIGHT, _NX_HASH_L3L4_UDP, _NXM_IN_PORT, _NX_SAME_PORT = 1, 3, 2, 0xFFF8
OXM_HAS_MASK = 0x100
_PASSING_COOKIE = 0x1535 << 48
_PORT_FIELDS = {
    6: (ofp.OXM_OF_TCP_SRC, ofp.OXM_OF_TCP_DST),
    17: (ofp.OXM_OF_UDP_SRC, ofp.OXM_OF_UDP_DST),
}


def encode(batch: Batch) -> bytes:
    """Return the batch's messages. Switches may reorder messages, so barriers fence its parts."""
    parts: list[bytes] = []
    groups = [*batch.add_groups, *batch.mend_groups]
    unfenced = set[int]()
    for xid, (number, entry) in enumerate(groups, 1):
        if entry.ecmp_id in unfenced:
            parts.append(barrier(0))
            unfenced.clear()
        unfenced.add(number)
        command = ofp.OFPGC_ADD if xid <= len(batch.add_groups) else ofp.OFPGC_MODIFY
        parts.append(_group_mod(xid, command, number, entry))
    if batch.delete_pins:
        parts.append(_pin_mods(ofp.OFPFC_DELETE_STRICT, batch.delete_pins, [], 0))
    if parts:
        parts.append(barrier(0))
    for xid, (match, action) in enumerate(batch.add_rules, len(groups) + 1):
        parts.append(_flow_mod(xid, ofp.OFPFC_ADD, match, cookie(action), _instructions(action)))
    if pins := batch.add_pins:
        first_xid = len(groups) + len(batch.add_rules) + 1
        parts.append(_pin_mods(ofp.OFPFC_ADD, list(pins), list(pins.values()), first_xid))
    if batch.delete_rules:
        parts += [barrier(0), *map(_delete, batch.delete_rules)]
    if batch.delete_groups:
        parts.append(barrier(0))
    for number in batch.delete_groups:
        parts.append(_message(ofp.OFPT_GROUP_MOD, 0, pack("!HBxI", ofp.OFPGC_DELETE, 0, number)))
    return b"".join(parts)


def refusals(batch: Batch, errors: dict[int, str]) -> Refusals:
    """Return the additions that errors, by xid, belong to."""
    found = Refusals({}, {}, {})
    if errors:
        groups = [(found.groups, number) for number, _ in (*batch.add_groups, *batch.mend_groups)]
        rules = [(found.rules, match) for match, _ in batch.add_rules]
        pins = [(found.pins, key) for key in batch.add_pins]
        additions: list[tuple[Any, Any]] = [*groups, *rules, *pins]
        for xid, (kind, addition) in enumerate(additions, 1):
            if xid in errors:
                kind[addition] = errors[xid]
    return found


def packet_out(frame: bytes, in_port: int = CONTROLLER, port: int = ofp.OFPP_TABLE) -> bytes:
    """Have a switch send a frame by a port, or treat it as if it had come in by one."""
    action = _action(Output(port))
    body = pack("!IIH6x", ofp.OFP_NO_BUFFER, in_port, len(action)) + action + frame
    return _message(ofp.OFPT_PACKET_OUT, 0, body)


def passing_rule(match: Match, seconds: int) -> bytes:
    """Catch frames for so long, or with 0 no longer. A controller takes the rule for another's."""
    if not seconds:
        return _flow_mod(0, ofp.OFPFC_DELETE_STRICT, match, _PASSING_COOKIE, b"")
    catch = _instructions(Output(CONTROLLER))
    return _flow_mod(0, ofp.OFPFC_ADD, match, _PASSING_COOKIE, catch, seconds)


def barrier(xid: int) -> bytes:
    """Those that only order a batch's parts have xid 0."""
    return _message(ofp.OFPT_BARRIER_REQUEST, xid, b"")


def role_request(role: int, generation: int) -> bytes:
    return _message(ofp.OFPT_ROLE_REQUEST, ROLE_XID, pack("!I4xQ", role, generation))


def description_request() -> bytes:
    return _multipart(ofp.OFPMP_DESC, 0)


def counters_request() -> bytes:
    """Ask for the ports' counters, and for how many rules there are."""
    ports = _multipart(ofp.OFPMP_PORT_STATS, 0, pack("!I4x", ofp.OFPP_ANY))
    return ports + _multipart(ofp.OFPMP_TABLE, 0)


def tables_request() -> bytes:
    """Ask for all rules and groups, those of others too."""
    return _rules_request(ofp.OFPTT_ALL, 0, 0) + _multipart(ofp.OFPMP_GROUP_DESC, TABLES_XID)


def routes_request() -> bytes:
    return _rules_request(ROUTE_TABLE, OWNER_COOKIE, OWNER_COOKIE_MASK)


def _rules_request(table: int, mark: int, mask: int) -> bytes:
    which = pack("!B3xII4xQQ", table, ofp.OFPP_ANY, ofp.OFPG_ANY, mark, mask)
    return _multipart(ofp.OFPMP_FLOW, TABLES_XID, which + _fields(Match(0, 0)))


def _delete(match: Match) -> bytes:
    return _flow_mod(0, ofp.OFPFC_DELETE_STRICT, match, OWNER_COOKIE, b"")


def _pin_mods(command: int, keys: list[bytes], groups: list[int], first_xid: int) -> bytes:
    """Pins that have the same fields are copies of one message, filled in a column at a time."""
    pins = pin_fields(keys)
    shapes = pins["protocol"].astype(np.int32) << 3
    for bit, name in enumerate(("in_port", "src_port", "dst_port")):
        shapes |= (pins[name] > 0) << bit
    cookies = {number: cookie(ToGroup(number)) for number in set(groups)}
    marks = np.array(list(map(cookies.__getitem__, groups)), np.uint64)
    parts = []
    for shape in set(shapes.tolist()):
        rows = np.flatnonzero(shapes == shape)
        template, layout = _pin_template(command, shape)
        messages = np.frombuffer(data := bytearray(template * len(rows)), layout)
        for name in {*PIN_KEY.names} & {*layout.names}:  # type: ignore[misc]
            messages[name] = pins[name][rows]
        if groups:
            messages["xid"] = first_xid + rows
            messages["cookie"] = marks[rows]
            messages["group"] = np.array(groups, np.uint32)[rows]
        parts.append(data)
    return b"".join(parts)


@cache
def _pin_template(command: int, shape: int) -> tuple[bytes, np.dtype[np.void]]:
    """Return a message for pins of one shape, and where its fields lie."""
    in_port, src_port, dst_port = (shape >> bit & 1 for bit in range(3))
    match = Match(0, 0, IPV4, 1, 32, 1, 32, shape >> 3, src_port, dst_port, in_port=in_port)
    instructions = _instructions(ToGroup(0)) if command == ofp.OFPFC_ADD else b""
    template = _flow_mod(0, command, match, OWNER_COOKIE, instructions)
    fields = {"xid": (">u4", 4), "cookie": (">u8", 8), "priority": (">u2", 30)}
    if instructions:
        fields["group"] = ">u4", len(template) - 4
    at = _FLOW_MOD.size + 4
    sizes = {"eth_type": 2, "in_port": 4, "dst": 4, "src": 4, "protocol": 1}
    for name, size in (sizes | {"src_port": 2, "dst_port": 2}).items():  # as `_fields` has them
        if getattr(match, name):
            fields[name] = f">u{size}", at + 4
            at += 4 + size
    formats, offsets = zip(*fields.values(), strict=True)
    layout: Any = {"names": list(fields), "formats": formats, "offsets": offsets}
    return template, np.dtype(layout | {"itemsize": len(template)})


def _message(kind: int, xid: int, body: bytes) -> bytes:
    return HEADER.pack(ofp.OFP_VERSION, kind, HEADER.size + len(body), xid) + body


def _multipart(kind: int, xid: int, body: bytes = b"") -> bytes:
    return _message(ofp.OFPT_MULTIPART_REQUEST, xid, pack("!HH4x", kind, 0) + body)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _flow_mod(
    xid: int, command: int, match: Match, mark: int, instructions: bytes, seconds: int = 0
) -> bytes:
    tail = _fields(match) + instructions
    head = (ofp.OFP_VERSION, ofp.OFPT_FLOW_MOD, _FLOW_MOD.size + len(tail), xid)
    mask = 0 if command == ofp.OFPFC_ADD else OWNER_COOKIE_MASK
    place = (mark, mask, match.table, command, 0, seconds, match.priority)
    return _FLOW_MOD.pack(*head, *place, ofp.OFP_NO_BUFFER, ofp.OFPP_ANY, ofp.OFPG_ANY, 0) + tail


def _fields(match: Match) -> bytes:
    arp = match.eth_type == ARP
    fields = pack("!IH", ofp.OXM_OF_ETH_TYPE, match.eth_type) if match.eth_type else b""
    if match.in_port:
        fields += pack("!II", ofp.OXM_OF_IN_PORT, match.in_port)
    if match.eth_dst:
        fields += pack("!I", ofp.OXM_OF_ETH_DST) + match.eth_dst.to_bytes(6, "big")
    if match.dst_bits:
        fields += _prefix(
            ofp.OXM_OF_ARP_TPA if arp else ofp.OXM_OF_IPV4_DST, match.dst, match.dst_bits
        )
    if match.src_bits:
        fields += _prefix(
            ofp.OXM_OF_ARP_SPA if arp else ofp.OXM_OF_IPV4_SRC, match.src, match.src_bits
        )
    if match.protocol:
        fields += pack("!IB", ofp.OXM_OF_IP_PROTO, match.protocol)
    if match.src_port:
        fields += pack("!IH", _PORT_FIELDS[match.protocol][0], match.src_port)
    if match.dst_port:
        fields += pack("!IH", _PORT_FIELDS[match.protocol][1], match.dst_port)
    return _padded(pack("!HH", ofp.OFPMT_OXM, 4 + len(fields)) + fields)


def _prefix(oxm: int, address: int, bits: int) -> bytes:
    if bits == 32:
        return pack("!II", oxm, address)
    with_mask = oxm & ~0xFF | OXM_HAS_MASK | 8
    return pack("!III", with_mask, address, (1 << 32) - (1 << (32 - bits)))


@lru_cache(maxsize=1 << 16)
def _instructions(action: RuleAction) -> bytes:
    if isinstance(action, Lookup):
        return pack("!HHB3x", ofp.OFPIT_GOTO_TABLE, 8, action.table)
    body = _action(action)
    return pack("!HH4x", ofp.OFPIT_APPLY_ACTIONS, 8 + len(body)) + body


def _action(action: RuleAction) -> bytes:
    match action:
        case Output(port):
            whole = ofp.OFPCML_NO_BUFFER * (port == CONTROLLER)
            return pack("!HHIH6x", ofp.OFPAT_OUTPUT, 16, port, whole)
        case Lookup(table):
            return _nicira(NX_RESUBMIT_TABLE, pack("!HB3x", _NX_SAME_PORT, table))
        case Hash(ports, basis):
            choice = (_NX_HIGHEST_RANDOM_WEIGHT, _NX_HASH_L3L4_UDP, basis, _NXM_IN_PORT, len(ports))
            members = _padded(pack(f"!{len(ports)}H", *ports))
            return _nicira(NX_BUNDLE, pack("!HHHIH10x", *choice) + members)
        case ToGroup(number):
            return pack("!HHI", ofp.OFPAT_GROUP, 8, number)


def _nicira(subtype: int, body: bytes) -> bytes:
    return pack("!HHIH", ofp.OFPAT_EXPERIMENTER, 10 + len(body), NICIRA, subtype) + body


def _bucket(weight: int, watch_port: int, watch_group: int, action: RuleAction) -> bytes:
    body = _action(action)
    return pack("!HHII4x", 16 + len(body), weight, watch_port, watch_group) + body


def _group_mod(xid: int, command: int, number: int, entry: GroupEntry) -> bytes:
    group = entry.group
    if isinstance(group, Select):
        kind = ofp.OFPGT_SELECT
        buckets = b"".join(_bucket(1, port, ofp.OFPG_ANY, Output(port)) for port in group.ports)
    else:
        kind = ofp.OFPGT_FF
        buckets = _bucket(0, group.port, ofp.OFPG_ANY, Output(group.port))
        backup = group.backup if isinstance(group.backup, Lookup) else ToGroup(entry.ecmp_id)
        buckets += _bucket(0, ofp.OFPP_ANY, entry.ecmp_id, backup)
    body = pack("!HBxI", command, kind, number) + buckets
    return _message(ofp.OFPT_GROUP_MOD, xid, body)
