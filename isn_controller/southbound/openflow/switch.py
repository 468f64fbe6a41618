"""One programmed switch: what it should hold, in its own port numbers and profile."""

from collections.abc import Collection
from typing import NamedTuple

from isn_controller.routing.forwarding import Forwarding
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.openflow.addresses import NicAddresses, Prefix
from isn_controller.southbound.openflow.foreign import ForeignRules
from isn_controller.southbound.openflow.pipeline import Entry, PipelineProfile, Route
from isn_controller.southbound.openflow.rules import (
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
    Tables,
    probe_mark,
)
from isn_controller.southbound.openflow.sync import TableSync


class Peers(NamedTuple):
    """A switch's links to those that ISN leaves alone."""

    #: No route leads over these.
    barred: frozenset[int] = frozenset()
    #: These lead to leaves that ISN's routes still serve.
    stubs: frozenset[int] = frozenset()


class ProgrammedSwitch:
    """`sync` is None while the switch is not connected."""

    def __init__(
        self,
        index: int,
        name: str,
        dpid: int,
        port_names: dict[int, str],
        forwarding: Forwarding,
        nics: NicAddresses,
    ) -> None:
        self.index, self.name, self.dpid = index, name, dpid
        #: An operator's word: hold no rule of ISN's; or hold routes whatever others' rules do.
        self.released = False
        self.taken_over = False
        #: Why it is to hold nothing of ISN's, and why it would not take its routes.
        self.left_alone = ""
        self.routes_refused = ""
        self.was_read = False
        self.foreign = ForeignRules((), nics)
        self._nics = nics
        self._peers = Peers()
        self.sync: TableSync | None = None
        self.links = list(port_names)
        #: As it last described them.
        self.ports = Ports({}, set())
        self._port_names = port_names
        self._forwarding = forwarding
        self._profile = PipelineProfile(dpid, False, 0)
        self._number: dict[int, int] = {}
        self._numbered: dict[Links, tuple[int, ...]] = {}
        self._base: dict[Match, Action] = {}
        self._link: dict[int, int] = {}
        #: Whether its pins must be given again.
        self.pins_lost = False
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

    def connect(self, view: SwitchView, profile: PipelineProfile) -> None:
        self.sync = TableSync(view.tables)
        self.was_read = True
        self.routes_refused = ""
        self.foreign = ForeignRules(view.tables.foreign_rules, self._nics)
        self._profile = profile
        self._base = {}
        self.set_ports(view.ports, anew=True)

    def take_foreign_rules(self, tables: Tables) -> bool:
        """Tell whether they have changed."""
        if set(tables.foreign_rules) == set(self.foreign.all):
            return False
        self.foreign = ForeignRules(tables.foreign_rules, self._nics)
        self.reconsider()
        return True

    def set_peers(self, peers: Peers) -> None:
        if peers != self._peers:
            self._peers = peers
            self.reconsider()

    def reconsider(self) -> None:
        """Decide whether to leave the switch alone, and desire all its rules anew."""
        if self.sync is None:
            return
        self.left_alone = self._why_left_alone(self.sync.has_routes)
        self.sync.forget_pins()
        self.pins_lost = True
        if self.left_alone:
            self.routes_refused = ""
            self.sync.disown_inherited()
        self._numbered.clear()
        self.reroute()

    def check_routes(self) -> None:
        """After an answer. A refusal stands until the switch holds all its routes."""
        refused = self.sync.rules.refused if self.sync else {}
        cause = next((why for match, why in refused.items() if match in self._base), None)
        if cause:
            self.routes_refused = f"{self.name} refused its routes: {cause}"
        elif self.routes_refused and self.forwarding:
            self.routes_refused = ""

    @property
    def others_forward(self) -> bool:
        """Whether traffic between NICs has a rule of others to fall to."""
        return bool(self.foreign.forwarding_rule(self._link, has_routes=False))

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
        self.reconsider()
        return True

    def reroute(self) -> None:
        """Desire the base rules as they should be now."""
        if self.sync is None:
            return
        base = {} if self.left_alone else self._base_rules()
        for match in (*self._base, *base):
            if base.get(match) != self._base.get(match):
                self.sync.want(match, base.get(match))
        self._base = base

    @property
    def missing_ports(self) -> list[str]:
        return [name for link, name in self._port_names.items() if link not in self._number]

    @property
    def forwarding(self) -> bool:
        return self._holds(self._base)

    @property
    def returns_beacons(self) -> bool:
        return self._holds(self._beacon_rules)

    @property
    def hears_lldp(self) -> bool:
        return self._holds([LLDP_MATCH])

    def link_of(self, port: int) -> int | None:
        """Return the link that leaves by a port."""
        return self._link.get(port)

    def port_of(self, link: int) -> int | None:
        return self._number.get(link)

    def group_for(self, link: int, among: Links) -> int | None:
        """Return the id of the group for pins to a link, unless its port is missing."""
        port = self._number.get(link)
        if self.sync is None or port is None:
            return None
        return self.sync.groups.id_of(self._profile.pin(port, self._numbers(among)))

    def objection(self, pin: Match) -> str:
        """Return why a pin must not even be sent, if it must not."""
        if self.left_alone:
            return self.left_alone
        if rule := self.foreign.hidden_by(pin):
            return f"a pin would overrule {self.name}'s own rule of priority {rule.priority}"
        return ""

    def _why_left_alone(self, has_routes: bool) -> str:
        if self.released:
            return f"{self.name} is released"
        rule = None if self.taken_over else self.foreign.forwarding_rule(self._link, has_routes)
        if rule is None:
            return ""
        place = f"table {rule.table}, priority {rule.priority}"
        return f"{self.name} forwards by rules that are not ISN's ({place})"

    def _base_rules(self) -> dict[Match, Action]:
        routes = [
            Route(address, bits, self._numbers(links))
            for address, bits, links in self._forwarding.routes(self.index)
        ]
        routes += [
            Route(address, bits, self._numbers(links), port)
            for address, bits, links in self._forwarding.detours(self.index)
            for port in self._numbers(tuple(self._downlinks))
        ]
        base = self._profile.base_rules(self._entries(), [route for route in routes if route.ports])
        caught = dict.fromkeys((self._catcher, LLDP_MATCH), Output(CONTROLLER))
        return base | self._beacon_rules | caught

    def _entries(self) -> list[Entry]:
        """Sources are checked where packets come into ISN's part of the fabric.

        One prefix serves for all destinations, since a packet to an unknown address is dropped on
        its way. Where a rule of others may want that packet, each NIC is listed.
        """
        head, nics, stubs = self._forwarding.graph.head, self._nics, self._peers.stubs
        leaves = [self.index, *(int(head[link]) for link in stubs)]
        sources: list[tuple[Prefix, int]] = [(src, 0) for at in leaves for src in nics.below(at)]
        trunks = tuple(link for link in self.links if head[link] >= 0 and link not in stubs)
        sources += [(nics.hull, port) for port in self._numbers(trunks)]
        destinations = nics.exact if stubs or self.foreign.lie_beneath else [nics.hull]
        return [Entry(src, dst, port) for src, port in sources for dst in destinations]

    def _holds(self, matches: Collection[Match]) -> bool:
        if self.sync is None or self.left_alone:
            return False
        rules = self.sync.rules
        return not (rules.dirty or rules.sent or rules.refused) or rules.holds(matches)

    def _numbers(self, links: Links) -> tuple[int, ...]:
        if (numbers := self._numbered.get(links)) is None:
            usable = self._number.keys() - self._peers.barred
            numbers = tuple(sorted(self._number[link] for link in links if link in usable))
            self._numbered[links] = numbers
        return numbers
