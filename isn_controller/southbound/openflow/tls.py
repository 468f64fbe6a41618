"""TLS on a socket that one thread reads while another writes, which `ssl.SSLSocket` cannot bear."""

import socket
import ssl
import threading
from contextlib import suppress
from typing import Any

_CHUNK_BYTES = 1 << 16


class TlsSocket:
    def __init__(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        """Shake hands as the server."""
        self._sock, self._lock = sock, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        while not self._shake_hands():
            self._fill()
        certificate: Any = self._tls.getpeercert()
        self.common_name: str = dict(part[0] for part in certificate["subject"]).get(
            "commonName", ""
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sock, name)

    def recv(self, size: int) -> bytes:
        while True:
            try:
                with self._lock, suppress(ssl.SSLWantReadError):
                    return self._tls.read(size)
            except ssl.SSLEOFError:
                return b""
            self._fill()

    def sendall(self, data: bytes) -> None:
        with self._lock:
            self._tls.write(data)
            data = self._outgoing.read()
        self._sock.sendall(data)

    def _shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._sock.sendall(self._outgoing.read())
        return True

    def _fill(self) -> None:
        data = self._sock.recv(_CHUNK_BYTES)
        with self._lock:
            if data:
                self._incoming.write(data)
            else:
                self._incoming.write_eof()
