"""The fabric as it is now: its switches, its links' health, and the routes that follow."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from copy import copy

import numpy as np

from isn_controller.allocator.graph import BoolArray
from isn_controller.errors import InputError, some
from isn_controller.routing.forwarding import Forwarding, without
from isn_controller.routing.health import Cause, Health
from isn_controller.southbound.openflow.addresses import NicAddresses
from isn_controller.southbound.openflow.cabling import Cabling
from isn_controller.southbound.openflow.polling import Polling
from isn_controller.southbound.openflow.rules import Ports
from isn_controller.southbound.openflow.switch import Peers, ProgrammedSwitch
from isn_controller.topology.fabric import Fabric

#: Open vSwitch waits up to 8 s between attempts to connect.
CONNECT_SECONDS = 10.0

log = logging.getLogger(__name__)


class Network:
    def __init__(self, fabric: Fabric, audit_seconds: float) -> None:
        #: Its graph has only the links that are in service.
        self.fabric = copy(fabric)
        self.forwarding, self.health = Forwarding(fabric), Health(fabric)
        port_names: dict[str, dict[int, str]] = defaultdict(dict)
        for link, port in enumerate(fabric.ports):
            port_names[port.node][link] = port.name
        nics = NicAddresses(fabric)
        #: By index.
        self.switches = {
            index: ProgrammedSwitch(index, name, dpid, port_names[name], self.forwarding, nics)
            for index, (name, dpid, *_) in enumerate(fabric.topology.switches)
            if dpid is not None
        }
        self.cabling = Cabling(fabric, self.switches)
        self.polling = Polling(fabric, self.switches, self.health, self.cabling, audit_seconds)
        self._cabled, self._started_at = fabric, math.inf
        #: By switch: why no flow that it serves can be held to a path.
        self.unusable: dict[int, str] = {}
        #: The switches that have not confirmed their routes since they last connected, if ever.
        self.unready = set(self.switches)
        #: By switch that claims to be one of the topology's: until when it is news, and why it
        #: was turned away.
        self.turned_away: dict[str, tuple[float, str]] = {}

    def review_switches(self, now: float) -> bool:
        """Keep traffic from switches that are left alone or refuse routes. Tell if they changed.

        A switch that forwards by others' rules may flood. With ISN's routes round it, that makes
        a loop. So no route leads to one, unless it is a stub.
        """
        switches, head = self.switches, self._cabled.graph.head
        unusable = {
            index: why
            for index, switch in switches.items()
            if (why := switch.left_alone or switch.routes_refused)
        }
        if not (unusable or self.unusable or self.health.set_aside):
            return False
        alone = {index for index in unusable if switches[index].left_alone}
        stubs = {index for index in alone if self._is_stub(switches[index], alone)}
        aside = {}
        for index, switch in switches.items():
            barred, to_stubs = set(), set()
            for link in switch.links if index not in alone else ():
                far = int(head[link])
                if far in stubs:
                    to_stubs.add(link)
                elif far in alone or self._was_barred(link):
                    barred.add(link)
                    aside[link // 2] = Cause.FOREIGN
                elif switch.routes_refused and far >= 0 and self._cabled.graph.tier[index] > 1:
                    aside.setdefault(link // 2, Cause.REFUSED)
                if far in alone and self.health.verdict(link // 2):  # no beacon will clear it
                    self.health.judge(link // 2, None, now)
            switch.set_peers(Peers(frozenset(barred), frozenset(to_stubs)))
        self.health.put_aside(aside)
        changed = unusable != self.unusable
        self.unusable = unusable
        return changed

    def _is_stub(self, switch: ProgrammedSwitch, alone: set[int]) -> bool:
        """Tell whether a leaf's floods all end at once.

        It gets only packets for its own hosts. A spine that gets one back has only the port that
        it came in by, and OpenFlow sends nothing there.
        """
        graph = self._cabled.graph
        spines = [far for far in graph.head[switch.links].tolist() if far >= 0]
        return bool(
            graph.tier[switch.index] == 1
            and graph.tiers <= 2
            and len(set(spines)) == len(spines)
            and alone.isdisjoint(spines)
        )

    def _was_barred(self, link: int) -> bool:
        """What an earlier controller found holds until both switches have been read."""
        if self.health.set_aside.get(link // 2) is not Cause.FOREIGN:
            return False
        ends = self._cabled.graph.head[[link, link ^ 1]].tolist()
        return not all(self.switches[end].was_read for end in ends)

    def watched(self, now: float) -> BoolArray:
        """By cable: whether a switch at either end is telling how it is."""
        heard = np.isin(self._cabled.graph.head, self.polling.answering(now))
        return np.asarray(heard.reshape(-1, 2).any(axis=1))

    def link_states(self, now: float) -> list[str]:
        """By cable: "up", "unknown", or why it is out of service."""
        states = ["up" if watched else "unknown" for watched in self.watched(now).tolist()]
        for cable, cause in self.health.out.items():
            states[cable] = cause.value
        for cable in np.flatnonzero(self._cabled.graph.capacity_bps[::2] == 0).tolist():
            states[cable] = Cause.DOWN.value
        return states

    def why_not_drained(self, target: str, observing: bool) -> str:
        """Return what a drain cannot move, if there is any such traffic."""
        if observing:
            return f"the drain of {target} moves no traffic: the controller only observes"
        beyond = [
            switch.name
            for index, switch in enumerate(self._cabled.topology.switches)
            if not (index in self.switches and self.switches[index].sync) or index in self.unusable
        ]
        if not beyond:
            return ""
        return (
            f"the drain of {target} cannot move all traffic: ISN does not set the routes of "
            f"{some(beyond)}, so there it moves only the flows that it steers. Take the link out "
            "of those routes too, and check its counters, before you pull a cable"
        )

    def take_ports(self, switch: ProgrammedSwitch, ports: Ports, now: float) -> None:
        self.cabling.take_ports(switch, ports)
        for link in switch.links:
            port = switch.port_of(link)
            self.health.port(link, up := port is not None and port not in ports.down, now)
            far = self.switches.get(int(self._cabled.graph.head[link]))
            if up and far and not far.sync:  # what that end last said is out of date
                self.health.port(link ^ 1, True, now)

    def cables_of(self, targets: Iterable[str]) -> set[int]:
        """Return the cables that draining these switches and ports takes out."""
        return {link // 2 for target in targets for link in self._cabled.fabric_links_at(target)[1]}

    def check_drain(self, target: str) -> None:
        if pair := self.forwarding.cut_off(self.health.out, self.cables_of([target])):
            a, b = (self.fabric.topology.switches[switch].name for switch in pair)
            raise InputError(f"draining {target} would leave no path between {a} and {b}")

    def update(self, now: float) -> dict[int, set[int]] | None:
        """If links have changed, reroute. Return, by switch, the targets that go another way."""
        self._started_at = min(self._started_at, now)
        if not self.health.update(now):
            return None
        self.fabric.graph = without(self._cabled.graph, self.health.out)
        changed = self.forwarding.follow(self.health.dead, self.health.out)
        # Where detours are possible, the routes beside them may change though the best ones do not.
        for index in (
            self.switches if self.fabric.graph.tiers > 2 else self.switches.keys() & changed
        ):
            self.switches[index].reroute()
        return changed

    def all_awaited(self, now: float) -> bool:
        """Tell whether every switch has had the time to connect."""
        return now > self._started_at + CONNECT_SECONDS

    def may_probe(self, index: int, now: float) -> bool:
        """Tell whether a switch has its rules. After a start, its next hops are waited for."""
        if (switch := self.switches.get(index)) is None:
            return True
        others = () if self.all_awaited(now) else switch.neighbours & self.switches.keys()
        return switch.forwarding and all(self.switches[other].forwarding for other in others)
