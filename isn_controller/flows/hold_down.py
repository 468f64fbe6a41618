"""Which jobs have changed their pattern too recently for pacing to pay.

Rates lag the traffic by some 50 ms, and a paced flow cannot make up for lost time, so pacing costs
about that much at each change of pattern. Waiting until a pattern has lasted a second keeps the
cost to a few percent however a job behaves.
"""

import math
from collections.abc import Iterable

from isn_controller.flows.intents import Intent

SETTLE_SECONDS = 1.0


class HoldDown:
    def __init__(self) -> None:
        #: The jobs that are settling, in the order of the times at which they will have.
        self.until: dict[str, float] = {}
        self._phase: dict[str, int] = {}

    def update(self, woken: Iterable[Intent], now: float) -> bool:
        """Take in the flows that have begun to send, and tell whether any job has settled."""
        for intent in woken:
            phase = self._phase.get(intent.job, intent.phase)
            if intent.phase:
                self._phase[intent.job] = intent.phase
            # A job that is seen from outside has no phases, so any flow's waking may begin one.
            if intent.discovered or (intent.phase and intent.phase != phase):
                self.until.pop(intent.job, None)
                self.until[intent.job] = now + SETTLE_SECONDS
        before = len(self.until)
        while next(iter(self.until.values()), math.inf) <= now:
            del self.until[next(iter(self.until))]
        return len(self.until) < before

    def keep_only(self, jobs: Iterable[str]) -> None:
        self._phase = {job: self._phase[job] for job in jobs if job in self._phase}
