"""The daemon's log: as text or JSON lines, and its recent events for the page and the metrics."""

import json
import logging
from collections import Counter, deque
from datetime import datetime, timezone
from typing import NamedTuple

JSON_VERSION = 1
_KEPT_EVENTS, _KEPT_CHARACTERS = 100, 500
OTHER = "other"
#: By a message's template: the name of its event, and those of its arguments. Machines rely on
#: the names, so they stay when the wording changes.
EVENTS = {
    "%s %s: gRPC on %s, OpenFlow on %s": "started mode topology grpc openflow",
    "the page and the metrics are at %s": "http_started url",
    "stopping; the switches keep forwarding": "stopping",
    "%sstate is in %s, which held %s": "leading _ store _",
    "standing by; the leader is at %s": "standing_by leader",
    "stepping down: %s": "stepping_down cause",
    "cannot take the lead: %s": "lead_failed cause",
    "reloaded %s": "reloaded source",
    "keeping the old topology: %s": "reload_failed cause",
    "%s; a restart now could move flows": "store_failing cause",
    "%s takes writes again": "store_recovered store",
    "cannot use %s; %s": "election_failing cause _",
    "link %s - %s is %s": "link_state port peer state",
    "%s %s": "cabling_wrong port finding",
    "%s now leads to %s": "cabling_right port peer",
    "%s connected from %s": "switch_connected switch address",
    "%s disconnected": "switch_disconnected switch",
    "refused a switch at %s: %s": "switch_refused address cause",
    "closing the OpenFlow connection from %s: %s": "switch_dropped address cause",
    "%s lacks ports that the topology names: %s": "ports_missing switch ports",
    "%s differed in %d rules or groups; mending them": "rules_mended switch count",
    "%s refused %d rules: %s": "rules_refused switch count cause",
    "%s; no flow through it gets a planned path": "switch_unusable cause",
    "cannot steer: %s": "steering_failed cause",
    "closing the stream of agent %r: %r": "agent_dropped agent cause",
    "job %s has its first flows": "job_began job",
    "job %s has no flows left": "job_ended job",
    "%d jobs have their first flows, and %d have none left": "jobs_changed began ended",
    "%s began an acceptance test": "acceptance_began caller",
    "an operator has drained %s": "drained target",
    "an operator has undrained %s": "undrained target",
    "an operator has released %s": "released target",
    "an operator has reclaimed %s": "reclaimed target",
    "an operator has disabled %s": "disabled job",
    "an operator has enabled %s": "enabled job",
}


class Event(NamedTuple):
    time: datetime
    level: str
    message: str


def _names(record: logging.LogRecord) -> list[str]:
    return EVENTS.get(str(record.msg), OTHER).split()


def _event(record: logging.LogRecord) -> Event:
    when = datetime.fromtimestamp(record.created, timezone.utc)
    return Event(when, record.levelname.lower(), record.getMessage())


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Nobody's text can drive a terminal, or pass for a line of its own."""
        return _printable(super().formatMessage(record)).replace("\n", "\n  ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        (when, level, message), (event, *names) = _event(record), _names(record)
        line: dict[str, object] = {
            "version": JSON_VERSION,
            "time": when.isoformat(timespec="milliseconds"),
            "level": level,
            "event": event,
            "message": message,
        }
        for name, value in zip(names, record.args or (), strict=False):
            if name != "_":
                line[name] = value if isinstance(value, int | list) else str(value)
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("isn_controller").setLevel(logging.INFO)


class Journal(logging.Handler):
    """Hears the controller's log, from any thread."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[Event] = deque(maxlen=_KEPT_EVENTS)
        self._counts = Counter({names.split()[0]: 0 for names in (*EVENTS.values(), OTHER)})
        logging.getLogger("isn_controller").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        when, level, message = _event(record)
        self._recent.appendleft(Event(when, level, _printable(message[:_KEPT_CHARACTERS])))
        self._counts[_names(record)[0]] += 1

    def read(self) -> tuple[list[Event], dict[str, int]]:
        """Return the recent events, the newest first, and how many of each name there have been."""
        assert self.lock
        with self.lock:
            return list(self._recent), dict(self._counts)
