"""Moving slices between ranks. One thread drives all sockets, and only during an operation."""

import hmac
import select
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from isn_agent import tcp
from isn_agent.session import Session
from synccl.channel import Channel, Outbound
from synccl.errors import CommunicationError
from synccl.rendezvous import Group
from synccl.wire import HEADER, HELLO, Kind, Signature

#: A ring has one flow a rank, which is too few to balance on some fabrics unless it is striped.
_SPARE_PORTS = 3
_MAX_LOW_WATER_BYTES = 32 << 10
_MOVED = HEADER.pack(*Signature(0, Kind.MOVED), 0, 0)


class Receiver(NamedTuple):
    """What an operation expects."""

    #: Slices, by peer.
    expected: Counter[int]
    #: Given peer and index, the slice's final place, or the length of one that must be staged.
    place: Callable[[int, int], memoryview | int]
    #: Called with peer, index and data as each slice completes.
    arrived: Callable[[int, int, memoryview], None] = lambda peer, index, data: None


@dataclass(eq=False)
class _Inbound:
    """One connection. `buffer` is being filled with its hello, a header, or the slice `index`."""

    sock: socket.socket
    header: memoryview
    buffer: memoryview
    scratch: memoryview
    filled: int = 0
    peer: int = -1
    index: int = -1
    low_water: int = 1

    def sleep_until_filled(self) -> None:
        """Have the kernel wake us once for the rest of the buffer, not once for each packet."""
        wanted = min(len(self.buffer) - self.filled, _MAX_LOW_WATER_BYTES)
        if wanted != self.low_water and self.peer >= 0:
            self.low_water = wanted
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)


class Transport:
    def __init__(
        self, rank: int, group: Group, connections: int, timeout: float, isn: Session
    ) -> None:
        self._rank, self._group, self._isn = rank, group, isn
        self._hello = HELLO.pack(group.token, rank)
        self._received_by_closed, self._closing = 0, threading.Lock()
        self._connections, self._timeout = connections, timeout
        self._channels: dict[tuple[int, int], Channel] = {}
        self._inbound: dict[int, _Inbound] = {}
        #: Connections whose next slice belongs to a later operation.
        self._early: list[_Inbound] = []
        self._unflushed: dict[Outbound, None] = {}
        self._blocked: dict[int, Outbound] = {}
        self._signature = Signature(0, Kind.CLOSE)
        self._poll = select.epoll()
        group.listener.setblocking(False)
        self._poll.register(group.listener, select.EPOLLIN)

    def start(self, kind: Kind, dtype: str = "", elements: int = 0, root: int = 0) -> None:
        """Begin the next operation."""
        name = dtype.encode()[:7].ljust(7, b"\0")
        self._signature = Signature(self._signature.sequence + 1, kind, name, root, elements)

    def channel(self, peer: int) -> Channel:
        """Return the present operation's connections to a peer, making them on first use."""
        key = (peer, self._signature.kind)
        if key not in self._channels:
            count = 1 if self._signature.kind == Kind.BARRIER else self._connections
            self._channels[key] = channel = Channel(
                self._connect(self._group.sockets.bind(), peer, 1 / count) for _ in range(count)
            )
            if count == 1 and self._signature.kind == Kind.ALL_REDUCE:
                channel.spares += (self._group.sockets.bind() for _ in range(_SPARE_PORTS))
        return self._channels[key]

    def send(self, peer: int, index: int, payload: memoryview) -> None:
        """Queue a slice. Its memory must stay as it is until the peer can have received it."""
        header = memoryview(HEADER.pack(*self._signature, index, len(payload)))
        channel = self.channel(peer)
        if self._isn.movable:
            self._follow_plan(channel)
        self._unflushed[channel.enqueue(header, payload)] = None

    def finish(self, receiver: Receiver) -> None:
        """Return when all expected slices have arrived and the kernel has all queued ones."""
        early, self._early = self._early, []
        for waiting in early:
            self._poll.register(waiting.sock, select.EPOLLIN)
            self._read(waiting, receiver)
        deadline = time.monotonic() + self._timeout
        while True:
            for held_up in self._blocked.values() if self._isn.movable else ():
                if not held_up.leaving:
                    self._follow_plan(self.channel(held_up.peer))
            self._flush()
            if not self._blocked and not any(receiver.expected.values()):
                return
            events = self._poll.poll(max(deadline - time.monotonic(), 0))
            for fd, _ in events:
                if inbound := self._inbound.get(fd):
                    self._read(inbound, receiver)
                    if inbound.peer < 0:
                        continue
                elif outbound := self._blocked.pop(fd, None):
                    self._poll.unregister(fd)
                    self._unflushed[outbound] = None
                else:
                    self._accept()
                    continue
                deadline = time.monotonic() + self._timeout
            if time.monotonic() >= deadline:
                silent = {*+receiver.expected, *(out.peer for out in self._blocked.values())}
                raise self._error(min(silent), f"was silent for {self._timeout:g} s")

    def received_bytes(self) -> int:
        with self._closing:
            socks = [inbound.sock for inbound in list(self._inbound.values())]
            return self._received_by_closed + sum(tcp.progress(s).received_bytes for s in socks)

    def close(self, in_good_order: bool) -> None:
        """Close every socket. Peers take a close without a farewell for a failure."""
        farewell = HEADER.pack(*Signature(self._signature.sequence + 1, Kind.CLOSE), 0, 0)
        for channel in self._channels.values():
            for outbound in channel:
                with suppress(OSError):
                    if in_good_order:
                        outbound.sock.settimeout(self._timeout)
                        outbound.sock.sendall(farewell, socket.MSG_NOSIGNAL)
                tcp.hang_up(outbound.sock)
            for spare in channel.spares:
                spare.close()
        for outbound in (*self._unflushed, *self._blocked.values()):
            tcp.hang_up(outbound.sock)
        for inbound in self._inbound.values():
            inbound.sock.close()
        self._group.listener.close()
        self._poll.close()

    def _follow_plan(self, channel: Channel) -> None:
        """Move to the connections that ISN has ready, between two slices.

        Only a channel with data to send is moved, because only then must its peer still be there.
        """
        if self._isn.movable.isdisjoint(channel.homes):
            return
        shares = {
            sock: share / len(channel.homes)
            for home in channel.homes
            for sock, share in self._isn.shares(home).items()
        }
        peer, own = channel[0].peer, {*channel.homes, *channel.spares}
        for sock in shares.keys() - {outbound.sock for outbound in channel}:
            channel.append(
                self._connect(sock, peer, 0.0) if sock in own else self._adopt(sock, peer)
            )
        channel.set_shares(shares)
        self._unflushed |= {outbound: None for outbound in channel if outbound.queue}
        for outbound in [out for out in channel if not out.share and out.sock not in own]:
            channel.remove(outbound)
            outbound.queue += (memoryview(_MOVED), memoryview(b""))
            outbound.leaving, self._unflushed[outbound] = True, None

    def _error(self, peer: int, what: str) -> CommunicationError:
        return CommunicationError(
            f"rank {peer} {what}, while rank {self._rank} was in {self._signature}"
        )

    def _connect(self, sock: socket.socket, peer: int, share: float) -> Outbound:
        try:
            sock.settimeout(self._timeout)
            sock.connect(self._group.peers[peer])
            sock.sendall(self._hello)
        except OSError as error:
            sock.close()
            raise self._error(peer, f"could not be reached ({error})") from None
        sock.setblocking(False)
        return Outbound(sock, peer, share)

    def _adopt(self, sock: socket.socket, peer: int) -> Outbound:
        """Greet the peer on a steered connection. Linux does not pace a connection's first ten
        segments, so the hello uses them up."""
        try:
            for start in range(0, HELLO.size, HELLO.size // 10):
                piece = self._hello[start : start + HELLO.size // 10]
                sock.send(piece, socket.MSG_EOR | socket.MSG_NOSIGNAL)
        except OSError as error:
            sock.close()
            raise self._error(peer, f"went away ({error.strerror})") from None
        return Outbound(sock, peer, 0.0)

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            while True:
                sock, _ = self._group.listener.accept()
                sock.setblocking(False)
                header, hello, scratch = (
                    memoryview(bytearray(size)) for size in (HEADER.size, HELLO.size, 0)
                )
                self._inbound[sock.fileno()] = _Inbound(sock, header, hello, scratch)
                self._poll.register(sock, select.EPOLLIN)

    def _flush(self) -> None:
        unflushed, self._unflushed = self._unflushed, {}
        for outbound in unflushed:
            try:
                if outbound.sock.fileno() in self._blocked:
                    continue
                if not outbound.flush():
                    self._blocked[outbound.sock.fileno()] = outbound
                    self._poll.register(outbound.sock, select.EPOLLOUT)
                elif outbound.leaving:
                    tcp.hang_up(outbound.sock)
            except OSError as error:
                if not outbound.leaving or len(outbound.queue) > 2:  # more than its last word
                    raise self._error(outbound.peer, f"went away ({error.strerror})") from None
                outbound.sock.close()

    def _read(self, inbound: _Inbound, receiver: Receiver) -> None:
        """Read until the socket runs dry, a slice completes, or the next one is early."""
        while True:
            if inbound.filled < len(inbound.buffer) and not self._fill(inbound):
                inbound.sleep_until_filled()
                return
            if inbound.peer < 0:
                token, peer = HELLO.unpack(inbound.buffer)
                if not hmac.compare_digest(token, self._group.token):
                    self._drop(inbound)
                    return
                inbound.peer, inbound.buffer, inbound.filled = peer, inbound.header, 0
            elif inbound.index >= 0:
                index, data = inbound.index, inbound.buffer
                inbound.index, inbound.buffer, inbound.filled = -1, inbound.header, 0
                receiver.expected[inbound.peer] -= 1
                inbound.sleep_until_filled()
                receiver.arrived(inbound.peer, index, data)
                return
            elif HEADER.unpack(inbound.header)[1] == Kind.MOVED:
                self._drop(inbound)
                return
            elif not self._begin_slice(inbound, receiver):
                self._poll.unregister(inbound.sock)
                self._early.append(inbound)
                return

    def _fill(self, inbound: _Inbound) -> bool:
        try:
            count = inbound.sock.recv_into(inbound.buffer[inbound.filled :])
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            if inbound.peer >= 0:
                raise self._error(inbound.peer, "went away")
            self._drop(inbound)
        inbound.filled += count
        return inbound.filled == len(inbound.buffer)

    def _drop(self, inbound: _Inbound) -> None:
        """Close a stray connection, or one that its peer has moved from."""
        self._poll.unregister(inbound.sock)
        with self._closing, inbound.sock:
            del self._inbound[inbound.sock.fileno()]
            if inbound.peer >= 0:
                self._received_by_closed += tcp.progress(inbound.sock).received_bytes

    def _begin_slice(self, inbound: _Inbound, receiver: Receiver) -> bool:
        *fields, index, length = HEADER.unpack(inbound.header)
        signature = Signature(*fields)
        if signature.sequence > self._signature.sequence:
            return False
        if signature != self._signature:
            raise self._error(inbound.peer, f"called {signature}")
        place = receiver.place(inbound.peer, index)
        if isinstance(place, int):
            if len(inbound.scratch) < place:
                inbound.scratch = memoryview(bytearray(place))
            place = inbound.scratch[:place]
        if len(place) != length:
            raise self._error(inbound.peer, f"sent {length} bytes where {len(place)} were due")
        inbound.index, inbound.buffer, inbound.filled = index, place, 0
        return True
