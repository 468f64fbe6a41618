"""A topology from what switches' ports have heard."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from isn_controller.errors import InputError, UnavailableError, some
from isn_controller.southbound.neighbours import Neighbour, SeenPort, SeenSwitch
from isn_controller.topology import schema
from isn_controller.topology.model import Port, Topology
from isn_tools.importers.cabling import Cable, Cabling, Choices, complete
from isn_tools.importers.names import usable_node_name, usable_port_name

_NO_HOST = (
    "no host announced itself; run `isn-agent serve` as root, or lldpd, on the hosts, or name "
    "those that were taken for switches with --hosts"
)
#: A switch's port, what the switch says of it, and the neighbour that is taken to be on it.
_Sighting = tuple[Port, SeenPort, Neighbour]


def discover(switches: list[SeenSwitch], choices: Choices) -> tuple[Topology, list[str]]:
    """Return the topology, and a note for each thing that was not seen or had to be assumed."""
    own = _switch_names(switches)
    sightings = [
        (Port(name, port.name), port, max(port.neighbours, key=_sureness))
        for name, switch in zip(own, switches, strict=True)
        for port in switch.ports
        if port.neighbours
    ]
    neighbours = [neighbour for _, _, neighbour in sightings]
    by_dpid = {s.dpid: name for name, s in zip(own, switches, strict=True) if s.dpid is not None}
    names = _node_names(neighbours, own, by_dpid)
    notes = _gaps(switches, own)
    far = [
        Port(n.node if n.node_known else names[n.chassis], usable_port_name(n.port))
        for n in neighbours
    ]
    hosts = {port.node for port, n in zip(far, neighbours, strict=True) if not n.is_switch}
    hosts -= set(own)
    if not hosts and not choices.hosts:
        raise UnavailableError("\n".join([_NO_HOST, *notes]))
    cabling = Cabling(
        cables=_cables(sightings, far, hosts, notes),
        hosts=hosts,
        addresses=_addresses(neighbours, far, hosts, notes),
        guessed_hosts=not all(n.node_known or _is_ours(n) for n in neighbours),
        notes=notes,
    )
    topology, notes = complete("discovered", cabling, choices)
    if not topology.hosts:
        raise InputError(
            "discovered: found no host with a link to a switch; name the hosts with --hosts REGEX"
        )
    dpids = {names[n.chassis]: n.dpid for n in neighbours if n.dpid is not None}
    dpids |= {name: dpid for dpid, name in by_dpid.items()}
    if foreign := [s.name for s in topology.switches if s.name not in own]:
        notes.append(f"seen only from outside, so their other cables are missing: {some(foreign)}")
    found = tuple(switch._replace(dpid=dpids.get(switch.name)) for switch in topology.switches)
    return replace(topology, switches=found), notes


def _is_ours(neighbour: Neighbour) -> bool:
    return neighbour.dpid is not None or neighbour.own_address


def _sureness(neighbour: Neighbour) -> tuple[bool, ...]:
    return neighbour.port_known, neighbour.node_known, _is_ours(neighbour), bool(neighbour.address)


def _switch_names(switches: list[SeenSwitch]) -> list[str]:
    """Routers' names are taken as they are."""
    names = [switch.name and usable_node_name(switch.name) for switch in switches]
    uses = Counter(names)
    return [
        name if switch.dpid is None or (name and uses[name] == 1) else f"switch-{switch.dpid:x}"
        for name, switch in zip(names, switches, strict=True)
    ]


def _node_names(
    neighbours: list[Neighbour], own: list[str], by_dpid: dict[int, str]
) -> dict[str, str]:
    """Return a name for each chassis. Those that share one are told apart by their addresses."""
    names = {n.chassis: n.node for n in neighbours if n.node_known}
    names |= {n.chassis: by_dpid[n.dpid] for n in neighbours if n.dpid in by_dpid}
    strangers = {n.chassis: n for n in reversed(neighbours) if n.chassis not in names}
    taken = {*names.values(), *own}
    uses = Counter([*taken, *(usable_node_name(n.node) for n in strangers.values())])
    for chassis, neighbour in strangers.items():
        if uses[name := usable_node_name(neighbour.node)] > 1:
            name += "-" + re.sub(r"\W+", "-", neighbour.address or chassis, flags=re.ASCII)[:32]
        names[chassis] = name if name not in taken else f"{name}-{len(taken)}"
        taken.add(names[chassis])
    return names


def _gaps(switches: list[SeenSwitch], own: list[str]) -> list[str]:
    named = zip(own, switches, strict=True)
    ports = [(f"{name}:{port.name}", port) for name, switch in named for port in switch.ports]
    gaps = {
        "not connected, so their ports were not seen": [
            s.name for s in switches if not s.connected
        ],
        "ports that are up, where no neighbour was heard": [
            name for name, port in ports if port.up and not port.neighbours
        ],
        "ports that are down": [name for name, port in ports if not port.up],
        "ports with several neighbours, of which one was taken": [
            name for name, port in ports if len({n.node for n in port.neighbours}) > 1
        ],
        "ports that report another speed than the controller's topology, whose rate was kept": [
            name
            for name, port in ports
            if port.up and port.speed_bps and port.rate_bps and port.speed_bps != port.rate_bps
        ],
    }
    return [f"{what}: {some(found, 12)}" for what, found in gaps.items() if found]


def _cables(
    sightings: list[_Sighting], far: list[Port], hosts: set[str], notes: list[str]
) -> list[Cable]:
    """Where two ports name one neighbour, that neighbour's own word decides."""
    leads_to = {near: end for (near, _, _), end in zip(sightings, far, strict=True)}
    rates = {near: port.rate_bps or port.speed_bps for near, port, _ in sightings}
    claims = Counter(leads_to.values())
    cables, doubtful = [], []
    for near, end in leads_to.items():
        mutual = leads_to.get(end) == near
        if not mutual and (end in leads_to or claims[end] > 1 or claims[near] > 1):
            doubtful.append(f"{near} (hears {end})")
            continue
        rate_bps = min(filter(None, (rates[near], rates.get(end))), default=None)
        a, b = (end, near) if end.node in hosts else (near, end)
        cables.append(Cable(a, b, "discovered", rate_bps=rate_bps))
    if doubtful:
        notes.append(f"left out, since other ports contradict them: {some(doubtful, 12)}")
    return cables


def _addresses(
    neighbours: list[Neighbour], far: list[Port], hosts: set[str], notes: list[str]
) -> dict[Port, str]:
    """lldpd gives one address for a whole host, which will do only for a host with one NIC."""
    nics, owners, guessed = Counter(port.node for port in far), dict[str, Port](), []
    for neighbour, port in sorted(zip(neighbours, far, strict=True), key=_own_addresses_first):
        if (neighbour.own_address or nics[port.node] == 1) and neighbour.dpid is None:
            with suppress(InputError):
                owner = owners.setdefault(schema.address(neighbour.address), port)
                if owner == port and port.node in hosts and not neighbour.own_address:
                    guessed.append(str(port))
    if guessed:
        notes.append(f"given their hosts' management addresses, so check them: {some(guessed)}")
    return {port: address for address, port in owners.items()}


def _own_addresses_first(pair: tuple[Neighbour, Port]) -> bool:
    return not pair[0].own_address
