"""The os-ken application. It reads each switch as it connects, and passes on what switches say.

Its handlers run in os-ken's thread and decide nothing: each hands an event to a listener.
"""

import logging
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple, Protocol

from os_ken.base.app_manager import OSKenApp
from os_ken.controller import ofp_event
from os_ken.controller.controller import Datapath
from os_ken.controller.handler import DEAD_DISPATCHER, MAIN_DISPATCHER, set_ev_cls
from os_ken.ofproto import ofproto_v1_3 as ofp
from os_ken.ofproto import ofproto_v1_3_parser as parser

from isn_controller.control.rules import (
    OWNER_COOKIE,
    OWNER_COOKIE_MASK,
    OWNER_GROUP,
    OWNER_GROUP_MASK,
    Match,
    SwitchView,
)
from isn_controller.openflow import frames
from isn_controller.openflow.wire import END_OF_BATCH

log = logging.getLogger(__name__)


class Connection(Datapath):
    """An os-ken datapath that ends its threads, and says so, however the connection ends."""

    def __init__(self, sock: socket.socket, address: tuple[str, int]) -> None:
        self.view = SwitchView({}, False, {}, set())
        self.unanswered: set[int] = set()
        self.errors: dict[int, str] = {}
        super().__init__(sock, address)

    def _recv_loop(self) -> None:
        try:
            super()._recv_loop()
        except Exception as error:
            log.warning("closing the OpenFlow connection from %s: %r", self.address[0], error)
        finally:
            self.close()
            self.send(b"")  # wakes the sending thread, which os-ken cannot kill

    @property
    def is_backed_up(self) -> bool:
        """Tell whether few more sends would fit before one blocked the caller."""
        return bool(self.send_q and self.send_q.qsize() > self.send_q.maxsize // 2)

    def drop(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Listener(Protocol):
    def __call__(self, connection: Connection, event: "Event") -> None: ...


class Closed:
    pass


class Ports(dict[int, str]):
    """A switch's port names by number, after one was added or removed."""


class Answer(dict[int, str]):
    """The end of a batch, with its errors by xid."""


class Flapped(NamedTuple):
    """A port went down or came up."""

    port: int


class Caught(NamedTuple):
    port: int
    probe_id: int


Event = SwitchView | Ports | Flapped | Answer | Caught | Closed


class IsnApp(OSKenApp):
    OFP_VERSIONS = (ofp.OFP_VERSION,)

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    @set_ev_cls(ofp_event.EventOFPStateChange, [MAIN_DISPATCHER, DEAD_DISPATCHER])
    def state_changed(self, event: Any) -> None:
        connection = event.datapath
        if event.state == DEAD_DISPATCHER:
            self._listener(connection, Closed())
            return
        requests = (
            parser.OFPDescStatsRequest(connection),
            parser.OFPFlowStatsRequest(
                connection, cookie=OWNER_COOKIE, cookie_mask=OWNER_COOKIE_MASK
            ),
            parser.OFPGroupStatsRequest(connection),
        )
        connection.unanswered = {connection.set_xid(request) for request in requests}
        for request in requests:
            connection.send_msg(request)

    @set_ev_cls(ofp_event.EventOFPDescStatsReply, MAIN_DISPATCHER)
    def described(self, event: Any) -> None:
        connection = event.msg.datapath
        is_ovs = event.msg.body.mfr_desc.startswith(b"Nicira")
        connection.view = connection.view._replace(open_vswitch=is_ovs)
        self._page_read(event.msg)

    @set_ev_cls(ofp_event.EventOFPFlowStatsReply, MAIN_DISPATCHER)
    def rules_listed(self, event: Any) -> None:
        event.msg.datapath.view.rules.update((_match(rule), rule.cookie) for rule in event.msg.body)
        self._page_read(event.msg)

    @set_ev_cls(ofp_event.EventOFPGroupStatsReply, MAIN_DISPATCHER)
    def groups_listed(self, event: Any) -> None:
        numbers = (group.group_id for group in event.msg.body)
        ours = (number for number in numbers if number & OWNER_GROUP_MASK == OWNER_GROUP)
        event.msg.datapath.view.groups.update(ours)
        self._page_read(event.msg)

    def _page_read(self, reply: Any) -> None:
        if not reply.flags & ofp.OFPMPF_REPLY_MORE:
            self._answered(reply.datapath, reply.xid)

    def _answered(self, connection: Connection, xid: int) -> None:
        if xid in connection.unanswered:
            connection.unanswered.remove(xid)
            if not connection.unanswered:
                self._listener(connection, connection.view._replace(ports=_ports(connection)))

    @set_ev_cls(ofp_event.EventOFPPortStateChange, MAIN_DISPATCHER)
    def port_changed(self, event: Any) -> None:
        if not (connection := event.datapath).unanswered:
            modified = event.reason == ofp.OFPPR_MODIFY
            self._listener(connection, Flapped(event.port_no) if modified else _ports(connection))

    @set_ev_cls(ofp_event.EventOFPPacketIn, MAIN_DISPATCHER)
    def packet_caught(self, event: Any) -> None:
        if (probe_id := frames.probe_id(event.msg.data)) is not None:
            self._listener(event.msg.datapath, Caught(event.msg.match["in_port"], probe_id))

    @set_ev_cls(ofp_event.EventOFPErrorMsg, MAIN_DISPATCHER)
    def failed(self, event: Any) -> None:
        error, connection = event.msg, event.msg.datapath
        cause = _cause(error)
        if error.xid in connection.unanswered:
            log.warning("switch %d would not list its tables: %s", connection.id, cause)
            self._answered(connection, error.xid)
        elif len(connection.errors) < 1 << 16:
            connection.errors[error.xid] = cause

    @set_ev_cls(ofp_event.EventOFPBarrierReply, MAIN_DISPATCHER)
    def batch_ended(self, event: Any) -> None:
        connection = event.msg.datapath
        if event.msg.xid == END_OF_BATCH:
            errors, connection.errors = connection.errors, {}
            self._listener(connection, Answer(errors))


def _ports(connection: Connection) -> Ports:
    ports = list(connection.ports.values())
    return Ports((port.port_no, port.name.decode(errors="replace")) for port in ports)


def _cause(error: Any) -> str:
    """Turn OFPFMFC_TABLE_FULL(1) into "table full"."""
    if error.type == ofp.OFPET_EXPERIMENTER:
        return f"vendor error {error.exp_type}"
    name = str(ofp.ofp_error_code_to_str(error.type, error.code))
    return name.partition("(")[0].partition("_")[2].replace("_", " ").lower() or name


def _match(rule: Any) -> Match:
    fields = dict(rule.match.items())
    dst = fields.get("ipv4_dst") or fields.get("arp_tpa") or "0.0.0.0/0"
    network = IPv4Network(dst, strict=False)
    return Match(
        table=rule.table_id,
        priority=rule.priority,
        eth_type=fields.get("eth_type", 0),
        dst=int(network.network_address),
        dst_bits=network.prefixlen,
        src=int(IPv4Address(fields.get("ipv4_src", 0))),
        protocol=fields.get("ip_proto", 0),
        src_port=fields.get("tcp_src") or fields.get("udp_src", 0),
        dst_port=fields.get("tcp_dst") or fields.get("udp_dst", 0),
        eth_dst=int(fields.get("eth_dst", "0").replace(":", ""), 16),
    )
