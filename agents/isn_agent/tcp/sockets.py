"""Pacing a TCP socket, and reading what the kernel knows about it. Linux only."""

import socket
from contextlib import suppress
from struct import Struct

from isn_agent.flows.progress import Progress

_SO_MAX_PACING_RATE = 47
_RATE = Struct("=Q")  # as a C int it would overflow at 17 Gbit/s
_UNLIMITED = 2**64 - 1
#: The fields of `Progress` in a `tcp_info`. The last two came with Linux 4.19.
TCP_INFO = Struct("=44xI4xI72xQ8xI20xQQ16xQQ")


class NoCountersError(OSError):
    def __init__(self) -> None:
        super().__init__("this kernel's TCP_INFO has no count of bytes sent; it takes Linux 4.19")


def progress(sock: socket.socket) -> Progress:
    info = sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, TCP_INFO.size)
    if len(info) < TCP_INFO.size:
        raise NoCountersError
    return Progress(*TCP_INFO.unpack(info))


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


class Cap:
    """ISN's cap on a socket. The application's own is never exceeded, and is put back."""

    def __init__(self) -> None:
        self.own_bps: float | None = None
        #: What the socket was left with, as the kernel gives it back.
        self.set_bps: float | None = None

    def set(self, sock: socket.socket, payload_bps: float | None) -> None:
        found = pacing_bps(sock)
        if found != self.set_bps:
            self.own_bps = found  # the application has set it since
        if (least := self.within_own(payload_bps)) != found:
            pace(sock, least)
        self.set_bps = pacing_bps(sock)

    def within_own(self, payload_bps: float | None) -> float | None:
        return min(filter(None, (payload_bps, self.own_bps)), default=None)


def hang_up(sock: socket.socket) -> None:
    """Close a socket so that its peer is told, even if a forked child still holds a copy."""
    with sock, suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
