"""The few forms of OpenFlow 1.3 that a simulated switch and a replay of rules need."""

from struct import Struct, pack
from typing import NamedTuple

from os_ken.ofproto import ofproto_v1_3 as ofp

HEADER = Struct("!BBHI")
#: After the header: cookie, table, command and priority.
_FLOW_MOD = Struct("!Q8xBB4xH16x")
#: Length, table, priority and cookie.
_FLOW_STATS = Struct("!HB9xH10xQ16x")
_NO_BUFFER_PORT_OR_GROUP = b"\xff" * 12


class Rule(NamedTuple):
    table: int
    priority: int
    match: bytes
    cookie: int
    instructions: bytes

    @property
    def is_pin(self) -> bool:
        return 200 <= self.priority < 400


def message(kind: int, xid: int = 0, body: bytes = b"") -> bytes:
    return HEADER.pack(ofp.OFP_VERSION, kind, HEADER.size + len(body), xid) + body


def take_messages(buffer: bytearray) -> list[tuple[int, int, bytes]]:
    """Remove the complete messages, and return the type, xid and body of each."""
    messages = []
    start = 0
    while len(buffer) - start >= HEADER.size:
        _, kind, length, xid = HEADER.unpack_from(buffer, start)
        if len(buffer) - start < length:
            break
        messages.append((kind, xid, bytes(buffer[start + HEADER.size : start + length])))
        start += length
    del buffer[:start]
    return messages


def read_flow_mod(body: bytes) -> tuple[int, Rule]:
    cookie, table, command, priority = _FLOW_MOD.unpack_from(body)
    match, instructions = _split_match(body[_FLOW_MOD.size :])
    return command, Rule(table, priority, match, cookie, instructions)


def write_flow_mod(command: int, rule: Rule) -> bytes:
    head = pack("!Q8xBB4xH", rule.cookie, rule.table, command, rule.priority)
    body = head + _NO_BUFFER_PORT_OR_GROUP + bytes(4) + rule.match + rule.instructions
    return message(ofp.OFPT_FLOW_MOD, 0, body)


def read_flow_stats(page: bytes) -> list[Rule]:
    rules = []
    start = 0
    while start < len(page):
        length, table, priority, cookie = _FLOW_STATS.unpack_from(page, start)
        match, instructions = _split_match(page[start + _FLOW_STATS.size : start + length])
        rules.append(Rule(table, priority, match, cookie, instructions))
        start += length
    return rules


def write_flow_stats(rule: Rule) -> bytes:
    tail = rule.match + rule.instructions
    length = _FLOW_STATS.size + len(tail)
    return _FLOW_STATS.pack(length, rule.table, rule.priority, rule.cookie) + tail


def _split_match(data: bytes) -> tuple[bytes, bytes]:
    length = int.from_bytes(data[2:4], "big")
    padded = length + -length % 8
    return data[:padded], data[padded:]
