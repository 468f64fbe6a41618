"""Asking any switches that connect who their neighbours are, with no topology and no controller."""

import math
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_common.lldp import Advert
from isn_controller.southbound.neighbours import (
    MAX_NEIGHBOURS,
    Neighbour,
    SeenPort,
    SeenSwitch,
    as_spelled,
    switch_advert,
)
from isn_controller.southbound.openflow import frames, wire
from isn_controller.southbound.openflow.adverts import MOST_PER_SECOND
from isn_controller.southbound.openflow.app import Change, Event, ports_of
from isn_controller.southbound.openflow.connection import Answer, Connection
from isn_controller.southbound.openflow.driver import CONNECT_SECONDS
from isn_controller.southbound.openflow.listener import Listener
from isn_controller.southbound.openflow.rules import LLDP_MATCH, MAX_PORT

#: At a priority of its own, so that it replaces no controller's rule.
_MATCH = LLDP_MATCH._replace(priority=0xF534)
_ADDED, _DELETED = 1, 2
_ROUND_SECONDS, _AGAIN_SECONDS, _PARTING_SECONDS, _TTL_SECONDS = 0.2, 1.0, 5.0, 10


@dataclass
class _Switch:
    connection: Connection
    #: The last of our requests that it has answered.
    answered: int = 0
    #: Both by port.
    heard: dict[int, dict[tuple[str, str], Neighbour]] = field(default_factory=dict)
    sent_at: dict[int, float] = field(default_factory=dict)

    def hear(self, port: int, advert: Advert) -> None:
        if port in self.connection.ports and len(self.heard.setdefault(port, {})) < MAX_NEIGHBOURS:
            self.heard[port][advert.chassis, advert.port] = as_spelled(advert)

    def live_ports(self) -> dict[int, str]:
        ports = ports_of(self.connection)
        return {n: name for n, name in ports.names.items() if n <= MAX_PORT and n not in ports.down}


class Survey:
    def __init__(self, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        #: What went wrong, in order.
        self.notes: dict[str, None] = {}
        self._events: SimpleQueue[tuple[Connection, Event]] = SimpleQueue()
        self._switches: dict[int, _Switch] = {}
        self._open: set[Connection] = set()
        self._ends_at = math.inf
        Listener(sock, tls, lambda connection, event: self._events.put((connection, event)))

    def run(self, seconds: float, expected: int | None) -> list[SeenSwitch]:
        """Listen until all is heard, time is up, or Ctrl-C. The rules would lapse by themselves."""
        began = time.monotonic()
        self._ends_at = began + seconds
        with suppress(KeyboardInterrupt):
            while (now := time.monotonic()) < self._ends_at:
                here = len(self._switches)
                all_here = here >= expected if expected else here and now > began + CONNECT_SECONDS
                if all_here and self._heard_all():
                    break
                self._advertise(now)
                self._take_events(now + _ROUND_SECONDS)
        self._ends_at = -math.inf
        self._part()
        return [_seen(self._switches[dpid]) for dpid in sorted(self._switches)]

    def _heard_all(self) -> bool:
        return all(
            switch.answered and switch.heard.keys() >= switch.live_ports().keys()
            for switch in self._switches.values()
        )

    def _advertise(self, now: float) -> None:
        """Each port speaks until it has heard a neighbour, and that one has had a turn to hear."""
        turns = sorted(
            (switch.sent_at.get(port, -math.inf), dpid, port, name)
            for dpid, switch in self._switches.items()
            if switch.answered and switch.connection in self._open
            for port, name in switch.live_ports().items()
            if not self._is_settled(switch, port)
        )
        for at, dpid, port, name in turns[: round(MOST_PER_SECOND * _ROUND_SECONDS)]:
            if now >= at + _AGAIN_SECONDS:
                self._switches[dpid].sent_at[port] = now
                frame = frames.of_advert(switch_advert(dpid, "", port, name, _TTL_SECONDS))
                self._switches[dpid].connection.send(wire.packet_out(frame, port=port))

    def _is_settled(self, switch: _Switch, port: int) -> bool:
        for neighbour in switch.heard.get(port, {}).values():
            far = self._switches.get(-1 if neighbour.dpid is None else neighbour.dpid)
            if neighbour.own_address or (far and neighbour.port in map(str, far.heard)):
                return True
        return False

    def _take_events(self, until: float) -> None:
        with suppress(Empty):
            while (left := until - time.monotonic()) > 0:
                self._take(*self._events.get(timeout=left))

    def _take(self, connection: Connection, event: Event) -> None:
        if event is Change.OPENED:
            self._admit(connection)
        elif event is Change.CLOSED:
            self._open.discard(connection)
        elif connection not in self._open:
            return
        elif isinstance(event, Answer):
            self._switches[connection.id].answered = event.xid
            for cause in event.errors.values():
                self.notes[f"dpid {connection.id} refused to help: {cause}"] = None
        elif isinstance(event, frames.Advertised) and event.advert.ttl:
            self._switches[connection.id].hear(*event)

    def _admit(self, connection: Connection) -> None:
        dpid, at, name = connection.id, connection.address[0], connection.common_name
        old, left = self._switches.get(dpid), self._ends_at - time.monotonic()
        if name is not None and not name.startswith("switch:"):
            self.notes[f"refused {at}: its certificate is for {name!r}, which is no switch"] = None
        elif old and old.connection in self._open:
            first = old.connection.address[0]
            self.notes[f"switches at {first} and {at} share dpid {dpid}; took the first"] = None
        elif left > 0:
            self._open.add(connection)
            self._switches[dpid] = _Switch(connection, heard=old.heard if old else {})
            connection.send(wire.passing_rule(_MATCH, math.ceil(left) + 1) + wire.barrier(_ADDED))
            return
        connection.drop()

    def _part(self) -> None:
        for connection in self._open:
            connection.send(wire.passing_rule(_MATCH, 0) + wire.barrier(_DELETED))
        until = time.monotonic() + _PARTING_SECONDS
        while time.monotonic() < until and any(
            self._switches[connection.id].answered != _DELETED for connection in self._open
        ):
            self._take_events(time.monotonic() + _ROUND_SECONDS / 10)


def _name(connection: Connection) -> str:
    """Return the name in its certificate, or else its bridge's."""
    certified = (connection.common_name or "").removeprefix("switch:").strip("*")
    return certified or ports_of(connection).names.get(ofp.OFPP_LOCAL, "")


def _seen(switch: _Switch) -> SeenSwitch:
    ports = ports_of(switch.connection)
    seen = [
        SeenPort(str(n), n not in ports.down, speed_bps, 0, list(switch.heard.get(n, {}).values()))
        for n, speed_bps in sorted(ports.speeds_bps.items())
        if n <= MAX_PORT
    ]
    return SeenSwitch(_name(switch.connection), switch.connection.id, True, seen)
