"""Switch connections, as the event loop sees them."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from os_ken.base.app_manager import AppManager, OSKenApp
from os_ken.controller.ofp_handler import OFPHandler

from isn_controller.control.controller import Controller
from isn_controller.control.rules import Batch, SwitchView
from isn_controller.control.steering.probes import Probe
from isn_controller.openflow import frames, wire
from isn_controller.openflow.app import (
    Answer,
    Caught,
    Closed,
    Connection,
    Event,
    Flapped,
    IsnApp,
    Ports,
)

log = logging.getLogger(__name__)

#: A switch that takes longer over a batch is dropped, and read afresh when it returns.
ANSWER_SECONDS = 30.0


class OpenFlowServer:
    """Feeds switch events to the controller, and sends its batches. One per process."""

    def __init__(self, controller: Controller, wake: Callable[[], None]) -> None:
        self._controller, self._wake = controller, wake
        self._loop = asyncio.get_running_loop()
        self._connections: dict[int, Connection] = {}
        self._sent: dict[Connection, tuple[Batch, asyncio.TimerHandle]] = {}
        self._strangers: set[int] = set()

    def start(self, listener: socket.socket) -> None:
        # os-ken's threads inherit this one's daemon flag, and so do not hold up an exit.
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def send(self, dpid: int, batch: Batch) -> None:
        connection = self._connections[dpid]
        self._sent[connection] = batch, self._loop.call_later(ANSWER_SECONDS, connection.drop)
        connection.send(wire.encode(batch))

    def send_probes(self, probes: Iterable[Probe]) -> None:
        """Put each probe through its switch's tables. A rule at the next one returns it."""
        controller, fabric = self._controller, self._controller.fabric
        messages: dict[Connection, list[bytes]] = {}
        for probe in probes:
            dpid = fabric.topology.switches[probe.question.switch].dpid
            assert dpid is not None
            connection = self._connections.get(dpid)
            port = controller.switches[dpid].port_of(probe.question.ingress ^ 1)
            if connection and port is not None and not connection.is_backed_up:
                frame = frames.of_probe(probe, fabric)
                messages.setdefault(connection, []).append(wire.packet_out(port, frame))
        for connection, parts in messages.items():
            connection.send(b"".join(parts))

    def _accept(self, listener: socket.socket) -> None:
        apps = AppManager.get_instance()
        # OFPHandler's own `start` would open a second listening port.
        OSKenApp.start(apps.instantiate(OFPHandler))
        apps.instantiate(IsnApp, self._post).start()
        while True:
            try:
                sock, address = listener.accept()
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                threading.Thread(target=Connection(sock, address).serve).start()
            except OSError as error:
                log.warning("could not accept a switch: %s", error)
                time.sleep(0.1)

    def _post(self, connection: Connection, event: Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._handle, connection, event)

    def _handle(self, connection: Connection, event: Event) -> None:
        controller, dpid, now = self._controller, connection.id, self._loop.time()
        if isinstance(event, SwitchView):
            self._adopt(connection, event, now)
        elif self._connections.get(dpid) is not connection:
            self._forget_batch(connection)
        elif isinstance(event, Answer) and (batch := self._forget_batch(connection)):
            controller.switch_answered(dpid, wire.refusals(batch, event), now)
        elif isinstance(event, Ports):
            controller.switch_ports_changed(dpid, event, now)
        elif isinstance(event, Flapped):
            controller.switch_port_flapped(dpid, event.port, now)
        elif isinstance(event, Caught):
            controller.probe_caught(dpid, *event, now)
        elif isinstance(event, Closed):
            log.warning("%s disconnected", controller.switches[dpid].name)
            self._forget_batch(self._connections.pop(dpid))
            controller.switch_disconnected(dpid)
        self._wake()

    def _adopt(self, connection: Connection, view: SwitchView, now: float) -> None:
        dpid = connection.id
        if dpid not in self._controller.switches:
            if dpid not in self._strangers:
                self._strangers.add(dpid)
                log.warning("dpid %d (%#x) is not in the topology; leaving it alone", dpid, dpid)
            return
        if old := self._connections.get(dpid):
            old.drop()
        self._connections[dpid] = connection
        log.info(
            "%s connected from %s", self._controller.switches[dpid].name, connection.address[0]
        )
        self._controller.switch_connected(dpid, view, now)

    def _forget_batch(self, connection: Connection) -> Batch | None:
        batch, timer = self._sent.pop(connection, (None, None))
        if timer:
            timer.cancel()
        return batch
