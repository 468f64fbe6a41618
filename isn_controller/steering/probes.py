"""The probes that are waiting or under way, within limits of rate."""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from isn_common.rate_limit import RateLimit
from isn_controller.steering.hops import ProbeKey

LOST_AFTER_SECONDS = 0.5
NO_ANSWER, PORT_TAKEN = "no answer came", "their source port is in use"
#: Probes a second, and at once: about one switch, and in all.
SWITCH_RATE, SWITCH_BURST = 1000, 200
TOTAL_RATE, TOTAL_BURST = 4000, 800


class Probe(NamedTuple):
    #: Random, so that a host cannot forge an answer.
    id: int
    key: ProbeKey


class Probes:
    def __init__(self) -> None:
        self.sent, self._throttled = 0, False
        self._waiting: dict[int, deque[ProbeKey]] = {}
        self._flying: dict[int, tuple[ProbeKey, float]] = {}
        self._limits: dict[int, RateLimit] = defaultdict(
            lambda: RateLimit(SWITCH_RATE, SWITCH_BURST)
        )
        self._total = RateLimit(TOTAL_RATE, TOTAL_BURST)

    @property
    def busy(self) -> bool:
        """Whether time alone will bring something to do."""
        return self._throttled or bool(self._flying)

    def ask(self, key: ProbeKey) -> None:
        self._waiting.setdefault(key.switch, deque()).append(key)

    def due(
        self, now: float, ready: Callable[[int], bool], wanted: Callable[[ProbeKey], bool]
    ) -> list[Probe]:
        """Return the probes to send now. Switches take turns at the total."""
        probes, self._throttled = [], False
        for switch in filter(ready, list(self._waiting)):
            if self._total.delay(now):
                self._throttled = True
                break
            queue, own = self._waiting.pop(switch), self._limits[switch]
            while queue and not own.delay(now) and not self._total.delay(now):
                if wanted(key := queue.popleft()):
                    own.take(now)
                    self._total.take(now)
                    probes.append(Probe(secrets.randbits(64), key))
            if queue:
                self._waiting[switch], self._throttled = queue, True
        self._flying.update((p.id, (p.key, now + LOST_AFTER_SECONDS)) for p in probes)
        self.sent += len(probes)
        return probes

    def land(self, probe_id: int) -> ProbeKey | None:
        """Return the key of a probe that has come back, unless it is too late or unknown."""
        return self._flying.pop(probe_id, (None, 0))[0]

    def overdue(self, now: float) -> list[int]:
        return [probe_id for probe_id, (_, deadline) in self._flying.items() if deadline <= now]

    def recall(self, which: Callable[[ProbeKey], bool]) -> list[ProbeKey]:
        """Disown some of the probes that are out, and return their keys."""
        ids = [probe_id for probe_id, (key, _) in self._flying.items() if which(key)]
        return [self._flying.pop(probe_id)[0] for probe_id in ids]
