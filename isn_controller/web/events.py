"""The log's recent events, for the page and the metrics.

The log has a line for each link and each switch. Here those that change together make one event,
or a drained spine would push all others out.
"""

import logging
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import count, islice
from typing import NamedTuple

from isn_controller.errors import some
from isn_controller.logs import EVENTS, OTHER, names_of, printable

_KEPT_EVENTS, _KEPT_CHARACTERS = 100, 500
#: A line joins an event that is among so many of the newest, and has grown within this time.
_SEARCHED, _TOGETHER_SECONDS = 20, 3.0
#: By an operator's event: the state that it gives to links.
_EFFECTS = {"drained": "drained", "undrained": "up"}
_SWITCH_CHANGES = {"switch_connected": "connected", "switch_disconnected": "disconnected"}


class Event(NamedTuple):
    number: int
    time: datetime
    level: str
    message: str


@dataclass
class _Entry:
    first: Event
    last_at: float
    #: What has happened, if more lines may join: a link's state, or a switch's change.
    change: str = ""
    #: The links or switches that it has happened to, and the switches that all those links end at.
    members: dict[str, None] = field(default_factory=dict)
    common: set[str] = field(default_factory=set)
    is_operators: bool = False

    def event(self) -> Event:
        total = len(self.members)
        if total < 2:
            return self.first
        if self.is_operators:
            message = f"{self.first.message}: {total:,} links are {self.change}"
        elif self.common:
            message = f"{total:,} links of {max(self.common)} are {self.change}"
        else:
            message = f"{total:,} switches {self.change}: {some(list(self.members))}"
        return self.first._replace(message=printable(message[:_KEPT_CHARACTERS]))


class Journal(logging.Handler):
    """Hears the controller's log, from any thread."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[_Entry] = deque(maxlen=_KEPT_EVENTS)
        self._numbers = count()
        self._counts = Counter({names.split()[0]: 0 for names in (*EVENTS.values(), OTHER)})
        logging.getLogger("isn_controller").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        name, *fields = names_of(record)
        self._counts[name] += 1
        values = dict(zip(fields, map(str, record.args or ()), strict=False))
        when = datetime.fromtimestamp(record.created, timezone.utc)
        message = printable(record.getMessage()[:_KEPT_CHARACTERS])
        event = Event(next(self._numbers), when, record.levelname.lower(), message)
        entry = _Entry(event, record.created)
        if name == "link_state":
            entry.change = values["state"]
            entry.members = {values["port"]: None}
            entry.common = {values[end].partition(":")[0] for end in ("port", "peer")}
        elif name in _SWITCH_CHANGES:
            entry.change = _SWITCH_CHANGES[name]
            entry.members = {values["switch"]: None}
        elif name in _EFFECTS:
            entry.change = _EFFECTS[name]
            entry.common = {values["target"].partition(":")[0]}
            entry.is_operators = True
        if not (entry.members and self._join(entry)):
            self._recent.appendleft(entry)

    def read(self) -> tuple[list[Event], dict[str, int]]:
        """Return the recent events, the newest first, and how many of each name there have been."""
        assert self.lock
        with self.lock:
            return [entry.event() for entry in self._recent], dict(self._counts)

    def _join(self, new: _Entry) -> bool:
        (member,) = new.members
        for old in islice(self._recent, _SEARCHED):
            if member in old.members:  # its changes must stay in order
                break
            common = old.common & new.common
            is_alike = old.change == new.change and (common or not new.common)
            if is_alike and new.last_at - old.last_at < _TOGETHER_SECONDS:
                old.members[member] = None
                old.common = common
                old.last_at = new.last_at
                return True
        return False
