"""Switch connections, as the event loop sees them.

Every request ends in a numbered barrier, and what the switch says up to its reply is the answer.
"""

import asyncio
import logging
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_controller.southbound.openflow import frames, wire
from isn_controller.southbound.openflow.app import Change, Event, ports_of
from isn_controller.southbound.openflow.connection import Answer, Connection
from isn_controller.southbound.openflow.driver import OpenFlowDriver
from isn_controller.southbound.openflow.listener import Listener
from isn_controller.southbound.openflow.polling import Poll
from isn_controller.southbound.openflow.rules import Batch, Ports, SwitchView
from isn_controller.topology.model import Topology

log = logging.getLogger(__name__)

#: When a dpid connects twice, the older connection has this long to show that it is alive.
RIVAL_SECONDS = 1.0
_REPEAT_WARNING_SECONDS = 60.0
#: A switch that was turned away and is still there tries again within this time.
_RETRY_SECONDS = 20.0
_Then = Callable[[Answer], None]


class OpenFlowServer:
    """Feeds switches' events to a driver, and sends what that desires."""

    def __init__(
        self, timeout: float, wake: Callable[[], None], depose: Callable[[str], None]
    ) -> None:
        """A switch that takes longer than `timeout` to answer is dropped, and read afresh.

        `wake` is called when the driver has news, and `depose` when a switch obeys a later leader.
        """
        self._timeout = timeout
        self._wake = wake
        self._depose = depose
        self._loop = asyncio.get_running_loop()
        self._driver: OpenFlowDriver | None = None
        self._generation = 0
        #: Counts the calls of `serve`.
        self._term = 0
        #: By dpid: the topology's names, and the connections, which may be of others too.
        self._names: dict[int, str] = {}
        self._connections: dict[int, Connection] = {}
        #: For each open connection, by xid: what to do with the answer.
        self._asked: dict[Connection, dict[int, tuple[_Then, asyncio.TimerHandle]]] = {}
        #: The dpids that the present driver has been told of.
        self._adopted: set[int] = set()
        #: By dpid: the role that we have asked for in this term, if any.
        self._roles: dict[int, int] = {}
        self._warned_at: dict[str, float] = {}
        self._xid = 0

    def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        Listener(listener, tls, self._post)

    def serve(self, driver: OpenFlowDriver | None, topology: Topology, generation: int) -> None:
        """Start over for a new driver, or with None as a standby."""
        self._driver = driver
        self._generation = generation
        self._names = {s.dpid: s.name for s in topology.switches if s.dpid is not None}
        self._term += 1
        self._adopted.clear()
        self._roles.clear()
        for connection in list(self._connections.values()):
            if self._is_entitled(connection):
                self._claim(connection)

    def write(self, now: float) -> None:
        """Send each switch that is ready its next batch."""
        if not (driver := self._driver):
            return
        for dpid, batch in driver.batches(now).items():
            is_guest = driver.switches[dpid].left_alone
            role = ofp.OFPCR_ROLE_EQUAL if is_guest else ofp.OFPCR_ROLE_MASTER
            request = self._take_role(dpid, role) + wire.encode(batch)
            then = partial(self._written, driver, dpid, batch)
            self._ask(self._connections[dpid], request, self._in_term(then))

    def poll(self, now: float) -> None:
        """Send the beacons, LLDP, questions and probes that are due."""
        if not (driver := self._driver):
            return
        for dpid, poll in driver.polls(now).items():
            parts = [wire.packet_out(frames.of_beacon(b), port=b.port) for b in poll.beacons]
            parts += [wire.packet_out(frames.of_advert(a), port=int(a.port)) for a in poll.adverts]
            if poll.counters:
                parts.append(wire.counters_request())
            if poll.tables:
                parts.append(wire.tables_request())
            then = partial(self._polled, driver, dpid, poll)
            self._ask(self._connections[dpid], b"".join(parts), self._in_term(then))
        probes: dict[int, list[bytes]] = {}
        for dpid, frame, port in driver.take_probes():
            probes.setdefault(dpid, []).append(wire.packet_out(frame, port))
        for dpid, parts in probes.items():
            if not self._connections[dpid].is_backed_up:
                self._connections[dpid].send(b"".join(parts))

    def _written(self, driver: OpenFlowDriver, dpid: int, batch: Batch, answer: Answer) -> None:
        _check_role(self._names[dpid], answer)
        driver.answered(dpid, wire.refusals(batch, answer.errors), self._loop.time())
        self._wake()

    def _polled(self, driver: OpenFlowDriver, dpid: int, poll: Poll, answer: Answer) -> None:
        index, now = driver.switches[dpid].index, self._loop.time()
        driver.polling.answered(index, now)
        driver.polling.counted(index, answer.lists.counters, now)
        if answer.lists.rule_count is not None:
            driver.polling.rules_counted(index, answer.lists.rule_count, now)
        if poll.tables:
            driver.read(dpid, answer.lists.tables())

    def _ask(self, connection: Connection, request: bytes, then: _Then) -> None:
        self._xid = self._xid % (1 << 31) + 1
        why = f"no answer in {self._timeout:g} s"
        timer = self._loop.call_later(self._timeout, connection.drop, why)
        self._asked[connection][self._xid] = then, timer
        connection.send(request + wire.barrier(self._xid))

    def _in_term(self, then: _Then) -> _Then:
        """Let go of an answer that comes after a reload, or after another has taken the lead."""
        term = self._term
        return lambda answer: then(answer) if self._term == term else None

    def _post(self, connection: Connection, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._handle, connection, event)

    def _handle(self, connection: Connection, event: Event) -> None:
        if event is Change.OPENED:
            self._asked[connection] = {}
            self._admit(connection)
        elif event is Change.CLOSED:
            self._forget(connection)
        elif isinstance(event, Answer):
            if asked := self._asked.get(connection, {}).pop(event.xid, None):
                asked[1].cancel()
                asked[0](event)
        elif self._driver and self._is_current(connection):
            self._tell(self._driver, connection.id, event)

    def _tell(self, driver: OpenFlowDriver, dpid: int, event: Event) -> None:
        now = self._loop.time()
        if event is Change.DEPOSED:
            self._depose(f"{self._names[dpid]} obeys another controller")
        elif dpid not in self._adopted:
            return
        elif isinstance(event, Ports):
            driver.ports_changed(dpid, event, now)
            self._wake()
        elif isinstance(event, frames.Advertised):
            driver.cabling.hear(driver.switches[dpid].index, event.port, event.advert, now)
        elif isinstance(event, frames.Caught) and event.is_beacon:
            driver.polling.beacon_caught(driver.switches[dpid].index, event.port, event.number, now)
        elif isinstance(event, frames.Caught):
            driver.probe_caught(dpid, event.port, event.number)
            self._wake()

    def _is_current(self, connection: Connection) -> bool:
        return self._connections.get(connection.id) is connection

    def _admit(self, connection: Connection) -> None:
        if connection not in self._asked or not self._is_entitled(connection):
            return
        if (old := self._connections.setdefault(connection.id, connection)) is connection:
            self._claim(connection)
            return

        def replace() -> None:
            if connection in self._asked:
                old.drop()
                self._forget(old)
                self._admit(connection)

        def turn_away(_: Answer) -> None:
            timer.cancel()
            first, second = old.address[0], connection.address[0]
            self._turn_away(
                old.id, f"switches at {first} and {second} share dpid {old.id}; keeping the first"
            )
            connection.drop()

        timer = self._loop.call_later(RIVAL_SECONDS, replace)
        self._ask(old, b"", turn_away)

    def _is_entitled(self, connection: Connection) -> bool:
        name = self._names.get(connection.id, "*")
        if connection.common_name in (None, "switch:*", f"switch:{name}"):
            return True
        if name == "*" and str(connection.common_name).startswith("switch:"):
            return True  # it is left alone until a reload names it, and then checked
        self._turn_away(
            connection.id,
            f"refused dpid {connection.id} at {connection.address[0]}: its certificate is for "
            f"{connection.common_name!r}, not 'switch:{name}'",
        )
        connection.drop()
        self._forget(connection)
        return False

    def _claim(self, connection: Connection) -> None:
        """Take up our role. A leader then reads the switch, and so writes nothing before it has.

        A role would depose another controller. So it is taken only where ISN has routes, or before
        the first write.
        """
        dpid = connection.id
        if dpid not in self._names:
            self._warn(f"dpid {dpid} ({dpid:#x}) is not in the topology; leaving it alone")
        elif self._generation:

            def go_on(answer: Answer) -> None:
                self._read(connection, has_routes=bool(answer.lists.tables().rules))

            self._ask(connection, wire.routes_request(), self._in_term(go_on))
        else:
            self._read(connection, has_routes=False)

    def _read(self, connection: Connection, has_routes: bool) -> None:
        driver = self._driver
        role = ofp.OFPCR_ROLE_MASTER if driver else ofp.OFPCR_ROLE_SLAVE
        request = self._take_role(connection.id, role) if has_routes else b""
        if driver:
            request += wire.description_request() + wire.tables_request()
            self._ask(connection, request, self._in_term(partial(self._adopt, driver, connection)))
        else:
            self._ask(connection, request, lambda _: None)

    def _take_role(self, dpid: int, role: int) -> bytes:
        """Return the request for a role, if one is needed. A master stays one."""
        if not self._generation or self._roles.get(dpid) in (
            role,
            ofp.OFPCR_ROLE_MASTER,
        ):
            return b""
        self._roles[dpid] = role
        return wire.role_request(role, self._generation)

    def _adopt(self, driver: OpenFlowDriver, connection: Connection, answer: Answer) -> None:
        name = self._names[connection.id]
        if cause := answer.errors.get(wire.TABLES_XID):
            # Rules of others cannot be ruled out.
            self._turn_away(connection.id, f"{name} would not list its tables: {cause}")
            connection.drop()
            return
        _check_role(name, answer)
        log.info("%s connected from %s", name, connection.address[0])
        self._adopted.add(connection.id)
        view = SwitchView(ports_of(connection), answer.open_vswitch, answer.lists.tables())
        driver.connected(connection.id, view, self._loop.time())
        self._wake()

    def _forget(self, connection: Connection) -> None:
        for _, timer in self._asked.pop(connection, {}).values():
            timer.cancel()
        if self._is_current(connection):
            del self._connections[dpid := connection.id]
            if dpid in self._adopted and self._driver:
                log.warning("%s disconnected", self._names[dpid])
                self._driver.disconnected(dpid)
            self._adopted.discard(dpid)
            self._roles.pop(dpid, None)

    def _turn_away(self, dpid: int, why: str) -> None:
        self._warn(why)
        if self._driver:
            self._driver.turned_away(dpid, why, self._loop.time() + _RETRY_SECONDS)

    def _warn(self, message: str) -> None:
        """Switches retry every few seconds, and need not fill the log."""
        now, since = self._loop.time(), self._loop.time() - _REPEAT_WARNING_SECONDS
        if self._warned_at.get(message, -math.inf) < since:
            self._warned_at = {old: at for old, at in self._warned_at.items() if at >= since}
            self._warned_at[message] = now
            log.warning("%s", message)


def _check_role(name: str, answer: Answer) -> None:
    if cause := answer.errors.get(wire.ROLE_XID):
        log.warning("%s takes no roles (%s), so it would obey a stale leader", name, cause)
