"""This network namespace's addresses and Ethernet interfaces."""

import os
import socket
from collections import defaultdict
from struct import pack, unpack_from
from typing import NamedTuple

from isn_common.netlink import attribute, dump

_RTM_GETADDR, _IFA_LOCAL = 22, 2
_RTM_GETLINK, _IFLA_ADDRESS, _IFLA_IFNAME, _ETHERNET = 18, 1, 3, 1
_IFLA_LINKINFO, _INFO_KIND = 18, 1


class Interface(NamedTuple):
    name: str
    number: int
    mac: bytes
    addresses: list[str]
    #: As `ip link add` names it, such as "vlan". A real NIC has none.
    kind: str


def local_addresses() -> dict[str, int]:
    """Return the IPv4 addresses, each with the index of its interface."""
    return dict(assigned_addresses())


def assigned_addresses() -> list[tuple[str, int]]:
    """Return the same as pairs, since several interfaces may have one address."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        return [
            (socket.inet_ntoa(data[place : place + 4]), unpack_from("=I", data, at + 20)[0])
            for data, at, length in dump(sock, _RTM_GETADDR, pack("=B7x", socket.AF_INET))
            if (place := attribute(data, at + 24, at + length, _IFA_LOCAL))
        ]


def ethernet_interfaces() -> list[Interface]:
    found, addresses = [], defaultdict(list)
    for address, number in local_addresses().items():
        addresses[number].append(address)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as sock:
        for data, at, length in dump(sock, _RTM_GETLINK, bytes(16)):
            kind, number = unpack_from("=HI", data, at + 18)
            name = attribute(data, at + 32, at + length, _IFLA_IFNAME)
            mac = attribute(data, at + 32, at + length, _IFLA_ADDRESS)
            if kind == _ETHERNET and name and mac:
                info = attribute(data, at + 32, at + length, _IFLA_LINKINFO)
                info_kind = (
                    attribute(data, info, info + 4, _INFO_KIND) if info else 0
                )  # it is first
                found.append(
                    Interface(
                        _text(data, name),
                        number,
                        data[mac : mac + 6],
                        addresses[number],
                        _text(data, info_kind) if info_kind else "",
                    )
                )
    return found


def _text(data: bytes, at: int) -> str:
    return os.fsdecode(data[at : data.index(0, at)])
