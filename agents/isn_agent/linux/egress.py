"""Whether a connection's packets leave by the NIC that has its source address.

The controller knows a flow's NIC by that address. But Linux picks the NIC by its routes: with two
NICs in one subnet, packets from eth1's address leave by eth0. So the kernel is asked, with all that
routes and policy rules can look at. A bond, a VLAN or a bridge counts as the NIC if it has the
address.
"""

import errno
import os
import socket
from contextlib import suppress
from struct import pack, unpack_from
from typing import NamedTuple

from isn_agent.linux.interfaces import assigned_addresses
from isn_common import netlink

CURE = "bind the socket to its NIC, or give each address an `ip rule`"

_RTM_GETROUTE, _RTM_GETRULE = 26, 34
_DST, _SRC, _OIF, _MARK, _UID, _PROTOCOL, _SRC_PORT, _DST_PORT = 1, 2, 4, 16, 25, 27, 28, 29
_RULE_MARK = 10
#: Asks for a table's entry. Without it, Linux takes any address to be on a device that is named.
_FIB_MATCH = 0x2000
#: Where the attributes of a route or a rule start.
_ATTRIBUTES_AT = 28
#: Netlink groups: links, IPv4 addresses, routes and rules.
_CHANGES = 0x1 | 0x10 | 0x40 | 0x80
_LOOPBACK = 1
_NAME_BYTES = 16
_DSCP_BITS = 0xFC


class Ends(NamedTuple):
    src: str
    dst: str
    src_port: int
    dst_port: int


class Selectors(NamedTuple):
    """What steers a socket's packets, besides its ends."""

    uid: int
    #: The interface that it is bound to, or 0.
    device: int
    #: None if it could not be read.
    mark: int | None = None
    tos: int = 0
    protocol: int = socket.IPPROTO_TCP

    @classmethod
    def of(cls, sock: socket.socket) -> "Selectors":
        device = sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME_BYTES)
        return cls(
            os.fstat(sock.fileno()).st_uid,
            socket.if_nametoindex(os.fsdecode(device.rstrip(b"\0"))) if device else 0,
            sock.getsockopt(socket.SOL_SOCKET, socket.SO_MARK) & 0xFFFFFFFF,
            sock.getsockopt(socket.SOL_IP, socket.IP_TOS),
            sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL),
        )

    def apply(self, sock: socket.socket) -> None:
        """Have a new socket routed in the same way."""
        if self.device:
            _bind(sock, self.device)
        if self.mark:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, pack("I", self.mark))
        sock.setsockopt(socket.SOL_IP, socket.IP_TOS, self.tos)


class Routes:
    """This network namespace's routes. Addresses are read once, so make one for each batch."""

    def __init__(self) -> None:
        self._holders: dict[str, set[int]] | None = None

    def nic_of(self, address: str) -> int | None:
        """Return the interface that has an address, unless several do. May raise OSError."""
        if address.startswith("127."):
            return _LOOPBACK
        if self._holders is None:
            self._holders = {}
            for each, index in assigned_addresses():
                self._holders.setdefault(each, set()).add(index)
        holders = self._holders.get(address, set())
        holders = holders - {_LOOPBACK} or holders
        return min(holders) if len(holders) == 1 else None

    def is_local(self, address: str) -> bool:
        with suppress(OSError):
            return self.nic_of(address) is not None
        return False

    def detour(self, ends: Ends, selectors: Selectors) -> str | None:
        """Return None if the packets leave by their source's NIC, and otherwise what they do."""
        try:
            if (nic := self.nic_of(ends.src)) is None:
                return f"no single interface has {ends.src} as an IPv4 address"
            marks = _marks_in_rules() if selectors.mark is None else {selectors.mark}
            others = {_way_out(ends, selectors, mark) for mark in marks} - {nic}
            if not others:
                return None
            used = socket.if_indextoname(min(others))
            return f"packets from {ends.src} leave by {used}, not {socket.if_indextoname(nic)}"
        except OSError as error:
            return f"cannot tell by which NIC packets from {ends.src} leave: {error}"

    def bind_to_nic(self, sock: socket.socket, ends: Ends) -> None:
        """Make one of the agent's own sockets send by its source's NIC, or raise OSError."""
        nic = self.nic_of(ends.src)
        if nic is None:
            raise OSError(errno.EADDRNOTAVAIL, f"no single interface has the address {ends.src}")
        if nic == _LOOPBACK:
            return
        try:
            _bind(sock, nic)
        except PermissionError:  # before Linux 5.7, the host's routes choose
            if cause := self.detour(ends, Selectors.of(sock)):
                raise OSError(cause) from None


class RouteChanges:
    """Notices when a link, an address, a route or a rule changes."""

    def __init__(self) -> None:
        self._sock: socket.socket | None = None
        with suppress(OSError):  # then `Routes` cannot ask either, and says so
            kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
            self._sock = socket.socket(socket.AF_NETLINK, kind, socket.NETLINK_ROUTE)
            self._sock.bind((0, _CHANGES))

    def happened(self) -> bool:
        """Tell whether any has since the last call."""
        changed = False
        while self._sock:
            try:
                self._sock.recv(1)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    break
            changed = True
        return changed

    def close(self) -> None:
        if self._sock:
            self._sock.close()


def device_towards(src: str, dst: str) -> int | None:
    """Return the index of the device that a socket bound only to `src` sends by, if any."""
    with suppress(OSError):
        return _device_of(_route(src, dst, 0, {}))
    return None


def has_route(src: str, dst: str, device: int) -> bool:
    with suppress(OSError):
        return bool(_route(src, dst, device, {}, flags=_FIB_MATCH))
    return False


def _bind(sock: socket.socket, device: int) -> None:
    name = os.fsencode(socket.if_indextoname(device))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name)


def _way_out(ends: Ends, selectors: Selectors, mark: int) -> int:
    """Return the interface that `ip route get` would name."""
    fields = {
        _MARK: pack("=I", mark),
        _UID: pack("=I", selectors.uid),
        _PROTOCOL: pack("B", selectors.protocol),
        _SRC_PORT: pack("!H", ends.src_port),
        _DST_PORT: pack("!H", ends.dst_port),
    }
    route = _route(ends.src, ends.dst, selectors.device, fields, tos=selectors.tos & _DSCP_BITS)
    if not (device := _device_of(route)):
        raise OSError("the route names no interface")
    return device


def _route(
    src: str, dst: str, device: int, fields: dict[int, bytes], tos: int = 0, flags: int = 0
) -> bytes:
    ends = {_DST: socket.inet_aton(dst), _SRC: socket.inet_aton(src), _OIF: pack("=I", device)}
    request = pack("=4B4xI", socket.AF_INET, 32, 32, tos, flags)
    request += b"".join(netlink.pack_attribute(*field) for field in (ends | fields).items())
    return netlink.ask(_RTM_GETROUTE, request)


def _device_of(route: bytes) -> int | None:
    at = netlink.attribute(route, _ATTRIBUTES_AT, len(route), _OIF)
    return unpack_from("=I", route, at)[0] if at else None


def _marks_in_rules() -> set[int]:
    """Return the marks to try for a socket whose own is not known."""
    marks = {0}
    with suppress(OSError):  # a kernel without policy routing
        for data, at, length in netlink.dump(_RTM_GETRULE, pack("=B11x", socket.AF_INET)):
            if place := netlink.attribute(data, at + _ATTRIBUTES_AT, at + length, _RULE_MARK):
                marks.add(unpack_from("=I", data, place)[0])
    return marks
