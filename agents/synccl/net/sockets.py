"""Making TCP sockets on chosen local addresses."""

import errno
import socket
from collections.abc import Iterable
from itertools import chain, repeat

Address = tuple[str, int]


class Sockets:
    """Binds to the given ports in turn, skipping those in use, and after them to any."""

    def __init__(self, ports: Iterable[int] = ()) -> None:
        self._ports = chain(ports, repeat(0))

    def bind(self, host: str) -> socket.socket:
        sock = socket.socket()
        while True:
            port = next(self._ports)
            try:
                sock.bind((host, port))
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not port:
                    sock.close()
                    raise OSError(error.errno, f"cannot use {host}: {error.strerror}") from None
            else:
                sock.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                return sock

    def listen(self, host: str) -> socket.socket:
        listener = self.bind(host)
        # Lets this user's agent probe, from this port, which way a flow's ACKs would go.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.listen(socket.SOMAXCONN)
        return listener


def address_towards(host: str) -> str:
    """Return the local address that packets to `host` would leave from. None is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))
        return str(sock.getsockname()[0])
