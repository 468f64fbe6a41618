"""From paths that passed and failed to the links at fault.

A link is cleared, up to some load, by a round in which everything that crossed it passed. A failure
then points at those of its links that it loaded beyond that.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from isn_controller.routing.next_hops import Links
from isn_tools.accept.covering import Way, loads


class Symptom(NamedTuple):
    """The check that a path failed, and how."""

    check: str
    text: str
    #: Once is enough: no later pass excuses it.
    stands: bool = False


class Failure(NamedTuple):
    symptom: Symptom
    #: By link of its path: the round's whole load on it.
    loads: dict[int, float]
    round: int


class Blame(NamedTuple):
    symptom: Symptom
    #: One of these is at fault. There are several only if no path could tell them apart.
    links: frozenset[int]


def cables_of(links: frozenset[int]) -> frozenset[int]:
    return frozenset(link // 2 for link in links)


class FaultIsolation:
    def __init__(self) -> None:
        #: By link: the most that it has carried well.
        self.proved: dict[int, float] = defaultdict(float)
        self._failures: list[Failure] = []
        self._passed: set[Links] = set()
        self._rounds = 0

    def add(self, ways: Sequence[Way], symptoms: Sequence[Symptom | None]) -> list[Failure]:
        """Take one round's results, and return its failures."""
        load, self._rounds = loads(ways), self._rounds + 1
        failures = [
            Failure(symptom, {link: load[link] for link in way.path}, self._rounds)
            for way, symptom in zip(ways, symptoms, strict=True)
            if symptom
        ]
        for link in load.keys() - {link for failure in failures for link in failure.loads}:
            self.proved[link] = max(self.proved[link], load[link])
        self._failures += failures
        self._passed.update(way.path for way, bad in zip(ways, symptoms, strict=True) if not bad)
        return failures

    def suspects_of(self, failure: Failure) -> frozenset[int]:
        return frozenset(ln for ln, load in failure.loads.items() if self.proved[ln] < 0.98 * load)

    @property
    def suspects(self) -> frozenset[int]:
        return frozenset().union(*map(self.suspects_of, self._failures))

    def way_across(self, links: frozenset[int]) -> Way | None:
        """Return one that failed, and has all these links."""
        for failure in self._failures:
            if links <= failure.loads.keys():
                return Way(tuple(failure.loads), min(failure.loads.values()))
        return None

    def established(self, rounds: int) -> set[frozenset[int]]:
        """Return the sets of suspects that have failed in so many rounds."""
        seen = {(self.suspects_of(failure), failure.round) for failure in self._failures}
        counts = Counter(links for links, _ in seen if links)
        return {links for links, count in counts.items() if count >= rounds}

    def unlocated(self) -> dict[Links, Symptom]:
        """Return the paths that are at fault though each of their links has passed."""
        return {
            tuple(failure.loads): failure.symptom
            for failure in self._cleared
            if failure.symptom.stands or not self.is_excused(failure)
        }

    def is_excused(self, failure: Failure) -> bool:
        return tuple(failure.loads) in self._passed and not self.suspects_of(failure)

    @property
    def passing_failures(self) -> int:
        """How many failures did not repeat."""
        return sum(self.is_excused(each) and not each.symptom.stands for each in self._cleared)

    @property
    def _cleared(self) -> list[Failure]:
        return [failure for failure in self._failures if not self.suspects_of(failure)]

    def blames(self) -> list[Blame]:
        """Return few faults that explain all failures, the most exact first."""
        open_ = [(self.suspects_of(each), each.symptom) for each in self._failures]
        open_.sort(key=lambda each: (len(cables_of(each[0])), len(each[0])))
        by_cables: dict[frozenset[int], Blame] = {}
        blamed: set[int] = set()
        for links, symptom in open_:
            if same := by_cables.get(cables := cables_of(links)):
                if same.links.isdisjoint(links):  # the other way fails too
                    by_cables[cables] = same._replace(links=same.links | links)
            elif links and blamed.isdisjoint(cables):
                by_cables[cables] = Blame(symptom, links)
                blamed |= cables
        return list(by_cables.values())
