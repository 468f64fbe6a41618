"""Finding jobs, hosts, switches and links by a part of their names."""

import heapq
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from isn_controller.errors import MAX_NAME
from isn_controller.topology.fabric import Fabric
from isn_controller.web.page import Overview
from isn_controller.web.rendering import render

MOST_RESULTS = 20
_KINDS = "job", "host", "switch", "link"
#: Between the two ends of a link, as the commands and the page print it.
_BETWEEN_ENDS = re.compile(r"\s+(?:-|–|->|→)\s+")


class Thing(NamedTuple):
    #: What is matched: a name or an address, in lower case.
    key: str
    kind: str
    name: str
    note: str = ""


def render_results(overview: Overview, words: str) -> str:
    jobs = overview.reading.jobs.keys() | overview.findings.pairs.jobs
    things, total = search(words, overview.fabric, jobs)
    return render("search.html", things=things, total=total)


def search(words: str, fabric: Fabric, jobs: Iterable[str]) -> tuple[list[Thing], int]:
    """Return the best matches, and how many there are in all."""
    words = words.strip().casefold()
    if not 0 < len(words) <= MAX_NAME:
        return [], 0
    found = [Thing(job.casefold(), "job", job) for job in jobs if words in job.casefold()]
    place = re.sub(r"\s*:\s*", ":", _BETWEEN_ENDS.split(words)[0])
    found += [thing for thing in _places(fabric) if place in thing.key]

    def rank(thing: Thing) -> tuple[bool, int, bool, int, str]:
        is_whole, kind = thing.key in (words, place), _KINDS.index(thing.kind)
        return not is_whole, kind, not thing.key.startswith(place), len(thing.key), thing.key

    return heapq.nsmallest(MOST_RESULTS, found, key=rank), len(found)


@lru_cache(1)
def _places(fabric: Fabric) -> list[Thing]:
    ports = fabric.port_names
    addresses = zip(fabric.addresses, fabric.nics, strict=True)
    return [
        *(Thing(host.casefold(), "host", host) for host in fabric.host_nics),
        *(Thing(ip, "host", nic.node, f"{nic.name} is {ip}") for ip, nic in addresses),
        *(Thing(switch.casefold(), "switch", switch) for switch in fabric.switch_index),
        *(Thing(p.casefold(), "link", p, f"to {ports[link ^ 1]}") for link, p in enumerate(ports)),
    ]
