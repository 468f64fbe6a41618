"""GPU NICs that a host must have, although no file gives their cables.

Without one, the host's other NICs would move up a place, and its GPUs would be on the wrong rails.
"""

from collections import Counter
from dataclasses import replace
from ipaddress import IPv4Network

from isn_controller.errors import InputError, some
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Nic, Port, Topology
from isn_tools.importers.cabling import natural
from isn_tools.importers.facts import Facts

#: A host that lacks more of the usual NICs is of another kind.
_MOST_LACKING = 0.25


def with_missing_nics(
    topology: Topology, facts: Facts, subnet: IPv4Network, notes: list[str]
) -> Topology:
    if not (missing := _missing(topology)):
        return topology
    taken = {nic.ip for host in topology.hosts for nic in host.nics}
    taken.update(ip for link in topology.links for ip in link.ips or ())
    taken.update(switch.ip for switch in topology.switches if switch.ip)
    free = (ip for ip in map(str, subnet.hosts()) if ip not in taken)
    hosts = []
    for host in topology.hosts:
        nics = list(host.nics)
        for name in missing.get(host.name, ()):
            stated = facts.addresses.get(Port(host.name, name))
            ip = str(stated.ip) if stated and str(stated.ip) not in taken else next(free, "")
            if not ip:
                raise InputError(f"--subnet {subnet} has no address left for {host.name}:{name}")
            taken.add(ip)
            nics.append(Nic(name, ip))
        hosts.append(replace(host, nics=tuple(sorted(nics, key=lambda nic: natural(nic.name)))))
    ports = [f"{host}:{name}" for host, names in missing.items() for name in names]
    notes.append(f"added with no cable, since the other hosts have such a NIC: {some(ports)}")
    return replace(topology, hosts=tuple(hosts))


def _missing(topology: Topology) -> dict[str, list[str]]:
    names = {host.name: frozenset(nic.name for nic in host.nics) for host in topology.hosts}
    if len(set(names.values())) < 2:
        return {}
    fabric = Fabric(topology)
    of_gpus = {
        host: frozenset(fabric.nics[nic].name for gpu in fabric.gpu_nics(host) for nic in gpu)
        for host in names
    }
    counts = Counter(of_gpus.values())
    usual = max(counts, key=lambda own: (bool(own), counts[own], len(own)))
    return {
        host: sorted(usual - names[host], key=natural)
        for host, own in of_gpus.items()
        if own < usual and usual - names[host] and len(usual - own) <= _MOST_LACKING * len(usual)
    }
