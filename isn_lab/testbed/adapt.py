"""Turning a topology into one that the lab can emulate."""

import re
from dataclasses import replace
from ipaddress import IPv4Address
from itertools import count
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.topology.addressing import numbered, other_end, unnumbered
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Link, Port, Switch, Topology
from isn_controller.topology.units import format_rate
from isn_lab.choices import Nics, Switching

MAX_NICS, MAX_SWITCHES = 64, 64
MANAGEMENT_NIC = "isn-mgmt"
HASH_SEED = "ipv4/fib_multipath_hash_seed"
#: What two cores forward with ease, summed over all switches, and the rate at which a fabric
#: is taken to describe hardware.
_FORWARDING_BUDGET_BPS, _HARDWARE_BPS = 600e6, 1e9
#: What an emulated guest sends with ease on two cores: from all its NICs, and from one.
_GUEST_BUDGET_BPS, _GUEST_NIC_BPS = 80e6, 10e6
_MAX_ROCE_NICS = 32
_MAX_OPENFLOW_PORT = 65279
_FIRST_NIC_ADDRESS = int(IPv4Address("10.0.1.1"))


def adapt(
    topology: Topology, nic_rate_bps: float | None, switching: Switching, nics: Nics = Nics.PLAIN
) -> tuple[Topology, list[str]]:
    """Return the fabric as the lab will build it, and a note for each change."""
    fabric, notes = Fabric(topology), []
    if len(fabric.nics) > MAX_NICS or len(topology.switches) > MAX_SWITCHES:
        raise InputError(
            f"{topology.name} has {len(fabric.nics)} NICs and {len(topology.switches)} switches; "
            f"the lab emulates up to {MAX_NICS} and {MAX_SWITCHES}"
        )
    if nics is Nics.ROCE and len(fabric.nics) > _MAX_ROCE_NICS:
        raise InputError(
            f"{topology.name} has {len(fabric.nics)} NICs; "
            f"with --nics roce the lab emulates up to {_MAX_ROCE_NICS}"
        )
    for nic, address in zip(fabric.nics, fabric.addresses, strict=True):
        if not _is_interface_name(nic.name) or nic.name == MANAGEMENT_NIC:
            raise InputError(f"Linux cannot call a NIC {nic.name!r}; rename {nic}")
        if address.startswith("127."):
            raise InputError(f"{nic} has the loopback address {address}; give it another")
    nic_links = fabric.graph.nic_link[fabric.graph.nic_link >= 0].tolist()
    if not nic_links:
        raise InputError(f"no host of {topology.name} has a link")

    fastest = max(topology.links[link // 2].rate_bps for link in nic_links)
    if nic_rate_bps is None and (nic_rate_bps := _slower_rate(fabric, fastest, nics)):
        notes.append(
            f"rates are scaled down: {format_rate(fastest)} runs at {format_rate(nic_rate_bps)}"
        )
    scale = nic_rate_bps / fastest if nic_rate_bps else 1.0

    taken = {switch.dpid for switch in topology.switches}
    free = (dpid for dpid in count(1) if dpid not in taken)
    switches = tuple(s if s.dpid else s._replace(dpid=next(free)) for s in topology.switches)
    if switching is not Switching.OVS:
        topology = numbered(topology) if switching is Switching.ROUTED else _for_bgp(fabric, notes)
        switches = tuple(switch._replace(dpid=None) for switch in topology.switches)
        if not Path("/proc/sys/net", HASH_SEED).exists():
            notes.append("before Linux 6.11 all routers hash alike, whatever the seed")
    elif switches != topology.switches:
        notes.append("switches without a dpid were given one, since the lab programs them all")

    renamed: dict[Port, Port] = {}
    for port in fabric.ports:
        if port.node in fabric.switch_index and not _is_switch_port(port.name):
            used = {*fabric.ports, *renamed.values()}
            renamed[port] = next(p for n in count(1) if (p := Port(port.node, str(n))) not in used)
    if renamed:
        old, new = next(iter(renamed.items()))
        notes.append(f"{len(renamed)} ports that Linux cannot name were numbered: {old} is {new}")
    links = tuple(
        Link(renamed.get(a, a), renamed.get(b, b), rate_bps * scale, down, ips)
        for a, b, rate_bps, down, ips in topology.links
    )
    # The lab's controller is to ask the lab's routers, and none that a file names.
    switches = tuple(switch._replace(management=None) for switch in switches)
    return replace(topology, switches=switches, links=links), notes


def _for_bgp(fabric: Fabric, notes: list[str]) -> Topology:
    """Give each NIC a /31 that it shares with its leaf alone."""
    topology = fabric.topology
    taken = {*fabric.addresses, *(switch.ip for switch in topology.switches)}
    if not taken.isdisjoint(map(other_end, fabric.addresses)):
        leaves = fabric.graph.head[fabric.graph.nic_link].tolist()
        by_leaf = {
            leaf: count(_FIRST_NIC_ADDRESS + 256 * place, 2)
            for place, leaf in enumerate(dict.fromkeys(leaves))
        }
        addresses = iter([str(IPv4Address(next(by_leaf[leaf]))) for leaf in leaves])
        hosts = tuple(
            replace(host, nics=tuple(nic._replace(ip=next(addresses)) for nic in host.nics))
            for host in topology.hosts
        )
        switches = tuple(switch._replace(ip=None) for switch in topology.switches)
        topology = replace(topology, hosts=hosts, switches=switches)
        notes.append("each NIC needs a /31, so they are renumbered: 10.0.1.1, 10.0.1.3 and so on")
    return unnumbered(topology)


def _slower_rate(fabric: Fabric, fastest_bps: float, nics: Nics) -> float | None:
    """Return a rate for the fastest NIC that two cores can fill, unless its own will do."""
    if nics is Nics.ROCE:
        rate_bps = min(_GUEST_NIC_BPS, round(_GUEST_BUDGET_BPS / len(fabric.nics), -6))
        return rate_bps if rate_bps < fastest_bps else None
    if fastest_bps < _HARDWARE_BPS:
        return None
    fair = _FORWARDING_BUDGET_BPS / (len(fabric.nics) * (2 * fabric.graph.tiers - 1))
    return min(25e6, max(1e6, round(fair, -6)))


def _is_interface_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9_.\-]{1,15}", name)) and name not in (
        "lo",
        "all",
        "default",
    )


def _is_switch_port(name: str) -> bool:
    if name.isdecimal():
        return 1 <= int(name) <= _MAX_OPENFLOW_PORT
    return _is_interface_name(name) and _is_interface_name(f"s{MAX_SWITCHES}-{name}")


def one_switch(topology: Topology) -> Topology:
    """Return the same hosts, at the same rates, on one non-blocking switch."""
    hosts = {host.name for host in topology.hosts}
    cables = [link for link in topology.links if hosts & {link.a.node, link.b.node}]
    name = next(name for n in count(1) if (name := f"ideal{n}") not in hosts)
    links = tuple(
        Link(a if a.node in hosts else b, Port(name, str(number)), rate_bps, down)
        for number, (a, b, rate_bps, down, _) in enumerate(cables, 1)
    )
    dpid = None if topology.switches[0].dpid is None else 1
    return replace(topology, switches=(Switch(name, dpid),), links=links)
