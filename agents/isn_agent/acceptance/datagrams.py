"""UDP, one way: how many small packets arrive, and how large a one can."""

import socket
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from struct import Struct

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance import pattern

#: A token and a number. Only the small packets that count have a number above 0.
_HEAD = Struct("!16sI")
_IP_UDP_BYTES, SMALL_BYTES, _OF_EACH_SIZE = 28, 84, 8
#: Sets "don't fragment", whatever the kernel believes about the path.
_IP_MTU_DISCOVER, _PROBE = 10, 3
_ARP_SECONDS = 0.1


def send(
    sock: socket.socket, round_: pb.Round, transfer: pb.Transfer, stop: threading.Event
) -> None:
    sock.setsockopt(socket.SOL_IP, _IP_MTU_DISCOVER, _PROBE)

    def put(number: int, size: int, least_gap: float) -> None:
        body = pattern.piece(number, size - _IP_UDP_BYTES - _HEAD.size)
        with suppress(OSError):  # too large for the NIC, or unreachable: it counts as lost
            sock.sendto(_HEAD.pack(transfer.token, number) + body, (transfer.dst, round_.port))
        stop.wait(max(least_gap, size * 8 / transfer.payload_bps))

    put(0, SMALL_BYTES, _ARP_SECONDS)
    for size in [*round_.sizes] * _OF_EACH_SIZE:
        put(0, size, 0)
    for number in range(1, round_.packets + 1):
        if stop.is_set():
            return
        put(number, SMALL_BYTES, round_.seconds / round_.packets)
    stop.wait(_ARP_SECONDS)  # lets the last one arrive


def receive(
    sock: socket.socket, measurements: Mapping[bytes, pb.Measurement], stop: threading.Event
) -> None:
    """Count what comes, until nothing more does after `stop`."""
    seen: dict[bytes, set[int]] = defaultdict(lambda: {0})
    while True:
        try:
            packet = sock.recv(1 << 16)
        except TimeoutError:
            packet = b""
        token, number = _HEAD.unpack(packet[: _HEAD.size].ljust(_HEAD.size, b"\0"))
        if (found := measurements.get(token)) is not None:
            seen[token].add(number)
            found.received = len(seen[token]) - 1
            found.largest = max(found.largest, len(packet) + _IP_UDP_BYTES)
            found.checked_bytes += len(packet) - _HEAD.size
            found.corrupt |= not pattern.matches(packet[_HEAD.size :], number)
        elif stop.is_set():
            return
