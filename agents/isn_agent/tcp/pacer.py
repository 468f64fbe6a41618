"""Capping other processes' sockets, for only as long as the guard stands behind it."""

import logging
import math
import socket
from collections.abc import Container, Sequence

from isn_agent.linux.processes import Holder, borrowed, find_holders, is_gone
from isn_agent.tcp import guard, sockets
from isn_agent.tcp.ledger import Ledger

log = logging.getLogger(__name__)

_RENEW_SECONDS = guard.PATIENCE_SECONDS / 5


class _Cap(sockets.Cap):
    def __init__(self, holder: Holder) -> None:
        super().__init__()
        self.holder = holder
        self.wanted_bps: float | None = None

    def entry(self, next_bps: float | None) -> bytes:
        coming = sockets.as_kept(next_bps) if next_bps else 0
        return guard.ENTRY.pack(*self.holder, self.own_bps or 0, self.set_bps or 0, coming)

    def apply(self, bps: float | None) -> None:
        with borrowed(self.holder) as sock:
            self.set(sock, bps)
        self.wanted_bps = bps


class Pacer:
    def __init__(self, channel: socket.socket, ledger: Ledger) -> None:
        channel.setblocking(False)
        self._ledger = ledger
        self._channel: socket.socket | None = channel
        self._caps: dict[int, _Cap] = {}
        self._listed: set[int] = set()
        self._renew_at = 0.0
        self._answer_by = math.inf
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
        except OSError as error:
            if is_gone(error):
                return True
            if not self._warned:
                self._warned = True
                log.warning(
                    "cannot pace the job's sockets (%s), so its flows are only pinned; "
                    "pacing takes the right to ptrace it, such as CAP_SYS_PTRACE",
                    error.strerror,
                )
            return False

    def apply(self, wanted: dict[Holder, float], sending: Container[int], now: float) -> None:
        """Set these caps in payload bits a second, and lift all others. Call it often.

        `sending` has the inodes of the connections that are known to be alive.
        """
        self._hear_guard()
        if not self._channel or now > self._answer_by:
            wanted = {}
        caps = self._caps
        by_inode = {holder.inode: bps for holder, bps in wanted.items()}
        # A new socket's own cap is read first, since the guard must know it before ours is set.
        new = [_Cap(holder) for holder in wanted if holder.inode not in caps]
        del new[guard.MAX_ENTRIES - len(caps) :]
        caps |= {cap.holder.inode: cap for cap in self._set([(c, None) for c in new], sending)}
        ending = [(caps[inode], None) for inode in caps.keys() - by_inode.keys()]
        for cap in self._set(ending, sending):
            del caps[cap.holder.inode]
        changes = [
            (cap, bps)
            for inode, cap in caps.items()
            if (bps := by_inode.get(inode)) and bps != cap.wanted_bps
        ]
        due = changes or caps.keys() != self._listed or (caps and now >= self._renew_at)
        if due and self._tell_guard(by_inode, now):
            self._set(changes, sending)

    def _set(
        self, changes: Sequence[tuple[_Cap, float | None]], sending: Container[int]
    ) -> list[_Cap]:
        """Make the changes. Return the caps that need no second try, as closed sockets do not."""
        done = []
        moved = {}
        for cap, bps in changes:
            try:
                cap.apply(bps)
                done.append(cap)
            except OSError as error:
                if cap.holder.inode not in sending:
                    done.append(cap)
                elif is_gone(error):
                    moved[cap.holder.inode] = cap, bps
        for holder in find_holders(moved):
            cap, bps = moved[holder.inode]
            cap.holder = holder
            try:
                cap.apply(bps)
            except OSError:
                del moved[holder.inode]
        for cap, bps in moved.values():
            cap.wanted_bps = bps
            done.append(cap)
        return done

    def _tell_guard(self, wanted: dict[int, float], now: float) -> bool:
        """Send and record the list of caps, and tell whether the wanted ones may now be set."""
        entries = b"".join(cap.entry(wanted.get(inode)) for inode, cap in self._caps.items())
        self._ledger.record(entries)
        try:
            if self._channel:
                self._channel.send(guard.HEARD + entries, socket.MSG_NOSIGNAL)
        except OSError:
            return False  # it is stalled or gone, as its silence will show
        self._listed = set(self._caps)
        self._renew_at = now + _RENEW_SECONDS
        self._answer_by = min(self._answer_by, now + guard.PATIENCE_SECONDS)
        return True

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
