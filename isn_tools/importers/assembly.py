"""A topology from the facts of all imported files."""

from collections import Counter, defaultdict
from dataclasses import replace
from ipaddress import IPv4Interface
from statistics import mode

from isn_controller.errors import InputError, counted, some
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Port, Topology
from isn_controller.topology.units import format_rate
from isn_tools.importers.cabling import Cable, Cabling, Choices, complete, natural
from isn_tools.importers.facts import Facts
from isn_tools.importers.gaps import with_missing_nics
from isn_tools.importers.kinds import infer_kinds
from isn_tools.importers.merging import POINT_TO_POINT_BITS, merged_cables
from isn_tools.importers.tiers import correct_tiers


def assemble(
    name: str, facts: Facts, choices: Choices, gpus: int | None = None
) -> tuple[Topology, list[str]]:
    """Return the topology, and a note for each thing that was inferred, assumed or left out."""
    cables = merged_cables(facts)
    nodes = {port.node for cable in cables for port in cable[:2]}
    ignored = facts.ignored | set(filter(choices.ignore.fullmatch, nodes) if choices.ignore else ())
    wanted = [cable for cable in cables if ignored.isdisjoint((cable.a.node, cable.b.node))]
    if choices.hosts:
        hosts = set(filter(choices.hosts.fullmatch, nodes))
        if not hosts:
            raise InputError(f"--hosts matches none of {some(sorted(nodes, key=natural))}")
    else:
        kinds = infer_kinds(wanted, facts.kinds, facts.forwarding)
        hosts = {node for node, kind in kinds.items() if kind == "host"}
    for node in sorted(facts.kinds.keys() - nodes - ignored, key=natural):
        facts.note("left out, since no file gives their cables", node)

    if not choices.rate_bps:
        cables = _with_usual_rates(cables, hosts, choices, facts)
    addresses = _addresses(wanted, hosts, facts)
    guessed = not nodes - ignored <= facts.kinds.keys()
    cabling = Cabling(cables, hosts, addresses, guessed, facts.notes(), ignored)
    topology, notes = complete(name, cabling, choices)
    if not topology.links:
        cure = "add a cabling table or LLDP's neighbours, or name the hosts with --hosts"
        raise InputError("\n".join([f"{name}: found no cable to a switch; {cure}", *notes]))
    if down := [f"{link.a}–{link.b}" for link in topology.links if link.down]:
        notes.append(f"marked as down, since a file says that they are not in use: {some(down)}")
    topology = _with_switches(topology, facts, addresses, choices.dpids, notes)
    topology = with_missing_nics(topology, facts, choices.subnet, notes)
    return _with_gpus(topology, facts, gpus, notes), notes


def _with_usual_rates(
    cables: list[Cable], hosts: set[str], choices: Choices, facts: Facts
) -> list[Cable]:
    """A cable with no rate is like most others of its kind: to a host, or between switches."""
    to_host = [cable.a.node in hosts or cable.b.node in hosts for cable in cables]
    stated = defaultdict(list)
    for cable, kind in zip(cables, to_host, strict=True):
        if cable.rate_bps and (kind or not choices.uplink_rate_bps):
            stated[kind].append(cable.rate_bps)
    usual_bps = {kind: mode(rates) for kind, rates in stated.items()}
    filled = []
    for cable, kind in zip(cables, to_host, strict=True):
        if not cable.rate_bps and kind in usual_bps:
            cable = cable._replace(rate_bps=usual_bps[kind])
            what = f"links with no rate, taken as {format_rate(usual_bps[kind])} like most others"
            facts.note(what, f"{cable.a}–{cable.b}")
        filled.append(cable)
    return filled


def _addresses(cables: list[Cable], hosts: set[str], facts: Facts) -> dict[Port, str]:
    """Return the real address of each cabled port that has one to itself."""
    owners: dict[str, Port] = {}
    implied = []
    for cable in cables:
        for port, far in ((cable.a, cable.b), (cable.b, cable.a)):
            own = facts.addresses.get(port)
            others = facts.addresses.get(far)
            if own is not None and own == others and port.node not in hosts:
                continue  # a table's only column of addresses is the hosts'
            if own is not None and owners.setdefault(str(own.ip), port) != port:
                facts.note("ports that share an address, which only the first keeps", port)
            if own is None and others is not None and (peer := _peer(others)):
                implied.append((peer, port))
    for address, port in implied:
        if owners.setdefault(address, port) == port:
            facts.note("given the other address of their neighbour's /30 or /31", port)
    return {port: address for address, port in owners.items()}


def _peer(address: IPv4Interface) -> str | None:
    if address.network.prefixlen not in POINT_TO_POINT_BITS:
        return None
    return next(str(ip) for ip in address.network.hosts() if ip != address.ip)


def _with_switches(
    topology: Topology,
    facts: Facts,
    addresses: dict[Port, str],
    dpids: bool | None,
    notes: list[str],
) -> Topology:
    tiers, moved = correct_tiers(topology)
    if moved:
        examples = some([f"{name} is tier {tiers.get(name)}" for name in moved])
        notes.append(f"by the wiring, and not by the distance from a host: {examples}")
    nics = (nic.ip for host in topology.hosts for nic in host.nics)
    uses = Counter([*facts.loopbacks.values(), *{*addresses.values(), *nics}])
    management_uses = Counter(facts.management.values())
    switches = []
    for number, switch in enumerate(topology.switches, 1):
        numbered = switch.name in facts.bridges if dpids is None else dpids
        loopback = facts.loopbacks.get(switch.name, "")
        management = facts.management.get(switch.name, "")
        switches.append(
            switch._replace(
                dpid=number if numbered else None,
                tier=tiers.get(switch.name) if moved else None,
                ip=loopback if uses[loopback] == 1 else None,
                management=management if management_uses[management] == 1 else None,
            )
        )
    if any(switch.dpid for switch in switches):
        notes.append("dpids are numbered from 1; edit them to match the switches' own (--no-dpids)")
    if dpids is None and not all(switch.dpid for switch in switches):
        notes.append("switches with no dpid are routers, which ISN does not program (--dpids)")

    names = {switch.name for switch in switches}
    links = []
    for link in topology.links:
        a = addresses.get(link.a)
        b = addresses.get(link.b)
        if a and b and link.a.node in names and link.b.node in names:
            link = link._replace(ips=(a, b))
        links.append(link)
    return replace(topology, switches=tuple(switches), links=tuple(links))


def _with_gpus(topology: Topology, facts: Facts, gpus: int | None, notes: list[str]) -> Topology:
    """State each NIC's role and each host's GPUs, unless every NIC simply has a GPU."""
    bond_of = {port: bond.name for bond, ports in facts.members.items() for port in ports}
    hosts = []
    for host in topology.hosts:
        nics = [nic._replace(role=facts.roles.get(Port(host.name, nic.name))) for nic in host.nics]
        if bond_of:  # a GPU's ports must be neighbours
            nics.sort(key=lambda nic: natural(bond_of.get(Port(host.name, nic.name), nic.name)))
        inventory = {"gpus": facts.gpus[host.name]} if host.name in facts.gpus else {}
        hosts.append(replace(host, nics=tuple(nics), inventory=inventory))
    if not hosts:
        return topology
    fabric = Fabric(replace(topology, hosts=tuple(hosts)))
    notes += fabric.role_notes()
    has_others = any(role != "gpu" for role in fabric.roles)

    counts = Counter[tuple[int, int]]()
    for i, host in enumerate(hosts):
        numbers = fabric.host_nics[host.name]
        own = [fabric.nics[number] for number in numbers if fabric.roles[number] == "gpu"]
        bonds = {bond_of.get(port, port.name) for port in own}
        count = len(fabric.gpu_nics(host.name))
        if own and gpus is not None:
            count = gpus
        elif len(bonds) < len(own) and not host.inventory:
            count = len(bonds)
        if own and (gpus is not None or count != len(own)):
            host = replace(host, inventory={"gpus": count})
        if has_others:
            roles = (fabric.roles[number] for number in numbers)
            host = replace(host, nics=tuple(nic._replace(role=next(roles)) for nic in host.nics))
        hosts[i] = host
        counts[count, len(own)] += 1
    shapes = []
    for (count, ports), number in counts.most_common():
        has = f"{counted(count, 'GPU')} on {counted(ports, 'port')}" if count else "no GPU"
        shapes.append(f"{counted(number, 'host')} with {has}")
    notes.append(f"{some(shapes)} (--gpus)")
    return replace(topology, hosts=tuple(hosts))
