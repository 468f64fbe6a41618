"""The daemon's log: as text or JSON lines."""

import json
import logging
from datetime import datetime, timezone

JSON_VERSION = 1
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


def names_of(record: logging.LogRecord) -> list[str]:
    """Return the name of its event, and then those of its fields."""
    return EVENTS.get(str(record.msg), OTHER).split()


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Nobody's text can drive a terminal, or pass for a line of its own."""
        return printable(super().formatMessage(record)).replace("\n", "\n  ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event, *names = names_of(record)
        when = datetime.fromtimestamp(record.created, timezone.utc)
        line: dict[str, object] = {
            "version": JSON_VERSION,
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": event,
            "message": record.getMessage(),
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
