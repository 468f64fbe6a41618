"""Asking Linux by which device a packet would leave. Nothing is sent to the network."""

import socket
from struct import pack, unpack_from

from isn_common.netlink import ask, attribute, pack_attribute

_RTM_GETROUTE = 26
_RTA_DST, _RTA_SRC, _RTA_OIF = 1, 2, 4
#: Asks for a table's entry. Without it, Linux takes any address to be on a device that is named.
_RTM_F_FIB_MATCH = 0x2000
_ATTRIBUTES_AT = 28


def device_towards(source: str, destination: str) -> int | None:
    """Return the index of the device that a socket bound only to `source` sends by."""
    route = _route(source, destination, 0, 0)
    place = attribute(route, _ATTRIBUTES_AT, len(route), _RTA_OIF)
    return unpack_from("=I", route, place)[0] if place else None


def has_route(source: str, destination: str, device: int) -> bool:
    return bool(_route(source, destination, device, _RTM_F_FIB_MATCH))


def _route(source: str, destination: str, device: int, flags: int) -> bytes:
    """Return the kernel's answer, or nothing if there is no route."""
    request = pack("=BBB5xI", socket.AF_INET, 32, 32, flags)
    request += pack_attribute(_RTA_SRC, socket.inet_aton(source))
    request += pack_attribute(_RTA_DST, socket.inet_aton(destination))
    request += pack_attribute(_RTA_OIF, pack("=I", device))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        try:
            return ask(sock, _RTM_GETROUTE, request)
        except OSError:
            return b""
