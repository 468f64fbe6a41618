"""Holding test traffic to paths that the tester chose.

Where ISN programs every switch of a path, each gets a rule with no backup, so the traffic crosses
those very links or none. Elsewhere it is steered.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from isn_controller.flows.enforcement import Enforcement
from isn_controller.flows.intents import Header, Protocol
from isn_controller.flows.table import Bundle, Leg
from isn_controller.routing.forwarding import way_back
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.openflow.rules import IN_PORT, IPV4, PIN_PRIORITY, Match, Output
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.southbound.openflow.sync import TableSync

#: Above every pin. It counts as one, so a controller that inherits such a rule removes it.
_PRIORITY = PIN_PRIORITY + 50
#: Linux does not hand these out by itself.
_PORTS = range(61_000, 65_536)


@dataclass(eq=False)
class Course:
    header: Header
    path: Links
    refusal: str = ""
    bundle: Bundle | None = None
    rules: list[tuple[ProgrammedSwitch, TableSync, Match]] = field(default_factory=list)

    @property
    def src_port(self) -> int:
        return self.bundle.ports[self.header] if self.bundle else self.header.src_port

    @property
    def is_held(self) -> bool:
        if self.why_lost:
            return False
        if bundle := self.bundle:
            return self.header in bundle.ports and not bundle.unconfirmed
        return all(sync.holds(match) for _, sync, match in self.rules)

    @property
    def why_lost(self) -> str:
        """Why it never will be held."""
        for switch, sync, match in self.rules:
            if switch.sync is not sync:
                return f"{switch.name} lost its connection"
            if cause := switch.refusal(match):
                return cause
        return self.refusal or (self.bundle.why_not_steered if self.bundle else "")


class Courses:
    def __init__(self, network: Network, enforcement: Enforcement) -> None:
        self._network, self._enforcement = network, enforcement
        self._head = network.fabric.graph.head
        self._held: list[Course] = []
        self._used: Counter[int] = Counter()

    def hold(
        self, ends: tuple[int, int], path: Links, protocol: Protocol, port: int, now: float
    ) -> Course:
        self._used[ends[0]] += 1
        header = Header(*ends, protocol, _PORTS[self._used[ends[0]] % len(_PORTS)], port)
        self._held.append(course := Course(header, path))
        if all(self._head[link] in self._network.switches for link in path[:-1]):
            self._write(course, header, path)
            if protocol is Protocol.TCP:
                self._write(course, header.reversed(), way_back(path))
        elif header in self._enforcement:
            course.refusal = "a job has its ports"
        elif not self._network.forwarding.is_path(path, *ends):
            course.refusal = "the routes do not go that way"
        else:
            course.bundle = Bundle(header, 0)
            self._enforcement.place([(course.bundle, path, (Leg(header, path, 1.0),), True)], now)
        return course

    def release(self) -> None:
        for course in self._held:
            for _, sync, match in course.rules:
                sync.want(match, None)
            if course.bundle:
                self._enforcement.release(course.bundle)
        self._held = []

    def _write(self, course: Course, header: Header, path: Links) -> None:
        address = self._network.forwarding.address
        ends = address[header.dst], 32, address[header.src], 32
        match = Match(0, _PRIORITY, IPV4, *ends, int(header.protocol), *header[3:])
        for ingress, link in pairwise(path):
            switch = self._network.switches[int(self._head[ingress])]
            in_port, port = switch.port_of(ingress ^ 1), switch.port_of(link)
            if not switch.sync:
                course.refusal = f"{switch.name} is not connected"
            elif objection := switch.objection(match):
                course.refusal = objection
            elif in_port is None or port is None:
                course.refusal = f"{switch.name} lacks a port that the topology names"
            else:
                rule = match._replace(in_port=in_port)
                switch.sync.want(rule, Output(IN_PORT if port == in_port else port))
                course.rules.append((switch, switch.sync, rule))
