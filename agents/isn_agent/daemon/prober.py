"""Sending the controller's TTL probes, with ordinary sockets and no privileges."""

import asyncio
import errno
import os
import socket
import struct
from collections import deque
from collections.abc import Callable

from isn.v1 import agent_pb2, flow_pb2
from isn_agent.linux import icmp
from isn_agent.linux.egress import Ends, Routes
from isn_common.rate_limit import RateLimit

_RDMA_WRITE_ONLY = 0x0A
_DEFAULT_PARTITION = 0xFFFF
#: Less than TCP waits before it sends a SYN again.
_WAIT_SECONDS = 0.5
#: Whatever the controller asks: 800 probes in any half second, and the hops of the largest fabric.
_PER_SECOND, _AT_ONCE, _MAX_TTL = 1200, 200, 8
#: A larger burst waits its turn, but no longer than the controller waits for an answer.
_MAX_WAITING = 500
#: Listing the host's addresses costs more than a probe, and a queue pair may be waiting.
_ADDRESSES_SECONDS = 1.0


class Prober:
    def __init__(self, report: Callable[[agent_pb2.ProbeResult], None]) -> None:
        self._report = report
        self._limit = RateLimit(_PER_SECOND, _AT_ONCE)
        self._waiting: deque[agent_pb2.Probe] = deque()
        self._routes = Routes()
        self._routes_at = 0.0

    def send(self, probe: agent_pb2.Probe) -> None:
        if len(self._waiting) >= _MAX_WAITING or not 0 < probe.ttl <= _MAX_TTL:
            self._refuse(probe, OSError("it is beyond the agent's limits"))
            return
        self._waiting.append(probe)
        if len(self._waiting) == 1:  # otherwise a timer is running
            self._send_waiting()

    def _send_waiting(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and self._limit.take(loop.time()):
            self._send(self._waiting.popleft())
        if self._waiting:
            loop.call_later(self._limit.delay(loop.time()), self._send_waiting)

    def _refuse(self, probe: agent_pb2.Probe, error: Exception) -> None:
        result = agent_pb2.ProbeResult(id=probe.id, port_taken=True)
        if getattr(error, "errno", None) != errno.EADDRINUSE:
            cause = getattr(error, "strerror", None) or error
            result.error = f"{probe.src} could not send them: {cause}"
        self._report(result)

    def _send(self, probe: agent_pb2.Probe) -> None:
        loop = asyncio.get_running_loop()
        if loop.time() - self._routes_at > _ADDRESSES_SECONDS:
            self._routes = Routes()
            self._routes_at = loop.time()
        try:
            sock = _launch(probe, self._routes)
        except (OSError, OverflowError) as error:
            self._refuse(probe, error)
            return

        def finish() -> None:
            timer.cancel()
            loop.remove_reader(sock)
            with sock:
                answer = icmp.read_answer(sock)
            if answer:
                result = agent_pb2.ProbeResult(
                    id=probe.id, router=answer.address, router_port=answer.port
                )
                self._report(result)

        timer = loop.call_later(_WAIT_SECONDS, finish)
        loop.add_reader(sock, finish)


def _launch(probe: agent_pb2.Probe, routes: Routes) -> socket.socket:
    udp = probe.protocol == flow_pb2.PROTOCOL_UDP
    src, dst = (socket.inet_ntoa(socket.inet_aton(end)) for end in (probe.src, probe.dst))
    sock = socket.socket(type=socket.SOCK_DGRAM if udp else socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_IP, socket.IP_TTL, probe.ttl)
        sock.setsockopt(socket.SOL_IP, socket.IP_TOS, probe.traffic_class & 0xFF)
        icmp.keep_answers(sock)
        if not udp:
            # The way of a flow's ACKs is probed from its listener's port, if the listener allows.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        routes.bind_to_nic(sock, Ends(src, dst, probe.src_port, probe.dst_port))
        sock.bind((src, probe.src_port))
        if (status := sock.connect_ex((dst, probe.dst_port))) not in (0, errno.EINPROGRESS):
            # A connection that has these very ports is reported as a missing address.
            status = errno.EADDRINUSE if status == errno.EADDRNOTAVAIL else status
            raise OSError(status, os.strerror(status))
        if udp:
            sock.send(_roce_packet(probe.qp_number) if probe.qp_number else b"")
    except BaseException:
        sock.close()
        raise
    return sock


def _roce_packet(qp_number: int) -> bytes:
    """Return a write of no bytes. Its checksum is 0, so a NIC that it reached would drop it."""
    transport_header = struct.pack(
        "!BxHII", _RDMA_WRITE_ONLY, _DEFAULT_PARTITION, qp_number & 0xFFFFFF, 0
    )
    address_key_and_length = bytes(16)
    checksum = bytes(4)
    return transport_header + address_key_and_length + checksum
