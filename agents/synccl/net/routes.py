"""Asking Linux by which device a packet would leave. Nothing is sent to the network."""

import socket
from struct import pack, unpack_from

from isn_agent.netlink import attribute

_RTM_NEWROUTE, _RTM_GETROUTE, _NLM_F_REQUEST = 24, 26, 1
_RTA_DST, _RTA_SRC, _RTA_OIF = 1, 2, 4
#: Asks for a table's entry. Without it, Linux takes any address to be on a device that is named.
_RTM_F_FIB_MATCH = 0x2000
_HEADER_BYTES, _ROUTE_BYTES = 16, 12


def device_towards(source: str, destination: str) -> int | None:
    """Return the index of the device that a socket bound only to `source` sends by."""
    if not (route := _route(source, destination, 0, 0)):
        return None
    place = attribute(route, _HEADER_BYTES + _ROUTE_BYTES, len(route), _RTA_OIF)
    return unpack_from("=I", route, place)[0] if place else None


def has_route(source: str, destination: str, device: int) -> bool:
    return bool(_route(source, destination, device, _RTM_F_FIB_MATCH))


def _route(source: str, destination: str, device: int, flags: int) -> bytes:
    body = pack("=BBB5xI", socket.AF_INET, 32, 32, flags)
    body += pack("=HH4s", 8, _RTA_SRC, socket.inet_aton(source))
    body += pack("=HH4s", 8, _RTA_DST, socket.inet_aton(destination))
    body += pack("=HHI", 8, _RTA_OIF, device)
    header = pack("=IHH8x", _HEADER_BYTES + len(body), _RTM_GETROUTE, _NLM_F_REQUEST)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        sock.send(header + body)
        answer = sock.recv(1 << 16)
    return answer if unpack_from("=H", answer, 4)[0] == _RTM_NEWROUTE else b""
