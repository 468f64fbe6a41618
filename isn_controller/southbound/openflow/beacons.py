"""Finding links that drop packets while their ports stay up.

One end sends a numbered beacon, and a standing rule at the other sends it back, so that end needs
no controller. Nothing here has a timeout, since a full queue makes a beacon late and not lost: a
cable is silent when several in a row go unanswered, and a gap in the numbers is a loss.

A cable gets five a second, or fewer where that would pass 400 a second in all, or 100 switches a
second. One that misses a beacon is asked at the full rate.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field

from isn_controller.routing.health import Cause, Health

SILENT_AFTER, _HEARD_AFTER = 6, 3
_WINDOW, _LOSSY_FROM = 40, 8


@dataclass(slots=True)
class _Record:
    sent: int = 0
    heard: int = 0
    unanswered: int = 0
    in_a_row: int = 0
    #: Whether each of the latest was lost.
    losses: deque[bool] = field(default_factory=lambda: deque(maxlen=_WINDOW))


class Beacons:
    def __init__(self, health: Health) -> None:
        self._health = health
        self._records: dict[int, _Record] = defaultdict(_Record)

    def is_urgent(self, cable: int) -> bool:
        """Tell whether a verdict is pending, so that the next beacon should not wait its turn."""
        record = self._records[cable]
        if self._health.verdict(cable) is Cause.SILENT:
            return record.in_a_row > 0
        return record.unanswered > 0 or any(record.losses)

    def send(self, cable: int, now: float) -> int:
        """Return the next beacon's number. The switch must have sent all earlier ones by now."""
        record = self._records[cable]
        if record.unanswered >= SILENT_AFTER:
            self._health.judge(cable, Cause.SILENT, now)
            record.in_a_row = 0
        record.sent, record.unanswered = record.sent + 1, record.unanswered + 1
        return record.sent

    def interrupt(self, cable: int) -> None:
        """Those that are under way may be lost through no fault of the cable's."""
        record = self._records[cable]
        record.heard, record.unanswered = record.sent, 0

    def heard(self, cable: int, number: int, congested: bool, now: float) -> None:
        record, verdict = self._records[cable], self._health.verdict(cable)
        if not record.heard < number <= record.sent:
            return
        lost, record.heard, record.unanswered = number - record.heard - 1, number, 0
        record.in_a_row = 1 if lost else record.in_a_row + 1
        # One long gap is an outage. Losses on a full link are its queue's.
        record.losses.extend([True] * (lost if lost < SILENT_AFTER and not congested else 0))
        record.losses.append(False)
        if sum(record.losses) >= _LOSSY_FROM:
            self._health.judge(cable, Cause.LOSSY, now)
        elif verdict and record.in_a_row >= (_HEARD_AFTER if verdict is Cause.SILENT else _WINDOW):
            self._health.judge(cable, None, now)
