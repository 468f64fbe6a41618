"""Waiting out a burst of new flows, as when a large job starts, so that one plan serves them all.

Each plan on the way would change the rates of the flows before it, and tell their hosts again.
"""

import math

#: How often to look, how many flows between two looks make a burst, and the longest wait.
LOOK_SECONDS, FLOWS_PER_LOOK, LONGEST_SECONDS = 0.01, 64, 1.0


class Burst:
    def __init__(self) -> None:
        self._seen, self._until = 0, math.inf

    def goes_on(self, unplanned: int, now: float) -> bool:
        """Tell whether to look again instead of planning these flows."""
        if unplanned - self._seen >= FLOWS_PER_LOOK and now < self._until:
            self._seen, self._until = unplanned, min(self._until, now + LONGEST_SECONDS)
            return True
        self._seen, self._until = 0, math.inf
        return False
