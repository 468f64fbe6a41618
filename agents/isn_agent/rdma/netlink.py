"""Queue pairs' state and PSNs, from the kernel's RDMA netlink. Any user may ask.

Each is asked for by number. A dump would query every queue pair of the device, and on mlx5 each
query is a firmware command.
"""

import socket
from collections.abc import Sequence
from struct import Struct
from typing import NamedTuple

from isn_common import netlink

_NETLINK_RDMA = 20
_GET_DEVICE, _GET_QUEUE_PAIR = 5 << 10 | 1, 5 << 10 | 10
_DEVICE_INDEX, _DEVICE_NAME, _PORT = 1, 2, 3
_NUMBER, _RECEIVE_PSN, _SEND_PSN, _STATE, _THREAD = 21, 23, 24, 27, 28
_HEADER_BYTES, _IS_REQUEST = 16, 1
#: A header, and three attributes of four bytes.
_REQUEST = Struct("=IHH8x" + "HHI" * 3)
_KIND, _U32 = Struct("=4xH"), Struct("=I")
#: Few enough for their answers to fit the socket's buffer.
_BATCH = 16


class Reading(NamedTuple):
    state: int
    send_psn: int
    receive_psn: int
    #: The thread that made it; 0 if that has ended, or is outside the agent's pid namespace.
    thread: int = 0


class Address(NamedTuple):
    device_index: int
    port: int
    number: int


def device_indexes() -> dict[str, int]:
    """May raise OSError."""
    found = {}
    for data, at, length in netlink.dump(_GET_DEVICE, b"", _NETLINK_RDMA):
        values = netlink.attributes(data, at + _HEADER_BYTES, at + length)
        name = values[_DEVICE_NAME].rstrip(b"\0").decode(errors="replace")
        found[name] = _U32.unpack(values[_DEVICE_INDEX])[0]
    return found


def read(addresses: Sequence[Address]) -> list[Reading | None]:
    """Return None for those that the kernel does not know. May raise OSError."""
    readings = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_RDMA) as sock:
        for start in range(0, len(addresses), _BATCH):
            batch = addresses[start : start + _BATCH]
            sock.send(b"".join(map(_request, batch)))  # answered, in order, before this returns
            readings += [_parse(sock.recv(8192, socket.MSG_DONTWAIT)) for _ in batch]
    return readings


def _request(address: Address) -> bytes:
    header = _REQUEST.size, _GET_QUEUE_PAIR, _IS_REQUEST
    device, port, number = address
    return _REQUEST.pack(*header, 8, _DEVICE_INDEX, device, 8, _PORT, port, 8, _NUMBER, number)


def _parse(answer: bytes) -> Reading | None:
    if _KIND.unpack_from(answer)[0] != _GET_QUEUE_PAIR:
        return None
    values = netlink.attributes(answer, _HEADER_BYTES, len(answer))
    if _RECEIVE_PSN not in values:  # the number now belongs to one of another type
        return None
    return Reading(
        values[_STATE][0],
        _U32.unpack(values[_SEND_PSN])[0],
        _U32.unpack(values[_RECEIVE_PSN])[0],
        _U32.unpack(values[_THREAD])[0] if _THREAD in values else 0,
    )
