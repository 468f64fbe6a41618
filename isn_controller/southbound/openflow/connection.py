"""One switch's connection: an os-ken datapath that never blocks a sender, and trusts no bytes."""

import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from os_ken.controller import ofp_event
from os_ken.controller.controller import Datapath
from os_ken.controller.event import EventBase
from os_ken.controller.handler import HANDSHAKE_DISPATCHER, MAIN_DISPATCHER
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from isn_common.lldp import NEAREST_BRIDGE
from isn_common.rate_limit import RateLimit
from isn_controller.southbound.openflow.readback import LISTS, Readback
from isn_controller.southbound.openflow.wire import HEADER

log = logging.getLogger(__name__)

APP_NAME = "IsnApp"
MAX_UNSENT_BYTES = 16 << 20
_ADVERTS_PER_SECOND = 20
_MOST_PORTS = 4096
_BACKED_UP_BYTES, _READ_BYTES = 1 << 20, 1 << 16
_UNDERSTOOD = {
    *(ofp.OFPT_HELLO, ofp.OFPT_ERROR, ofp.OFPT_ECHO_REQUEST, ofp.OFPT_FEATURES_REPLY),
    *(ofp.OFPT_PACKET_IN, ofp.OFPT_PORT_STATUS, ofp.OFPT_MULTIPART_REPLY, ofp.OFPT_BARRIER_REPLY),
}
#: OpenFlow 1.3's own last is 29. Open vSwitch reports a change of role by an experimenter's.
_LAST_TYPE = ofp.OFPT_METER_MOD


@dataclass
class Answer:
    """What a switch said between one numbered barrier and the next."""

    xid: int = 0
    errors: dict[int, str] = field(default_factory=dict)
    lists: Readback = field(default_factory=Readback)
    open_vswitch: bool = False


@dataclass
class Page(EventBase):
    """Part of a long list, left as bytes."""

    datapath: "Connection"
    kind: int
    body: bytes


class Connection(Datapath):
    def __init__(self, sock: Any, address: tuple[str, int], common_name: str | None) -> None:
        """`common_name` is that of the switch's certificate, with TLS."""
        self.common_name, self.answer = common_name, Answer()
        self.greeted = threading.Event()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._unsent_bytes, self._lock = 0, threading.Lock()
        #: By port.
        self._advert_limits: dict[bytes, RateLimit] = {}
        super().__init__(sock, address)
        sock.settimeout(None)

    @property
    def is_backed_up(self) -> bool:
        return self._unsent_bytes > _BACKED_UP_BYTES

    def send(self, buf: bytes, close_socket: bool = False) -> bool:
        with self._lock:
            before, self._unsent_bytes = self._unsent_bytes, self._unsent_bytes + len(buf)
        if before + len(buf) <= MAX_UNSENT_BYTES:
            self._outbox.put(bytes(buf))
        elif before <= MAX_UNSENT_BYTES:
            self.drop("it has stopped reading")
        if close_socket:
            self._outbox.put(None)
        return True

    def drop(self, why: str = "") -> None:
        if why:
            log.warning("closing the OpenFlow connection from %s: %s", self.address[0], why)
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _send_loop(self) -> None:
        with suppress(OSError):
            while (data := self._outbox.get()) is not None:
                self.socket.sendall(data)
                with self._lock:
                    self._unsent_bytes -= len(data)
        self.drop()

    def _recv_loop(self) -> None:
        try:
            data = b""
            while more := self.socket.recv(_READ_BYTES):
                data = self._take_messages(data + more)
        except ConnectionError:
            pass
        except Exception as error:  # os-ken's parsers raise all kinds
            self.drop(f"{type(error).__name__}: {error}")
        finally:
            self.drop()
            self._outbox.put(None)
            self.close()

    def _take_messages(self, data: bytes) -> bytes:
        """Handle the whole messages, and return the rest."""
        at = 0
        while len(data) - at >= HEADER.size:
            version, kind, length, xid = HEADER.unpack_from(data, at)
            greeting = self.state == HANDSHAKE_DISPATCHER
            in_order = kind == ofp.OFPT_HELLO if greeting else version == ofp.OFP_VERSION
            if not in_order or kind > _LAST_TYPE or length < HEADER.size:
                raise ValueError("this is not OpenFlow 1.3" + "; is it TLS?" * (version == 0x16))
            if len(data) - at < length:
                break
            message = data[at : at + length]
            if kind in _UNDERSTOOD and not (kind == ofp.OFPT_PACKET_IN and self._floods(message)):
                self._take(version, kind, xid, message)
            at += length
        return data[at:]

    def _floods(self, packet_in: bytes) -> bool:
        """Tell, at less cost than parsing, whether this is LLDP past its port's allowance."""
        length = int.from_bytes(packet_in[26:28], "big")
        if not packet_in.startswith(NEAREST_BRIDGE, 26 + length + -length % 8):
            return False
        port = packet_in[28 : 24 + length]
        if port not in self._advert_limits:
            if len(self._advert_limits) > _MOST_PORTS:
                self._advert_limits.clear()
            self._advert_limits[port] = RateLimit(_ADVERTS_PER_SECOND, _ADVERTS_PER_SECOND)
        return not self._advert_limits[port].take(time.monotonic())

    def _take(self, version: int, kind: int, xid: int, message: bytes) -> None:
        listed = int.from_bytes(message[8:10], "big") if kind == ofp.OFPT_MULTIPART_REPLY else None
        if listed in LISTS:
            self.ofp_brick.send_event(APP_NAME, Page(self, listed, message[16:]), self.state)
            return
        if listed not in (None, ofp.OFPMP_DESC, ofp.OFPMP_PORT_DESC):
            raise ValueError("it answers a question that was not asked")
        if kind == ofp.OFPT_HELLO:
            _check_hello(message)
        parsed = parser.msg_parser(self, version, kind, len(message), xid, bytearray(message))
        event, state = ofp_event.ofp_msg_to_ev(parsed), self.state
        self.ofp_brick.send_event_to_observers(event, state)
        for handler in self.ofp_brick.get_handlers(event, state):
            handler(event)
        if self.state == MAIN_DISPATCHER:
            self.greeted.set()


def _check_hello(message: bytes) -> None:
    """os-ken would loop for ever on an element of no length."""
    at = HEADER.size
    while at < len(message):
        if (length := int.from_bytes(message[at + 2 : at + 4], "big")) < 4:
            raise ValueError("its greeting is malformed")
        at += length
