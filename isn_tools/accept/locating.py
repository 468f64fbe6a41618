"""One test of every link: cover them all, repeat what fails, then narrow each failure down.

What fails is tried again, so that a busy host condemns nothing. Loss is judged over all tries
together, and changed data is a fault even once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric
from isn_tools.accept.covering import Cover, Way
from isn_tools.accept.criteria import BANDWIDTH, CONNECTIVITY, LOSS
from isn_tools.accept.fault_isolation import Blame, FaultIsolation, cables_of
from isn_tools.accept.traffic import Reading, Traffic

#: A host that is busy for a moment must not condemn a link.
ATTEMPTS = 3
_NARROWINGS = 3
#: The least that probes must show at some router. A link is at fault if its own router shows the
#: first part of that, and those before it no more than the second.
_LEAST_QUEUED_SECONDS = 1.0
_LEAST_LOST = 3
_SURE = 0.3
_CLEAR = 0.1


@dataclass
class Survey:
    isolation: FaultIsolation = field(default_factory=FaultIsolation)
    #: For each path of the covering rounds: its first pass, or its last failure.
    readings: dict[Links, Reading] = field(default_factory=dict)


def survey(cover: Cover, send: Callable[[Sequence[Way]], list[Reading]]) -> Survey:
    result, tried = Survey(), set[frozenset[Way]]()
    isolation = result.isolation

    def attempt(ways: list[Way], kept: dict[Links, Reading]) -> None:
        tried.add(frozenset(ways))
        for _ in range(ATTEMPTS):
            readings = send(ways)
            kept |= {r.path: r for r in readings if r.path not in kept or kept[r.path].symptom}
            failures = isolation.add(ways, [reading.symptom for reading in readings])
            known = isolation.established(ATTEMPTS)
            open_ = {
                link
                for failure in failures
                if not isolation.is_excused(failure) and isolation.suspects_of(failure) not in known
                for link in failure.loads
            }
            if not (ways := [way for way in ways if not open_.isdisjoint(way.path)]):
                return

    for ways in cover.rounds(cover.reach):
        attempt(ways, result.readings)
    for _ in range(_NARROWINGS):
        if not any(isolation.proved.values()):
            break  # with nothing known to be good, nothing can be told apart
        suspects = isolation.suspects
        found = {
            cable for b in isolation.blames() if len(c := cables_of(b.links)) == 1 for cable in c
        }
        for ways in cover.rounds([link for link in suspects if link // 2 not in found], suspects):
            if frozenset(ways) not in tried:
                attempt(ways, {})
    return result


def narrowed(blame: Blame, isolation: FaultIsolation, traffic: Traffic, fabric: Fabric) -> Blame:
    """Tell apart links that all paths cross together, as a spine's two do between two leaves.

    A probe that ends at a router has met only the links before it.
    """
    is_slow = blame.symptom.check == BANDWIDTH
    if len(cables_of(blame.links)) < 2 or not (
        is_slow or blame.symptom.check in (LOSS, CONNECTIVITY)
    ):
        return blame
    if not (way := isolation.way_across(blame.links)):
        return blame
    signs = {
        fabric.link_from[hop.port]: hop.queued_seconds if is_slow else hop.lost
        for hop in traffic.probe_hops(way, is_slow)
        if hop.sent
    }
    suspects = [link for link in way.path if link in blame.links]
    worst = max(signs.values(), default=0)
    if not signs.keys() >= blame.links or worst < (
        _LEAST_QUEUED_SECONDS if is_slow else _LEAST_LOST
    ):
        return blame
    for link in suspects:
        if signs[link] >= _SURE * worst:
            return blame._replace(links=frozenset([link]))
        if signs[link] > _CLEAR * worst:
            break
    return blame
