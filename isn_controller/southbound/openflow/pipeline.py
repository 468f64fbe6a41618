"""Routes and pins as the rules of one kind of switch."""

from hashlib import blake2b
from typing import NamedTuple

from isn_controller.southbound.openflow.addresses import Prefix
from isn_controller.southbound.openflow.rules import (
    ARP,
    ENTRY_PRIORITY,
    IPV4,
    ROUTE_PRIORITY,
    ROUTE_TABLE,
    Action,
    Failover,
    Hash,
    Lookup,
    Match,
    Output,
    Select,
)


class Route(NamedTuple):
    address: int
    bits: int
    ports: tuple[int, ...]
    #: If not 0, the route is only for packets that came in by this port.
    in_port: int = 0


class Entry(NamedTuple):
    """Traffic that the routes take."""

    src: Prefix
    dst: Prefix
    in_port: int = 0


class PipelineProfile:
    """How one switch is told to hash, and to prefer a port.

    Standard OpenFlow 1.3 uses select groups. Those of Open vSwitch ignore UDP ports and choose
    alike at every switch, which leaves cores unused, so it gets its `bundle` action with a basis of
    its own. That action cannot stand in a group, so there a pin's backup is the routes' table.
    """

    def __init__(self, dpid: int, open_vswitch: bool, hash_seed: int) -> None:
        digest = blake2b(f"{hash_seed}/{dpid}".encode(), digest_size=2).digest()
        self._basis = int.from_bytes(digest, "big") if open_vswitch else None

    def base_rules(self, entries: list[Entry], routes: list[Route]) -> dict[Match, Action]:
        rules: dict[Match, Action] = {}
        for src, dst, in_port in entries:
            for eth_type in (IPV4, ARP):
                match = Match(0, ENTRY_PRIORITY, eth_type, *dst, *src, in_port=in_port)
                rules[match] = Lookup(ROUTE_TABLE)
        for address, bits, ports, in_port in routes:
            action: Action
            if len(ports) == 1:
                action = Output(ports[0])
            else:
                action = Select(ports) if self._basis is None else Hash(ports, self._basis)
            place = ROUTE_TABLE, ROUTE_PRIORITY + bool(in_port)
            for eth_type in (IPV4, ARP):
                rules[Match(*place, eth_type, address, bits, in_port=in_port)] = action
        return rules

    def pin(self, port: int, among: tuple[int, ...]) -> Failover:
        ecmp = Select(among)
        return Failover(port, ecmp, ecmp if self._basis is None else Lookup(ROUTE_TABLE))
