"""Capping other processes' sockets, for only as long as the guard stands behind it."""

import errno
import logging
import math
import socket
from collections.abc import Container
from dataclasses import dataclass
from itertools import islice

from isn_agent import guard, tcp
from isn_agent.processes import Holder, borrowed, find_holders

log = logging.getLogger(__name__)

_RENEW_SECONDS = guard.PATIENCE_SECONDS / 5


@dataclass(slots=True)
class _Cap:
    holder: Holder
    #: The application's own cap, which is never exceeded, and is put back.
    own_bps: float | None
    wanted_bps: float | None = None
    #: As the kernel gives it back.
    set_bps: float | None = None


class Pacer:
    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel: socket.socket | None = channel
        self._caps: dict[int, _Cap] = {}
        self._listed: set[int] = set()
        self._renew_at, self._answer_by = 0.0, math.inf
        self._warned = False

    @property
    def guarded(self) -> bool:
        return self._channel is not None

    def may_pace(self, holder: Holder | None) -> bool:
        """Tell whether this process has the right to; the first time that it lacks it, say so."""
        try:
            if holder is None:
                raise PermissionError(0, "its descriptors are closed to this user")
            with borrowed(holder):
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError as error:
            if error.errno != errno.EBADF and not self._warned:  # not just now been closed
                self._warned = True
                log.warning(
                    "cannot pace the job's sockets (%s), so its flows are only pinned; "
                    "pacing takes the right to ptrace it, such as CAP_SYS_PTRACE",
                    error.strerror,
                )
            return False

    def apply(self, wanted: dict[Holder, float], now: float) -> None:
        """Set these caps in payload bits a second, and lift all others. Call it often."""
        self._hear_guard()
        if not self._channel or now > self._answer_by:
            wanted = {}
        by_inode = {h.inode: bps for h, bps in islice(wanted.items(), guard.MAX_ENTRIES)}
        for inode in self._caps.keys() - by_inode.keys():
            self._set(self._caps.pop(inode), None)
        for holder in wanted:
            if holder.inode in by_inode and holder.inode not in self._caps:
                self._caps[holder.inode] = cap = _Cap(holder, None)
                self._set(cap, None)  # reads its own cap
        if self._caps.keys() != self._listed or (self._caps and now >= self._renew_at):
            self._tell_guard(now)
        for inode, cap in self._caps.items():
            if cap.wanted_bps != by_inode[inode] and inode in self._listed:
                self._set(cap, by_inode[inode])

    def _set(self, cap: _Cap, bps: float | None, searched: bool = False) -> None:
        cap.wanted_bps = bps
        try:
            with borrowed(cap.holder) as sock:
                if (found := tcp.pacing_bps(sock)) != cap.set_bps:
                    cap.own_bps = found  # the application has set it since
                if (least := min(filter(None, (bps, cap.own_bps)), default=None)) != found:
                    tcp.pace(sock, least)
                cap.set_bps = tcp.pacing_bps(sock)
        except OSError:
            if not searched and (holders := find_holders([cap.holder.inode])):
                cap.holder = holders[0]
                self._set(cap, bps, searched=True)

    def forget_closed(self, open_inodes: Container[int]) -> None:
        """Spare the search for sockets whose connections have ended."""
        for inode in [inode for inode in self._caps if inode not in open_inodes]:
            del self._caps[inode]

    def _tell_guard(self, now: float) -> None:
        entries = (guard.ENTRY.pack(*cap.holder, cap.own_bps or 0) for cap in self._caps.values())
        try:
            if self._channel:
                self._channel.send(guard.HEARD + b"".join(entries), socket.MSG_NOSIGNAL)
        except OSError:
            return  # it is stalled or gone, as its silence will show
        self._listed, self._renew_at = set(self._caps), now + _RENEW_SECONDS
        self._answer_by = min(self._answer_by, now + guard.PATIENCE_SECONDS)

    def _hear_guard(self) -> None:
        while self._channel:
            try:
                answer = self._channel.recv(1)
            except BlockingIOError:
                return
            except OSError:
                answer = b""
            if answer == guard.LIFTED:
                self._listed = set()
                for cap in self._caps.values():
                    cap.wanted_bps = None
            elif answer:
                self._answer_by = math.inf
            else:
                log.warning("the guard process has ended, so flows are only pinned from now on")
                self._channel = None
