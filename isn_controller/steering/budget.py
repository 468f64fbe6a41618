"""How many probes each router may have to answer.

It is the router where the TTL runs out that pays, and which one that will be is just what a probe
asks. So a probe that is under way counts against all that it could reach, and once it is answered
against that one alone, for a second. No router then gets more than the limit in any second.
"""

from collections import defaultdict, deque

import numpy as np

from isn_controller.allocator.graph import IntArray

_WINDOW_SECONDS = 1.0
#: So many probes about one switch, lost in a second, show that answers are rationed.
_POLICED_LOSSES = 8
#: The routers that gave less than this part of their share of the answers are those that ration.
_POLICED_SHARE = 0.9
#: Routers that answer nothing explain up to so many times their share of the probes.
_SILENT_MARGIN = 3
_LEAST_RATE = 4
_REGAINED_PER_SECOND = 2


class ReplyBudget:
    def __init__(self, switches: int, per_second: int) -> None:
        self._most = per_second
        self._allowed = np.full(switches, per_second)
        self.used = np.zeros(switches, np.int64)
        self._answers = np.zeros(switches, np.int64)
        #: When each stops counting, against whom, and whether it was answered.
        self._counting: deque[tuple[float, IntArray | int, bool]] = deque()
        #: By the switch that they were about: when probes were lost.
        self._losses: dict[int, deque[float]] = defaultdict(deque)
        self._regain_at = 0.0

    @property
    def policed(self) -> list[int]:
        """The routers that are asked less, since they have dropped answers lately."""
        return list(np.flatnonzero(self._allowed < self._most).tolist())

    def step(self, now: float) -> None:
        while self._counting and self._counting[0][0] <= now:
            _, routers, was_answered = self._counting.popleft()
            self.used[routers] -= 1
            if was_answered:
                self._answers[routers] -= 1
        if now >= self._regain_at:
            self._regain_at = now + 1
            np.minimum(self._allowed + _REGAINED_PER_SECOND, self._most, out=self._allowed)

    def has_room(self, routers: IntArray) -> bool:
        return bool((self.used[routers] < self._allowed[routers]).all())

    def hold(self, routers: IntArray) -> None:
        self.used[routers] += 1

    def answered(self, routers: IntArray, router: int, now: float) -> None:
        self.used[routers] -= 1
        self.used[router] += 1
        self._answers[router] += 1
        self._counting.append((now + _WINDOW_SECONDS, router, True))

    def unanswered(self, routers: IntArray, now: float) -> None:
        self._counting.append((now + _WINDOW_SECONDS, routers, False))

    def spend(self, counts: list[int], now: float) -> None:
        """Count so many probes against each router, for a second from now."""
        by_router = np.array(counts)
        for level in range(max(counts, default=0)):
            self.hold(routers := np.flatnonzero(by_router > level).astype(np.int32))
            self.unanswered(routers, now)

    def not_sent(self, routers: IntArray) -> None:
        self.used[routers] -= 1

    def note_loss(self, switch: int, routers: IntArray, now: float) -> None:
        """Ask less of routers that answer only some. One that answers none is not rationing."""
        losses = self._losses[switch]
        losses.append(now)
        while losses[0] < now - _WINDOW_SECONDS:
            losses.popleft()
        if len(losses) < _POLICED_LOSSES:
            return
        answers = self._answers[routers]
        silent = np.count_nonzero(answers == 0)
        if len(losses) * (len(routers) - silent) <= _SILENT_MARGIN * silent * answers.sum():
            return
        share = (answers.sum() + len(losses)) / len(routers)
        policed = routers[(answers >= _LEAST_RATE) & (answers < _POLICED_SHARE * share)]
        halved = np.maximum(self._allowed[policed] // 2, min(_LEAST_RATE, self._most))
        self._allowed[policed] = np.clip(self._answers[policed], halved, self._allowed[policed])
        losses.clear()
