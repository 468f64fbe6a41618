"""LLDP frames (IEEE 802.1AB), which both agents and the controller write and read."""

import re
import socket
from contextlib import suppress
from struct import pack
from typing import NamedTuple

ETHER_TYPE = 0x88CC
#: No bridge passes on a frame for this address, so it comes from the cable's far end.
NEAREST_BRIDGE = bytes.fromhex("0180c200000e")
MAX_FRAME_BYTES, MAX_ADDRESSES = 1518, 8
#: The system descriptions of ISN's own frames.
AGENT, SWITCH = "ISN agent", "ISN switch"
#: Capabilities.
BRIDGE, ROUTER, STATION = 0x04, 0x10, 0x80

_END, _CHASSIS, _PORT, _TTL, _PORT_DESCRIPTION, _NAME, _DESCRIPTION, _CAPABLE, _ADDRESS = range(9)
_CHASSIS_MAC, _CHASSIS_ADDRESS, _PORT_MAC, _PORT_ADDRESS, _PORT_NAME, _LOCAL = 4, 5, 3, 4, 5, 7
_IPV4, _UNNUMBERED = 1, 1
_ORGANIZATION = 127
#: How DCBX's fields start: IEEE 802.1's congestion notification, ETS (two), PFC and application
#: priorities; and the older CIN and CEE.
_DCBX = (*(b"\x00\x80\xc2" + bytes([subtype]) for subtype in range(8, 13)), b"\x00\x1b\x21")
_TYPE = pack("!H", ETHER_TYPE)
_MAC = re.compile(r"([0-9a-f]{2}:){5}[0-9a-f]{2}")


class Advert(NamedTuple):
    """What a port says of itself. All text is printable, and none of it is vouched for."""

    chassis: str
    port: str
    #: Seconds for which it holds; 0 takes it back.
    ttl: int
    #: Whether `port` is an interface's name, and not a MAC address or some index.
    port_is_name: bool = False
    port_description: str = ""
    name: str = ""
    description: str = ""
    #: Those that are enabled.
    capabilities: int = 0
    addresses: tuple[str, ...] = ()


def encode(advert: Advert, source: bytes) -> bytes:
    chassis = bytes([_LOCAL]) + _bytes(advert.chassis)
    if _MAC.fullmatch(advert.chassis):
        chassis = bytes([_CHASSIS_MAC]) + bytes.fromhex(advert.chassis.replace(":", ""))
    fields = [
        (_CHASSIS, chassis),
        (_PORT, bytes([_PORT_NAME if advert.port_is_name else _LOCAL]) + _bytes(advert.port)),
        (_TTL, pack("!H", advert.ttl)),
    ]
    if advert.ttl:
        fields += [
            (_PORT_DESCRIPTION, _bytes(advert.port_description)),
            (_NAME, _bytes(advert.name)),
            (_DESCRIPTION, _bytes(advert.description)),
            (_CAPABLE, pack("!HH", advert.capabilities, advert.capabilities)),
        ]
        for address in map(socket.inet_aton, advert.addresses[:MAX_ADDRESSES]):
            fields.append((_ADDRESS, pack("!BB4sB5x", 5, _IPV4, address, _UNNUMBERED)))
    body = b"".join(pack("!H", kind << 9 | len(value)) + value for kind, value in fields if value)
    return (NEAREST_BRIDGE + source + _TYPE + body + bytes(2)).ljust(60, b"\0")


def decode(frame: bytes) -> Advert | None:
    """Return None for anything but a well-formed frame from the far end of the cable."""
    if frame[:6] != NEAREST_BRIDGE or frame[12:14] != _TYPE or len(frame) > MAX_FRAME_BYTES:
        return None
    fields = _fields(frame)
    if [kind for kind, value in fields[:3] if len(value) > 1] != [_CHASSIS, _PORT, _TTL]:
        return None
    first = dict(reversed(fields))
    addresses = (v[2:6] for kind, v in fields if kind == _ADDRESS and v[:2] == bytes([5, _IPV4]))
    return Advert(
        _identifier(first[_CHASSIS], _CHASSIS_MAC, _CHASSIS_ADDRESS),
        _identifier(first[_PORT], _PORT_MAC, _PORT_ADDRESS),
        int.from_bytes(first[_TTL][:2], "big"),
        first[_PORT][0] == _PORT_NAME,
        printable(first.get(_PORT_DESCRIPTION, b"")),
        printable(first.get(_NAME, b"")),
        printable(first.get(_DESCRIPTION, b"")),
        int.from_bytes(first.get(_CAPABLE, b"")[2:4], "big"),
        tuple(socket.inet_ntoa(a) for a in addresses if len(a) == 4)[:MAX_ADDRESSES],
    )


def negotiates_dcbx(frame: bytes) -> bool:
    return any(kind == _ORGANIZATION and value.startswith(_DCBX) for kind, value in _fields(frame))


def _fields(frame: bytes) -> list[tuple[int, bytes]]:
    """Return each field's type and value, or nothing if one is cut short."""
    fields, at = [], 14
    while at + 2 <= len(frame):
        kind, length = divmod(int.from_bytes(frame[at : at + 2], "big"), 1 << 9)
        if kind == _END:
            break
        if (at := at + 2 + length) > len(frame):
            return []
        fields.append((kind, frame[at - length : at]))
    return fields


def chassis_id(subtype: int, body: bytes) -> str:
    return _identifier(bytes([subtype]) + body, _CHASSIS_MAC, _CHASSIS_ADDRESS)


def port_id(subtype: int, body: bytes) -> tuple[str, bool]:
    """Return it, and whether it is an interface's name."""
    return _identifier(bytes([subtype]) + body, _PORT_MAC, _PORT_ADDRESS), subtype == _PORT_NAME


def _identifier(value: bytes, mac: int, address: int) -> str:
    subtype, body = value[0], value[1:256]
    if subtype == address and len(body) == 5 and body[0] == _IPV4:
        return socket.inet_ntoa(body[1:])
    if subtype not in (mac, address) or (subtype == mac and len(body) != 6):
        with suppress(UnicodeError):
            if (text := body.decode().rstrip("\0").strip()) and text.isprintable():
                return text
    return body[:32].hex(":")


def printable(value: bytes) -> str:
    text = value[:255].decode(errors="replace").rstrip("\0").strip()
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")[:255]
