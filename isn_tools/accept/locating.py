"""One test of every link: cover them all, repeat what fails, then narrow each failure down."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from isn_controller.routing.next_hops import Links
from isn_tools.accept.covering import Cover, Way
from isn_tools.accept.evidence import Evidence, cables_of
from isn_tools.accept.traffic import Reading

#: A host that is busy for a moment must not condemn a link.
ATTEMPTS = 3
_NARROWINGS = 3


@dataclass
class Survey:
    evidence: Evidence = field(default_factory=Evidence)
    #: For each path of the covering rounds: its first pass, or its last failure.
    readings: dict[Links, Reading] = field(default_factory=dict)


def survey(cover: Cover, send: Callable[[Sequence[Way]], list[Reading]]) -> Survey:
    result, tried = Survey(), set[frozenset[Way]]()
    evidence = result.evidence

    def attempt(ways: list[Way], kept: dict[Links, Reading]) -> None:
        tried.add(frozenset(ways))
        for _ in range(ATTEMPTS):
            readings = send(ways)
            kept |= {r.path: r for r in readings if r.path not in kept or kept[r.path].symptom}
            failures = evidence.add(ways, [reading.symptom for reading in readings])
            known = evidence.established(ATTEMPTS)
            open_ = {
                link
                for failure in failures
                if not evidence.is_excused(failure) and evidence.suspects_of(failure) not in known
                for link in failure.loads
            }
            if not (ways := [way for way in ways if not open_.isdisjoint(way.path)]):
                return

    for ways in cover.rounds(cover.reach):
        attempt(ways, result.readings)
    for _ in range(_NARROWINGS):
        if not any(evidence.proved.values()):
            break  # with nothing known to be good, nothing can be told apart
        suspects = evidence.suspects
        found = {
            cable for b in evidence.blames() if len(c := cables_of(b.links)) == 1 for cable in c
        }
        for ways in cover.rounds([link for link in suspects if link // 2 not in found], suspects):
            if frozenset(ways) not in tried:
                attempt(ways, {})
    return result
