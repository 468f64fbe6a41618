"""Rounds of paths that load chosen links, each round using as much of the fabric as it can.

Within a round a cable carries traffic one way only, since ACKs would take 2% from the other.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from typing import NamedTuple

from isn_controller.routing.forwarding import way_back
from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric

#: Less than this part of a link is not worth a flow.
_CRUMB = 0.01


class Way(NamedTuple):
    path: Links
    #: In the units of the links' capacities.
    load: float


def loads(ways: Collection[Way]) -> dict[int, float]:
    totals: dict[int, float] = defaultdict(float)
    for path, load in ways:
        for link in path:
            totals[link] += load
    return totals


class Cover:
    def __init__(self, fabric: Fabric, capacity: Sequence[float]) -> None:
        """`capacity` is by link, and 0 for those that must not be used."""
        graph, switches = fabric.graph, fabric.topology.switches
        self._capacity, self._ports = capacity, fabric.ports
        self._head, self._pod = graph.head.tolist(), graph.pod.tolist()
        self._tier = [*graph.tier.tolist(), 0]  # the last stands for NICs
        self._programmed = [switch.dpid is not None for switch in switches]
        #: By switch: the links that leave it downwards, and upwards.
        self._down: list[list[int]] = [[] for _ in switches]
        self._up: list[list[int]] = [[] for _ in switches]
        for link, head in enumerate(self._head):
            tail = self._head[link ^ 1]
            if (
                capacity[link]
                and tail >= 0
                and abs(step := self._tier[head] - self._tier[tail]) == 1
            ):
                (self._up if step > 0 else self._down)[tail].append(link)
        self._uses: Counter[int] = Counter()
        self._wanted: set[int] = set()
        self._taken: dict[int, float] = {}
        #: A path crosses few of the first, and none of the second.
        self._suspects: Set[int] = frozenset()
        self._avoided: Set[int] = frozenset()
        #: Switches, each with a direction, below which no NIC is free in this round.
        self._spent: set[tuple[int, int]] = set()
        #: By link: the most that hosts can put on it. Those that no path crosses are left out.
        self.reach: dict[int, float] = {}
        for link in (link for link in range(len(capacity)) if capacity[link]):
            if load := sum(way.load for way in self._fill(link)):
                self.reach[link] = load
            self._taken, self._spent = {}, set()

    def rounds(
        self, links: Collection[int], suspects: Set[int] = frozenset()
    ) -> Iterator[list[Way]]:
        """Yield rounds that fill each of these links, by paths that shun other suspects."""
        self._wanted, self._suspects = set(links) & self.reach.keys(), suspects
        while self._wanted:
            self._taken, self._spent, ways = {}, set(), list[Way]()
            for link in sorted(self._wanted, key=self._highest_first):
                if link not in self._wanted or (link in suspects and self._taken.get(link)):
                    continue
                more = self._fill(link)
                if ways and not self._is_full(link):
                    for crossed, load in loads(more).items():
                        self._taken[crossed] = round(self._taken[crossed] - load, 1)
                    if more:
                        self._spent.clear()
                    continue
                ways += more
                self._wanted.discard(link)
                for crossed in loads(more):
                    self._uses[crossed] += 1
                    if self._is_full(crossed) and crossed not in suspects:
                        self._wanted.discard(crossed)
            if ways:
                yield ways

    def _highest_first(self, link: int) -> tuple[int, int]:
        """A path across a high link covers lower ones on its way."""
        return -self._tier[self._head[link]] - self._tier[self._head[link ^ 1]], link

    def _is_full(self, link: int) -> bool:
        return self._taken.get(link, 0) >= self.reach.get(link, 0) * (1 - _CRUMB)

    def _room(self, link: int) -> float:
        room = self._capacity[link] - self._taken.get(link, 0)
        return room if room > _CRUMB * self._capacity[link] and not self._taken.get(link ^ 1) else 0

    def _fill(self, link: int) -> list[Way]:
        ways, shunned = [], self._suspects and self._to_shun(link)
        while self._room(link) and (path := self._across(link, shunned)):
            ways.append(Way(path, load := min(map(self._room, path))))
            for crossed in path:
                self._taken[crossed] = self._taken.get(crossed, 0) + load
        return ways

    def _to_shun(self, link: int) -> Set[int]:
        """Return the suspects, if some path across the link meets no other."""
        taken, self._taken, spent, self._spent = self._taken, {}, self._spent, set()
        possible = self._across(link, self._suspects)
        self._taken, self._spent = taken, spent
        return self._suspects if possible else frozenset()

    def _across(self, link: int, shunned: Set[int]) -> Links:
        """A downward link's path is found as its opposite's is, and turned round."""
        flip = int(self._tier[self._head[link]] < self._tier[self._head[link ^ 1]])
        link, self._avoided = link ^ flip, shunned
        lower, upper = self._head[link ^ 1], self._head[link]
        if upper < 0 or self._tier[upper] != self._tier[lower] + 1:
            return ()
        start = () if lower < 0 else self._descend(self._down[lower], flip ^ 1, "")
        if lower >= 0 and not start:
            return ()
        path = (*way_back(start), link)
        host = self._ports[path[0]].node
        rest = self._onward(link, flip, host)
        may_turn = lower >= 0 and self._room(link) and self._room(link ^ 1)
        if not rest and may_turn and (back := self._descend(self._down[lower], flip, host)):
            rest = (link ^ 1, *back)  # turning back is the only way to test this cable alone
            if not all(self._programmed[self._head[each]] for each in (*path, *rest[:-1])):
                rest = ()
        if not rest:
            return ()
        return way_back((*path, *rest)) if flip else (*path, *rest)

    def _usable(self, links: list[int], flip: int) -> list[int]:
        free = (ln for ln in links if ln ^ flip not in self._avoided and self._room(ln ^ flip))
        return sorted(free, key=lambda link: self._cost(link ^ flip))

    def _cost(self, link: int) -> tuple[bool, bool, int]:
        return link in self._suspects, link not in self._wanted, self._uses[link]

    def _descend(self, links: list[int], flip: int, not_host: str) -> Links:
        """Return links from one of these down to a NIC. With `flip`, traffic will climb them."""
        for link in self._usable(links, flip):
            if (below := self._head[link]) < 0:
                if self._ports[link ^ 1].node != not_host:
                    return (link,)
            elif (below, flip) not in self._spent:
                if rest := self._descend(self._down[below], flip, not_host):
                    return (link, *rest)
                if not self._avoided and not self._usable(self._down[below], flip):
                    self._spent.add((below, flip))
        return ()

    def _onward(self, arrival: int, flip: int, not_host: str) -> Links:
        """Return the rest of a path that has just climbed by a link, as routing would allow it."""
        here, below = self._head[arrival], self._head[arrival ^ 1]
        pod, away = self._pod[self._tier[here] - 1], self._down[here]
        if below >= 0:
            away = [link for link in away if pod[self._head[link]] != pod[below]]
        if rest := self._descend(away, flip, not_host):
            return rest
        for link in self._usable(self._up[here], flip):
            if rest := self._onward(link, flip, not_host):
                return (link, *rest)
        return ()
