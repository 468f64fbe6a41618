"""Simulated OpenFlow switches for the benchmarks' fabric, which is too large for Open vSwitch.

They keep and list rules and groups, return beacons, and note when they are written to. They forward
nothing, and take a rule in no time.
"""

import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress
from struct import pack, unpack_from

from os_ken.ofproto import ofproto_v1_3 as ofp

from benchmarks.core import openflow
from benchmarks.core.openflow import Rule, message
from benchmarks.core.workload import HOSTS_PER_LEAF, LEAVES, SPINES

_PAGE_BYTES = 60_000
_LLDP = b"\x88\xcc"
_PORT_KBPS = 400_000_000


class Switch:
    def __init__(self, port: int, dpid: int, ports: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        #: When each change of a route, and of a pin, arrived.
        self.routes_written: list[float] = []
        self.pins_written: list[float] = []
        self._dpid = dpid
        self._ports = range(1, ports + 1)
        self._down: set[int] = set()
        self._rules: dict[tuple[int, int, bytes], Rule] = {}
        self._groups: dict[int, bytes] = {}
        self._buffer = bytearray()
        self._sending = threading.Lock()
        self._send(message(ofp.OFPT_HELLO))

    def lose_link(self, port: int) -> None:
        self._down.add(port)
        body = pack("!B7x", ofp.OFPPR_MODIFY) + self._describe(port)
        self._send(message(ofp.OFPT_PORT_STATUS, 0, body))

    def receive(self) -> bool:
        """Answer what has come, and tell whether the connection is still open."""
        with suppress(ConnectionError):
            data = self.socket.recv(1 << 18)
            now = time.monotonic()
            self._buffer += data
            messages = openflow.take_messages(self._buffer)
            self._send(b"".join(self._answer(*each, now) for each in messages))
            return bool(data)
        return False

    def _send(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(data)

    def _answer(self, kind: int, xid: int, body: bytes, now: float) -> bytes:
        match kind:
            case ofp.OFPT_FLOW_MOD:
                self._change_rule(body, now)
            case ofp.OFPT_GROUP_MOD:
                self._change_group(body)
            case ofp.OFPT_BARRIER_REQUEST:
                return message(ofp.OFPT_BARRIER_REPLY, xid)
            case ofp.OFPT_ECHO_REQUEST:
                return message(ofp.OFPT_ECHO_REPLY, xid, body)
            case ofp.OFPT_ROLE_REQUEST:
                return message(ofp.OFPT_ROLE_REPLY, xid, body)
            case ofp.OFPT_FEATURES_REQUEST:
                return message(ofp.OFPT_FEATURES_REPLY, xid, pack("!Q4xB11x", self._dpid, 254))
            case ofp.OFPT_MULTIPART_REQUEST:
                return self._list(xid, body)
            case ofp.OFPT_PACKET_OUT:
                return self._return_beacon(body)
        return b""

    def _change_rule(self, body: bytes, now: float) -> None:
        command, rule = openflow.read_flow_mod(body)
        key = rule.table, rule.priority, rule.match
        if command in (ofp.OFPFC_DELETE, ofp.OFPFC_DELETE_STRICT):
            self._rules.pop(key, None)
        else:
            self._rules[key] = rule
        written = self.pins_written if rule.is_pin else self.routes_written
        written.append(now)

    def _change_group(self, body: bytes) -> None:
        command, number = unpack_from("!H2xI", body)
        if command == ofp.OFPGC_DELETE:
            self._groups.pop(number, None)
        else:
            self._groups[number] = pack("!H", len(body)) + body[2:]

    def _list(self, xid: int, request: bytes) -> bytes:
        (kind,) = unpack_from("!H", request)
        pages = [bytearray()]
        for entry in self._entries(kind, request[8:]):
            if len(pages[-1]) + len(entry) > _PAGE_BYTES:
                pages.append(bytearray())
            pages[-1] += entry
        replies = []
        for page in pages:
            flags = 0 if page is pages[-1] else ofp.OFPMPF_REPLY_MORE
            body = pack("!HH4x", kind, flags) + page
            replies.append(message(ofp.OFPT_MULTIPART_REPLY, xid, body))
        return b"".join(replies)

    def _entries(self, kind: int, request: bytes) -> list[bytes]:
        match kind:
            case ofp.OFPMP_DESC:
                return [b"simulated".ljust(ofp.OFP_DESC_SIZE, b"\0")]
            case ofp.OFPMP_PORT_DESC:
                return [self._describe(port) for port in self._ports]
            case ofp.OFPMP_PORT_STATS:
                return [pack("!I108x", port) for port in self._ports]
            case ofp.OFPMP_TABLE:
                return [pack("!4xI16x", len(self._rules))]
            case ofp.OFPMP_GROUP_DESC:
                return list(self._groups.values())
            case ofp.OFPMP_FLOW:
                rules = (r for r in self._rules.values() if request[0] in (ofp.OFPTT_ALL, r.table))
                return [openflow.write_flow_stats(rule) for rule in rules]
        return []

    def _describe(self, port: int) -> bytes:
        state = ofp.OFPPS_LINK_DOWN if port in self._down else ofp.OFPPS_LIVE
        return pack("!I12x16s4xI16xII", port, b"%d" % port, state, _PORT_KBPS, _PORT_KBPS)

    def _return_beacon(self, body: bytes) -> bytes:
        """The far end of a link sends a beacon back by the port that it came in by."""
        actions_bytes, port = unpack_from("!8xH10xI", body)
        frame = body[16 + actions_bytes :]
        if port not in self._ports or port in self._down or frame[12:14] == _LLDP:
            return b""
        head = pack("!IHB9x", ofp.OFP_NO_BUFFER, len(frame), ofp.OFPR_ACTION)
        match = pack("!HHII6x", ofp.OFPMT_OXM, 12, ofp.OXM_OF_IN_PORT, port)
        return message(ofp.OFPT_PACKET_IN, 0, head + match + frame)


class Switches(ExitStack):
    """All the leaves and spines, connected to a daemon, and served by one thread."""

    def __init__(self, port: int) -> None:
        super().__init__()
        self.leaves = [Switch(port, 1 + n, HOSTS_PER_LEAF + SPINES) for n in range(LEAVES)]
        self.spines = [Switch(port, 101 + n, LEAVES) for n in range(SPINES)]
        self.all = self.leaves + self.spines
        self._selector = self.enter_context(selectors.DefaultSelector())
        for switch in self.all:
            self.enter_context(switch.socket)
            self._selector.register(switch.socket, selectors.EVENT_READ, switch)
        self._stop = threading.Event()
        thread = threading.Thread(target=self._serve)
        thread.start()
        self.callback(thread.join)
        self.callback(self._stop.set)

    def cut(self, leaf: int, spine: int) -> float:
        """Forget earlier writes, cut a link, and return the time just before. Count from 0."""
        for switch in self.all:
            switch.routes_written.clear()
            switch.pins_written.clear()
        before = time.monotonic()
        self.leaves[leaf].lose_link(HOSTS_PER_LEAF + 1 + spine)
        self.spines[spine].lose_link(1 + leaf)
        return before

    def _serve(self) -> None:
        while not self._stop.is_set():
            for key, _ in self._selector.select(0.1):
                if not key.data.receive():
                    self._selector.unregister(key.fileobj)
