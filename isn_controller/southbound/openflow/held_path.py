"""An acceptance test's path: a rule with no backup in each switch."""

from collections.abc import Mapping
from itertools import pairwise

from isn_controller.routing.forwarding import Forwarding, way_back
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.openflow.rules import IN_PORT, IPV4, PIN_PRIORITY, Match, Output
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.southbound.openflow.sync import TableSync
from isn_controller.topology.headers import Header, Protocol

#: Above every pin.
_PRIORITY = PIN_PRIORITY + 50


class RuleChain:
    def __init__(
        self,
        forwarding: Forwarding,
        switches: Mapping[int, ProgrammedSwitch],
        header: Header,
        path: Links,
    ) -> None:
        self._forwarding = forwarding
        self._switches = switches
        self._rules: list[tuple[ProgrammedSwitch, TableSync, Match]] = []
        self._refusal = ""
        self._write(header, path)
        if header.protocol is Protocol.TCP:
            self._write(header.reversed(), way_back(path))

    @property
    def is_held(self) -> bool:
        return not self.why_lost and all(sync.rules.holds([rule]) for _, sync, rule in self._rules)

    @property
    def why_lost(self) -> str:
        for switch, sync, rule in self._rules:
            if switch.sync is not sync:
                return f"{switch.name} lost its connection"
            if cause := sync.rules.refused.get(rule):
                return f"{switch.name} refused the rule: {cause}"
        return self._refusal

    def release(self) -> None:
        for _, sync, rule in self._rules:
            sync.want(rule, None)

    def _write(self, header: Header, path: Links) -> None:
        address = self._forwarding.address
        ends = address[header.dst], 32, address[header.src], 32
        match = Match(0, _PRIORITY, IPV4, *ends, int(header.protocol), *header[3:])
        for ingress, link in pairwise(path):
            switch = self._switches[int(self._forwarding.graph.head[ingress])]
            in_port, port = switch.port_of(ingress ^ 1), switch.port_of(link)
            if not switch.sync:
                self._refusal = f"{switch.name} is not connected"
            elif objection := switch.objection(match):
                self._refusal = objection
            elif in_port is None or port is None:
                self._refusal = f"{switch.name} lacks a port that the topology names"
            else:
                rule = match._replace(in_port=in_port)
                switch.sync.want(rule, Output(IN_PORT if port == in_port else port))
                self._rules.append((switch, switch.sync, rule))
