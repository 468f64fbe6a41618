"""One programmed switch: what it should hold, in its own port numbers and dialect."""

from typing import NamedTuple

from isn_controller.control.dialect import Dialect, Route
from isn_controller.control.forwarding import Forwarding
from isn_controller.control.rules import (
    BEACON,
    CONTROLLER,
    IN_PORT,
    IPV4,
    LLDP_MATCH,
    PROBE_PRIORITY,
    Action,
    Match,
    Output,
    Ports,
    SwitchView,
    probe_mark,
)
from isn_controller.control.sync import TableSync
from isn_controller.fabric.routing import Links


class Choice(NamedTuple):
    """A pin: the link to take, among those that ECMP could."""

    link: int
    among: Links
    #: On a detour: the link back to the switch below, from which alone it may be taken.
    only_from: int = -1


class ProgrammedSwitch:
    """Pins outlive connections. `sync` is None while the switch is not connected."""

    def __init__(
        self, index: int, name: str, dpid: int, port_names: dict[int, str], forwarding: Forwarding
    ) -> None:
        self.index, self.name, self.dpid = index, name, dpid
        self.pins: dict[Match, Choice] = {}
        self.sync: TableSync | None = None
        self.links = list(port_names)
        #: As it last described them.
        self.ports = Ports({}, set())
        self._port_names = port_names
        self._forwarding = forwarding
        self._dialect = Dialect(dpid, False, 0)
        self._number: dict[int, int] = {}
        self._numbered: dict[Links, tuple[int, ...]] = {}
        self._base: dict[Match, Action] = {}
        self._link: dict[int, int] = {}
        #: The pins whose rules also match the port that a packet came in by.
        self._narrowed: dict[Match, Match] = {}
        tier, head = int(forwarding.graph.tier[index]), forwarding.graph.head
        self.neighbours = set(head[self.links].tolist())
        self._downlinks = [
            link
            for link in self.links
            if head[link] < 0 or forwarding.graph.tier[head[link]] < tier
        ]
        self._catcher = Match(0, PROBE_PRIORITY, IPV4, eth_dst=probe_mark(tier))
        self._beacon_rules: dict[Match, Action] = {
            Match(0, PROBE_PRIORITY, BEACON, eth_dst=probe_mark(tier)): Output(CONTROLLER),
            Match(0, PROBE_PRIORITY, BEACON, eth_dst=probe_mark(tier + 1)): Output(IN_PORT),
        }

    def connect(self, view: SwitchView, dialect: Dialect) -> None:
        self.sync = TableSync(view.tables)
        self._dialect, self._base = dialect, {}
        self.set_ports(view.ports, anew=True)

    def set_ports(self, ports: Ports, anew: bool = False) -> bool:
        """Resolve the topology's port names against the switch's, and tell if that changed."""
        self.ports = ports
        by_name = {name.partition("-")[2]: number for number, name in ports.names.items()}
        by_name |= {name: number for number, name in ports.names.items()}
        found = {
            link: int(name) if name.isdecimal() else by_name.get(name, -1)
            for link, name in self._port_names.items()
        }
        found = {link: number for link, number in found.items() if number in ports.names}
        if found == self._number and not anew:
            return False
        self._number, self._link = found, {number: link for link, number in found.items()}
        self._numbered.clear()
        self.reroute()
        for match, choice in self.pins.items():
            self._want(match, choice)
        return True

    def reroute(self) -> None:
        """Desire the base rules as they should be now."""
        if self.sync is None:
            return
        routes = [
            Route(address, bits, self._numbers(links))
            for address, bits, links in self._forwarding.routes(self.index)
        ]
        routes += [
            Route(address, bits, self._numbers(links), port)
            for address, bits, links in self._forwarding.detours(self.index)
            for port in self._numbers(tuple(self._downlinks))
        ]
        base = self._dialect.base_rules([route for route in routes if route.ports])
        base |= self._beacon_rules | dict.fromkeys((self._catcher, LLDP_MATCH), Output(CONTROLLER))
        for match in (*self._base, *base):
            if base.get(match) != self._base.get(match):
                self.sync.want(match, base.get(match))
        self._base = base

    @property
    def missing_ports(self) -> list[str]:
        return [name for link, name in self._port_names.items() if link not in self._number]

    @property
    def forwarding(self) -> bool:
        return self.sync is not None and all(map(self.sync.holds, self._base))

    @property
    def returns_beacons(self) -> bool:
        return self.sync is not None and all(map(self.sync.holds, self._beacon_rules))

    @property
    def hears_lldp(self) -> bool:
        return self.sync is not None and self.sync.holds(LLDP_MATCH)

    def link_of(self, port: int) -> int | None:
        """Return the link that leaves by a port."""
        return self._link.get(port)

    def port_of(self, link: int) -> int | None:
        return self._number.get(link)

    def pin(self, match: Match, choice: Choice) -> None:
        if self.pins.get(match) != choice:
            self.pins[match] = choice
            self._want(match, choice)

    def unpin(self, match: Match) -> None:
        del self.pins[match]
        rule = self._narrowed.pop(match, match)
        if self.sync:
            self.sync.want(rule, None)

    def holds(self, match: Match) -> bool:
        return self.sync is not None and self.sync.holds(self._narrowed.get(match, match))

    def refusal(self, match: Match) -> str | None:
        """Return why a desired pin cannot be had, if it cannot."""
        if self.sync is None or not self.sync.refused:
            return None
        cause = self.sync.refused.get(self._narrowed.get(match, match))
        return cause and f"{self.name} refused the rule: {cause}"

    def _want(self, match: Match, choice: Choice) -> None:
        if not self.sync:
            return
        rule, port = match, self._number.get(choice.link)
        if choice.only_from >= 0 or self._narrowed:
            before = self._narrowed.pop(match, match)
            if choice.only_from >= 0:
                in_port = self._number.get(choice.only_from, 0)
                rule = self._narrowed[match] = match._replace(in_port=in_port)
                port = port if in_port else None
            if before != rule:
                self.sync.want(before, None)
        action = None if port is None else self._dialect.pin(port, self._numbers(choice.among))
        self.sync.want(rule, action)

    def _numbers(self, links: Links) -> tuple[int, ...]:
        if (numbers := self._numbered.get(links)) is None:
            numbers = tuple(sorted(self._number[link] for link in links if link in self._number))
            self._numbered[links] = numbers
        return numbers
