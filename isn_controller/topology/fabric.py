"""A topology with its names turned into the allocator's indices, and back."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import NO_SWITCH, UNLIMITED, UNPROGRAMMED, Graph, build_graph
from isn_controller.errors import InputError, some, suggestion
from isn_controller.topology.model import Port, Role, Switch, Topology
from isn_controller.topology.roles import Roles, infer_roles


def _rule_room(switch: Switch) -> int:
    if switch.dpid is None:
        return UNPROGRAMMED
    return UNLIMITED if switch.max_rules is None else switch.max_rules


class Fabric:
    """Cable `i` of the topology is link `2i` from its first endpoint, and `2i + 1` back."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.switch_index = {switch.name: i for i, switch in enumerate(topology.switches)}
        self.ports = [port for link in topology.links for port in (link.a, link.b)]
        self.nics = [Port(host.name, nic.name) for host in topology.hosts for nic in host.nics]
        #: By NIC: what the topology states of it.
        self.nic_entries = [nic for host in topology.hosts for nic in host.nics]
        self.addresses = [nic.ip for nic in self.nic_entries]
        tail = np.array([self.switch_index.get(p.node, NO_SWITCH) for p in self.ports], np.int32)
        cabled = {self.ports[link]: link for link in np.flatnonzero(tail == NO_SWITCH).tolist()}
        self.graph: Graph = build_graph(
            tail,
            np.repeat([link.rate_bps for link in topology.links], 2).astype(np.float64),
            np.repeat([link.down for link in topology.links], 2).astype(np.bool_),
            np.array([cabled.get(nic, -1) for nic in self.nics], np.int32),
            np.array([switch.tier or 0 for switch in topology.switches], np.int32),
        )
        self.rule_room = np.array(list(map(_rule_room, topology.switches)), np.int32)

    @cached_property
    def host_nics(self) -> dict[str, list[int]]:
        by_host: dict[str, list[int]] = {}
        for i, nic in enumerate(self.nics):
            by_host.setdefault(nic.node, []).append(i)
        return by_host

    @cached_property
    def _roles(self) -> Roles:
        return infer_roles(self.topology, self.graph)

    @property
    def roles(self) -> list[Role]:
        """By NIC: its role, stated or inferred."""
        return self._roles.roles

    def gpu_nics(self, host: str) -> list[tuple[int, ...]]:
        """Return the NICs of each of a host's GPUs. GPUs may share a NIC, or have several."""
        return self._roles.gpu_nics[host]

    def training_nics(self, host: str) -> list[int]:
        """Return the NICs of all its GPUs, each once; or of a host with no GPU, all that it has."""
        own = dict.fromkeys(nic for gpu in self.gpu_nics(host) for nic in gpu)
        return list(own) or self.host_nics[host]

    def role_notes(self) -> list[str]:
        """Return a sentence for each thing that `roles` and `gpu_nics` had to infer."""
        return list(self._roles.notes)

    @cached_property
    def port_names(self) -> list[str]:
        return list(map(str, self.ports))

    @cached_property
    def port_names_or_none(self) -> list[str]:
        """By link, with an empty name for NO_LINK."""
        return [*self.port_names, ""]

    @cached_property
    def link_from(self) -> dict[str, int]:
        """By a port's name: the link that leaves it."""
        return {name: link for link, name in enumerate(self.port_names)}

    @cached_property
    def nic_names(self) -> list[str]:
        return list(map(str, self.nics))

    @cached_property
    def nic_at(self) -> dict[str, int]:
        return {address: i for i, address in enumerate(self.addresses)}

    @cached_property
    def _nic_by_name(self) -> dict[str, int]:
        names = {str(nic): i for i, nic in enumerate(self.nics)}
        names |= {host: nics[0] for host, nics in self.host_nics.items() if len(nics) == 1}
        return names | self.nic_at

    @cached_property
    def _hosts_by_fold(self) -> dict[str, list[str]]:
        by_fold: dict[str, list[str]] = {}
        for host in self.host_nics:
            by_fold.setdefault(host.casefold(), []).append(host)
        return by_fold

    def knows_host(self, name: str) -> bool:
        """Whether `nic` would find this name's host. It is quick, since it explains nothing."""
        host = name.partition(":")[0].strip()
        return name in self.nic_at or host.casefold() in self._hosts_by_fold

    def nic(self, name: str) -> int:
        """Return the NIC that an address, `host:nic` or a one-NIC host stands for."""
        if (known := self._nic_by_name.get(name)) is not None:
            return known
        host, _, wanted = (part.strip() for part in name.partition(":"))
        if host not in self.host_nics:
            alike = self._hosts_by_fold.get(host.casefold(), [])
            if len(alike) != 1:
                raise InputError(self._unknown(host))
            host = alike[0]
        nics = self.host_nics[host]
        found = [i for i in nics if wanted.casefold() in ("", self.nics[i].name.casefold())]
        if len(found) == 1:
            return found[0]
        choices = some([str(self.nics[i]) for i in nics], 16)
        cause = f"no NIC {wanted!r}" if wanted else f"{len(nics)} NICs"
        raise InputError(f"host {host} has {cause}; name one of {choices}")

    def _unknown(self, host: str) -> str:
        if host in self.switch_index:
            return f"{host} is a switch; flows run between hosts"
        if host.count(".") == 3 and host.replace(".", "").isdecimal():
            return f"no NIC in {self.topology.name} has the address {host}"
        return f"unknown host {host!r}{suggestion(host, self.host_nics)}"

    def location(self, nic: int) -> tuple[int, list[int]] | None:
        """Return a live NIC's rail, and labels of its pods from the widest, its leaf and host."""
        graph, host = self.graph, self.host_nics[self.nics[nic].node]
        if (link := graph.nic_link[nic]) < 0 or not graph.capacity_bps[link]:
            return None
        return host.index(nic), [*graph.pod[:0:-1, graph.head[link]].tolist(), host[0]]

    def path_names(self, links: Iterable[int]) -> list[str]:
        """Return the egress port at each hop of a path."""
        names = self.port_names
        return [names[link] for link in links if link >= 0]

    def link_name(self, link: int) -> str:
        return f"{self.port_names[link]} -> {self.port_names[link ^ 1]}"

    def cable_name(self, link: int) -> str:
        return f"{self.port_names[link & ~1]} - {self.port_names[link | 1]}"

    def switch_named(self, name: str) -> str:
        """Return a switch's name as the topology spells it."""
        if name in self.switch_index:
            return name
        alike = [each for each in self.switch_index if each.casefold() == name.casefold()]
        if len(alike) != 1:
            raise InputError(f"unknown switch {name!r:.80}{suggestion(name, self.switch_index)}")
        return alike[0]

    def fabric_links_at(self, target: str) -> tuple[str, list[int]]:
        """Return the proper name of a switch or a `switch:port`, and its links to switches."""
        node, _, port = (part.strip() for part in target.partition(":"))
        node = self.switch_named(node)
        graph = self.graph
        links = np.flatnonzero((graph.tail == self.switch_index[node]) & (graph.cut >= 0)).tolist()
        if not port:
            return node, links
        if found := [link for link in links if self.ports[link].name.casefold() == port.casefold()]:
            return str(self.ports[found[0]]), found[:1]
        choices = some([self.ports[link].name for link in links])
        raise InputError(f"{node} has no port {port!r:.80} to another switch; it has {choices}")

    def far_address(self, link: int) -> str | None:
        """Return the address of the port that a link arrives at, if the topology gives it."""
        ips = self.topology.links[link // 2].ips
        return ips[1 - link % 2] if ips else None

    def why_no_rule(self, switch: int) -> str:
        name, dpid, _, max_rules, *_ = self.topology.switches[switch]
        if dpid is None:
            return f"{name} chooses the path, and has no dpid"
        return f"{name} has room for {max_rules} rules, and other flows took it"

    def why_unreachable(self, src: int, dst: int, graph: Graph | None = None) -> str:
        """Return the reason for two NICs having no path between them, in `graph` if it is given."""
        capacity_bps = (graph or self.graph).capacity_bps
        for nic in (src, dst):
            link = self.graph.nic_link[nic]
            if link < 0:
                return f"{self.nics[nic]} has no link"
            if not capacity_bps[link]:
                return f"the link of {self.nics[nic]} is down"
        a, b = (self.ports[self.graph.nic_link[nic] ^ 1].node for nic in (src, dst))
        return f"no live up-and-down path joins {a} and {b}"
