"""The kernel's table of this network namespace's TCP connections, which any user may read."""

import socket
from struct import Struct, pack, unpack_from
from typing import Final

from isn_agent.flows.progress import Progress
from isn_agent.linux.egress import Ends
from isn_agent.tcp.sockets import TCP_INFO, NoCountersError
from isn_common.netlink import SOCK_DIAG, TCPDIAG_GETSOCK, attribute, dump

_INET_DIAG_INFO = 2
_ESTABLISHED, _CLOSE_WAIT = 1, 8
_STATES = 1 << _ESTABLISHED | 1 << _CLOSE_WAIT
_REQUEST = pack("=BxxB48xI4x", socket.AF_UNSPEC, 1 << _INET_DIAG_INFO - 1, _STATES)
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


def read() -> dict[int, Reading]:
    """Return the connections that can still send, by inode. May raise OSError."""
    found = {}
    layouts: dict[int, Struct | None] = {}
    for data, at, length in dump(TCPDIAG_GETSOCK, _REQUEST, SOCK_DIAG):
        if length not in layouts:
            layouts[length] = _layout(data[at : at + length])
        if layout := layouts[length]:
            reading = layout.unpack_from(data, at)
            found[reading[INODE]] = reading
    found.pop(0, None)  # those that no process has accepted yet
    return found


def _layout(message: bytes) -> Struct | None:
    """Return how to unpack a `Reading` from messages like this one, if they have counters."""
    if not (info := attribute(message, 88, len(message), _INET_DIAG_INFO)):
        return None
    if unpack_from("=H", message, info - 4)[0] - 4 < TCP_INFO.size:
        raise NoCountersError
    return Struct(f"=16xB3x40s16xIII{info + 16 - 88}xI24xI4xI72xQ8xI20xQQ16xQQ")
