"""Saying by LLDP which NIC is on which cable.

It speaks only on the fabric: by the NICs that the controller names, and by any on which a switch of
ISN's speaks first. Answering those lets the controller set the pace, and needs no topology file.
"""

import asyncio
import logging
import math
import socket
from collections.abc import Iterable
from contextlib import suppress
from struct import pack

from isn_agent import lldp
from isn_agent.interfaces import Interface, ethernet_interfaces

log = logging.getLogger(__name__)

_INTERVAL_SECONDS, _TTL_SECONDS, _GAP_SECONDS = 30.0, 120, 0.25
#: After a frame the socket is left alone for this long, so that a flood costs little.
_REST_SECONDS, _FRAMES_AT_ONCE = 0.05, 64
_SOL_PACKET, _ADD_MEMBERSHIP, _MULTICAST = 263, 1, 0


class Announcer:
    def __init__(self) -> None:
        """Raise OSError without the right to send raw frames."""
        self._sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(lldp.ETHER_TYPE))
        self._sock.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._interfaces: dict[str, Interface] = {}
        self._fabric_addresses: set[str] = set()
        #: By interface: when it last spoke.
        self._spoke_at: dict[str, float] = {}
        self._waiting: set[str] = set()
        self._chassis, self._looked_at = "", -math.inf

    def take_fabric_addresses(self, addresses: Iterable[str]) -> None:
        self._fabric_addresses = set(addresses)
        self._announce_fabric()

    async def run(self) -> None:
        """Run until cancelled, and then take back what was said."""
        self._listen()
        try:
            while True:
                self._announce_fabric()
                await asyncio.sleep(_INTERVAL_SECONDS)
        finally:
            self._loop.remove_reader(self._sock)
            for name in list(self._spoke_at):
                self._send(name, 0)
            self._sock.close()

    def _listen(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._sock)
        self._loop.call_later(_REST_SECONDS, self._listen)
        with suppress(OSError):
            for _ in range(_FRAMES_AT_ONCE):
                frame, (name, *_) = self._sock.recvfrom(lldp.MAX_FRAME_BYTES + 1)
                if (advert := lldp.decode(frame)) and advert.description == lldp.SWITCH:
                    self._announce(name)

    def _announce_fabric(self) -> None:
        self._look()
        for name, interface in self._interfaces.items():
            if self._fabric_addresses.intersection(interface.addresses):
                self._announce(name)

    def _announce(self, name: str) -> None:
        def speak() -> None:
            self._waiting.remove(name)
            self._look()
            self._send(name, _TTL_SECONDS)

        if name not in self._waiting:
            self._waiting.add(name)
            self._loop.call_at(self._spoke_at.get(name, 0) + _GAP_SECONDS, speak)

    def _look(self) -> None:
        """Read the interfaces afresh, and have new ones let LLDP in."""
        if (now := self._loop.time()) < self._looked_at + 1:
            return
        self._looked_at, known = now, {each.number for each in self._interfaces.values()}
        with suppress(OSError):
            self._interfaces = {each.name: each for each in ethernet_interfaces()}
        for number in {each.number for each in self._interfaces.values()} - known:
            group = pack("iHH8s", number, _MULTICAST, 6, lldp.NEAREST_BRIDGE)
            with suppress(OSError):
                self._sock.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, group)
        self._spoke_at = {n: at for n, at in self._spoke_at.items() if n in self._interfaces}

    def _send(self, name: str, ttl: int) -> None:
        if not (interface := self._interfaces.get(name)):
            return
        if name not in self._spoke_at:
            log.info("announcing %s by LLDP", name)
        self._spoke_at[name] = self._loop.time()
        self._chassis = self._chassis or interface.mac.hex(":")
        addresses = sorted(interface.addresses, key=lambda a: a not in self._fabric_addresses)
        advert = lldp.Advert(
            self._chassis,
            name,
            ttl,
            port_is_name=True,
            name=socket.gethostname(),
            description=lldp.AGENT,
            capabilities=lldp.STATION,
            addresses=tuple(addresses),
        )
        with suppress(OSError):  # it is down, or its queue is full
            self._sock.sendto(lldp.encode(advert, interface.mac), (name, lldp.ETHER_TYPE))
