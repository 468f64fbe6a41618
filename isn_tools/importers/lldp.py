"""A node's LLDP neighbours, from `lldpctl -f json` or `json0`, or SONiC's `show lldp table`."""

import re
from typing import Any, NamedTuple

from isn_controller.topology.lines import split_lines
from isn_tools.importers.cabling import Cable
from isn_tools.importers.facts import Facts, Source, listed, under

_MAC = re.compile(r"([0-9a-f]{2}[:-]){5}[0-9a-f]{2}", re.IGNORECASE)
_SONIC_PORT = re.compile(r"Ethernet\d+")
_INTERFACE = re.compile(r"(?:Interface +\d+ as )?([A-Za-z][\w./:-]{0,40})")
_PROMPT = re.compile(r"\s*(?:[\w.-]+@)?([\w.-]+)(?::\S*)?[$#>] .*lldp")
_HEADER = re.compile(r"\s*LocalPort\s+RemoteDevice\s", re.IGNORECASE)


class _Neighbour(NamedTuple):
    local_port: str
    name: str
    port_id: str
    port_description: str
    #: Whether it says that it bridges or routes. A switch with lldpd may not.
    forwards: bool


def read_lldpctl(source: Source, facts: Facts) -> None:
    interfaces = listed(_first(under(source.json()).get("lldp")).get("interface"))
    node = facts.owner(source)
    for interface in map(under, interfaces):
        # json0 has names as values, and json has them as keys.
        named = {_text(interface.get("name")): interface} if "chassis" in interface else interface
        for local_port, entry in named.items():
            chassis = _first(under(entry).get("chassis"))
            name = _text(chassis.get("name"))
            if chassis and "id" not in chassis:
                name = next(iter(chassis))
                chassis = under(chassis, name)
            offered = map(under, listed(chassis.get("capability")))
            enabled = [each.get("type") for each in offered if each.get("enabled")]
            port = _first(under(entry).get("port"))
            neighbour = _Neighbour(
                local_port,
                name or _text(chassis.get("id")),
                _text(port.get("id")),
                _text(port.get("descr")),
                "Bridge" in enabled or "Router" in enabled,
            )
            _add(source, 0, node, neighbour, facts)


def _first(value: Any) -> dict[str, Any]:
    return under(next(iter(listed(value)), None))


def _text(value: Any) -> str:
    value = _first(value).get("value", value)
    return value if isinstance(value, str) else ""


def read_sonic_table(source: Source, facts: Facts) -> None:
    """A file may hold several tables, each after a prompt that names its switch."""
    prompted = ""
    node = ""
    starts: list[int] = []
    for number, line in enumerate(split_lines(source.path, source.text, longest=10_000), 1):
        if prompt := _PROMPT.match(line):
            prompted = prompt[1] if prompt[1] != "sonic" else ""
            starts = []
        elif _HEADER.match(line):
            if node and not prompted:
                raise source.error(number, "a second table, with no prompt to name its switch")
            node = facts.owner(source._replace(node=source.node or prompted))
            facts.kinds[node] = "switch"
            prompted = ""
            starts = [title.start() for title in re.finditer(r"\S+", line)]
        elif line.lstrip().startswith("Total entries"):
            starts = []
        elif starts and line.strip("- \t"):
            cells = _cells(line, starts)
            if not cells[2]:
                raise source.error(number, "expected a port, its neighbour and that one's port")
            forwards = "B" in cells[3] or "R" in cells[3]
            neighbour = _Neighbour(cells[0], cells[1], cells[2], cells[4], forwards)
            _add(source, number, node, neighbour, facts)


def _cells(line: str, starts: list[int]) -> list[str]:
    """Cells may be empty or hold spaces, so go by the columns, unless pasting has moved them."""
    if all(line[start - 2 : start].strip(" ") == "" for start in starts[1:]):
        ends = [*starts[1:], len(line)]
        cells = [line[start:end].strip() for start, end in zip(starts, ends, strict=True)]
    else:
        cells = line.split(maxsplit=4)
    return cells + [""] * 5


def _add(source: Source, line: int, node: str, neighbour: _Neighbour, facts: Facts) -> None:
    near = facts.port(node, neighbour.local_port)
    far = facts.macs.get(neighbour.port_id.lower())
    if not far and not (neighbour.name and neighbour.port_id):
        facts.note("left out, since their neighbours give no name", near)
        return
    far = far or facts.port(neighbour.name, _port_name(neighbour))
    if neighbour.forwards:
        facts.forwarding.add(far.node)
    facts.add(Cable(near, far, str(source.path), line), heard=True)


def _port_name(neighbour: _Neighbour) -> str:
    """For an id, lldpd sends a MAC address, Junos an index, and SONiC an alias such as etp1."""
    port_id = neighbour.port_id
    described = _INTERFACE.fullmatch(neighbour.port_description)
    if described and (_MAC.fullmatch(port_id) or (port_id.isdecimal() and "/" in described[1])):
        return described[1]
    if _SONIC_PORT.fullmatch(neighbour.port_description) and not port_id.startswith("Ethernet"):
        return neighbour.port_description
    return port_id
