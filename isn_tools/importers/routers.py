"""A topology from what routers say by SNMP, and what hosts' agents say of their NICs.

A router's port is matched to a NIC by LLDP, or else by the MAC address that ARP found there, or
else by the other address of its /31.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import IPv4Interface

from isn.v1.cabling_pb2 import HostReport
from isn_common.lldp import Advert
from isn_controller.errors import InputError, some
from isn_controller.southbound.neighbours import Neighbour, SeenPort, SeenSwitch, as_spelled
from isn_controller.southbound.snmp.survey import SurveyedRouter
from isn_controller.southbound.snmp.tables import Interface, find_ports
from isn_controller.topology import schema
from isn_controller.topology.model import Link, Port, Topology
from isn_tools.importers.cabling import Choices
from isn_tools.importers.discovery import discover
from isn_tools.importers.names import usable_node_name, usable_port_name

_MANAGEMENT_PORT = re.compile(r"mgmt|management", re.IGNORECASE)
#: SONiC and Cumulus Linux manage by such a port, and give the others other names.
_LINUX_PORT = re.compile(r"eth\d+")
_POINT_TO_POINT_BITS = (30, 31)


@dataclass
class _HostNic:
    port: Port
    addresses: list[str]
    rdma: str


class _HostNics:
    def __init__(self, reports: Iterable[HostReport]) -> None:
        """Of agents that have one address, that with the fewest NICs names it."""
        self.by_address: dict[str, _HostNic] = {}
        self.by_mac: dict[str, _HostNic] = {}
        self.by_name: dict[tuple[str, str], _HostNic] = {}
        taken: set[Port] = set()
        for report in sorted(reports, key=lambda each: (len(each.nics), each.name)):
            name = usable_node_name(report.name)
            nics = [(nic, list(filter(_is_address, nic.addresses))) for nic in report.nics]
            new = [(nic, own) for nic, own in nics if own and own[0] not in self.by_address]
            if any(Port(name, usable_port_name(nic.name)) in taken for nic, _ in new):
                name += "-" + new[0][1][0].replace(".", "-")  # another host has its name
            for nic, addresses in new:
                port = Port(name, usable_port_name(nic.name))
                found = _HostNic(port, addresses, "")
                taken.add(port)
                self.by_address |= dict.fromkeys(addresses, found)
                self.by_mac[nic.mac] = found
                self.by_name[_short(report.name), nic.name] = found
            for nic, addresses in nics:
                if nic.rdma_device and addresses:
                    self.by_address[addresses[0]].rdma = usable_port_name(nic.rdma_device)

    def named_by(self, advert: Advert) -> _HostNic | None:
        names = ((_short(advert.name), port) for port in (advert.port, advert.port_description))
        return self.by_mac.get(advert.port) or next(
            filter(None, map(self.by_name.get, names)), None
        )


def _short(name: str) -> str:
    return name.casefold().partition(".")[0]


def _is_address(text: str) -> bool:
    with suppress(InputError):
        return schema.address(text) == text
    return False


class RoutedFabric:
    def __init__(self, routers: list[SurveyedRouter], hosts: Iterable[HostReport]) -> None:
        #: The routers' ports that lead to a host, for which no agent has answered.
        self.unclaimed: list[str] = []
        self._nics = _HostNics(hosts)
        names = [usable_node_name(each.identity.name or each.address) for each in routers]
        uses = Counter(names)
        self._routers = {
            name if uses[name] == 1 else usable_node_name(f"{name}-{each.address}"): each
            for name, each in zip(names, routers, strict=True)
        }
        self._by_chassis = {each.identity.chassis: name for name, each in self._routers.items()}
        self._by_chassis.pop("", None)
        self._by_name = {each.identity.name: name for name, each in self._routers.items()}
        self._by_name = {key: name for key, name in self._by_name.items() if key and name in uses}
        self._indices = {name: _port_indices(each) for name, each in self._routers.items()}
        self._rdma: dict[Port, str] = {}
        #: By a router's port: its address, if the link has a subnet of its own.
        self._numbered: dict[Port, IPv4Interface] = {}
        self._unconfirmed: list[str] = []
        self._misaddressed: list[str] = []
        self._switches = [self._switch(name, router) for name, router in self._routers.items()]

    def topology(self, choices: Choices) -> tuple[Topology, list[str]]:
        """Return it, and a note for each thing that was not seen or had to be assumed."""
        topology, notes = discover(self._switches, choices)
        switches = []
        for switch in topology.switches:
            router = self._routers.get(switch.name)
            if router:
                switch = switch._replace(ip=_own_address(router), management=router.address)
            switches.append(switch)
        uses = Counter(switch.ip for switch in switches)
        switches = [each if uses[each.ip] == 1 else each._replace(ip=None) for each in switches]
        hosts = []
        for host in topology.hosts:
            nics = (
                nic._replace(rdma=self._rdma.get(Port(host.name, nic.name))) for nic in host.nics
            )
            hosts.append(replace(host, nics=tuple(nics)))
        links = tuple(link._replace(ips=self._addresses(link)) for link in topology.links)
        numbered = {port.node for link in links if link.ips for port in (link.a, link.b)}
        gaps = {
            "no agent answered for the hosts on these ports, so RDMA devices are not known": (
                self.unclaimed
            ),
            "matched to a NIC by their addresses alone, with no LLDP or ARP": self._unconfirmed,
            "ports whose subnet is not that of the NIC on them": self._misaddressed,
            "routers with no loopback address, which need an `ip` for probes": [
                each.name
                for each in switches
                if each.management and not each.ip and each.name not in numbered
            ],
        }
        notes += [f"{what}: {some(found, 12)}" for what, found in gaps.items() if found]
        return replace(topology, switches=tuple(switches), hosts=tuple(hosts), links=links), notes

    def _addresses(self, link: Link) -> tuple[str, str] | None:
        a = self._numbered.get(link.a)
        b = self._numbered.get(link.b)
        return (str(a.ip), str(b.ip)) if a and b and a.network == b.network and a != b else None

    def _switch(self, name: str, router: SurveyedRouter) -> SeenSwitch:
        ports = []
        for index, interface in _fabric_ports(router).items():
            port = Port(name, usable_port_name(interface.name))
            for address in router.identity.addresses.get(index, []):
                if address.network.prefixlen in _POINT_TO_POINT_BITS:
                    self._numbered[port] = address
            heard = self._neighbours(port, router, index) if interface.is_up else []
            ports.append(SeenPort(port.name, interface.is_up, interface.speed_bps, 0, heard))
        return SeenSwitch(name, None, True, ports)

    def _neighbours(self, port: Port, router: SurveyedRouter, index: int) -> list[Neighbour]:
        adverts = router.tables.adverts.get(index, [])
        if routers := list(filter(None, map(self._router_of, adverts))):
            return routers
        peer = ""
        if own := self._numbered.get(port):
            peer = next((str(ip) for ip in own.network.hosts() if ip != own.ip), "")
        arp = router.tables.arp.get(index, {})
        nics = [nic for advert in adverts if (nic := self._nics.named_by(advert))]
        nics += [self._nics.by_mac[mac] for mac in arp.values() if mac in self._nics.by_mac]
        if not nics and peer in self._nics.by_address:
            nics = [self._nics.by_address[peer]]
            self._unconfirmed.append(str(port))
        if nics:
            return [self._nic_neighbour(port, nics[0], [peer, *arp])]
        heard = list(map(as_spelled, adverts))
        if not any(neighbour.is_switch for neighbour in heard):
            self.unclaimed += [str(port)] if heard or peer else []
        if peer:
            heard = [each._replace(address=peer, own_address=not each.is_switch) for each in heard]
        return heard

    def _nic_neighbour(self, port: Port, nic: _HostNic, likely: list[str]) -> Neighbour:
        address = next((each for each in likely if each in nic.addresses), nic.addresses[0])
        if likely[0] not in ("", address):
            self._misaddressed.append(f"{port} ({nic.port})")
        if nic.rdma:
            self._rdma[nic.port] = nic.rdma
        host, name = nic.port
        return Neighbour(host, host, name, False, None, address, True, True, True)

    def _router_of(self, advert: Advert) -> Neighbour | None:
        name = self._by_chassis.get(advert.chassis) or self._by_name.get(advert.name)
        if not name:
            return None
        indices = self._indices[name]
        interfaces = self._routers[name].tables.interfaces
        index = indices.get(advert.port.casefold(), indices.get(advert.port_description.casefold()))
        port = interfaces[index].name if index in interfaces else as_spelled(advert).port
        return Neighbour(name, name, port, True, node_known=True, port_known=True)


def _fabric_ports(router: SurveyedRouter) -> dict[int, Interface]:
    """Return the Ethernet ports that are not for management."""
    ports = {
        index: port
        for index, port in router.tables.interfaces.items()
        if port.is_ethernet
        and not _MANAGEMENT_PORT.search(port.name)
        and all(str(each.ip) != router.ip for each in router.identity.addresses.get(index, []))
    }
    named = {index: port for index, port in ports.items() if not _LINUX_PORT.fullmatch(port.name)}
    return named if len(ports) - len(named) <= 2 <= len(named) else ports


def _port_indices(router: SurveyedRouter) -> dict[str, int]:
    by_id = {port.casefold(): index for index, port in router.tables.port_ids.items() if port}
    return find_ports(router.tables.interfaces) | by_id


def _own_address(router: SurveyedRouter) -> str | None:
    """Return the loopback's, from which it answers on unnumbered links."""
    single = [
        str(address.ip)
        for addresses in router.identity.addresses.values()
        for address in addresses
        if address.network.prefixlen == 32 and not address.ip.is_loopback
    ]
    identifier = router.identity.bgp_identifier
    usable = filter(_is_address, [identifier] if identifier in single or not single else single)
    return next(usable, None)
