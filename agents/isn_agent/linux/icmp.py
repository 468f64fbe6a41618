"""Reading a router's report that a TTL ran out, from the error queue of the socket that sent it."""

import socket
from contextlib import suppress
from struct import unpack_from
from typing import NamedTuple

_IP_RECVERR = 11
_IP_RECVERR_RFC4884 = 26
_ICMP_ORIGIN = 2
_TIME_EXCEEDED = 11
#: RFC 5837's object. Its type gives the port's role, and says which of its fields follow.
_INTERFACE_CLASS = 2
_ROLE, _HAS_INDEX, _HAS_ADDRESS, _HAS_NAME = 0xC0, 8, 4, 2
_INCOMING = 0
_IPV4 = 1


class Answer(NamedTuple):
    address: str
    #: The port that the packet came in by. Few routers say.
    port: str


def keep_answers(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_IP, _IP_RECVERR, 1)
    with suppress(OSError):  # before Linux 5.9
        sock.setsockopt(socket.SOL_IP, _IP_RECVERR_RFC4884, 1)


def read_answer(sock: socket.socket) -> Answer | None:
    try:
        quoted, messages, _, _ = sock.recvmsg(2048, 256, socket.MSG_ERRQUEUE)
    except OSError:
        return None
    for level, kind, data in messages:  # a `sock_extended_err`, and then the sender's address
        if (level, kind, *data[4:6]) == (socket.SOL_IP, _IP_RECVERR, _ICMP_ORIGIN, _TIME_EXCEEDED):
            extensions_at, is_invalid = unpack_from("=HB", data, 12)
            port = incoming_port(quoted[extensions_at:]) if extensions_at and not is_invalid else ""
            return Answer(socket.inet_ntoa(data[20:24]), port)
    return None


def incoming_port(extensions: bytes) -> str:
    """Return the name that RFC 4884's extensions give it, if they do."""
    rest = extensions[4:]
    while len(rest) >= 4:
        length, kind, fields = unpack_from("!HBB", rest)
        body = rest[4:length]
        rest = rest[max(length, 4) :]
        if kind != _INTERFACE_CLASS or fields & _ROLE != _INCOMING or not fields & _HAS_NAME:
            continue
        if fields & _HAS_INDEX:
            body = body[4:]
        if fields & _HAS_ADDRESS:
            body = body[8:] if int.from_bytes(body[:2], "big") == _IPV4 else body[20:]
        return body[1 : body[0]].rstrip(b"\0").decode(errors="replace") if body else ""
    return ""
