"""Reading and writing topology files."""

import gc
import json
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isn_controller.errors import InputError, shortened, some, suggestion
from isn_controller.topology import located_yaml
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_controller.topology.schema import ENTRIES, VERSION, TopologyFile, explain
from isn_controller.topology.units import format_rate

MAX_REPORTED = 10
_NEEDS_NO_QUOTES = re.compile(r"(?i)(?!null$)\w[\w.\-]*")
_quoted = json.JSONEncoder(ensure_ascii=False).encode

Place = tuple[str | int, ...]
Problems = Iterator[tuple[Place, str]]


def shipped() -> dict[str, Path]:
    """Return the ready fabrics' files, by name."""
    paths = sorted(Path(str(entry)) for entry in files("isn_topologies").iterdir())
    return {path.stem: path for path in paths if path.suffix == ".yaml"}


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would only rescan the millions of values being made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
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
        problems = _malformed(document, error)
    else:
        problems = _contradictions(parsed, line)
    first = list(islice(problems, MAX_REPORTED + 1))
    if first:
        found = sorted((line(place), shortened(cause)) for place, cause in first)
        messages = [f"{path}:{number}: {cause}" for number, cause in found[:MAX_REPORTED]]
        if len(found) > MAX_REPORTED:
            messages.append(f"{path}: and more; mend these first")
        raise InputError("\n".join(messages))
    return _topology(parsed, parsed.name or path.stem)


def _malformed(document: dict[str, Any], error: ValidationError) -> Problems:
    """Yield what `error` holds, and then the mistakes of the entries that it did not reach."""
    stopped_at = {}
    for details in error.errors(include_url=False):
        yield details["loc"], explain(details)
        match details["loc"]:
            case (str(key), int(index), *_) if key in ENTRIES:
                stopped_at[key] = index
    for key, last in stopped_at.items():
        for index in range(last + 1, len(document[key])):
            try:
                ENTRIES[key].model_validate(document[key][index])
            except ValidationError as later:
                for details in later.errors(include_url=False):
                    details["loc"] = (key, index, *details["loc"])
                    yield details["loc"], explain(details)


def _topology(parsed: TopologyFile, name: str) -> Topology:
    if parsed.clos:
        return parsed.clos.build(name)
    hosts = tuple(
        Host(
            host.name,
            tuple(Nic(nic.name, nic.ip, nic.rdma, nic.role) for nic in host.nics),
            ({} if host.gpus is None else {"gpus": host.gpus}) | (host.model_extra or {}),
        )
        for host in parsed.hosts
    )
    switches = tuple(
        Switch(
            s.name, s.dpid, s.tier, s.max_rules, s.ip, s.hash.crc if s.hash else None, s.management
        )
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
    """Yield what is wrong between entries that are each well formed."""
    lists = {"switches": parsed.switches, "hosts": parsed.hosts, "links": parsed.links}
    for key, entries in lists.items():
        if parsed.clos and entries:
            yield (key,), f"give {key} or clos, not both"
        elif not parsed.clos and not entries:
            yield (key,), f"the file lists no {key}"
    if parsed.clos or not all(lists.values()):
        return

    first_use: dict[Hashable, Place] = {}

    def claim(kind: str, value: object, place: Place, cure: str) -> Problems:
        if (first := first_use.setdefault((kind, value), place)) != place:
            yield place, f"{kind} {value} is already used on line {line(first)}; {cure}"

    for i, switch in enumerate(parsed.switches):
        yield from claim("name", switch.name, ("switches", i), "rename one")
        if switch.dpid is not None:
            yield from claim(
                "dpid", switch.dpid, ("switches", i, "dpid"), "give each switch its own"
            )
        if switch.ip:
            yield from claim(
                "address", switch.ip, ("switches", i, "ip"), "give each switch its own"
            )
        if switch.management:
            place: Place = ("switches", i, "management")
            yield from claim("management", switch.management, place, "give each switch its own")
    for i, host in enumerate(parsed.hosts):
        yield from claim("name", host.name, ("hosts", i), "rename one")
        for j, nic in enumerate(host.nics):
            place = ("hosts", i, "nics", j)
            yield from claim("NIC", Port(host.name, nic.name), place, "rename one")
            yield from claim("address", nic.ip, (*place, "ip"), "give each NIC its own")

    switches = {switch.name for switch in parsed.switches}
    nics = {host.name: dict.fromkeys(nic.name for nic in host.nics) for host in parsed.hosts}
    for i, link in enumerate(parsed.links):
        for j, port in enumerate(link.endpoints):
            place = ("links", i, "endpoints", j)
            if port.node in switches or port.name in nics.get(port.node, ()):
                yield from claim("port", port, place, "give this link a free port")
            elif port.node in nics:
                has = some(list(nics[port.node]), 16)
                yield place, f"host {port.node} has no NIC {port.name}; it has {has}"
            else:
                hint = suggestion(port.node, [*sorted(switches), *nics])
                yield place, f"unknown host or switch {port.node!r}{hint}"
        for j, ip in enumerate(link.ips or ()):
            place = ("links", i, "ips", j)
            yield from claim("address", ip, place, "give each end of a link its own")
        a, b = (port.node for port in link.endpoints)
        if link.ips and (a in nics or b in nics):
            yield ("links", i, "ips"), "only links between switches take ips"
        if a in nics and b in nics:
            yield ("links", i), f"link joins hosts {a} and {b}; put a switch between"
        elif a == b:
            yield ("links", i), f"link joins {a} to itself"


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
        nics = [{key: value for key, value in nic._asdict().items() if value} for nic in host.nics]
        lines.append(_entry({"name": host.name, "nics": nics, **host.inventory}))
    lines.append("links:")
    for link in topology.links:
        ends = f"{_quoted(str(link.a))}, {_quoted(str(link.b))}"
        rate = _inline(format_rate(link.rate_bps, 15))
        down = ", down: true" if link.down else ""
        ips = f", ips: {_inline(link.ips)}" if link.ips else ""
        lines.append(f"  - {{endpoints: [{ends}], rate: {rate}{down}{ips}}}")
    return "\n".join(lines) + "\n"


def _entry(fields: dict[str, Any]) -> str:
    return f"  - {_inline(fields)}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)}: {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    return _quoted(value)
