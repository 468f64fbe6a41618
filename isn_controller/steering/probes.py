"""The probes that are waiting or under way, within limits of rate."""

import secrets
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from isn_controller.steering.hops import ProbeKey

LOST_AFTER_SECONDS = 0.5
NO_ANSWER, PORT_TAKEN = "no answer came", "their source port is in use"
#: Probes a second, and at once: about one switch, and in all.
SWITCH_RATE, SWITCH_BURST = 1000, 200
TOTAL_RATE, TOTAL_BURST = 4000, 800


class Probe(NamedTuple):
    #: Random, so that a host cannot forge an answer.
    id: int
    question: ProbeKey


class _Allowance:
    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self.left, self._at = burst, 0.0

    def refill(self, now: float) -> None:
        self.left, self._at = min(self._burst, self.left + (now - self._at) * self._rate), now


class Probes:
    def __init__(self) -> None:
        self.sent, self._throttled = 0, False
        self._waiting: dict[int, deque[ProbeKey]] = {}
        self._flying: dict[int, tuple[ProbeKey, float]] = {}
        self._allowances: dict[int, _Allowance] = {}
        self._total = _Allowance(TOTAL_RATE, TOTAL_BURST)

    @property
    def busy(self) -> bool:
        """Whether time alone will bring something to do."""
        return self._throttled or bool(self._flying)

    def ask(self, question: ProbeKey) -> None:
        self._waiting.setdefault(question.switch, deque()).append(question)

    def due(
        self, now: float, ready: Callable[[int], bool], wanted: Callable[[ProbeKey], bool]
    ) -> list[Probe]:
        """Return the probes to send now. Switches take turns at the total."""
        probes, self._throttled = [], False
        self._total.refill(now)
        for switch in filter(ready, list(self._waiting)):
            if self._total.left < 1:
                self._throttled = True
                break
            queue = self._waiting.pop(switch)
            own = self._allowances.setdefault(switch, _Allowance(SWITCH_RATE, SWITCH_BURST))
            own.refill(now)
            while queue and own.left >= 1 and self._total.left >= 1:
                if wanted(question := queue.popleft()):
                    own.left, self._total.left = own.left - 1, self._total.left - 1
                    probes.append(Probe(secrets.randbits(64), question))
            if queue:
                self._waiting[switch], self._throttled = queue, True
        self._flying.update((p.id, (p.question, now + LOST_AFTER_SECONDS)) for p in probes)
        self.sent += len(probes)
        return probes

    def land(self, probe_id: int) -> ProbeKey | None:
        """Return the question of a probe that has come back, unless it is too late or unknown."""
        return self._flying.pop(probe_id, (None, 0))[0]

    def overdue(self, now: float) -> list[int]:
        return [probe_id for probe_id, (_, deadline) in self._flying.items() if deadline <= now]

    def recall(self, which: Callable[[ProbeKey], bool]) -> list[ProbeKey]:
        """Disown some of the probes that are out, and return their questions."""
        ids = [key for key, (question, _) in self._flying.items() if which(question)]
        return [self._flying.pop(key)[0] for key in ids]
