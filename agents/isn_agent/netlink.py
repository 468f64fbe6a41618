"""What the kernel tells any user about this network namespace: its addresses and connections."""

import os
import socket
from collections.abc import Iterator
from struct import Struct, pack, unpack_from
from typing import Final, NamedTuple

from isn_agent.tcp import Progress

_NETLINK_SOCK_DIAG = 4
_ERROR, _DONE, _REQUEST, _DUMP = 2, 3, 0x1, 0x301
#: Unlike its successor, this request covers IPv4 and IPv6 in one pass over the kernel's table.
_TCPDIAG_GETSOCK = 18
_RTM_GETADDR, _IFA_LOCAL, _INET_DIAG_INFO = 22, 2, 2
_ESTABLISHED, _CLOSE_WAIT = 1, 8
_HEADER, _ATTRIBUTE = Struct("=IH10x"), Struct("=HH")
_ENDS = Struct("!HH16s16s")
_DEVICE = Struct("=36xI")
_MAPPED = bytes(10) + b"\xff\xff"

#: Family, ends and device, queued bytes, uid, inode, MSS, and then the fields of `Progress`.
#: A plain tuple, because thousands are read many times a second.
Reading = tuple[int, bytes, int, int, int, int, int, int, int, int, int, int, int, int]
QUEUED: Final = 2
UID: Final = 3
INODE: Final = 4
MSS: Final = 5
UNSENT: Final = 9
SENT: Final = 12


class Ends(NamedTuple):
    src: str
    dst: str
    src_port: int
    dst_port: int


def ends(reading: Reading) -> Ends | None:
    """Return a connection's ends, unless its packets are IPv6."""
    src_port, dst_port, src, dst = _ENDS.unpack_from(reading[1])
    if reading[0] == socket.AF_INET6:
        if not src.startswith(_MAPPED):
            return None
        src, dst = src[12:], dst[12:]
    return Ends(socket.inet_ntoa(src[:4]), socket.inet_ntoa(dst[:4]), src_port, dst_port)


def bound_device(reading: Reading) -> int:
    """Return the index of the interface that a connection is bound to, or 0."""
    return int(_DEVICE.unpack(reading[1])[0])


def progress(reading: Reading) -> Progress:
    return Progress._make(reading[6:])


class Connections:
    """The TCP connections that can still send. Every method may raise OSError."""

    def __init__(self) -> None:
        self._sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)
        states = 1 << _ESTABLISHED | 1 << _CLOSE_WAIT
        self._request = pack("=BxxB48xI4x", socket.AF_UNSPEC, 1 << _INET_DIAG_INFO - 1, states)
        self._layouts: dict[int, Struct | None] = {}

    def read(self) -> dict[int, Reading]:
        """Return them by inode. Those that no process has accepted yet have none."""
        found, layouts = {}, self._layouts
        for data, at, length in dump(self._sock, _TCPDIAG_GETSOCK, self._request):
            if length not in layouts:
                info = attribute(data, at + 88, at + length, _INET_DIAG_INFO)
                form = f"=16xB3x40s16xIII{info + 16 - at - 88}xI24xI4xI72xQ8xI20xQQ16xQQ"
                layouts[length] = Struct(form) if info else None
            if layout := layouts[length]:
                reading = layout.unpack_from(data, at)
                found[reading[INODE]] = reading
        found.pop(0, None)
        return found


def local_addresses() -> dict[str, int]:
    """Return the IPv4 addresses, each with the index of its interface."""
    return dict(assigned_addresses())


def assigned_addresses() -> list[tuple[str, int]]:
    """Return the same as pairs, since several interfaces may have one address."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        return [
            (socket.inet_ntoa(data[place : place + 4]), unpack_from("=I", data, at + 20)[0])
            for data, at, length in dump(sock, _RTM_GETADDR, pack("=B7x", socket.AF_INET))
            if (place := attribute(data, at + 24, at + length, _IFA_LOCAL))
        ]


def ask(sock: socket.socket, kind: int, body: bytes) -> bytes:
    """Return the one message that answers a request, or raise OSError."""
    sock.send(pack("=IHH8x", _HEADER.size + len(body), kind, _REQUEST) + body)
    answer = sock.recv(1 << 15)
    if _HEADER.unpack_from(answer)[1] == _ERROR:
        error = -unpack_from("=i", answer, _HEADER.size)[0]
        raise OSError(error, os.strerror(error))
    return answer


def pack_attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def dump(sock: socket.socket, kind: int, body: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each message of the answer, as a buffer, an offset and a length."""
    sock.send(pack("=IHH8x", _HEADER.size + len(body), kind, _DUMP) + body)
    while True:
        data, at = sock.recv(1 << 15), 0
        while at < len(data):
            length, kind = _HEADER.unpack_from(data, at)
            if kind in (_ERROR, _DONE):
                if error := -Struct("=i").unpack_from(data, at + _HEADER.size)[0]:
                    raise OSError(error, os.strerror(error))
                return
            yield data, at, length
            at += (length + 3) & ~3


def attribute(data: bytes, at: int, end: int, wanted: int) -> int:
    """Return where an attribute's value starts, or 0."""
    while at < end:
        length, kind = _ATTRIBUTE.unpack_from(data, at)
        if kind == wanted:
            return at + _ATTRIBUTE.size
        at += (length + 3) & ~3
    return 0
