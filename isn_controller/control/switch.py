"""One programmed switch: what it should hold, in its own port numbers and dialect."""

from typing import NamedTuple

from isn_controller.control.forwarding import Dialect, Forwarding, Links
from isn_controller.control.rules import (
    CONTROLLER,
    IPV4,
    PROBE_PRIORITY,
    Match,
    Output,
    SwitchView,
    probe_mark,
)
from isn_controller.control.sync import TableSync


class Choice(NamedTuple):
    """A pin: the link to take, among those that ECMP could."""

    link: int
    among: Links


class ProgrammedSwitch:
    """Pins outlive connections. `sync` is None while the switch is not connected."""

    def __init__(
        self, index: int, name: str, dpid: int, port_names: dict[int, str], forwarding: Forwarding
    ) -> None:
        self.index, self.name, self.dpid = index, name, dpid
        self.pins: dict[Match, Choice] = {}
        self.sync: TableSync | None = None
        self._port_names = port_names
        self._forwarding = forwarding
        self._dialect = Dialect(dpid, False, 0)
        self._number: dict[int, int] = {}
        self._numbered: dict[Links, tuple[int, ...]] = {}
        self._base: list[Match] = []
        self._link: dict[int, int] = {}
        tier = int(forwarding.graph.tier[index])
        self._catcher = Match(0, PROBE_PRIORITY, IPV4, eth_dst=probe_mark(tier))

    def connect(self, view: SwitchView, dialect: Dialect, keep_pins_until: float) -> None:
        self.sync = TableSync(view.rules, view.groups, keep_pins_until)
        self._dialect = dialect
        self._base = []
        self.set_ports(view.ports)

    def set_ports(self, ports: dict[int, str]) -> None:
        """Resolve the topology's port names against the switch's, and desire all rules anew."""
        if self.sync is None:
            return
        by_name = {name.partition("-")[2]: number for number, name in ports.items()}
        by_name |= {name: number for number, name in ports.items()}
        found = {
            link: int(name) if name.isdecimal() else by_name.get(name, -1)
            for link, name in self._port_names.items()
        }
        self._number = {link: number for link, number in found.items() if number in ports}
        self._link = {number: link for link, number in self._number.items()}
        self._numbered.clear()
        routes = [
            (address, bits, numbers)
            for address, bits, links in self._forwarding.routes(self.index)
            if (numbers := self._numbers(links))
        ]
        base = self._dialect.base_rules(routes)
        for match in (*self._base, *base):
            self.sync.want(match, base.get(match))
        self._base = list(base)
        self.sync.want(self._catcher, Output(CONTROLLER))
        for match, choice in self.pins.items():
            self._want(match, choice)

    @property
    def missing_ports(self) -> list[str]:
        return [name for link, name in self._port_names.items() if link not in self._number]

    @property
    def neighbours(self) -> set[int]:
        return set(self._forwarding.graph.head[list(self._port_names)].tolist())

    @property
    def forwarding(self) -> bool:
        return self.sync is not None and all(map(self.sync.holds, self._base))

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
        if self.sync:
            self.sync.want(match, None)

    def holds(self, match: Match) -> bool:
        return self.sync is not None and self.sync.holds(match)

    def refusal(self, match: Match) -> str | None:
        """Return why a desired pin cannot be had, if it cannot."""
        if self.sync is None:
            return None
        if (link := self.pins[match].link) not in self._number:
            return f"{self.name} has no port {self._port_names[link]}"
        cause = self.sync.refused.get(match)
        return cause and f"{self.name} refused the rule: {cause}"

    def _want(self, match: Match, choice: Choice) -> None:
        if self.sync:
            port = self._number.get(choice.link)
            action = None if port is None else self._dialect.pin(port, self._numbers(choice.among))
            self.sync.want(match, action)

    def _numbers(self, links: Links) -> tuple[int, ...]:
        if (numbers := self._numbered.get(links)) is None:
            numbers = tuple(sorted(self._number[link] for link in links if link in self._number))
            self._numbered[links] = numbers
        return numbers
