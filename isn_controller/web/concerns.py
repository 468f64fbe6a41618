"""Where the page puts the concerns of `isn status`: under which heading, and on which tile."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from isn.v1.diagnosis_pb2 import Concern


class Kind(NamedTuple):
    heading: str
    #: For "jobs" and "flows", a concern's subject is a job.
    tile: str
    #: "bad" where traffic or state is lost, and "warn" where it may be slower or is not seen.
    level: str


KINDS = {
    "store": Kind("The store", "", "bad"),
    "switch": Kind("Switches", "switches", "bad"),
    "left_alone": Kind("Switches left alone", "switches", "warn"),
    "router": Kind("Routers", "routers", "bad"),
    "drain": Kind("What a drain cannot move", "links", "warn"),
    "miswired": Kind("Miswired ports", "links", "bad"),
    "link": Kind("Links out of service", "links", "bad"),
    "unmanaged": Kind("Unmanaged traffic", "load", "warn"),
    "errors": Kind("Links that damage packets", "links", "bad"),
    "discards": Kind("Discards", "load", "warn"),
    "hash": Kind("Routers that cannot be steered", "routers", "warn"),
    "order": Kind("Drains and intents with no effect", "", "warn"),
    "stalled": Kind("Stalled jobs", "jobs", "bad"),
    "queue_pairs_failed": Kind("Failed queue pairs", "jobs", "bad"),
    "no_way": Kind("Flows with no way through", "flows", "bad"),
    "ecmp": Kind("Flows that have fallen back", "flows", "warn"),
    "collision": Kind("Collisions", "load", "warn"),
    "not_steered": Kind("Queue pairs not steered", "flows", "warn"),
    "disabled": Kind("Disabled jobs", "jobs", "warn"),
    "unknown": Kind("Links in an unknown state", "links", "warn"),
}


def by_kind(concerns: Iterable[Concern]) -> dict[Kind, list[Concern]]:
    found = defaultdict(list)
    for concern in concerns:
        found[KINDS[concern.kind]].append(concern)
    return dict(found)


def job_of(concern: Concern) -> str:
    """Return the job that it is about, if it is about one."""
    return concern.subject if KINDS[concern.kind].tile in ("jobs", "flows") else ""
