"""The receiving side: one connection, read straight into the place where its data belongs."""

import hmac
import socket
from enum import Enum, auto
from typing import Protocol

import numpy as np

from isn_agent.tcp.sockets import progress
from synccl.arrays import Array, DType, as_bytes
from synccl.net.wire import HEADER, HELLO, Header

_MAX_LOW_WATER_BYTES = 512 << 10


class PeerError(Exception):
    """A rank has done something wrong. The text follows its name."""

    def __init__(self, peer: int, what: str) -> None:
        super().__init__(f"rank {peer} {what}")


class PeerGoneError(PeerError):
    pass


class Receiver(Protocol):
    def place(self, peer: int, header: Header) -> Array | DType | None:
        """Return where a slice goes; or its type, to borrow a place; or None, to be asked later."""

    def arrived(self, peer: int, header: Header, data: Array) -> None: ...


class Halt(Enum):
    """Why reading stopped."""

    DRY = auto()
    EARLY = auto()
    #: A stray, or a connection that its peer has closed between two slices.
    ENDED = auto()


class Inbound:
    def __init__(self, sock: socket.socket, token: bytes) -> None:
        self.sock, self.peer, self._token = sock, -1, token
        self._head, self._scratch = memoryview(bytearray(HEADER.size)), np.empty(0, np.uint8)
        #: What is being filled: the hello, a header, or the data of `_slice`.
        self._buffer, self._filled = memoryview(bytearray(HELLO.size)), 0
        self._slice: tuple[Header, Array] | None = None
        self._low_water = 1
        self._read_bytes = 0

    def received_bytes(self) -> int:
        """Return the kernel's count, which includes unread data; or else what has been read."""
        try:
            return progress(self.sock).received_bytes
        except OSError:
            return self._read_bytes

    def read(self, receiver: Receiver) -> Halt:
        """Read until the socket runs dry, a slice completes, or the next one is early."""
        while True:
            if self._filled < len(self._buffer) and (halt := self._fill()):
                return halt
            if self.peer < 0:
                token, peer = HELLO.unpack(self._buffer)
                if not hmac.compare_digest(token, self._token):
                    return Halt.ENDED
                self.peer, self._buffer, self._filled = peer, self._head, 0
            elif done := self._slice:
                self._slice, self._buffer, self._filled = None, self._head, 0
                self._sleep_until_filled()
                receiver.arrived(self.peer, *done)
                return Halt.DRY
            else:
                header = Header._make(HEADER.unpack(self._head))
                if (place := receiver.place(self.peer, header)) is None:
                    return Halt.EARLY
                if not isinstance(place, np.ndarray):
                    if len(self._scratch) < (size := header.length * place.itemsize):
                        self._scratch = np.empty(size, np.uint8)
                    place = self._scratch[:size].view(place)
                self._slice, self._buffer, self._filled = (header, place), as_bytes(place), 0

    def _fill(self) -> Halt | None:
        try:
            count = self.sock.recv_into(self._buffer[self._filled :])
        except BlockingIOError:
            count = None
        except OSError as error:
            if self.peer < 0:
                return Halt.ENDED
            raise PeerGoneError(self.peer, f"went away ({error.strerror})") from None
        if count == 0:
            if self.peer >= 0 and (self._filled or self._slice):
                raise PeerGoneError(self.peer, "went away")
            return Halt.ENDED
        self._filled += count or 0
        self._read_bytes += count or 0
        if self._filled == len(self._buffer):
            return None
        self._sleep_until_filled()
        return Halt.DRY

    def _sleep_until_filled(self) -> None:
        """Have the kernel wake us once for the rest of the buffer, not once for each packet."""
        wanted = min(len(self._buffer) - self._filled, _MAX_LOW_WATER_BYTES)
        if wanted != self._low_water and self.peer >= 0:
            self._low_water = wanted
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wanted)
