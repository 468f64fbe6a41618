"""The fabric as it is now: its switches, its links' health, and the routes that follow."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from isn_controller.control.forwarding import Forwarding, without
from isn_controller.control.links.cabling import Cabling
from isn_controller.control.links.health import Health
from isn_controller.control.links.polling import Polling
from isn_controller.control.rules import Ports
from isn_controller.control.switch import ProgrammedSwitch
from isn_controller.errors import InputError
from isn_controller.fabric.fabric import Fabric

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
        #: By index.
        self.switches = {
            index: ProgrammedSwitch(index, name, dpid, port_names[name], self.forwarding)
            for index, (name, dpid, *_) in enumerate(fabric.topology.switches)
            if dpid is not None
        }
        self.cabling = Cabling(fabric, self.switches)
        self.polling = Polling(fabric, self.switches, self.health, self.cabling, audit_seconds)
        self._cabled, self._started_at = fabric, math.inf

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
