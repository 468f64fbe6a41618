"""Asking the Linux kernel by netlink, and reading its answers."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from struct import Struct, pack, unpack_from

#: The protocol that lists sockets.
SOCK_DIAG = 4
#: Unlike its successor, this request covers IPv4 and IPv6 in one pass over the kernel's table.
TCPDIAG_GETSOCK = 18

_ERROR, _DONE, _REQUEST, _DUMP = 2, 3, 0x1, 0x301
_HEADER = Struct("=IH10x")
_ATTRIBUTE = Struct("=HH")


def ask(kind: int, body: bytes) -> bytes:
    """Return the one message that answers a routing request, or raise OSError."""
    with _asking(socket.NETLINK_ROUTE, kind, _REQUEST, body) as sock:
        answer = sock.recv(1 << 15)
    if _HEADER.unpack_from(answer)[1] == _ERROR:
        _check(answer, 0)
    return answer


def pack_attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def dump(
    kind: int, body: bytes, protocol: int = socket.NETLINK_ROUTE
) -> Iterator[tuple[bytes, int, int]]:
    """Yield each message of the answer, as a buffer, an offset and a length. May raise OSError."""
    with _asking(protocol, kind, _DUMP, body) as sock:
        while True:
            data = sock.recv(1 << 15)
            at = 0
            while at < len(data):
                length, kind = _HEADER.unpack_from(data, at)
                if kind in (_ERROR, _DONE):
                    _check(data, at)
                    return
                yield data, at, length
                at += (length + 3) & ~3


def attributes(data: bytes, at: int, end: int) -> dict[int, bytes]:
    """Return the values of all attributes, by kind."""
    found = {}
    while at < end:
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        found[kind] = data[at + _ATTRIBUTE.size : at + length]
        at += (length + 3) & ~3
    return found


def attribute(data: bytes, at: int, end: int, wanted: int) -> int:
    """Return where an attribute's value starts, or 0."""
    while at < end:
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        if kind == wanted:
            return at + _ATTRIBUTE.size
        at += (length + 3) & ~3
    return 0


@contextmanager
def _asking(protocol: int, kind: int, flags: int, body: bytes) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as sock:
        sock.send(pack("=IHH8x", _HEADER.size + len(body), kind, flags) + body)
        yield sock


def _check(data: bytes, at: int) -> None:
    if error := -unpack_from("=i", data, at + _HEADER.size)[0]:
        raise OSError(error, os.strerror(error))
