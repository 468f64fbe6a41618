"""The probes that are waiting or under way, within limits of rate."""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isn_common.rate_limit import RateLimit
from isn_controller.allocator.graph import IntArray
from isn_controller.steering.budget import ReplyBudget
from isn_controller.steering.hops import Hops, ProbeKey

LOST_AFTER_SECONDS = 0.5
NO_ANSWER = "no answer came"
PORT_TAKEN = "their source port is in use"
#: Probes a second, and at once: about one switch, and in all.
SWITCH_RATE, SWITCH_BURST = 1000, 200
TOTAL_RATE, TOTAL_BURST = 16_000, 1000
ANYWHERE = -1
#: Probes wait so long for a switch to be ready for them.
_STRANDED_SECONDS = 15.0
_NO_ROUTERS = np.zeros(0, np.int32)


class Probe(NamedTuple):
    #: Random, so that a host cannot forge an answer.
    id: int
    key: ProbeKey

    @property
    def qp_number(self) -> int:
        """The first few numbers are for management, and the last for multicast."""
        return self.key.qp_number or 0x100 + self.id % 0xFFFE00


class _Flight(NamedTuple):
    key: ProbeKey
    deadline: float
    #: Those whose budget it counts against.
    routers: IntArray


class Probes:
    def __init__(self, hops: Hops, budget: ReplyBudget) -> None:
        self.sent = 0
        self.budget = budget
        self.is_throttled = False
        self._hops = hops
        #: By the switch that they are about, and the router at which they are expected to end.
        self._waiting: dict[tuple[int, int], deque[ProbeKey]] = {}
        #: By switch that probes wait for: since when it has not been ready.
        self._unready: dict[int, float] = {}
        #: The oldest first.
        self._flying: dict[int, _Flight] = {}
        self._limits: dict[int, RateLimit] = defaultdict(
            lambda: RateLimit(SWITCH_RATE, SWITCH_BURST)
        )
        self._total = RateLimit(TOTAL_RATE, TOTAL_BURST)

    @property
    def busy(self) -> bool:
        """Whether time alone will bring something to do."""
        return self.is_throttled or bool(self._flying)

    def ask(self, key: ProbeKey, router: int = ANYWHERE) -> None:
        self._waiting.setdefault((key.switch, router), deque()).append(key)

    def due(
        self, now: float, ready: Callable[[int], bool], wanted: Callable[[ProbeKey], bool]
    ) -> list[Probe]:
        """Return the probes to send now. Switches take turns at the total."""
        self.budget.step(now)
        probes = []
        self.is_throttled = False
        self._unready = {each: since for each, since in self._unready.items() if not ready(each)}
        for switch, router in list(self._waiting):
            if not ready(switch):
                self._unready.setdefault(switch, now)
                continue
            if self._total.delay(now):
                self.is_throttled = True
                break
            queue = self._waiting.pop((switch, router))
            own = self._limits[switch]
            while queue and not own.delay(now) and not self._total.delay(now):
                routers = self._routers(queue[0], router)
                if len(routers) and not self.budget.has_room(routers):
                    break
                if wanted(key := queue.popleft()):
                    own.take(now)
                    self._total.take(now)
                    self.budget.hold(routers)
                    probes.append(Probe(secrets.randbits(64), key))
                    self._flying[probes[-1].id] = _Flight(key, now + LOST_AFTER_SECONDS, routers)
            if queue:
                self._waiting[switch, router] = queue
                self.is_throttled = True
        self.sent += len(probes)
        return probes

    def key_of(self, probe_id: int) -> ProbeKey | None:
        """Return None for a probe that is too late, or unknown."""
        flight = self._flying.get(probe_id)
        return flight.key if flight else None

    def answered(self, probe_id: int, link: int | None, now: float) -> None:
        routers = self._flying.pop(probe_id).routers
        if link is None:
            self.budget.unanswered(routers, now)
        elif len(routers):
            self.budget.answered(routers, self._hops.head(link), now)

    def lost(self, probe_id: int, may_be_policed: bool, now: float) -> None:
        key, _, routers = self._flying.pop(probe_id)
        self.budget.unanswered(routers, now)
        if may_be_policed and len(routers):
            self.budget.note_loss(key.switch, routers, now)

    def not_sent(self, probe_id: int) -> None:
        self.budget.not_sent(self._flying.pop(probe_id).routers)

    def overdue(self, now: float) -> list[int]:
        found = []
        for probe_id, flight in self._flying.items():
            if flight.deadline > now:
                break
            found.append(probe_id)
        return found

    def take_stranded(self, now: float) -> list[ProbeKey]:
        """Give up the probes of switches that are away for long, or they would hold up others."""
        away = {each for each, since in self._unready.items() if since < now - _STRANDED_SECONDS}
        queues = [each for each in self._waiting if each[0] in away] if away else []
        return [key for each in queues for key in self._waiting.pop(each)]

    def recall(self, which: Callable[[ProbeKey], bool], now: float) -> list[ProbeKey]:
        """Disown some of the probes that are out, and return their keys."""
        flights = {each: flight for each, flight in self._flying.items() if which(flight.key)}
        for probe_id in flights:
            self.lost(probe_id, False, now)
        return [flight.key for flight in flights.values()]

    def _routers(self, key: ProbeKey, expected: int) -> IntArray:
        if not key.ttl:
            return _NO_ROUTERS
        return self._hops.answerers(key) if expected == ANYWHERE else np.array([expected], np.int32)
