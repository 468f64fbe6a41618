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
    return [
        (socket.inet_ntoa(data[place : place + 4]), unpack_from("=I", data, at + 20)[0])
        for data, at, length in dump(_RTM_GETADDR, pack("=B7x", socket.AF_INET))
        if (place := attribute(data, at + 24, at + length, _IFA_LOCAL))
    ]


def ethernet_interfaces() -> list[Interface]:
    addresses = defaultdict(list)
    for address, number in local_addresses().items():
        addresses[number].append(address)
    found = []
    for data, at, length in dump(_RTM_GETLINK, bytes(16)):
        hardware, number = unpack_from("=HI", data, at + 18)
        name_at = attribute(data, at + 32, at + length, _IFLA_IFNAME)
        mac_at = attribute(data, at + 32, at + length, _IFLA_ADDRESS)
        if hardware == _ETHERNET and name_at and mac_at:
            info_at = attribute(data, at + 32, at + length, _IFLA_LINKINFO)
            kind_at = info_at and attribute(data, info_at, info_at + 4, _INFO_KIND)  # it is first
            kind = _text(data, kind_at) if kind_at else ""
            mac = data[mac_at : mac_at + 6]
            found.append(Interface(_text(data, name_at), number, mac, addresses[number], kind))
    return found


def _text(data: bytes, at: int) -> str:
    return os.fsdecode(data[at : data.index(0, at)])
