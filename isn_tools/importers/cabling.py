"""Cables between named ports, and a topology with the rates and addresses that they lack."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from typing import Any, NamedTuple

from isn_controller.errors import InputError, shortened, some
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_controller.topology.schema import node_name, port_name
from isn_controller.topology.units import format_rate

DEFAULT_RATE_BPS = 100e9


class Cable(NamedTuple):
    a: Port
    b: Port
    #: Where it is stated. The line is 0 if it is not known.
    source: str
    line: int = 0
    rate_bps: float | None = None
    down: bool = False
    #: A table says that it is yet to be laid.
    planned: bool = False


@dataclass
class Cabling:
    cables: list[Cable]
    hosts: set[str]
    addresses: dict[Port, str]
    guessed_hosts: bool
    notes: list[str]
    #: The nodes that are no part of the fabric, such as management switches.
    ignored: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Choices:
    """What the user says. Rates that are given replace the file's."""

    subnet: IPv4Network
    rate_bps: float | None = None
    uplink_rate_bps: float | None = None
    hosts: re.Pattern[str] | None = None
    ignore: re.Pattern[str] | None = None
    #: Whether all switches get a dpid, or none. Otherwise routers get none.
    dpids: bool | None = None


def complete(name: str, cabling: Cabling, choices: Choices) -> tuple[Topology, list[str]]:
    """Return the topology, and a note for each thing that had to be assumed."""
    notes = list(cabling.notes)
    named = dict.fromkeys(port.node for cable in cabling.cables for port in cable[:2])
    ignore = choices.ignore
    ignored = [n for n in named if n in cabling.ignored or (ignore and ignore.fullmatch(n))]
    all_hosts = set(filter(choices.hosts.fullmatch, named)) if choices.hosts else cabling.hosts
    cables = _usable(cabling.cables, set(ignored), all_hosts, notes)
    nodes = sorted({port.node for cable in cables for port in cable[:2]}, key=natural)
    hosts = [node for node in nodes if node in all_hosts]
    switches = [node for node in nodes if node not in all_hosts]
    if ignored:
        notes.append(f"left out as no part of the fabric: {some(ignored)} (--ignore)")
    if cabling.guessed_hosts and hosts and not choices.hosts:
        notes.append(f"taken to be hosts: {some(hosts)}; and switches: {some(switches)} (--hosts)")
    links = _links(cables, all_hosts, choices, notes)
    nics = _nics(cables, all_hosts, cabling.addresses, choices.subnet, notes)
    with_nics = tuple(Host(host, tuple(nics[host])) for host in hosts)
    return Topology(name, tuple(map(Switch, switches)), with_nics, links), notes


def natural(name: str) -> list[Any]:
    """Return a key that sorts eth2 before eth10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _usable(
    cables: list[Cable], ignored: set[str], hosts: set[str], notes: list[str]
) -> list[Cable]:
    kept = []
    direct = []
    used: dict[Port, Cable] = {}
    for cable in cables:
        if cable.a.node in ignored or cable.b.node in ignored:
            continue
        try:
            a, b = (Port(node_name(port.node), port_name(port.name)) for port in cable[:2])
            if (other := used.get(a) or used.get(b)) and {other.a, other.b} != {a, b}:
                where = f"on line {other.line}" if other.line else f"for {other.a}–{other.b}"
                raise InputError(f"port {a if a in used else b} is already used {where}")
        except InputError as error:
            place = f"{cable.source}:{cable.line}" if cable.line else cable.source
            raise InputError(f"{place}: {shortened(error)}") from None
        used[a] = used[b] = Cable(a, b, *cable[2:])
        if a.node == b.node or (a.node in hosts and b.node in hosts):
            direct.append(f"{a}–{b}")
        elif not other:  # otherwise it is the same cable, listed from its other end
            kept.append(used[a])
    if direct:
        what = "links between hosts, or from a node to itself"
        notes.append(f"{what}, were left out: {some(direct)}")
    return kept


def _links(
    cables: list[Cable], hosts: set[str], choices: Choices, notes: list[str]
) -> tuple[Link, ...]:
    default_bps = choices.rate_bps or DEFAULT_RATE_BPS
    links = []
    assumed = Counter[bool]()
    for cable in cables:
        to_host = cable.a.node in hosts or cable.b.node in hosts
        rate_bps = (choices.rate_bps if to_host else choices.uplink_rate_bps) or cable.rate_bps
        if not rate_bps:
            assumed[to_host] += 1
        links.append(Link(cable.a, cable.b, rate_bps or default_bps, cable.down))
    for to_host, count in assumed.items():
        kind, flag = ("host", "--rate") if to_host else ("switch-to-switch", "--uplink-rate")
        rate = format_rate(default_bps)
        notes.append(f"{count} {kind} links have no rate, and are taken as {rate} ({flag})")
    return tuple(links)


def _nics(
    cables: list[Cable],
    hosts: set[str],
    known: dict[Port, str],
    subnet: IPv4Network,
    notes: list[str],
) -> dict[str, list[Nic]]:
    """Return each host's NICs. A leaf's get neighbouring addresses, so that its routes merge."""
    by_leaf = defaultdict(list)
    for a, b, *_ in cables:
        if a.node in hosts or b.node in hosts:
            nic, far = (a, b) if a.node in hosts else (b, a)
            by_leaf[far.node].append(nic)
    block = 1 << (max(map(len, by_leaf.values()), default=0) + 1).bit_length()
    first = 0
    if (len(by_leaf) + 1) * max(block, 256) <= subnet.num_addresses:
        block = max(block, 256)
        first = 1
    nics = defaultdict(list)
    taken = set(known.values())
    made = 0
    for number, leaf in enumerate(sorted(by_leaf, key=natural), first):
        onwards = range(int(subnet[0]) + number * block + 1, int(subnet[-1]))
        free = (ip for each in onwards if (ip := str(IPv4Address(each))) not in taken)
        for port in by_leaf[leaf]:
            if not (ip := known.get(port) or next(free, "")):
                need = f"{len(by_leaf)} leaves of {block} addresses"
                raise InputError(f"--subnet {subnet} is too small for {need}")
            taken.add(ip)
            nics[port.node].append(Nic(port.name, ip))
            made += port not in known
    if made:
        notes.append(f"{made} NICs have no address, and got one from {subnet} (--subnet)")
    return {host: sorted(own, key=lambda nic: natural(nic.name)) for host, own in nics.items()}
