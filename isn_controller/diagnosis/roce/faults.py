"""What a survey's probes show of each link, when they are held against those of other links.

An empty probe waits in the same queues as data. So a queue that stands at a link which carries much
less than its rate shows a slow link; at a full one it shows nothing new.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from enum import Enum
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from isn_controller.diagnosis.roce.survey import Outcome, Test
from isn_controller.steering.probes import LOST_AFTER_SECONDS

_LEAST_PROBES = 8
#: A probe is late if it takes so many times what is usual, and this much more.
_LATE_FACTOR, _LATE_SECONDS = 2, 0.03
#: Parts of the time in which probes are late or lost: where a queue stands, at most on a good link,
#: and more than by chance.
_QUEUED, _GOOD, _SOME = 0.4, 0.25, 0.15
#: A link with a queue ought to be full. It is slow if it carries less than this part of that.
_SLOW = 0.8
#: Losses count on so many ports, each up to so many times: one port may have a trouble of its own.
_LEAST_LOSSES, _LEAST_PORTS, _LOSSES_PER_PORT = 4, 3, 2
#: A probe may be lost this often anywhere. A link's losses must be less likely than that, too.
_USUAL_LOSS, _CHANCE = 0.001, 0.002
#: The way to a lossy link is cleared if it would so seldom lose as little as it did.
_CLEARING_CHANCE = 0.05
#: Links to one router lose alike if each loses this part of what the worst does.
_ALIKE = 0.25


class Kind(Enum):
    DEAD = "dead"
    LOSSY = "lossy"
    SLOW = "slow"


class Fault(NamedTuple):
    kind: Kind
    #: One of these is at fault.
    links: list[int]
    evidence: str


class Usage(NamedTuple):
    """What else is known of the links."""

    #: The part of its rate that a link is known to carry.
    fill: Callable[[int], float]
    #: How full it may be at times, if its senders are able to overfill it at all. Otherwise 0.
    overload: Callable[[int], float]
    #: Links: those that packets have crossed lately, and those that are fought over.
    delivering: Collection[int]
    crowded: Collection[int]
    #: The cables on the ways of stalled queue pairs.
    stalled: Collection[int]


class Judge:
    def __init__(self, tests: list[Test], head: Callable[[int], int], usage: Usage) -> None:
        self._tests = [test for test in tests if len(test.outcomes) >= _LEAST_PROBES]
        self._head = head
        self._usage = usage
        delays = {test: _delays(test) for test in self._tests}
        self._usual_seconds = {test: median(each) for test, each in delays.items() if each}

    def faults(self) -> list[Fault]:
        found: dict[frozenset[int], Fault] = {}
        for test in self._tests:
            if fault := self._fault(test):
                found.setdefault(frozenset(link // 2 for link in fault.links), fault)
        return list(found.values())

    def alive(self) -> set[int]:
        """Return the links that nearly all probes crossed."""
        found: set[int] = set()
        for test in self._tests:
            if test.lost <= _GOOD * len(test.outcomes):
                found.update(_directions(test))
        return found

    def _fault(self, test: Test) -> Fault | None:
        if not self._is_reached(test):
            return None
        answering = [other for other in self._usual_seconds if other.link // 2 != test.link // 2]
        if test not in self._usual_seconds:
            if self._is_dead(test, answering):
                evidence = f"all {len(test.outcomes):,} probes over it were lost"
                return Fault(Kind.DEAD, _suspects(test), evidence)
            if len(test.way) == 1 or not self._is_heard(test, answering):
                return None
        if not answering:
            return None
        usual = median(self._usual_seconds[other] for other in answering)
        before = self._usual_seconds.get(test.before, 0.0) if test.before else 0.0
        late_seconds = _LATE_FACTOR * max(usual, before) + _LATE_SECONDS
        late, lost = _parts_of_time(test, late_seconds)
        # A router that is slow to answer, or rations its answers, does so by all its links.
        siblings = [other for other in answering if other.is_routed and self._meet(other, test)]
        if late + lost >= _QUEUED and (late >= _SOME or test not in self._usual_seconds):
            waits = {other: sum(_parts_of_time(other, late_seconds)) for other in answering}
            least_of_siblings = min((waits[other] for other in siblings), default=0)
            if max(median(waits.values()), least_of_siblings) >= _SOME:
                return None
            return self._queue(test, late + lost, usual)
        if late >= _GOOD or any(link in self._usage.crowded for link in _directions(test)):
            return None
        if siblings and all(_loses_alike(each, test) for each in siblings):
            return None
        return self._loss(test, answering)

    def _meet(self, test: Test, other: Test) -> bool:
        return bool(self._head(other.link) == self._head(test.link))

    def _is_heard(self, test: Test, answering: list[Test]) -> bool:
        """Tell whether the switch at its far end answers probes that come by other links."""
        return any(self._meet(test, other) for other in answering)

    def _is_dead(self, test: Test, answering: list[Test]) -> bool:
        """No probe was answered. That is not enough: a router or a host may filter the answers."""
        if all(link in self._usage.delivering for link in _directions(test)):
            return False
        if any(other.before is test for other in answering):
            return False
        is_stalled = test.link // 2 in self._usage.stalled
        is_heard = self._is_heard(test, answering)
        if len(test.way) == 1:
            return is_stalled and is_heard
        is_used = any(link in self._usage.delivering for link in _directions(test))
        return is_stalled or (is_heard and not is_used)

    def _queue(self, test: Test, queued: float, usual_seconds: float) -> Fault | None:
        """A queue stands at the link for this part of the time."""
        usage = self._usage
        fills = {link: usage.fill(link) for link in _directions(test)}
        if any(usage.overload(link) >= _SLOW * queued for link in fills):
            return None
        if not (fill := max((each for each in fills.values() if each < _SLOW), default=0)):
            return None
        longest = max(outcome.seconds or LOST_AFTER_SECONDS for outcome in test.outcomes)
        evidence = (
            f"probes wait there for {longest * 1e3:.0f} ms{' or more' if test.lost else ''}, and "
            f"take {usual_seconds * 1e3:.0f} ms elsewhere, though it carries only {fill:.0%} of "
            "its rate"
        )
        return Fault(Kind.SLOW, _suspects(test), evidence)

    def _is_reached(self, test: Test) -> bool:
        """Tell whether probes get as far as the link, so that what befalls them is its doing."""
        before = test.before
        if not before:
            return True
        if before not in self._tests or not self._is_reached(before):
            return False
        if before.lost == len(before.outcomes):
            siblings = (other for other in self._tests if other.before is before)
            return any(other in self._usual_seconds for other in siblings)
        return before.lost <= _GOOD * len(before.outcomes) and not self._fault(before)

    def _loss(self, test: Test, controls: list[Test]) -> Fault | None:
        by_port = Counter(each.port for each in test.outcomes if self._was_lost_alone(test, each))
        losses = sum(min(count, _LOSSES_PER_PORT) for count in by_port.values())
        if losses < _LEAST_LOSSES or len(by_port) < _LEAST_PORTS:
            return None
        # Routers of one tier may all ration their answers. And there may be a second bad link.
        controls = [other for other in controls if len(other.way) == len(test.way)]
        controls.sort(key=lambda other: other.lost / len(other.outcomes))
        controls = [other for other in controls if other.lost < _GOOD * len(other.outcomes)]
        if len(controls) > 4:
            controls.pop()
        sent = sum(len(other.outcomes) for other in controls)
        lost = sum(other.lost for other in controls)
        count = len(test.outcomes)
        if not sent or _chance(losses, count * max(lost / sent, _USUAL_LOSS)) > _CHANCE:
            return None
        links = _suspects(test)
        before = test.before
        while before and not _loses_less(before, test):
            links.append(before.link)
            before = before.before
        return Fault(
            Kind.LOSSY,
            links,
            f"{test.lost:,} of {count:,} probes over it were lost, and {lost:,} of {sent:,} over "
            "other links",
        )

    def _was_lost_alone(self, test: Test, outcome: Outcome) -> bool:
        """When an agent or a switch pauses, all that it has under way is lost."""
        if outcome.seconds is not None:
            return False
        kin = [test, *([test.before] if test.before else [])]
        return any(
            other.seconds is not None
            and 0 < other.sent_at - outcome.sent_at < LOST_AFTER_SECONDS / 2
            for each in kin
            for other in each.outcomes
        )


def _delays(test: Test) -> list[float]:
    return [outcome.seconds for outcome in test.outcomes if outcome.seconds is not None]


def _directions(test: Test) -> list[int]:
    return [test.link, test.link ^ 1] if test.is_routed else [test.link]


def _suspects(test: Test) -> list[int]:
    return [test.link, *(2 * cable for cable in sorted(test.or_cables))]


def _parts_of_time(test: Test, late_seconds: float) -> tuple[float, float]:
    """Return those in which probes were late, and lost. More are sent while answers are quick."""
    outcomes = sorted(test.outcomes, key=lambda outcome: outcome.sent_at)
    late = lost = total = 0.0
    for outcome, following in pairwise(outcomes):
        seconds = min(following.sent_at - outcome.sent_at, LOST_AFTER_SECONDS) + 1e-3
        total += seconds
        if outcome.seconds is None:
            lost += seconds
        elif outcome.seconds > late_seconds:
            late += seconds
    return late / total, lost / total


def _loses_less(test: Test, other: Test) -> bool:
    expected = len(test.outcomes) * other.lost / len(other.outcomes)
    return 1 - _chance(test.lost + 1, expected) < _CLEARING_CHANCE


def _loses_alike(test: Test, other: Test) -> bool:
    share = test.lost / len(test.outcomes)
    return test.lost > 1 and share >= _ALIKE * other.lost / len(other.outcomes)


def _chance(events: int, expected: float) -> float:
    """Return that of at least so many, by Poisson's law."""
    return 1 - sum(math.exp(-expected) * expected**k / math.factorial(k) for k in range(events))
