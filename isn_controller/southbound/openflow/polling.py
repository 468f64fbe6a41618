"""What to ask each switch, and when: beacons, LLDP, counters, and its tables.

A switch has one poll under way at a time, so a slow switch or a stalled controller sends fewer
beacons, and blames no link.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from isn_common.lldp import Advert
from isn_controller.routing.network import Network
from isn_controller.southbound.openflow.adverts import MOST_PER_SECOND
from isn_controller.southbound.openflow.beacons import Beacons
from isn_controller.southbound.openflow.cabling import Cabling
from isn_controller.southbound.openflow.rules import Ports
from isn_controller.southbound.openflow.switch import ProgrammedSwitch

ROUND_SECONDS = 0.2
_EARLY_AUDIT_SECONDS = 3.0
#: A large fabric is asked less often, to stay within these.
_BEACONS_PER_SECOND, _POLLS_PER_SECOND, _COUNTERS_PER_SECOND = 400, 100, 10_000


class Beacon(NamedTuple):
    port: int
    #: The sender's.
    tier: int
    number: int


class Poll(NamedTuple):
    beacons: list[Beacon]
    adverts: list[Advert]
    counters: bool
    tables: bool


class Polling:
    def __init__(
        self,
        network: Network,
        switches: dict[int, ProgrammedSwitch],
        cabling: Cabling,
        audit_seconds: float,
    ) -> None:
        """`switches` are by index."""
        fabric, health = network.cabled, network.health
        self._network = network
        self._unmanaged = network.unmanaged
        self._beacons = Beacons(health)
        self._switches, self._health, self._audit_seconds = switches, health, audit_seconds
        self._cabling = cabling
        self._head, self._tier = fabric.graph.head.tolist(), fabric.graph.tier.tolist()
        #: By switch: its links that take beacons.
        self._links: dict[int, list[int]] = defaultdict(list)
        for up in fabric.graph.uplinks[
            fabric.graph.capacity_bps[fabric.graph.uplinks] > 0
        ].tolist():
            if self._head[up] in switches and self._head[up ^ 1] in switches:
                self._links[self._head[up ^ 1]].append(up)
                self._links[self._head[up]].append(up ^ 1)
        cables = sum(map(len, self._links.values())) / 2
        self._seconds = max(cables / _BEACONS_PER_SECOND, len(switches) / _POLLS_PER_SECOND)
        self.sample_seconds = max(1.0, self._seconds, len(fabric.ports) / _COUNTERS_PER_SECOND)
        #: What a switch said longer ago than this is no longer known.
        self._fresh_seconds = 2 + 3 * self.sample_seconds
        #: By switch: how many more rules it counts than ours, and when it may next be read early.
        self._surplus: dict[int, int] = {}
        self._early_audit_at: dict[int, float] = {}
        self._round_at, self._asked = -math.inf, set[int]()
        self._poll_at: dict[int, float] = {}
        self._count_at: dict[int, float] = {}
        self._audit_at: dict[int, float] = {}

    def connected(self, switch: int, now: float) -> None:
        turn = switch / len(self._tier)  # spreads the switches over each period
        self._poll_at[switch], self._count_at[switch] = now + turn * self._seconds, now
        self._audit_at[switch] = now + (1 + turn) * self._audit_seconds
        self.disconnected(switch)
        self._network.heard_from(switch, now + self._fresh_seconds)
        self._surplus[switch] = len(self._switches[switch].foreign.all)

    def disconnected(self, switch: int) -> None:
        self._asked.discard(switch)
        self._network.heard_from(switch, -math.inf)
        self._cabling.take_ports(self._switches[switch], Ports({}, set()))
        links = self._switches[switch].links
        arriving = (link ^ 1 for link in links if self._head[link] not in self._switches)
        self._unmanaged.uncount([*links, *arriving])
        for link in self._links[switch]:
            self._beacons.interrupt(link // 2)

    def answered(self, switch: int, now: float) -> None:
        self._asked.discard(switch)
        self._network.heard_from(switch, now + self._fresh_seconds)

    def rules_counted(self, switch: int, count: int, now: float) -> None:
        """Read a switch's tables soon if somebody else has added or deleted a rule."""
        sync = self._switches[switch].sync
        if sync and (surplus := count - sync.rule_count) != self._surplus[switch]:
            self._surplus[switch] = surplus
            soon = max(now, self._early_audit_at.get(switch, now))
            if soon < self._audit_at[switch]:
                self._audit_at[switch] = soon
                self._early_audit_at[switch] = soon + _EARLY_AUDIT_SECONDS

    def counted(self, switch: int, counters: dict[int, tuple[int, int]], now: float) -> None:
        """Take the bytes that each port has sent and received."""
        for port, (sent, received) in counters.items():
            if (link := self._switches[switch].link_of(port)) is not None:
                self._unmanaged.count(link, sent, now, now + self._fresh_seconds)
                if self._head[link] not in self._switches:
                    self._unmanaged.count(link ^ 1, received, now, now + self._fresh_seconds)

    def beacon_caught(self, switch: int, port: int, number: int, now: float) -> None:
        if (link := self._switches[switch].link_of(port)) in self._links[switch]:
            assert link is not None
            self._beacons.heard(link // 2, number, self._unmanaged.is_congested(link // 2), now)

    def due(self, now: float, all_awaited: bool, may_send: bool) -> dict[int, Poll]:
        """Return the polls to send, by dpid. `all_awaited`: switches have had time to connect."""
        if now < self._round_at:
            return {}
        self._round_at, polls = now + ROUND_SECONDS, {}
        self._cabling.update(now)
        room = round(MOST_PER_SECOND * ROUND_SECONDS) if may_send else 0
        for index, switch in self._switches.items():
            if not switch.sync or index in self._asked:
                continue
            if turn := now >= self._poll_at[index]:
                self._poll_at[index] = now + self._seconds
            beacons = [
                Beacon(port, self._tier[index], self._beacons.send(link // 2, now))
                for link in (self._links[index] if may_send and switch.returns_beacons else ())
                if (turn or self._beacons.is_urgent(link // 2))
                and self._is_sender(index, link, all_awaited)
                and (port := switch.port_of(link)) is not None
            ]
            adverts = self._cabling.adverts.due(switch, room, now)
            room -= len(adverts)
            if counters := now >= self._count_at[index]:
                self._count_at[index] = now + self.sample_seconds - ROUND_SECONDS
            if tables := now >= self._audit_at[index] and switch.sync.begin_audit():
                self._audit_at[index] = now + self._audit_seconds
            if beacons or adverts or counters or tables:
                polls[switch.dpid] = Poll(beacons, adverts, counters, tables)
                self._asked.add(index)
        return polls

    def _is_sender(self, switch: int, link: int, all_awaited: bool) -> bool:
        """A cable's lower end sends, unless only the upper one can."""
        if self._health.is_down(link // 2) or self._switches[self._head[link]].left_alone:
            self._beacons.interrupt(link // 2)
            return False
        if self._switches[far := self._head[link]].returns_beacons:
            return bool(self._tier[switch] < self._tier[far])
        return all_awaited
