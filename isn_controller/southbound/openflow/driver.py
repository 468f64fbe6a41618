"""What each OpenFlow switch should hold, and what it has said. `server` does the I/O."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from isn_controller.allocator.graph import IndexArray
from isn_controller.defaults import DEFAULT_LEASE_SECONDS, DEFAULT_RECONCILE_SECONDS
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.driver import News, Pins, SwitchStatus
from isn_controller.southbound.openflow import frames
from isn_controller.southbound.openflow.addresses import NicAddresses
from isn_controller.southbound.openflow.cabling import Cabling
from isn_controller.southbound.openflow.held_path import RuleChain
from isn_controller.southbound.openflow.pinning import Pinning
from isn_controller.southbound.openflow.pipeline import PipelineProfile
from isn_controller.southbound.openflow.polling import Poll, Polling
from isn_controller.southbound.openflow.quarantine import quarantine
from isn_controller.southbound.openflow.rules import Batch, Ports, Refusals, SwitchView, Tables
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.topology.headers import Header

log = logging.getLogger(__name__)

#: No switch has this name.
ALL_SWITCHES = "*"
#: Open vSwitch waits up to 8 s between attempts to connect.
CONNECT_SECONDS = 10.0
_RETRY_SECONDS = 10.0


@dataclass(frozen=True)
class OpenFlowSettings:
    hash_seed: int = 0
    standard_groups: bool = False
    reconcile_seconds: float = DEFAULT_RECONCILE_SECONDS
    #: The switches to route through even if they forward by others' rules.
    take_over: frozenset[str] = frozenset()
    #: How long a pin that was found in a switch waits to be claimed.
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    observe: bool = False


class OpenFlowDriver:
    def __init__(self, settings: OpenFlowSettings, network: Network) -> None:
        fabric = network.cabled
        self._settings = settings
        self._network = network
        port_names: dict[str, dict[int, str]] = defaultdict(dict)
        for link, port in enumerate(fabric.ports):
            port_names[port.node][link] = port.name
        nics = NicAddresses(fabric)
        self._by_index = {
            index: ProgrammedSwitch(index, name, dpid, port_names[name], network.forwarding, nics)
            for index, (name, dpid, *_) in enumerate(fabric.topology.switches)
            if dpid is not None
        }
        #: By dpid.
        self.switches = {switch.dpid: switch for switch in self._by_index.values()}
        for switch in self.switches.values():
            switch.taken_over = not settings.take_over.isdisjoint((switch.name, ALL_SWITCHES))
        self.programmed = np.isin(np.arange(len(fabric.topology.switches)), list(self._by_index))
        self.unusable: dict[int, str] = {}
        self.unready = set(self._by_index)
        self.cabling = Cabling(fabric, self._by_index)
        self.polling = Polling(network, self._by_index, self.cabling, settings.reconcile_seconds)
        self.sample_seconds = self.polling.sample_seconds
        self._pinning = Pinning(network.forwarding, self._by_index)
        self._news = News()
        #: Probes to send: a dpid, a frame, and the port that it is to seem to come by.
        self._probes: list[tuple[int, bytes, int]] = []
        #: By dpid: when the unclaimed pins may go. The wait starts once all pins are given.
        self._inherited_until: dict[int, float] = {}
        #: By dpid: until when it is news that a switch with it was turned away, and why.
        self._turned_away: dict[int, tuple[float, str]] = {}
        self._needs_review = True
        self._started_at = math.inf
        self._retry_at = math.inf

    # What the controller asks.

    @property
    def has_news(self) -> bool:
        return any(vars(self._news).values())

    def status(self, now: float) -> list[SwitchStatus]:
        found = []
        for switch in self.switches.values():
            sync = switch.sync
            until, turned_away = self._turned_away.get(switch.dpid, (now, ""))
            status = SwitchStatus(
                switch=switch.index,
                name=switch.name,
                connected=sync is not None,
                forwarding=switch.forwarding,
                left_alone=switch.left_alone,
                routes_refused=switch.routes_refused,
                turned_away=turned_away if now < until else "",
                released=switch.released,
                others_forward=switch.others_forward,
                missing_ports=switch.missing_ports,
                rules=sync.rule_count if sync else 0,
                groups=len(sync.groups.held) if sync else 0,
                foreign_rules=len(switch.foreign.all),
            )
            found.append(status)
        return found

    def review(self, now: float) -> None:
        self._started_at = min(self._started_at, now)
        if not self._needs_review or self._settings.observe:
            return
        self._needs_review = False
        unusable = {
            index: why
            for index, switch in self._by_index.items()
            if (why := switch.left_alone or switch.routes_refused)
        }
        if unusable or self.unusable or self._network.health.set_aside:
            quarantine(self._network, self._by_index, now)
            for switch in self.switches.values():
                self._take_reset(switch)
        for _, why in sorted(unusable.items() - self.unusable.items()):
            log.warning("%s; no flow through it gets a planned path", why)
        self.unusable = unusable

    def reroute(self, changed: Collection[int]) -> None:
        # Where detours are possible, the routes beside them may change though the best do not.
        detours = self._network.cabled.graph.tiers > 2
        for index, switch in self._by_index.items():
            if detours or index in changed:
                switch.reroute()

    def set_released(self, names: Collection[str]) -> None:
        for switch in self.switches.values():
            if (switch.name in names) != switch.released:
                switch.released = switch.name in names
                switch.reconsider()
                self._reconsidered(switch)

    def pin(self, pins: Pins, tags: IndexArray) -> None:
        self._pinning.pin(pins, tags, self._news)

    def unpin(self, pins: Pins) -> None:
        self._pinning.unpin(pins)

    def all_pinned(self, now: float, at_once: bool) -> None:
        if not self._inherited_until or self._news.reset:
            return
        # A pin is claimed only once those downstream of it are, so late switches are waited for.
        present = self._all_awaited(now) or all(s.sync for s in self.switches.values())
        for dpid, until in list(self._inherited_until.items()):
            if until == math.inf:
                until = self._inherited_until[dpid] = now + self._settings.lease_seconds
            if at_once or (present and now >= until):
                del self._inherited_until[dpid]
                if sync := self.switches[dpid].sync:
                    sync.disown_inherited()

    def hold_path(self, header: Header, path: Links) -> RuleChain:
        return RuleChain(self._network.forwarding, self._by_index, header, path)

    def may_probe(self, switch: int, now: float) -> bool:
        """Tell whether a switch has its rules. After a start, its next hops are waited for."""
        if (own := self._by_index.get(switch)) is None:
            return True
        others = () if self._all_awaited(now) else own.neighbours & self._by_index.keys()
        return own.forwarding and all(self._by_index[other].forwarding for other in others)

    def probe(self, probe_id: int, ingress: int, header: Header) -> None:
        fabric = self._network.cabled
        switch = self._by_index[int(fabric.graph.head[ingress])]
        if switch.sync and (port := switch.port_of(ingress ^ 1)) is not None:
            frame = frames.of_probe(probe_id, switch.index, header, fabric)
            self._probes.append((switch.dpid, frame, port))

    def take_news(self) -> News:
        news, self._news = self._news, News()
        return news

    # What the server sends.

    def batches(self, now: float) -> dict[int, Batch]:
        if self._settings.observe:
            return {}
        if retry := now >= self._retry_at:
            self._retry_at = math.inf
        found = {}
        for dpid, switch in self.switches.items():
            if switch.sync:
                if retry:
                    switch.sync.rules.retry_refused()
                if batch := switch.sync.next_batch():
                    found[dpid] = batch
                self._pinning.collect(switch, self._news)
        return found

    def polls(self, now: float) -> dict[int, Poll]:
        return self.polling.due(now, self._all_awaited(now), not self._settings.observe)

    def take_probes(self) -> list[tuple[int, bytes, int]]:
        probes, self._probes = self._probes, []
        return probes

    # What the switches say.

    def connected(self, dpid: int, view: SwitchView, now: float) -> None:
        settings, switch = self._settings, self.switches[dpid]
        bundles = view.open_vswitch and not settings.standard_groups
        switch.connect(view, PipelineProfile(dpid, bundles, settings.hash_seed))
        self.polling.connected(switch.index, now)
        self._take_ports(switch, view.ports, now)
        self._ports_resolved(switch)

    def disconnected(self, dpid: int) -> None:
        switch = self.switches[dpid]
        switch.sync = None
        self.polling.disconnected(switch.index)
        self._pinning.forget(switch.index)

    def turned_away(self, dpid: int, why: str, until: float) -> None:
        if dpid in self.switches:
            self._turned_away[dpid] = until, why

    def ports_changed(self, dpid: int, ports: Ports, now: float) -> None:
        switch = self.switches[dpid]
        renumbered = switch.set_ports(ports)
        self._take_ports(switch, ports, now)
        if renumbered:
            self._ports_resolved(switch)

    def read(self, dpid: int, tables: Tables) -> None:
        """Take the answer to a poll for a switch's tables."""
        switch = self.switches[dpid]
        if switch.sync and (count := switch.sync.end_audit(tables)):
            log.warning("%s differed in %d rules or groups; mending them", switch.name, count)
            self._news.reset.add(switch.index)
        if switch.take_foreign_rules(tables):
            self._reconsidered(switch)
        self._pinning.counted(switch.index, tables.pin_bytes, self._news)

    def answered(self, dpid: int, refusals: Refusals, now: float) -> None:
        switch = self.switches[dpid]
        if switch.sync is None:
            return
        switch.sync.confirm(refusals)
        if causes := {cause for kind in refusals for cause in kind.values()}:
            count = len(refusals.rules) + len(refusals.pins)
            log.warning("%s refused %d rules: %s", switch.name, count, ", ".join(sorted(causes)))
            self._retry_at = min(self._retry_at, now + _RETRY_SECONDS)
        refused = switch.routes_refused
        switch.check_routes()
        self._needs_review |= switch.routes_refused != refused
        if switch.index in self.unready and switch.forwarding:
            self.unready.remove(switch.index)
        self._pinning.collect(switch, self._news)

    def probe_caught(self, dpid: int, port: int, probe_id: int) -> None:
        if (link := self.switches[dpid].link_of(port)) is not None:
            self._news.probes.append((probe_id, link ^ 1))

    def _all_awaited(self, now: float) -> bool:
        """Tell whether every switch has had the time to connect."""
        return now > self._started_at + CONNECT_SECONDS

    def _take_ports(self, switch: ProgrammedSwitch, ports: Ports, now: float) -> None:
        health, head = self._network.health, self._network.cabled.graph.head
        self.cabling.take_ports(switch, ports)
        for link in switch.links:
            port = switch.port_of(link)
            up = port is not None and port not in ports.down
            health.port(link, up, now)
            far = self._by_index.get(int(head[link]))
            if up and far and not far.sync:  # what that end last said is out of date
                health.port(link ^ 1, True, now)

    def _ports_resolved(self, switch: ProgrammedSwitch) -> None:
        if missing := switch.missing_ports:
            log.warning("%s lacks ports that the topology names: %s", switch.name, missing)
        self._reconsidered(switch)
        self._news.rehashed.add(switch.index)

    def _reconsidered(self, switch: ProgrammedSwitch) -> None:
        self._needs_review = True
        if switch.forwarding:
            self.unready.discard(switch.index)
        elif switch.sync:
            self.unready.add(switch.index)
        self._take_reset(switch)

    def _take_reset(self, switch: ProgrammedSwitch) -> None:
        if switch.pins_lost:
            switch.pins_lost = False
            self._pinning.forget(switch.index)
            self._news.reset.add(switch.index)
            self._inherited_until[switch.dpid] = math.inf
