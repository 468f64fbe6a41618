"""Which user of this machine is at the other end of a TCP connection."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from struct import Struct, pack
from urllib.parse import unquote

from isn_common import netlink
from isn_controller.addresses import Address

_ALL_STATES = 0xFFFF_FFFF
#: Of a netlink message that holds an inet_diag_msg: family, ports and source; uid and inode.
_ENDS = Struct("!16xB3xHH16s")
_OWNER = Struct("=80xII")


def address_of(peer: str) -> Address:
    """Read gRPC's name for a peer, such as `ipv6:%5B::1%5D:41000`."""
    return Address.parse(unquote(peer.partition(":")[2]))


def is_loopback(host: str) -> bool:
    return all(_ip(str(found[4][0])).is_loopback for found in socket.getaddrinfo(host, None))


def users_at(source: Address, port: int) -> set[int]:
    """Return who owns the sockets that lead from `source` to a port, or raise OSError."""
    wanted = (_ip(source.host), source.port, port)
    request = pack("!4xHH44x", source.port, port) + pack("=I4x", _ALL_STATES)
    users = set()
    for data, at, _ in netlink.dump(netlink.TCPDIAG_GETSOCK, request, netlink.SOCK_DIAG):
        family, src_port, dst_port, packed = _ENDS.unpack_from(data, at)
        src = _ip(packed[:4] if family == socket.AF_INET else packed)
        if (src, src_port, dst_port) != wanted:
            continue
        uid, inode = _OWNER.unpack_from(data, at)
        if not inode:  # the kernel may show a closed socket as root's
            raise OSError("its connection has closed")
        users.add(uid)
    if not users:
        raise OSError("no socket of this machine has its address")
    return users


def _ip(value: str | bytes) -> IPv4Address | IPv6Address:
    address = ip_address(value)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address
