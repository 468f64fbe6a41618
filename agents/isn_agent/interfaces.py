"""This network namespace's Ethernet interfaces."""

import os
import socket
from collections import defaultdict
from struct import unpack_from
from typing import NamedTuple

from isn_agent.netlink import attribute, dump, local_addresses

_RTM_GETLINK, _IFLA_ADDRESS, _IFLA_IFNAME, _ETHERNET = 18, 1, 3, 1
_IFLA_LINKINFO, _INFO_KIND = 18, 1


class Interface(NamedTuple):
    name: str
    number: int
    mac: bytes
    addresses: list[str]
    #: As `ip link add` names it, such as "vlan". A real NIC has none.
    kind: str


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
