"""Pacing a TCP socket, and reading what the kernel knows about it. Linux only."""

import socket
from contextlib import suppress
from struct import Struct

from isn_agent.flows.progress import Progress

_SO_MAX_PACING_RATE = 47
_RATE = Struct("=Q")  # as a C int it would overflow at 17 Gbit/s
_UNLIMITED = 2**64 - 1
_TCP_INFO = Struct("=44xI4xI72xQ8xI20xQQ16xQQ")


def progress(sock: socket.socket) -> Progress:
    info = sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return Progress(*_TCP_INFO.unpack(info))


def pace(sock: socket.socket, payload_bps: float | None) -> None:
    """Cap the socket's rate, or with None lift the cap. The kernel never lifts it by itself."""
    rate = _UNLIMITED if payload_bps is None else int(as_kept(payload_bps) / 8)
    sock.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, _RATE.pack(rate))


def as_kept(payload_bps: float) -> float:
    """Return a cap as the kernel keeps it, in whole bytes a second."""
    return max(1, round(payload_bps / 8)) * 8.0


def pacing_bps(sock: socket.socket) -> float | None:
    (rate,) = _RATE.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, _RATE.size))
    return None if rate == _UNLIMITED else rate * 8.0


def lowest(*caps_bps: float | None) -> float | None:
    return min(filter(None, caps_bps), default=None)


def hang_up(sock: socket.socket) -> None:
    """Close a socket so that its peer is told, even if a forked child still holds a copy."""
    with sock, suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
