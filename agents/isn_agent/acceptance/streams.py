"""TCP between two hosts: round trips, and bandwidth. Each function may raise OSError."""

import socket
import statistics
import time
from contextlib import suppress

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance import pattern

_MESSAGE_BYTES = 64
#: The part of a bulk transfer that is left out of its rate, while TCP finds its pace.
_WARM_UP, _SAMPLES = 0.2, 200


def read_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the other end hung up")
        data += more
    return data


def ping(sock: socket.socket, round_: pb.Round, found: pb.Measurement) -> None:
    end = time.perf_counter() + round_.seconds
    for number in range(round_.packets):
        began = time.perf_counter()
        sock.sendall(pattern.piece(number, _MESSAGE_BYTES))
        answer = read_exactly(sock, _MESSAGE_BYTES)
        found.round_trip_seconds.append(time.perf_counter() - began)
        found.checked_bytes += _MESSAGE_BYTES
        found.corrupt |= not pattern.matches(answer, number)
        if began > end:
            return


def echo(sock: socket.socket) -> None:
    with suppress(OSError):  # the sender is the judge
        while data := sock.recv(_MESSAGE_BYTES):
            sock.sendall(data)


def pour(sock: socket.socket, seconds: float) -> None:
    """Send until the receiver has had enough, and hangs up."""
    sent, end = 0, time.monotonic() + 2 * seconds + 1
    with suppress(OSError):
        while time.monotonic() < end:
            sent += sock.send(pattern.piece(sent, pattern.MAX_PIECE))


def drink(sock: socket.socket, seconds: float, found: pb.Measurement) -> None:
    """The rate is the slope of bytes over time, which one late look at the clock hardly moves."""
    buffer, samples = memoryview(bytearray(pattern.MAX_PIECE)), list[tuple[float, int]]()
    began, total, intact = time.monotonic(), 0, True
    sample_at, now = began + _WARM_UP * seconds, began
    sock.settimeout(seconds / 20)
    try:
        while now < began + seconds:
            size = 0
            with suppress(TimeoutError):
                if not (size := sock.recv_into(buffer)):
                    raise ConnectionResetError("the sender hung up")
            if (now := time.monotonic()) >= sample_at:
                samples.append((now - began, total + size))
                sample_at = now + seconds / _SAMPLES
            intact &= pattern.matches(buffer[:size], total)
            total += size
    finally:
        found.checked_bytes, found.corrupt = total, not intact
    if len(samples) > 1:
        found.payload_bps = 8 * statistics.linear_regression(*zip(*samples, strict=True)).slope
