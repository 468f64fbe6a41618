"""Which jobs have changed their pattern too recently for pacing to pay.

Rates lag the traffic by some 50 ms, and a paced flow cannot make up for lost time, so pacing costs
about that much at each change of pattern. Waiting until a pattern has lasted a second keeps the
cost to a few percent however a job behaves.
"""

import math
from collections.abc import Container, Iterable

SETTLE_SECONDS = 1.0


class HoldDown:
    def __init__(self) -> None:
        #: The jobs that are held down, in the order of the times at which that ends.
        self.until: dict[str, float] = {}
        self._phase: dict[str, int] = {}

    def update(self, woken: Iterable[tuple[str, int, bool]], now: float) -> set[str]:
        """Return the jobs whose hold-down has begun or ended.

        `woken` has, for flows that have begun to send, the job, the phase and if it was discovered.
        """
        before = set(self.until)
        for job, phase, discovered in woken:
            last = self._phase.get(job, phase)
            if phase:
                self._phase[job] = phase
            # A job that is seen from outside has no phases, so any flow's waking may begin one.
            if discovered or (phase and phase != last):
                self.until.pop(job, None)
                self.until[job] = now + SETTLE_SECONDS
        while next(iter(self.until.values()), math.inf) <= now:
            del self.until[next(iter(self.until))]
        return before ^ self.until.keys()

    def keep_only(self, jobs: Container[str]) -> None:
        self._phase = {job: phase for job, phase in self._phase.items() if job in jobs}
