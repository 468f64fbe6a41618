"""Holding an acceptance test's traffic to paths that the tester chose.

Where ISN programs every switch of a path, the traffic crosses those very links or none. Elsewhere
it is steered.
"""

from collections import Counter
from typing import NamedTuple

from isn_controller.flows.enforcement import Enforcement
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.driver import Driver, HeldPath
from isn_controller.steering.steering import Outcome, Terms
from isn_controller.topology.headers import Header, Protocol

#: Linux does not hand these out by itself.
_PORTS = range(61_000, 65_536)


class _Steered:
    def __init__(self, enforcement: Enforcement, header: Header) -> None:
        self._enforcement = enforcement
        self._header = header
        self.is_held = False
        self.why_lost = ""
        self.port = 0

    def start(self, path: Links, now: float) -> None:
        self._enforcement.guests[self._header] = self._take
        self._enforcement.steering.steer(self._header, path, Terms(), now)

    def release(self) -> None:
        if self._enforcement.guests.pop(self._header, None):
            self._enforcement.steering.release(self._header)

    def _take(self, outcome: Outcome) -> None:
        self.is_held, self.why_lost, self.port = outcome


class TestPath(NamedTuple):
    header: Header
    hold: HeldPath

    @property
    def src_port(self) -> int:
        return (isinstance(self.hold, _Steered) and self.hold.port) or self.header.src_port


class TestPaths:
    def __init__(self, network: Network, driver: Driver, enforcement: Enforcement) -> None:
        self._network = network
        self._driver = driver
        self._enforcement = enforcement
        self._held: list[HeldPath] = []
        self._used: Counter[int] = Counter()

    def hold(
        self, ends: tuple[int, int], path: Links, protocol: Protocol, port: int, now: float
    ) -> TestPath:
        self._used[ends[0]] += 1
        header = Header(*ends, protocol, _PORTS[self._used[ends[0]] % len(_PORTS)], port)
        if self._driver.programmed[self._network.fabric.graph.head[list(path[:-1])]].all():
            hold = self._driver.hold_path(header, path)
        else:
            hold = steered = _Steered(self._enforcement, header)
            if header in self._enforcement:
                steered.why_lost = "a job has its ports"
            elif not self._network.forwarding.is_path(path, header.dst):
                steered.why_lost = "the routes do not go that way"
            else:
                steered.start(path, now)
        self._held.append(hold)
        return TestPath(header, hold)

    def release(self) -> None:
        while self._held:
            self._held.pop().release()
