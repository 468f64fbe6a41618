"""What other tools' files say about a fabric, and filling in what they leave out."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any, NamedTuple

from isn_controller.errors import InputError, shortened, some
from isn_controller.topology.clos import MAX_LINKS
from isn_controller.topology.model import Host, Link, Nic, Port, Switch, Topology
from isn_controller.topology.schema import node_name, port_name
from isn_controller.topology.units import format_rate

DEFAULT_RATE_BPS = 100e9
SWITCH_NAME = re.compile(
    r"leaf|spine|core|agg|border|exit|router|switch|(\b|_)(tor|sw)(\b|[\d_])", re.IGNORECASE
)


class Cable(NamedTuple):
    a: Port
    b: Port
    line: int
    rate_bps: float | None = None


@dataclass
class Cabling:
    cables: list[Cable] = field(default_factory=list)
    #: The nodes that are hosts, as far as the file shows.
    hosts: set[str] = field(default_factory=set)
    #: The nodes that are no part of the fabric, such as management switches.
    ignored: set[str] = field(default_factory=set)
    addresses: dict[Port, str] = field(default_factory=dict)
    inventory: dict[str, Any] = field(default_factory=dict)
    guessed_hosts: bool = True
    notes: list[str] = field(default_factory=list)

    def add(self, cable: Cable) -> None:
        if len(self.cables) == MAX_LINKS:
            raise InputError(f"more than {MAX_LINKS:,} links, which is the limit")
        self.cables.append(cable)


@dataclass(frozen=True)
class Choices:
    """What the user says. Rates that are given replace the file's."""

    subnet: IPv4Network
    rate_bps: float | None = None
    uplink_rate_bps: float | None = None
    hosts: re.Pattern[str] | None = None
    ignore: re.Pattern[str] | None = None
    dpids: bool = True


def complete(path: Path, cabling: Cabling, choices: Choices) -> tuple[Topology, list[str]]:
    """Return the topology, and a note for each thing that had to be assumed."""
    notes = list(cabling.notes)
    named = dict.fromkeys(port.node for cable in cabling.cables for port in cable[:2])
    ignored = [
        n for n in named if n in cabling.ignored or (choices.ignore and choices.ignore.fullmatch(n))
    ]
    is_host = {
        n: bool(choices.hosts.fullmatch(n)) if choices.hosts else n in cabling.hosts for n in named
    }
    cables = _usable(path, cabling.cables, set(ignored), is_host, notes)
    nodes = sorted({port.node for cable in cables for port in cable[:2]}, key=_natural)
    hosts, switches = [n for n in nodes if is_host[n]], [n for n in nodes if not is_host[n]]
    if not hosts:
        raise InputError(
            f"{path}: found no host with a link to a switch; name the hosts with --hosts REGEX"
        )
    if ignored:
        notes.append(f"left out as no part of the fabric: {some(ignored)} (--ignore)")
    if cabling.guessed_hosts and not choices.hosts:
        notes.append(f"taken to be hosts: {some(hosts)}; and switches: {some(switches)} (--hosts)")

    links, assumed = [], Counter[tuple[bool, float]]()
    for a, b, _, stated_bps in cables:
        to_host = is_host[a.node] or is_host[b.node]
        given_bps = choices.rate_bps if to_host else choices.uplink_rate_bps
        rate_bps = given_bps or stated_bps or choices.rate_bps or DEFAULT_RATE_BPS
        assumed.update([(to_host, rate_bps)] * (not given_bps and not stated_bps))
        links.append(Link(a, b, rate_bps))
    for (to_host, rate_bps), count in assumed.items():
        kind, flag = ("host", "--rate") if to_host else ("switch-to-switch", "--uplink-rate")
        notes.append(
            f"{count} {kind} links have no rate, and are taken as {format_rate(rate_bps)} ({flag})"
        )

    nics = _address(cables, is_host, cabling.addresses, choices.subnet, notes)
    if choices.dpids:
        notes.append("dpids are numbered from 1; edit them to match the switches' own (--no-dpids)")
    topology = Topology(
        path.stem,
        tuple(Switch(name, i if choices.dpids else None) for i, name in enumerate(switches, 1)),
        tuple(Host(name, tuple(nics[name]), cabling.inventory) for name in hosts),
        tuple(links),
    )
    return topology, notes


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _usable(
    path: Path, cables: list[Cable], ignored: set[str], is_host: dict[str, bool], notes: list[str]
) -> list[Cable]:
    kept, used, direct = [], dict[Port, Cable](), []
    for cable in cables:
        if ignored & {cable.a.node, cable.b.node}:
            continue
        try:
            a, b = (Port(node_name(port.node), port_name(port.name)) for port in cable[:2])
            if (other := used.get(a) or used.get(b)) and {other.a, other.b} != {a, b}:
                raise InputError(
                    f"port {a if a in used else b} is already used on line {other.line}"
                )
        except InputError as error:
            raise InputError(f"{path}:{cable.line}: {shortened(error)}") from None
        used[a] = used[b] = cable._replace(a=a, b=b)
        if a.node == b.node or (is_host[cable.a.node] and is_host[cable.b.node]):
            direct.append(f"{a}–{b}")
        elif not other:  # otherwise it is the same cable, listed from its other end
            kept.append(used[a])
    if direct:
        notes.append(
            f"links between hosts, or from a node to itself, were left out: {some(direct)}"
        )
    return kept


def _address(
    cables: list[Cable],
    is_host: dict[str, bool],
    known: dict[Port, str],
    subnet: IPv4Network,
    notes: list[str],
) -> dict[str, list[Nic]]:
    """Return each host's NICs. A leaf's get neighbouring addresses, so that its routes merge."""
    by_leaf = defaultdict(list)
    for a, b, *_ in cables:
        if is_host[a.node] or is_host[b.node]:
            nic, far = (a, b) if is_host[a.node] else (b, a)
            by_leaf[far.node].append(nic)
    block = 1 << (max(map(len, by_leaf.values())) + len(known) + 1).bit_length()
    if (len(by_leaf) + 1) * max(block, 256) <= subnet.num_addresses:
        block, first = max(block, 256), 1
    elif len(by_leaf) * block <= subnet.num_addresses:
        first = 0
    else:
        raise InputError(
            f"--subnet {subnet} is too small for {len(by_leaf)} leaves of {block} addresses"
        )
    nics, taken, made = defaultdict(list), set(known.values()), 0
    for number, leaf in enumerate(sorted(by_leaf, key=_natural), first):
        free = (ip for i in range(1, block) if (ip := str(subnet[number * block + i])) not in taken)
        for port in by_leaf[leaf]:
            nics[port.node].append(Nic(port.name, known.get(port) or next(free)))
            made += port not in known
    if made:
        notes.append(f"{made} NICs have no address, and got one from {subnet} (--subnet)")
    return {host: sorted(own, key=lambda nic: _natural(nic.name)) for host, own in nics.items()}
