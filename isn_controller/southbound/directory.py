"""Who sent an LLDP frame, in the topology's words where it can be told."""

from collections import defaultdict
from functools import cached_property

from isn_common import lldp
from isn_controller.southbound.neighbours import Neighbour, as_spelled
from isn_controller.topology.fabric import Fabric


class Directory:
    """Finds senders in a topology: by address, and then by name."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._programmed = {each.name for each in fabric.topology.switches if each.dpid is not None}

    def identify(self, advert: lldp.Advert) -> Neighbour:
        fabric = self._fabric
        spelled = as_spelled(advert)
        nic = next((fabric.nic_at[a] for a in advert.addresses if a in fabric.nic_at), None)
        if nic is not None and spelled.own_address:
            node, port = fabric.nics[nic]
            known = spelled._replace(node=node, port=port, address=fabric.addresses[nic])
            return known._replace(is_switch=False, node_known=True, port_known=True)
        by_address = (self._node_at[a] for a in advert.addresses if a in self._node_at)
        name = next(by_address, "") or self._node_called(spelled.node)
        if not name or (spelled.dpid is not None and name in self._programmed):  # just a namesake
            return spelled
        known = spelled._replace(node=name, is_switch=name in fabric.switch_index, node_known=True)
        is_index = spelled.port.isdecimal() and not advert.port_is_name
        alike = [] if is_index else self._ports.get((name, spelled.port.casefold()), [])
        if len(alike) != 1:
            return known
        known = known._replace(port=alike[0], port_known=True)
        if known.is_switch or known.own_address:
            return known
        return known._replace(address=fabric.addresses[fabric.nic(str(known))], own_address=True)

    def _node_called(self, name: str) -> str:
        """Either side may leave out the domain, but two domains must agree."""
        name = name.casefold().rstrip(".")
        nodes = self._by_first_label.get(name.partition(".")[0], [])
        alike = [node for node in nodes if node.casefold() == name] or [
            node
            for node in nodes
            if name.startswith(f"{node.casefold()}.") or node.casefold().startswith(f"{name}.")
        ]
        return alike[0] if len(alike) == 1 else ""

    @cached_property
    def _by_first_label(self) -> dict[str, list[str]]:
        nodes = defaultdict(list)
        for name in (*self._fabric.switch_index, *self._fabric.host_nics):
            nodes[name.casefold().partition(".")[0]].append(name)
        return nodes

    @cached_property
    def _node_at(self) -> dict[str, str]:
        fabric, topology = self._fabric, self._fabric.topology
        nodes = {switch.ip: switch.name for switch in topology.switches if switch.ip}
        nodes |= {each.management: each.name for each in topology.switches if each.management}
        for a, b, _, _, ips in topology.links:
            nodes.update(zip(ips or (), (a.node, b.node), strict=False))
        return nodes | {address: fabric.nics[nic].node for address, nic in fabric.nic_at.items()}

    @cached_property
    def _ports(self) -> dict[tuple[str, str], list[str]]:
        ports = defaultdict(list)
        for node, name in {*self._fabric.ports, *self._fabric.nics}:
            ports[node, name.casefold()].append(name)
        return ports
