"""Saying by LLDP which NIC is on which cable.

It speaks only in answer to a switch of ISN's, and only where `speakers` has no objection. Answering
lets the controller set the pace, and needs no topology file.
"""

import asyncio
import logging
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from struct import pack

from isn_agent.linux.interfaces import Interface, ethernet_interfaces
from isn_agent.lldp import speakers
from isn_common import lldp
from isn_common.rate_limit import RateLimit

log = logging.getLogger(__name__)

_LOOK_SECONDS, _TTL_SECONDS = 30.0, 120
#: After a frame the socket is left alone for this long, so that a flood costs little.
_REST_SECONDS, _FRAMES_AT_ONCE = 0.05, 64
_SOL_PACKET, _ADD_MEMBERSHIP, _MULTICAST = 263, 1, 0


@dataclass
class _Cable:
    interface: Interface
    port: speakers.Port | None = None
    #: Until when the far end counts as negotiating DCBX.
    dcbx_until: float = 0.0
    answers: RateLimit = field(default_factory=lambda: RateLimit(per_second=4, burst=1))
    answer_due: bool = False
    #: Whether the switch holds a frame of ours.
    announced: bool = False
    objection: str | None = None


class Announcer:
    def __init__(self) -> None:
        """Raise OSError without the right to send raw frames."""
        self._sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(lldp.ETHER_TYPE))
        self._sock.setblocking(False)
        self._loop = asyncio.get_running_loop()
        self._cables: dict[str, _Cable] = {}
        self._fabric_addresses: set[str] = set()
        self._chassis = ""
        self._looks = RateLimit(per_second=1, burst=1)

    def take_fabric_addresses(self, addresses: Iterable[str]) -> None:
        """These come first among a NIC's addresses."""
        self._fabric_addresses = set(addresses)

    async def run(self) -> None:
        """Run until cancelled, and then take back what was said."""
        self._listen()
        try:
            while True:
                self._look()
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._loop.remove_reader(self._sock)
            for name in list(self._cables):
                self._forget(name)
            self._sock.close()

    def _listen(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._sock)
        self._loop.call_later(_REST_SECONDS, self._listen)
        self._look()
        with suppress(OSError):
            for _ in range(_FRAMES_AT_ONCE):
                frame, (name, *_) = self._sock.recvfrom(lldp.MAX_FRAME_BYTES + 1)
                if cable := self._cables.get(name):
                    self._hear(cable, frame)

    def _hear(self, cable: _Cable, frame: bytes) -> None:
        advert = lldp.decode(frame)
        if lldp.negotiates_dcbx(frame):
            cable.dcbx_until = self._loop.time() + speakers.silence_after(frame)
            self._keep_silent(cable, "its switch negotiates DCBX")
        elif advert and advert.description == lldp.SWITCH and not cable.answer_due:
            cable.answer_due = True
            ttl = max(advert.ttl, _TTL_SECONDS)
            self._loop.call_soon(self._answer, cable, ttl)

    def _answer(self, cable: _Cable, ttl: int) -> None:
        now = self._loop.time()
        if not cable.answers.take(now):
            self._loop.call_later(cable.answers.delay(now), self._answer, cable, ttl)
            return
        cable.answer_due = False
        if self._cables.get(cable.interface.name) is not cable or now < cable.dcbx_until:
            return
        try:
            cable.port = cable.port or speakers.Port(cable.interface, self._sock, now)
            objection = cable.port.objection(cable.interface, now)
        except OSError as error:
            objection = f"cannot check for other speakers: {error}"
        if objection:
            self._keep_silent(cable, objection)
            return
        if not cable.announced:
            log.info("announcing %s by LLDP", cable.interface.name)
        cable.objection = None
        self._send(cable, ttl)

    def _keep_silent(self, cable: _Cable, objection: str) -> None:
        if objection != cable.objection:
            log.info("not announcing %s by LLDP: %s", cable.interface.name, objection)
        cable.objection = objection
        if cable.announced:  # so that the switch has one neighbour again at once
            self._send(cable, 0)

    def _forget(self, name: str) -> None:
        cable = self._cables.pop(name)
        if cable.announced:
            self._send(cable, 0)
        if cable.port:
            cable.port.close()

    def _look(self) -> None:
        """Read the interfaces afresh, and have new ones let LLDP in."""
        if not self._looks.take(self._loop.time()):
            return
        try:
            interfaces = {each.name: each for each in ethernet_interfaces()}
        except OSError:
            return
        for name, cable in list(self._cables.items()):
            if name not in interfaces or interfaces[name].number != cable.interface.number:
                self._forget(name)
        for name, interface in interfaces.items():
            if name in self._cables:
                self._cables[name].interface = interface
                continue
            self._cables[name] = _Cable(interface)
            group = pack("iHH8s", interface.number, _MULTICAST, 6, lldp.NEAREST_BRIDGE)
            with suppress(OSError):
                self._sock.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, group)

    def _send(self, cable: _Cable, ttl: int) -> None:
        interface = cable.interface
        self._chassis = self._chassis or interface.mac.hex(":")
        addresses = sorted(interface.addresses, key=lambda a: a not in self._fabric_addresses)
        advert = lldp.Advert(
            self._chassis,
            interface.name,
            ttl,
            port_is_name=True,
            name=socket.gethostname(),
            description=lldp.AGENT,
            capabilities=lldp.STATION,
            addresses=tuple(addresses),
        )
        cable.announced = ttl > 0
        if cable.port:
            cable.port.send(lldp.encode(advert, interface.mac))
