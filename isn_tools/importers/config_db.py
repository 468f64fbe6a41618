"""SONiC's `config_db.json`: a switch's ports, addresses and intended neighbours."""

from collections.abc import Iterator
from typing import Any

from isn_controller.errors import InputError
from isn_controller.topology import schema
from isn_controller.topology.units import parse_rate
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source, listed, under

_UNNAMED = ("", "sonic", "localhost")


def read(source: Source, facts: Facts) -> None:
    tables = under(source.json())
    name = str(under(tables, "DEVICE_METADATA", "localhost").get("hostname", ""))
    if not source.node and name not in _UNNAMED:
        source = source._replace(node=name)
    switch = facts.owner(source)
    facts.kinds[switch] = "switch"
    try:
        _read_ports(tables, switch, facts)
        _read_addresses(tables, switch, facts)
    except InputError as error:
        raise InputError(f"{source.path}: {error}") from None

    for key in under(tables, "DEVICE_NEIGHBOR"):
        entry = under(tables, "DEVICE_NEIGHBOR", key)
        # Early releases have the neighbour's name as the key.
        near = facts.port(switch, str(entry.get("local_port", key)))
        neighbour = entry.get("name", key if "local_port" in entry else None)
        if not neighbour or not entry.get("port"):
            facts.note("left out, since their neighbours have no name or port", near)
            continue
        far = facts.port(str(neighbour), str(entry["port"]))
        facts.add(Cable(near, far, str(source.path)), heard=True)
        kind = str(under(tables, "DEVICE_NEIGHBOR_METADATA", neighbour).get("type", ""))
        if kind == "Server":
            facts.kinds.setdefault(far.node, "host")
        elif kind.endswith("Router"):
            facts.kinds.setdefault(far.node, "switch")


def _read_ports(tables: dict[str, Any], switch: str, facts: Facts) -> None:
    ports = under(tables, "PORT")
    for name in ports:
        port = facts.port(switch, name)
        entry = under(ports, name)
        if (alias := str(entry.get("alias", name))) not in ports:
            facts.aliases[facts.port(switch, alias)] = port
        if entry.get("speed") not in (None, "", "0"):
            facts.rates_bps[port] = parse_rate(f"{entry['speed']}Mbps")
        if entry.get("admin_status") == "down":
            facts.down.add(port)
    members = list(_pairs(tables, "PORTCHANNEL_MEMBER"))
    for channel in under(tables, "PORTCHANNEL"):
        names = listed(under(tables, "PORTCHANNEL", channel).get("members"))
        members += [(channel, str(name)) for name in names]
    for channel, name in dict.fromkeys(members):
        facts.members[facts.port(switch, channel)].append(facts.port(switch, name))


def _read_addresses(tables: dict[str, Any], switch: str, facts: Facts) -> None:
    for table in ("INTERFACE", "PORTCHANNEL_INTERFACE"):
        for name, address in _pairs(tables, table):
            facts.set_address(facts.port(switch, name), address)
    own = {"LOOPBACK_INTERFACE": facts.loopbacks, "MGMT_INTERFACE": facts.management}
    for table, by_switch in own.items():
        for _, address in sorted(_pairs(tables, table)):
            if ":" not in address:
                by_switch.setdefault(switch, schema.address(address))


def _pairs(tables: dict[str, Any], table: str) -> Iterator[tuple[str, str]]:
    """Yield the halves of keys like `Ethernet0|10.0.0.0/31`."""
    for key in under(tables, table):
        first, _, second = key.partition("|")
        if second:
            yield first, second
