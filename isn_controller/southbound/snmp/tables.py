"""What seldom changes in a router: its ports, their neighbours, and its addresses.

A router may lack any table, and a value may be of any type.
"""

from collections import defaultdict
from contextlib import suppress
from ipaddress import IPv4Interface
from typing import Any, NamedTuple

from isn_common import lldp
from isn_controller.southbound.snmp import mib
from isn_controller.southbound.snmp.client import RouterError, SnmpClient

_IPV4 = 1
#: ifSpeed is in bit/s, and stops at 2 to the 32. ifHighSpeed is in Mbit/s.
_MOST_EXACT_MBPS = 4000
#: The tables do not give a neighbour's time to live.
_SOME_TTL = 120


class Interface(NamedTuple):
    name: str
    description: str
    #: Where SONiC shows a port as `etp1`, this may be `Ethernet0`.
    alias: str
    is_ethernet: bool
    is_up: bool
    #: 0 if the router does not say.
    speed_bps: float


class Tables(NamedTuple):
    """All are by ifIndex."""

    interfaces: dict[int, Interface]
    adverts: dict[int, list[lldp.Advert]]
    #: The addresses that ARP has found there, each with its MAC address.
    arp: dict[int, dict[str, str]]
    #: How the router names each port in its own LLDP.
    port_ids: dict[int, str]


class Identity(NamedTuple):
    name: str
    chassis: str
    #: By ifIndex.
    addresses: dict[int, list[IPv4Interface]]
    bgp_identifier: str


def text(value: Any) -> str:
    return lldp.printable(value) if isinstance(value, bytes) else ""


def number(value: Any) -> int:
    return value if isinstance(value, int) else 0


def _octets(value: Any) -> bytes:
    return value if isinstance(value, bytes) else b""


def _dotted(parts: tuple[int, ...]) -> str:
    return ".".join(map(str, parts))


def find_ports(interfaces: dict[int, Interface]) -> dict[str, int]:
    """Return each ifIndex by its name, or else description or alias, in lower case."""
    found = {each.alias.casefold(): index for index, each in interfaces.items()}
    found |= {each.description.casefold(): index for index, each in interfaces.items()}
    found |= {each.name.casefold(): index for index, each in interfaces.items()}
    found.pop("", None)
    return found


async def read_tables(client: SnmpClient) -> Tables:
    interfaces = await _read_interfaces(client)
    by_name = find_ports(interfaces)
    ids = await client.walk(mib.LLDP_PORT)
    # LLDP numbers the ports in its own way.
    index_of = {row[0]: by_name.get(text(port).casefold()) for row, port in ids.items()}
    if None in index_of.values():
        for row, words in (await client.walk(mib.LLDP_PORT_DESCRIPTION)).items():
            index_of[row[0]] = index_of.get(row[0]) or by_name.get(text(words).casefold())
    adverts = defaultdict(list)
    for port, advert in await _read_adverts(client):
        adverts[index_of.get(port) or port].append(advert)
    arp: dict[int, dict[str, str]] = defaultdict(dict)
    for row, mac in (await client.walk(mib.ARP_ADDRESS)).items():
        if any(_octets(mac)):
            arp[row[0]][_dotted(row[1:])] = mac.hex(":")
    port_ids = {index_of[row[0]] or row[0]: text(port) for row, port in ids.items()}
    return Tables(interfaces, dict(adverts), dict(arp), port_ids)


async def read_identity(client: SnmpClient) -> Identity:
    oids = mib.SYS_NAME, mib.LLDP_CHASSIS_SUBTYPE, mib.LLDP_CHASSIS, mib.BGP_IDENTIFIER
    name, subtype, chassis, identifier = await client.get(oids)
    if indices := await client.walk(mib.IP_ADDRESS_IF_INDEX):
        masks = await client.walk(mib.IP_ADDRESS_NET_MASK)
    else:
        indices = await client.walk(mib.NEW_ADDRESS_IF_INDEX)
        prefixes = await client.walk(mib.NEW_ADDRESS_PREFIX)  # an OID that ends in the length
        masks = {row: str(prefix).rpartition(".")[2] for row, prefix in prefixes.items()}
    addresses = defaultdict(list)
    for row, index in indices.items():
        with suppress(ValueError):
            addresses[number(index)].append(IPv4Interface(f"{_dotted(row)}/{masks.get(row)}"))
    return Identity(
        text(name),
        lldp.chassis_id(number(subtype) & 0xFF, _octets(chassis)),
        dict(addresses),
        identifier if isinstance(identifier, str) else "",
    )


async def _read_interfaces(client: SnmpClient) -> dict[int, Interface]:
    columns = mib.IF_NAME, mib.IF_DESCR, mib.IF_TYPE, mib.IF_OPER_STATUS, mib.IF_HIGH_SPEED
    names, descriptions, types, states, megabits = [await client.walk(each) for each in columns]
    # An error in answer, as when a subagent is slow, looks like the end of a table.
    if not types or not descriptions.keys() <= types.keys() <= states.keys():
        raise RouterError("gave only part of its table of interfaces")
    aliases = await client.walk(mib.IF_ALIAS)
    slow = [row for row in types if number(megabits.get(row)) < _MOST_EXACT_MBPS]
    speeds = {row: 1e6 * number(each) for row, each in megabits.items()}
    exact = await client.get([f"{mib.IF_SPEED}.{row[0]}" for row in slow])
    speeds |= {row: number(bps) for row, bps in zip(slow, exact, strict=True) if number(bps)}
    return {
        row[0]: Interface(
            text(names.get(row)) or text(descriptions.get(row)),
            text(descriptions.get(row)),
            text(aliases.get(row)),
            kind == mib.ETHERNET,
            states.get(row) == mib.UP,
            speeds.get(row, 0),
        )
        for row, kind in types.items()
    }


async def _read_adverts(client: SnmpClient) -> list[tuple[int, lldp.Advert]]:
    """Return each neighbour, with the number that LLDP has for the port that heard it."""

    async def column(oid: str) -> dict[tuple[int, ...], Any]:
        """An index begins with the time of the row's last change, which may come between walks."""
        return {row[1:]: value for row, value in (await client.walk(oid)).items() if len(row) > 2}

    chassis = await column(mib.LLDP_REMOTE_CHASSIS)
    if not chassis:
        return []
    chassis_subtypes = await column(mib.LLDP_REMOTE_CHASSIS_SUBTYPE)
    port_subtypes = await column(mib.LLDP_REMOTE_PORT_SUBTYPE)
    ports = await column(mib.LLDP_REMOTE_PORT)
    descriptions = await column(mib.LLDP_REMOTE_PORT_DESCRIPTION)
    names = await column(mib.LLDP_REMOTE_NAME)
    capabilities = await column(mib.LLDP_REMOTE_CAPABILITIES)
    addresses = defaultdict(list)
    for row in await column(mib.LLDP_REMOTE_ADDRESS):
        if len(row) in (7, 8) and row[2] == _IPV4 and max(row[-4:]) < 256:  # some give no length
            addresses[row[:2]].append(_dotted(row[-4:]))
    found = []
    for row in chassis.keys() & ports.keys():
        port, is_name = lldp.port_id(number(port_subtypes.get(row)) & 0xFF, _octets(ports[row]))
        first_bits = int.from_bytes(_octets(capabilities.get(row))[:1], "big")
        advert = lldp.Advert(
            lldp.chassis_id(number(chassis_subtypes.get(row)) & 0xFF, _octets(chassis[row])),
            port,
            _SOME_TTL,
            is_name,
            text(descriptions.get(row)),
            text(names.get(row)),
            capabilities=int(f"{first_bits:08b}"[::-1], 2),  # SNMP counts bits from the left
            addresses=tuple(addresses[row][: lldp.MAX_ADDRESSES]),
        )
        found.append((row[0], advert))
    return sorted(found)
