"""Moving slices between ranks. One thread drives all sockets, and only while it has work."""

import os
import select
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from isn_agent.client.session import Session
from isn_agent.tcp.sockets import hang_up
from synccl.net.channel import Channel, Outbound
from synccl.net.devices import Devices
from synccl.net.inbound import Halt, Inbound, PeerGoneError, Receiver
from synccl.net.sockets import Address, Sockets, device_of
from synccl.net.wire import HELLO, Pattern
from synccl.settings import Settings

#: A ring has one flow a rank, which is too few to balance on some fabrics unless it is striped.
_SPARE_PORTS = 3
#: An operation that sends less to each peer is over before a plan could help it.
_MIN_PLANNED_BYTES = 16 << 10
#: For a connection that is bound to a device, before it is tried by the host's own routes.
_BOUND_CONNECT_SECONDS = 5.0


class Ends(NamedTuple):
    """Where a group's connections start and end. NIC `i` of one rank talks to NIC `i` of others."""

    name: str
    rank: int
    #: Opens every data connection, so that strays are not taken for ranks.
    token: bytes
    sockets: Sockets
    listeners: list[socket.socket]
    #: By rank and NIC: where it listens.
    peers: list[list[Address]]
    devices: Devices


class Transport:
    def __init__(self, ends: Ends, settings: Settings) -> None:
        self.isn = Session(settings.job, settings.weight, reconnects=True)
        self._ends = ends
        self._settings = settings
        self._hello = HELLO.pack(ends.token, ends.rank)
        self._received_by_closed = 0
        self._closing = threading.Lock()
        self._channels: dict[tuple[int, Pattern], Channel] = {}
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

    def announce(self, pattern: Pattern, bytes_by_peer: Mapping[int, int]) -> None:
        """Tell ISN what is about to be sent to other hosts."""
        if max(bytes_by_peer.values(), default=_MIN_PLANNED_BYTES) < _MIN_PLANNED_BYTES:
            return
        sizes: dict[socket.socket, int] = {}
        peers = self._ends.peers
        spares = []
        for peer, size in bytes_by_peer.items():
            if size and peers[peer][0][0] != peers[self._ends.rank][0][0]:
                channel = self._channel(peer, pattern)
                mean = channel.size.add(size)
                sizes |= dict.fromkeys(channel.homes, mean // len(channel.homes))
                spares = channel.spares
        name = f"{pattern.name.lower()}@{self._ends.name}"
        self.isn.begin(name, pattern.value, sizes, spares)

    def send(self, peer: int, pattern: Pattern, header: bytes, payload: memoryview) -> None:
        """Queue a slice. Its memory must stay as it is until it has been flushed."""
        channel = self._channel(peer, pattern)
        if self.isn.movable:
            self._follow_plan(channel)
        self._unflushed[channel.enqueue(memoryview(header), payload)] = None

    def flush(self) -> set[int]:
        """Write what the kernel will take, and return the peers for which more is waiting."""
        for held_up in list(self._blocked.values()) if self.isn.movable else ():
            if not held_up.leaving:
                self._follow_plan(self._channels[held_up.peer, held_up.pattern])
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
        self.isn.close()
        for channel in self._channels.values():
            for outbound in channel:
                hang_up(outbound.sock)
            for spare in channel.spares:
                spare.close()
        for outbound in (*self._unflushed, *self._blocked.values()):
            hang_up(outbound.sock)
        for inbound in list(self._inbound.values()):
            self._drop(inbound)
        for listener in self._ends.listeners:
            listener.close()
        self._poll.close()
        with self._closing:
            if self._bell is not None:
                os.close(self._bell)
            self._bell = None

    def _channel(self, peer: int, pattern: Pattern) -> Channel:
        """Return a pattern's connections to a peer, making them on first use."""
        if (peer, pattern) not in self._channels:
            ends = self._ends
            rails = list(zip(ends.peers[ends.rank], ends.peers[peer], strict=True))
            rails = rails[:1] if pattern is Pattern.SMALL else rails * self._settings.connections
            self._channels[peer, pattern] = channel = Channel(
                Outbound(self._open(own[0], peer, far), peer, pattern) for own, far in rails
            )
            if len(rails) == 1 and pattern is Pattern.RING:
                host = rails[0][0][0]
                device = device_of(channel.homes[0])
                channel.spares += (ends.sockets.bind(host, device) for _ in range(_SPARE_PORTS))
        return self._channels[peer, pattern]

    def _open(self, host: str, peer: int, far: Address) -> socket.socket:
        """Return a new connection from an own address, by that address's NIC if it can be."""
        sockets = self._ends.sockets
        devices = self._ends.devices
        if devices.is_on_this_host(far[0]):
            # A listener that is bound to a device can answer no other of this host's addresses.
            return self._connect(sockets.bind(far[0]), peer, far)
        if not devices.is_misrouted(host, far[0]):
            return self._connect(sockets.bind(host), peer, far)
        if device := devices.bound.get(host):
            with suppress(PeerGoneError):
                seconds = min(_BOUND_CONNECT_SECONDS, self._settings.timeout / 4)
                return self._connect(sockets.bind(host, device), peer, far, seconds)
        sock = self._connect(sockets.bind(host), peer, far)
        if device:
            devices.give_up(host, f"{far[0]} does not answer by that NIC; check its link")
        return sock

    def _follow_plan(self, channel: Channel) -> None:
        """Move to the connections that ISN has ready, between two slices.

        Only a channel with data to send is moved, because only then must its peer still be there.
        """
        if self.isn.movable.isdisjoint(channel.homes):
            return
        shares = {
            sock: share / len(channel.homes)
            for home in channel.homes
            for sock, share in self.isn.shares(home).items()
        }
        peer = channel[0].peer
        pattern = channel[0].pattern
        own = {*channel.homes, *channel.spares}
        for sock in shares.keys() - {outbound.sock for outbound in channel}:
            if sock in own:
                self._connect(sock, peer, self._ends.peers[peer][0])
            else:
                self._greet(sock, peer)
            channel.append(Outbound(sock, peer, pattern))
        channel.set_shares(shares)
        self._unflushed |= {outbound: None for outbound in channel if outbound.queue}
        for outbound in [out for out in channel if not out.share and out.sock not in own]:
            channel.remove(outbound)
            outbound.leaving = True
            self._unflushed[outbound] = None

    def _connect(
        self, sock: socket.socket, peer: int, address: Address, seconds: float | None = None
    ) -> socket.socket:
        try:
            sock.settimeout(seconds or self._settings.timeout)
            sock.connect(address)
            sock.sendall(self._hello)
        except OSError as error:
            sock.close()
            raise PeerGoneError(peer, f"could not be reached at {address[0]} ({error})") from None
        sock.setblocking(False)
        return sock

    def _greet(self, sock: socket.socket, peer: int) -> None:
        """Greet the peer on a steered connection. Linux does not pace a connection's first ten
        segments, so the hello uses them up."""
        try:
            for start in range(0, HELLO.size, HELLO.size // 10):
                piece = self._hello[start : start + HELLO.size // 10]
                sock.send(piece, socket.MSG_EOR | socket.MSG_NOSIGNAL)
        except OSError as error:
            sock.close()
            raise PeerGoneError(peer, f"went away ({error.strerror})") from None

    def _accept(self, listener: socket.socket) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                sock, _ = listener.accept()
                sock.setblocking(False)
                self._inbound[sock.fileno()] = Inbound(sock, self._ends.token)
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
