"""Moving slices between ranks. One thread drives all sockets, and only while it has work."""

import os
import select
import threading
from contextlib import suppress
from socket import socket

from isn_agent.tcp.sockets import hang_up
from synccl.net.channel import Channel, Outbound
from synccl.net.connections import Connections
from synccl.net.inbound import Halt, Inbound, PeerGoneError, Receiver
from synccl.net.wire import Pattern


class Transport:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        ends = connections.ends
        self._received_by_closed = 0
        self._closing = threading.Lock()
        self._inbound: dict[int, Inbound] = {}
        #: Connections whose next slice is not wanted yet.
        self._early: list[Inbound] = []
        self._unflushed: dict[Outbound, None] = {}
        self._blocked: dict[int, Outbound] = {}
        self._poll = select.epoll()
        self._bell: int | None = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll.register(self._bell, select.EPOLLIN)
        self._listeners = {listener.fileno(): listener for listener in ends.listeners}
        for listener in ends.listeners:
            listener.setblocking(False)
            self._poll.register(listener, select.EPOLLIN)

    def send(self, peer: int, pattern: Pattern, header: bytes, payload: memoryview) -> None:
        """Queue a slice. Its memory must stay as it is until it has been flushed."""
        channel = self.connections.channel(peer, pattern)
        self._follow_plan(channel)
        self._unflushed[channel.enqueue(memoryview(header), payload)] = None

    def flush(self) -> set[int]:
        """Write what the kernel will take, and return the peers for which more is waiting."""
        for held_up in list(self._blocked.values()) if self.connections.isn.movable else ():
            if not held_up.leaving:
                self._follow_plan(self.connections.channels[held_up.peer, held_up.pattern])
        unflushed = self._unflushed
        self._unflushed = {}
        for outbound in unflushed:
            try:
                if outbound.sock.fileno() in self._blocked:
                    continue
                if not outbound.flush():
                    self._blocked[outbound.sock.fileno()] = outbound
                    self._poll.register(outbound.sock, select.EPOLLOUT)
                elif outbound.leaving:
                    hang_up(outbound.sock)
            except OSError as error:
                outbound.sock.close()
                raise PeerGoneError(outbound.peer, f"went away ({error.strerror})") from None
        return {outbound.peer for outbound in self._blocked.values()}

    def resume(self, receiver: Receiver) -> None:
        """Offer the slices that were early again."""
        early = self._early
        self._early = []
        for inbound in early:
            self._poll.register(inbound.sock, select.EPOLLIN)
            self._read(inbound, receiver)

    def wait(self, receiver: Receiver, seconds: float | None) -> bool:
        """Serve the sockets that are ready, or next become so. Tell whether a peer did anything."""
        heard = False
        for fd, _ in self._poll.poll(seconds):
            if inbound := self._inbound.get(fd):
                self._read(inbound, receiver)
                heard |= inbound.peer >= 0
            elif outbound := self._blocked.pop(fd, None):
                self._poll.unregister(fd)
                self._unflushed[outbound] = None
                heard = True
            elif fd == self._bell:
                os.eventfd_read(fd)
            else:
                self._accept(self._listeners[fd])
        return heard

    def wake(self) -> None:
        """From any thread: have `wait` return."""
        with self._closing:
            if self._bell is not None:
                os.eventfd_write(self._bell, 1)

    def received_bytes(self) -> int:
        with self._closing:
            still_open = list(self._inbound.values())
            return self._received_by_closed + sum(each.received_bytes() for each in still_open)

    def close(self) -> None:
        self.connections.close()
        for outbound in (*self._unflushed, *self._blocked.values()):
            hang_up(outbound.sock)
        for inbound in list(self._inbound.values()):
            self._drop(inbound)
        for listener in self._listeners.values():
            listener.close()
        self._poll.close()
        with self._closing:
            if self._bell is not None:
                os.close(self._bell)
            self._bell = None

    def _follow_plan(self, channel: Channel) -> None:
        if self.connections.may_move(channel):
            leaving = self.connections.move(channel)
            waiting = [outbound for outbound in channel if outbound.queue]
            self._unflushed |= dict.fromkeys([*waiting, *leaving])

    def _accept(self, listener: socket) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                sock, _ = listener.accept()
                sock.setblocking(False)
                self._inbound[sock.fileno()] = Inbound(sock, self.connections.ends.token)
                self._poll.register(sock, select.EPOLLIN)

    def _read(self, inbound: Inbound, receiver: Receiver) -> None:
        if (halt := inbound.read(receiver)) is not Halt.DRY:
            self._poll.unregister(inbound.sock)
            if halt is Halt.EARLY:
                self._early.append(inbound)
            else:
                self._drop(inbound)

    def _drop(self, inbound: Inbound) -> None:
        with self._closing, inbound.sock:
            del self._inbound[inbound.sock.fileno()]
            if inbound.peer >= 0:
                self._received_by_closed += inbound.received_bytes()
