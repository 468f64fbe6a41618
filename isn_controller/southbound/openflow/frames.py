"""Probes, beacons and LLDP as Ethernet frames."""

from ipaddress import IPv4Address
from struct import pack
from typing import NamedTuple

from isn_common import lldp
from isn_controller.southbound.openflow.polling import Beacon
from isn_controller.southbound.openflow.rules import BEACON, IPV4, probe_mark
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Header, Protocol

_ID_AT, _FRAME_BYTES = 54, 62
_SOURCE = b"\2\0\0\0\0\1"
_TCP_ACK = 5 << 12 | 0x10


class Caught(NamedTuple):
    port: int
    is_beacon: bool
    #: A probe's id, or a beacon's number.
    number: int


class Advertised(NamedTuple):
    port: int
    advert: lldp.Advert


def of_probe(probe_id: int, switch: int, header: Header, fabric: Fabric) -> bytes:
    """Return a frame with the flow's header. No host has its Ethernet destination.

    Real frames' Ethernet addresses are not known. The source is random, so a hash that takes them
    in shows itself by not being repeatable.
    """
    src, dst, protocol, src_port, dst_port = header
    identity = probe_id.to_bytes(8, "big")
    mark = probe_mark(int(fabric.graph.tier[switch]) + 1)
    ethernet = mark.to_bytes(6, "big") + b"\2" + identity[:5] + pack("!H", IPV4)
    ends = b"".join(IPv4Address(fabric.addresses[nic]).packed for nic in (src, dst))
    start = pack("!BxH2xHBB", 0x45, _FRAME_BYTES - 14, 0x4000, 64, protocol)
    checksum = -int.from_bytes(start + ends, "big") % 0xFFFF
    if protocol is Protocol.TCP:
        transport = pack("!HH8xH6x", src_port, dst_port, _TCP_ACK)
    else:
        transport = pack("!HHH14x", src_port, dst_port, _FRAME_BYTES - 34)
    return ethernet + start + pack("!H", checksum) + ends + transport + identity


def of_beacon(beacon: Beacon) -> bytes:
    ethernet = probe_mark(beacon.tier).to_bytes(6, "big") + _SOURCE + pack("!H", BEACON)
    return ethernet.ljust(_ID_AT, b"\0") + beacon.number.to_bytes(8, "big")


def of_advert(advert: lldp.Advert) -> bytes:
    return lldp.encode(advert, _SOURCE)


def caught(port: int, frame: bytes) -> Caught | None:
    if int.from_bytes(frame[:6], "big") not in (probe_mark(0), probe_mark(1)):
        return None
    number = int.from_bytes(frame[_ID_AT:_FRAME_BYTES], "big")
    return Caught(port, frame[12:14] == pack("!H", BEACON), number)
