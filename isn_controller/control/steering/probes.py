"""The probes that are waiting or under way, within limits of rate."""

import secrets
from collections import deque
from typing import NamedTuple

from isn_controller.control.steering.hops import Question

LOST_AFTER_SECONDS = 0.5
PORT_TAKEN = "their source port is in use"
#: Probes a second, and at once: about one switch, and in all.
SWITCH_RATE, SWITCH_BURST = 1000, 200
TOTAL_RATE, TOTAL_BURST = 4000, 800


class Probe(NamedTuple):
    #: Random, so that a host cannot forge an answer.
    id: int
    question: Question


class _Allowance:
    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self.left, self._at = burst, 0.0

    def refill(self, now: float) -> None:
        self.left, self._at = min(self._burst, self.left + (now - self._at) * self._rate), now


class Probes:
    def __init__(self) -> None:
        self.sent = 0
        self._waiting: dict[int, deque[Question]] = {}
        self._flying: dict[int, tuple[Question, float]] = {}
        self._allowances: dict[int, _Allowance] = {}
        self._total = _Allowance(TOTAL_RATE, TOTAL_BURST)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._flying)

    def ask(self, question: Question) -> None:
        self._waiting.setdefault(question.switch, deque()).append(question)

    def due(self, now: float) -> list[Probe]:
        """Return the probes to send now. Switches take turns at the total."""
        probes = []
        self._total.refill(now)
        for switch in list(self._waiting):
            if self._total.left < 1:
                break
            queue = self._waiting.pop(switch)
            own = self._allowances.setdefault(switch, _Allowance(SWITCH_RATE, SWITCH_BURST))
            own.refill(now)
            count = min(len(queue), int(own.left), int(self._total.left))
            own.left, self._total.left = own.left - count, self._total.left - count
            probes += [Probe(secrets.randbits(64), queue.popleft()) for _ in range(count)]
            if queue:
                self._waiting[switch] = queue
        self._flying.update((p.id, (p.question, now + LOST_AFTER_SECONDS)) for p in probes)
        self.sent += len(probes)
        return probes

    def land(self, probe_id: int) -> Question | None:
        """Return the question of a probe that has come back, unless it is too late or unknown."""
        return self._flying.pop(probe_id, (None, 0))[0]

    def overdue(self, now: float) -> list[int]:
        return [probe_id for probe_id, (_, deadline) in self._flying.items() if deadline <= now]

    def recall(self, switch: int) -> list[Question]:
        """Disown the probes that are out about a switch, and return their questions."""
        ids = [key for key, (question, _) in self._flying.items() if question.switch == switch]
        return [self._flying.pop(key)[0] for key in ids]
