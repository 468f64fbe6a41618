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

    def bind(self, host: str, device: str = "") -> socket.socket:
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
                if device:
                    bind_to_device(sock, device)
                return sock

    def listen(self, host: str) -> socket.socket:
        listener = self.bind(host)
        # Lets this user's agent probe, from this port, which way a flow's ACKs would go.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.listen(socket.SOMAXCONN)
        return listener


def bind_to_device(sock: socket.socket, device: str) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())


def device_of(sock: socket.socket) -> str:
    """Return the device that a socket is bound to, if any."""
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0").decode()


def listen_on_device(address: Address, device: str) -> socket.socket:
    """Return a second listener for an address, which gets the connections that come by `device`.

    They are bound to it from their first packet, so their ACKs leave by it.
    """
    listener = socket.socket()
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        bind_to_device(listener, device)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def address_towards(host: str) -> str:
    """Return the local address that packets to `host` would leave from. None is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((host, 9))
        return str(sock.getsockname()[0])
