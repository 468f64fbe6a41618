"""A rank's outgoing connections: made on first use, announced to ISN, and moved as it says."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from isn_agent.client.session import Session
from isn_agent.tcp.sockets import hang_up
from synccl.net.channel import Channel, Outbound
from synccl.net.devices import Devices
from synccl.net.inbound import PeerGoneError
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


class Connections:
    def __init__(self, ends: Ends, settings: Settings) -> None:
        self.isn = Session(settings.job, settings.weight, reconnects=True, dormant=True)
        self.ends = ends
        self.channels: dict[tuple[int, Pattern], Channel] = {}
        self._settings = settings
        self._hello = HELLO.pack(ends.token, ends.rank)

    def announce(self, pattern: Pattern, bytes_by_peer: Mapping[int, int]) -> None:
        """Tell ISN what is about to be sent to other hosts."""
        if max(bytes_by_peer.values(), default=_MIN_PLANNED_BYTES) < _MIN_PLANNED_BYTES:
            return
        sizes: dict[socket.socket, int] = {}
        peers = self.ends.peers
        spares = []
        for peer, size in bytes_by_peer.items():
            if size and peers[peer][0][0] != peers[self.ends.rank][0][0]:
                channel = self.channel(peer, pattern)
                mean = channel.size.add(size)
                sizes |= dict.fromkeys(channel.homes, mean // len(channel.homes))
                spares = channel.spares
        if sizes:
            self.isn.start()
        name = f"{pattern.name.lower()}@{self.ends.name}"
        self.isn.begin(name, pattern.value, sizes, spares)

    def channel(self, peer: int, pattern: Pattern) -> Channel:
        """Return a pattern's connections to a peer, making them on first use."""
        if (peer, pattern) not in self.channels:
            ends = self.ends
            rails = list(zip(ends.peers[ends.rank], ends.peers[peer], strict=True))
            rails = rails[:1] if pattern is Pattern.SMALL else rails * self._settings.connections
            self.channels[peer, pattern] = channel = Channel(
                Outbound(self._open(own[0], peer, far), peer, pattern) for own, far in rails
            )
            if len(rails) == 1 and pattern is Pattern.RING:
                host = rails[0][0][0]
                device = device_of(channel.homes[0])
                channel.spares += (ends.sockets.bind(host, device) for _ in range(_SPARE_PORTS))
        return self.channels[peer, pattern]

    def may_move(self, channel: Channel) -> bool:
        """Tell whether ISN has other connections ready for it."""
        return not self.isn.movable.isdisjoint(channel.homes)

    def move(self, channel: Channel) -> list[Outbound]:
        """Move to those connections, and return the ones that are to close once they have drained.

        Move only a channel with data to send, because only then must its peer still be there.
        """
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
                self._connect(sock, peer, self.ends.peers[peer][0])
            else:
                self._greet(sock, peer)
            channel.append(Outbound(sock, peer, pattern))
        channel.set_shares(shares)
        leaving = [out for out in channel if not out.share and out.sock not in own]
        for outbound in leaving:
            channel.remove(outbound)
            outbound.leaving = True
        return leaving

    def close(self) -> None:
        self.isn.close()
        for channel in self.channels.values():
            for outbound in channel:
                hang_up(outbound.sock)
            for spare in channel.spares:
                spare.close()

    def _open(self, host: str, peer: int, far: Address) -> socket.socket:
        """Return a new connection from an own address, by that address's NIC if it can be."""
        sockets = self.ends.sockets
        devices = self.ends.devices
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

    def _connect(
        self, sock: socket.socket, peer: int, address: Address, seconds: float | None = None
    ) -> socket.socket:
        if address[0] == sock.getsockname()[0]:
            # Within a host there is no link to share, and BBR's pacing costs a third of the speed.
            with suppress(OSError):
                sock.setsockopt(socket.SOL_TCP, socket.TCP_CONGESTION, b"reno")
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
