"""Making TCP sockets on one local address."""

import errno
import socket
from collections.abc import Iterable
from itertools import chain, repeat

Address = tuple[str, int]


class Sockets:
    """Binds to the given ports in turn, skipping those in use, and after them to any."""

    def __init__(self, host: str, ports: Iterable[int] = ()) -> None:
        self.host = host
        self._ports = chain(ports, repeat(0))

    def bind(self) -> socket.socket:
        sock = socket.socket()
        while True:
            port = next(self._ports)
            try:
                sock.bind((self.host, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not port:
                    sock.close()
                    raise
            else:
                sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                return sock
