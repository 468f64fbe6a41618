"""What each router has said, in the topology's words. `polling` does the I/O.

A router that does not answer is unknown. Its links are down only if the other end says so.
"""

import logging
from dataclasses import dataclass, field

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.errors import some
from isn_controller.routing.network import Network
from isn_controller.southbound.directory import Directory
from isn_controller.southbound.driver import RouterStatus
from isn_controller.southbound.neighbours import MAX_NEIGHBOURS, Neighbour, SeenPort, SeenSwitch
from isn_controller.southbound.snmp import mib
from isn_controller.southbound.snmp.tables import Interface, Tables, find_ports
from isn_controller.southbound.verdicts import Verdicts
from isn_controller.topology.units import format_rate

log = logging.getLogger(__name__)

#: Unless the operator says, all routers are read this often, or within this many ports a second.
LEAST_INTERVAL_SECONDS = 4.0
_PORTS_PER_SECOND = 6600
#: What a router said holds for three intervals, and this long for its cache and its retries.
_GRACE_SECONDS = 15.0
#: Its cache of counters adds about this much to the time between two readings.
_CACHE_SECONDS = 2.0
_NOT_ASKED = "has not been asked yet"


def _no_links() -> IntArray:
    return np.zeros(0, np.int32)


@dataclass(eq=False)
class Router:
    switch: int
    name: str
    address: str
    #: The links that leave it.
    cabled: list[int]
    #: Those whose ports it has, with their ifIndex; and which of them lead to no other that counts.
    links: IntArray = field(default_factory=_no_links)
    indices: list[int] = field(default_factory=list)
    counts_both: list[int] = field(default_factory=list)
    #: Why it is not answering.
    failure: str = _NOT_ASKED
    missing_ports: list[str] = field(default_factory=list)
    #: One of its own names for a port.
    some_port: str = ""
    slow_ports: list[str] = field(default_factory=list)
    has_counters: bool = True
    has_lldp: bool = True
    #: By ifIndex.
    seen: dict[int, SeenPort] = field(default_factory=dict)
    states: list[object] = field(default_factory=list)

    @property
    def counted_links(self) -> IntArray:
        """Those that it sends by, and then some that it receives by."""
        return np.append(self.links, self.links[self.counts_both] ^ 1)


class RouterCabling(Verdicts):
    def __init__(self, network: Network, routers: dict[int, Router]) -> None:
        super().__init__(network.cabled)
        self._routers = routers

    def seen(self) -> list[SeenSwitch]:
        return [
            SeenSwitch(router.name, None, not router.failure, list(router.seen.values()))
            for router in self._routers.values()
        ]


class SnmpDriver:
    def __init__(self, interval_seconds: float | None, network: Network) -> None:
        fabric = network.cabled
        self._network = network
        self._fabric = fabric
        self._head = fabric.graph.head.tolist()
        #: By switch.
        self.routers = {
            index: Router(index, switch.name, switch.management, [])
            for index, switch in enumerate(fabric.topology.switches)
            if switch.management and switch.dpid is None
        }
        for link, switch in enumerate(fabric.graph.tail.tolist()):
            if switch in self.routers:
                self.routers[switch].cabled.append(link)
        ports = sum(len(router.cabled) for router in self.routers.values())
        scaled_seconds = max(LEAST_INTERVAL_SECONDS, ports / _PORTS_PER_SECOND)
        self.interval_seconds = interval_seconds or scaled_seconds
        self.sample_seconds = self.interval_seconds + _CACHE_SECONDS
        self.rates_bps = np.repeat([link.rate_bps for link in fabric.topology.links], 2)
        self.cabling = RouterCabling(network, self.routers)
        self._fresh_seconds = 3 * self.interval_seconds + _GRACE_SECONDS
        self._directory = Directory(fabric)

    def status(self) -> list[RouterStatus]:
        return [
            RouterStatus(
                router.switch,
                router.name,
                router.failure,
                router.missing_ports,
                router.some_port,
                router.slow_ports,
                router.has_counters,
                router.has_lldp,
            )
            for router in self.routers.values()
        ]

    def take_tables(self, router: Router, tables: Tables, now: float) -> bool:
        """Tell whether its ports now have other numbers."""
        by_name = find_ports(tables.interfaces)
        found = {link: by_name.get(self._port(link).casefold()) for link in router.cabled}
        index_of = {link: index for link, index in found.items() if index is not None}
        missing = [link for link in router.cabled if link not in index_of]
        missing_ports = list(map(self._port, missing))
        if missing_ports and missing_ports != router.missing_ports:
            log.warning(
                "%s lacks ports that the topology names: %s", router.name, some(missing_ports)
            )
        router.missing_ports = missing_ports
        names = [port.name for port in tables.interfaces.values() if port.is_ethernet]
        router.some_port = names[len(names) // 2] if names else ""
        self._network.is_unreported[missing] = True
        self._forget_states(missing, now)
        router.has_lldp = bool(tables.port_ids or tables.adverts)
        is_renumbered = index_of != dict(zip(router.links.tolist(), router.indices, strict=True))
        if is_renumbered:
            self._forget_counters(router)
            router.links = np.array(list(index_of), np.int32)
            router.indices = list(index_of.values())
            router.states = []
            beyond = (self._head[link] for link in index_of)
            router.counts_both = [at for at, far in enumerate(beyond) if not self._counts(far)]
        router.slow_ports = [
            f"{self._port(link)} at {format_rate(port.speed_bps)}"
            for link, index in index_of.items()
            if (port := tables.interfaces[index]).is_up
            and 0 < port.speed_bps < 0.99 * self.rates_bps[link]
        ]
        self._take_neighbours(router, tables, {index: link for link, index in index_of.items()})
        return is_renumbered

    def take_states(self, router: Router, states: list[object], now: float) -> bool:
        """Take each port's ifOperStatus, and tell whether any has changed."""
        if router.failure not in ("", _NOT_ASKED):
            log.info("%s answers again", router.name)
        router.failure = ""
        network = self._network
        network.heard_from(router.switch, now + self._fresh_seconds)
        if states == router.states:
            return False
        router.states = states
        for link, index, state in zip(router.links.tolist(), router.indices, states, strict=True):
            network.is_unreported[link] = is_unknown = (
                state == mib.UNKNOWN or type(state) is not int
            )
            network.health.port(link, is_unknown or state == mib.UP, now)
            if state != mib.UP:
                network.unmanaged.uncount((link, link ^ 1))
            if state != mib.UP and (port := router.seen.get(index)):
                router.seen[index] = port._replace(up=False, neighbours=[])
                self.cabling.hear_from((router.switch, index), "", link, None)
        return True

    def take_loads(self, router: Router, rates_bps: FloatArray, now: float) -> None:
        self._network.unmanaged.measure(router.counted_links, rates_bps, now + self._fresh_seconds)

    def take_errors(self, router: Router, counts: FloatArray, seconds: float, now: float) -> None:
        """`counts` has rows of errors out and in, and of discards out and in, over so long."""
        self._network.errors.count(
            router.links, counts, seconds, now + 3 * self._fresh_seconds, now
        )

    def lose(self, router: Router, cause: str, now: float) -> None:
        if cause != router.failure:
            log.warning("%s %s; its links are unknown", router.name, cause)
        router.failure = cause
        router.states = []
        self._network.heard_from(router.switch, -np.inf)
        self._forget_states(router.cabled, now)
        self._forget_counters(router)
        self._take_neighbours(router, Tables({}, {}, {}, {}), {})

    def _forget_states(self, links: list[int], now: float) -> None:
        for link in self._network.health.down_links.intersection(links):
            self._network.health.port(link, True, now)

    def _forget_counters(self, router: Router) -> None:
        self._network.unmanaged.uncount(router.counted_links.tolist())
        self._network.errors.forget(router.links)

    def _counts(self, switch: int) -> bool:
        """Tell whether a switch gives the bytes that it sends."""
        is_programmed = switch >= 0 and self._fabric.topology.switches[switch].dpid is not None
        return is_programmed or switch in self.routers

    def _port(self, link: int) -> str:
        return self._fabric.ports[link].name

    def _take_neighbours(self, router: Router, tables: Tables, link_of: dict[int, int]) -> None:
        for index in router.seen.keys() - tables.interfaces.keys():
            del router.seen[index]
            self.cabling.hear_from((router.switch, index), "", None, None)
        for index, port in tables.interfaces.items():
            link = link_of.get(index)
            heard = self._neighbours(tables, index, port, link)
            if link is None and not heard and index not in router.seen:
                continue
            name = port.name if link is None else self._port(link)
            rate_bps = 0 if link is None else float(self.rates_bps[link])
            router.seen[index] = SeenPort(name, port.is_up, port.speed_bps, rate_bps, heard)
            best = heard[0] if heard else None
            self.cabling.hear_from((router.switch, index), f"{router.name}:{name}", link, best)

    def _neighbours(
        self, tables: Tables, index: int, port: Interface, link: int | None
    ) -> list[Neighbour]:
        """Return the best known first. A port outside the topology may be for management."""
        if not port.is_up:
            return []
        heard = list(map(self._directory.identify, tables.adverts.get(index, ())))
        if link is None:
            heard = [neighbour for neighbour in heard if neighbour.node_known]
        fabric = self._fabric
        nics = [fabric.nic_at[ip] for ip in tables.arp.get(index, ()) if ip in fabric.nic_at]
        if link is not None and len(nics) == 1 and not heard:  # a host with no LLDP
            node, name = fabric.nics[nics[0]]
            address = fabric.addresses[nics[0]]
            heard = [Neighbour(node, node, name, False, None, address, True, True, True)]
        heard.sort(key=lambda each: (not each.port_known, not each.node_known))
        return heard[:MAX_NEIGHBOURS]
