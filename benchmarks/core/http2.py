"""One streaming gRPC call on its own connection, in as little HTTP/2 as will carry it.

A thousand agents on gRPC's own client would take the core that the daemon needs. This never blocks
a sender: what flow control holds back waits in an outbox, and so shows up as lag.
"""

import socket
from struct import Struct, pack

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ACK = _END_STREAM = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SETTING = 4
_DEFAULT_WINDOW = 65_535
_OUR_WINDOW = 1 << 30
_MAX_FRAME_BYTES = 16_384
_STREAM = 1
#: The length and the type share a word.
_FRAME = Struct("!IBI")
_MESSAGE = Struct("!xI")


def _frame(kind: int, flags: int, stream: int, body: bytes = b"") -> bytes:
    return _FRAME.pack(len(body) << 8 | kind, flags, stream) + body


def _opening(path: str) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": path,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    literals = (f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0, pack("!HI", _INITIAL_WINDOW_SETTING, _OUR_WINDOW))
        + _frame(_WINDOW_UPDATE, 0, 0, pack("!I", _OUR_WINDOW))
        + _frame(_HEADERS, _END_HEADERS, _STREAM, "".join(literals).encode())
    )


class Call:
    def __init__(self, port: int, path: str) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.ended = False
        self._outbox = bytearray()
        self._frames = bytearray()
        self._messages = bytearray()
        #: What may still be sent: on the connection, and on the stream.
        self._windows = {0: _DEFAULT_WINDOW, _STREAM: _DEFAULT_WINDOW}
        self._initial_window = _DEFAULT_WINDOW
        self._received_bytes = 0
        self._write(_opening(path))

    def send(self, message: bytes) -> None:
        self._outbox += _MESSAGE.pack(len(message)) + message
        self._flush()

    def receive(self) -> list[bytes]:
        """Read the socket once, and return the messages that are now complete."""
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError:
            data = b""
        if not data:
            self.ended = True
        self._frames += data
        while len(self._frames) >= _FRAME.size:
            word, flags, stream = _FRAME.unpack_from(self._frames)
            end = _FRAME.size + (word >> 8)
            if len(self._frames) < end:
                break
            self._take(word & 0xFF, flags, stream, bytes(self._frames[_FRAME.size : end]))
            del self._frames[:end]
        self._flush()

        messages = []
        while len(self._messages) >= _MESSAGE.size:
            end = _MESSAGE.size + _MESSAGE.unpack_from(self._messages)[0]
            if len(self._messages) < end:
                break
            messages.append(bytes(self._messages[_MESSAGE.size : end]))
            del self._messages[:end]
        return messages

    def _take(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        if kind == _DATA:
            self._messages += body
            self._received_bytes += len(body)
            if self._received_bytes > _OUR_WINDOW // 2:
                more = pack("!I", self._received_bytes)
                self._write(_frame(_WINDOW_UPDATE, 0, 0, more))
                self._write(_frame(_WINDOW_UPDATE, 0, _STREAM, more))
                self._received_bytes = 0
        elif kind == _WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(body, "big")
        elif kind == _SETTINGS and not flags & _ACK:
            settings = dict(Struct("!HI").iter_unpack(body))
            window = settings.get(_INITIAL_WINDOW_SETTING, self._initial_window)
            self._windows[_STREAM] += window - self._initial_window
            self._initial_window = window
            self._write(_frame(_SETTINGS, _ACK, 0))
        elif kind == _PING and not flags & _ACK:
            self._write(_frame(_PING, _ACK, 0, body))
        elif kind in (_RESET, _GOAWAY) or (kind == _HEADERS and flags & _END_STREAM):
            self.ended = True

    def _flush(self) -> None:
        while (size := min(len(self._outbox), _MAX_FRAME_BYTES, *self._windows.values())) > 0:
            self._write(_frame(_DATA, 0, _STREAM, bytes(self._outbox[:size])))
            del self._outbox[:size]
            self._windows[0] -= size
            self._windows[_STREAM] -= size

    def _write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except ConnectionError:
            self.ended = True
