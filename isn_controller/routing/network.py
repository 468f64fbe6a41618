"""The fabric as it is now: its links' health and load, and the routes that follow."""

from collections.abc import Iterable
from copy import copy

import numpy as np

from isn_controller.errors import InputError
from isn_controller.routing.forwarding import Forwarding, without
from isn_controller.routing.health import Cause, Health
from isn_controller.routing.port_errors import PortErrors
from isn_controller.routing.unmanaged import Unmanaged
from isn_controller.topology.fabric import Fabric


class Network:
    def __init__(self, fabric: Fabric) -> None:
        #: As the topology has it; and with a graph of only the links that are in service.
        self.cabled = fabric
        self.fabric = copy(fabric)
        self.forwarding = Forwarding(fabric)
        self.health = Health(fabric)
        self.unmanaged = Unmanaged(fabric.graph)
        self.errors = PortErrors(len(fabric.ports))
        #: By link: its switch answers, but says nothing of its port.
        self.is_unreported = np.zeros(len(fabric.ports), np.bool_)
        #: By switch: until when its word on its ports holds. The last entry stands for the NICs.
        self._heard_until = np.full(len(fabric.topology.switches) + 1, -np.inf)

    def heard_from(self, switch: int, until: float) -> None:
        self._heard_until[switch] = until

    def is_answering(self, switch: int, now: float) -> bool:
        return bool(now < self._heard_until[switch])

    def link_states(self, now: float) -> list[str]:
        """By cable: "up", "unknown" if no switch reports on it, or why it is out of service."""
        graph = self.cabled.graph
        heard = (now < self._heard_until[graph.tail]) & ~self.is_unreported
        watched = heard[::2] | heard[1::2]
        states = ["up" if each else "unknown" for each in watched.tolist()]
        for cable, cause in self.health.out.items():
            states[cable] = cause.value
        for cable in np.flatnonzero(graph.capacity_bps[::2] == 0).tolist():
            states[cable] = Cause.DOWN.value
        return states

    def cables_of(self, targets: Iterable[str]) -> set[int]:
        """Return the cables that draining these switches and ports takes out."""
        return {link // 2 for target in targets for link in self.cabled.fabric_links_at(target)[1]}

    def check_drain(self, target: str) -> None:
        if pair := self.forwarding.cut_off(self.health.out, self.cables_of([target])):
            a, b = (self.fabric.topology.switches[switch].name for switch in pair)
            raise InputError(f"draining {target} would leave no path between {a} and {b}")

    def update(self, now: float) -> dict[int, set[int]] | None:
        """If links have changed, reroute. Return, by switch, the targets that go another way."""
        if not self.health.update(now):
            return None
        self.fabric.graph = without(self.cabled.graph, self.health.out)
        return self.forwarding.follow(self.health.dead, self.health.out)
