"""Keeping one user's intents off another user's connections."""

import asyncio
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from isn.v1 import flow_pb2
from isn_agent.rdma.ports import ROCE_PORT

#: Returns the source ports of the queue pairs of all users but this one.
RocePorts = Callable[[int], set[int]]


class Peer(NamedTuple):
    """Who is at the other end of a local connection, in the agent's own namespaces."""

    pid: int
    uid: int

    @classmethod
    def of(cls, writer: asyncio.StreamWriter) -> "Peer":
        sock = writer.get_extra_info("socket")
        pid, uid, _ = struct.unpack(
            "iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        return cls(pid, uid)


def is_trusted(uid: int) -> bool:
    return uid in (0, os.geteuid())


class Owners:
    """The host's sockets as they are now, seen for a user who is neither root nor the agent's."""

    def __init__(self, uid: int, roce_ports: RocePorts) -> None:
        self._uid = uid
        self._roce_ports = roce_ports

    def check(self, intent: flow_pb2.Intent) -> None:
        if intent.HasField("queue_pair"):
            raise ValueError("only the verbs shim may name a queue pair")
        if not intent.dst_port or not (intent.src_port or intent.can_reconnect):
            raise ValueError("give both ports: any port would take in other users' connections")
        protocol = "udp" if intent.protocol == flow_pb2.PROTOCOL_UDP else "tcp"
        for port in (intent.src_port, *intent.stripe_ports):
            if not self._others.isdisjoint(
                [(protocol, port, intent.dst_port), (protocol, port, 0)]
            ):
                raise ValueError(f"{protocol} port {port} is another user's")

    @cached_property
    def _others(self) -> set[tuple[str, int, int]]:
        """Return the protocol, local port and remote port of other users' sockets."""
        found = {("udp", port, ROCE_PORT) for port in self._roce_ports(self._uid)}
        for table in ("tcp", "tcp6", "udp", "udp6"):
            with suppress(FileNotFoundError):  # no IPv6
                for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                    _, local, remote, _, _, _, _, uid, _, inode, *_ = line.split()
                    if int(uid) != self._uid and inode != "0":
                        found.add((table[:3], int(local[-4:], 16), int(remote[-4:], 16)))
        return found
