"""The os-ken application. Its handlers run in os-ken's thread, and pass on what switches say."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from os_ken.base.app_manager import OSKenApp
from os_ken.controller import ofp_event
from os_ken.controller.handler import DEAD_DISPATCHER, MAIN_DISPATCHER, set_ev_cls
from os_ken.ofproto import ofproto_v1_3 as ofp

from isn_common import lldp
from isn_controller.southbound.openflow import frames
from isn_controller.southbound.openflow.connection import Answer, Connection, Page
from isn_controller.southbound.openflow.readback import MALFORMED
from isn_controller.southbound.openflow.rules import Ports

_MAX_ERRORS = 1 << 16
_DEPOSED = [
    (ofp.OFPET_BAD_REQUEST, ofp.OFPBRC_IS_SLAVE),
    (ofp.OFPET_ROLE_REQUEST_FAILED, ofp.OFPRRFC_STALE),
]


class Change(Enum):
    OPENED = "opened"
    CLOSED = "closed"
    #: The switch obeys a later leader.
    DEPOSED = "deposed"


Event = Change | Ports | Answer | frames.Caught | frames.Advertised


class IsnApp(OSKenApp):
    OFP_VERSIONS = (ofp.OFP_VERSION,)

    def __init__(self, listener: Callable[[Connection, Event], None]) -> None:
        super().__init__()
        self._listener = listener

    @set_ev_cls(ofp_event.EventOFPStateChange, [MAIN_DISPATCHER, DEAD_DISPATCHER])
    def state_changed(self, event: Any) -> None:
        opened = event.state == MAIN_DISPATCHER
        self._listener(event.datapath, Change.OPENED if opened else Change.CLOSED)

    @set_ev_cls(ofp_event.EventOFPDescStatsReply, MAIN_DISPATCHER)
    def described(self, event: Any) -> None:
        event.msg.datapath.answer.open_vswitch = event.msg.body.mfr_desc.startswith(b"Nicira")

    @set_ev_cls(Page, MAIN_DISPATCHER)
    def listed(self, page: Page) -> None:
        try:
            page.datapath.answer.lists.add(page.kind, page.body)
        except MALFORMED as error:
            page.datapath.drop(f"a malformed list: {error}")

    @set_ev_cls(ofp_event.EventOFPPortStateChange, MAIN_DISPATCHER)
    def port_changed(self, event: Any) -> None:
        self._listener(event.datapath, ports_of(event.datapath))

    @set_ev_cls(ofp_event.EventOFPPacketIn, MAIN_DISPATCHER)
    def packet_caught(self, event: Any) -> None:
        connection, frame = event.msg.datapath, bytes(event.msg.data)
        if caught := frames.caught(port := event.msg.match.get("in_port", 0), frame):
            self._listener(connection, caught)
        elif advert := lldp.decode(frame):
            self._listener(connection, frames.Advertised(port, advert))

    @set_ev_cls(ofp_event.EventOFPErrorMsg, MAIN_DISPATCHER)
    def failed(self, event: Any) -> None:
        error, connection = event.msg, event.msg.datapath
        if (error.type, error.code) in _DEPOSED:
            self._listener(connection, Change.DEPOSED)
        if len(connection.answer.errors) < _MAX_ERRORS:
            connection.answer.errors[error.xid] = _cause(error)

    @set_ev_cls(ofp_event.EventOFPBarrierReply, MAIN_DISPATCHER)
    def answered(self, event: Any) -> None:
        if event.msg.xid:
            connection = event.msg.datapath
            answer, connection.answer = connection.answer, Answer()
            answer.xid = event.msg.xid
            self._listener(connection, answer)


def ports_of(connection: Connection) -> Ports:
    ports = list(connection.ports.values())
    return Ports(
        {port.port_no: port.name.decode(errors="replace") for port in ports},
        {
            p.port_no
            for p in ports
            if p.state & ofp.OFPPS_LINK_DOWN or p.config & ofp.OFPPC_PORT_DOWN
        },
        {port.port_no: port.curr_speed * 1e3 for port in ports},
    )


def _cause(error: Any) -> str:
    """Turn OFPFMFC_TABLE_FULL(1) into "table full"."""
    if error.type == ofp.OFPET_EXPERIMENTER:
        return f"vendor error {error.exp_type}"
    name = str(ofp.ofp_error_code_to_str(error.type, error.code))
    return name.partition("(")[0].partition("_")[2].replace("_", " ").lower() or name
