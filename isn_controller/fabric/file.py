"""Reading and writing topology files."""

import json
import re
from collections.abc import Callable, Hashable
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isn_controller.errors import InputError, suggestion
from isn_controller.fabric import located_yaml
from isn_controller.fabric.schema import VERSION, TopologyFile, explain
from isn_controller.fabric.topology import Host, Link, Nic, Port, Switch, Topology
from isn_controller.fabric.units import format_rate

MAX_REPORTED = 10

Place = tuple[str | int, ...]
Problems = list[tuple[Place, str]]


def shipped() -> dict[str, Path]:
    """Return the ready fabrics' files, by name."""
    paths = sorted(Path(str(entry)) for entry in files("isn_topologies").iterdir())
    return {path.stem: path for path in paths if path.suffix == ".yaml"}


def load_topology(source: str) -> Topology:
    """Return the topology in a file, or the shipped one of that name."""
    path = Path(source)
    if source in shipped() and not path.is_file():
        path = shipped()[source]
    elif not path.exists():
        raise InputError(f"{source}: no such file; the shipped fabrics are {', '.join(shipped())}")
    document = located_yaml.load(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}:1: not a topology: expected version, switches, hosts and links")

    def line(place: Place) -> int:
        return located_yaml.line_of(document, place)

    if (version := str(document.get("version", "missing"))) not in (f"{VERSION}", f"{VERSION}.0"):
        raise InputError(
            f"{path}:{line(('version',))}: version is {version:.40}; "
            f"this release reads files that say `version: {VERSION}`"
        )
    try:
        parsed = TopologyFile.model_validate(document)
    except ValidationError as error:
        problems = [(details["loc"], explain(details)) for details in error.errors()]
    else:
        problems = _contradictions(parsed, line)
    if problems:
        found = sorted((line(place), cause) for place, cause in problems)
        messages = [f"{path}:{number}: {cause}" for number, cause in found[:MAX_REPORTED]]
        if len(found) > MAX_REPORTED:
            messages.append(f"{path}: and {len(found) - MAX_REPORTED} more")
        raise InputError("\n".join(messages))
    return _topology(parsed, parsed.name or path.stem)


def _topology(parsed: TopologyFile, name: str) -> Topology:
    if parsed.clos:
        return parsed.clos.build(name)
    hosts = tuple(
        Host(
            host.name,
            tuple(Nic(nic.name, nic.ip) for nic in host.nics),
            ({} if host.gpus is None else {"gpus": host.gpus}) | (host.model_extra or {}),
        )
        for host in parsed.hosts
    )
    switches = tuple(
        Switch(s.name, s.dpid, s.tier, s.max_rules, s.ip, s.hash.crc if s.hash else None)
        for s in parsed.switches
    )
    links = tuple(
        Link(
            e.endpoints[0], e.endpoints[1], e.rate, e.down, (e.ips[0], e.ips[1]) if e.ips else None
        )
        for e in parsed.links
    )
    return Topology(name, switches, hosts, links)


def _contradictions(parsed: TopologyFile, line: Callable[[Place], int]) -> Problems:
    """Return what is wrong between entries that are each well formed."""
    lists = {"switches": parsed.switches, "hosts": parsed.hosts, "links": parsed.links}
    if parsed.clos:
        return [((key,), f"give {key} or clos, not both") for key, found in lists.items() if found]
    if empty := [key for key, found in lists.items() if not found]:
        return [((key,), f"the file lists no {key}") for key in empty]

    problems: Problems = []
    first_use: dict[Hashable, Place] = {}

    def claim(kind: str, value: object, place: Place, cure: str) -> None:
        if (first := first_use.setdefault((kind, value), place)) != place:
            problems.append(
                (place, f"{kind} {value} is already used on line {line(first)}; {cure}")
            )

    for i, switch in enumerate(parsed.switches):
        claim("name", switch.name, ("switches", i), "rename one")
        if switch.dpid is not None:
            claim("dpid", switch.dpid, ("switches", i, "dpid"), "give each switch its own")
        if switch.ip:
            claim("address", switch.ip, ("switches", i, "ip"), "give each switch its own")
    for i, host in enumerate(parsed.hosts):
        claim("name", host.name, ("hosts", i), "rename one")
        for j, nic in enumerate(host.nics):
            claim("NIC", Port(host.name, nic.name), ("hosts", i, "nics", j), "rename one")
            claim("address", nic.ip, ("hosts", i, "nics", j, "ip"), "give each NIC its own")

    switches = {switch.name for switch in parsed.switches}
    nics = {host.name: [nic.name for nic in host.nics] for host in parsed.hosts}
    for i, link in enumerate(parsed.links):
        for j, port in enumerate(link.endpoints):
            place = ("links", i, "endpoints", j)
            if port.node in switches or port.name in nics.get(port.node, ()):
                claim("port", port, place, "give this link a free port")
            elif port.node in nics:
                has = ", ".join(nics[port.node])
                problems.append((place, f"host {port.node} has no NIC {port.name}; it has {has}"))
            else:
                hint = ""
                if len(problems) < MAX_REPORTED:
                    hint = suggestion(port.node, [*sorted(switches), *nics])
                problems.append((place, f"unknown host or switch {port.node!r}{hint}"))
        for j, ip in enumerate(link.ips or ()):
            claim("address", ip, ("links", i, "ips", j), "give each end of a link its own")
        a, b = (port.node for port in link.endpoints)
        if link.ips and (a in nics or b in nics):
            problems.append((("links", i, "ips"), "only links between switches take ips"))
        if a in nics and b in nics:
            problems.append((("links", i), f"link joins hosts {a} and {b}; put a switch between"))
        elif a == b:
            problems.append((("links", i), f"link joins {a} to itself"))
    return problems


def dump_topology(topology: Topology) -> str:
    """Return the topology as a file, an entry a line."""
    lines = [f"version: {VERSION}", "switches:"]
    for switch in topology.switches:
        fields = switch._asdict()
        if crc := switch.hash:
            in_hex = {key: hex(getattr(crc, key)) for key in ("polynomial", "seed", "xor_out")}
            fields["hash"] = crc._asdict() | in_hex
        lines.append(_entry({k: v for k, v in fields.items() if v is not None}))
    lines.append("hosts:")
    for host in topology.hosts:
        nics = [nic._asdict() for nic in host.nics]
        lines.append(_entry({"name": host.name, "nics": nics, **host.inventory}))
    lines.append("links:")
    for link in topology.links:
        entry = {"endpoints": [str(link.a), str(link.b)], "rate": format_rate(link.rate_bps, 15)}
        optional = {"down": link.down, "ips": link.ips}
        lines.append(_entry(entry | {k: v for k, v in optional.items() if v}))
    return "\n".join(lines) + "\n"


def _entry(fields: dict[str, Any]) -> str:
    return f"  - {_inline(fields)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)}: {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"(?i)(?!null$)\w[\w.\-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False)
