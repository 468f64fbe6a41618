"""Switches' ports, and the neighbours that LLDP shows on them."""

import re
from typing import NamedTuple

from isn_common import lldp

MAX_NEIGHBOURS = 4
_DPID = re.compile(r"dpid:([0-9a-f]{16})")
_OCTETS = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2})+|[0-9.]+")


class Neighbour(NamedTuple):
    #: The same on all of a node's ports.
    chassis: str
    node: str
    port: str
    is_switch: bool
    dpid: int | None = None
    address: str = ""
    #: Whether `address` is this very port's, and not just one of the node's.
    own_address: bool = False
    #: Whether the topology has this node, and whether `port` is surely what it would call the port.
    node_known: bool = False
    port_known: bool = False

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


class SeenPort(NamedTuple):
    name: str
    up: bool
    #: As the switch reports it, and as the topology has it; 0 where they do not.
    speed_bps: float
    rate_bps: float
    #: The best known first.
    neighbours: list[Neighbour]


class SeenSwitch(NamedTuple):
    name: str
    #: A router has none.
    dpid: int | None
    connected: bool
    ports: list[SeenPort]


def switch_advert(dpid: int, name: str, port: int, port_name: str, ttl: int) -> lldp.Advert:
    chassis = f"dpid:{dpid:016x}"
    return lldp.Advert(chassis, str(port), ttl, False, port_name, name, lldp.SWITCH, lldp.BRIDGE)


def as_spelled(advert: lldp.Advert) -> Neighbour:
    """Return the sender in its own words."""
    dpid = int(found[1], 16) if (found := _DPID.fullmatch(advert.chassis)) else None
    port = advert.port
    if dpid is None and not advert.port_is_name and _OCTETS.fullmatch(port):
        port = advert.port_description or port
    forwards = advert.capabilities & (lldp.BRIDGE | lldp.ROUTER)
    return Neighbour(
        advert.chassis,
        advert.name or advert.chassis,
        port,
        dpid is not None or bool(forwards and not advert.capabilities & lldp.STATION),
        dpid,
        advert.addresses[0] if advert.addresses else "",
        bool(advert.addresses) and advert.description == lldp.AGENT,
    )
