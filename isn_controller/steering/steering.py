"""All steered connections: their searches, the ports that they hold, and checks afterwards."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from itertools import islice
from typing import NamedTuple

from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.steering.diversions import Placement, least_crowded, with_ends_of
from isn_controller.steering.hops import Hop
from isn_controller.steering.learning import Learning
from isn_controller.steering.search import Search
from isn_controller.topology.headers import Header, Protocol

#: Routers do not say when a group's members change, so a few known answers are asked again.
_CHECK_SECONDS = 1.0
_CHECKS_PER_ROUTER = 4
_MOST_CHECKS = 400
_SEARCHES_PER_SWITCH = 64
_STARTS_PER_STEP = 128


class Outcome(NamedTuple):
    """How far a connection is from its path. It is on it once it sends from `port`."""

    confirmed: bool
    refusal: str = ""
    port: int = 0


class Terms(NamedTuple):
    """On what terms a connection is steered."""

    is_taken: Callable[[int], bool] = lambda port: False
    #: With one, it may be given another path than the planned one.
    placement: Placement | None = None
    #: Without this it is enough to reach the right routers, if their links cannot be told apart.
    needs_links: bool = True


class Steering:
    """Connections go by the header that their intent gives. Results gather in `outcomes`."""

    def __init__(self, network: Network, in_use: Container[Header], probe_rate: int) -> None:
        self.outcomes: dict[Header, Outcome] = {}
        self.learning = Learning(
            network.fabric, network.forwarding, network.health, probe_rate, self._steer_again
        )
        self._hops = self.learning.hops
        self._switches = network.fabric.topology.switches
        self._in_use = in_use
        self._health = network.health
        self._target = network.forwarding.target
        self._searches: dict[Header, Search] = {}
        self._terms: dict[Header, Terms] = {}
        self._through: dict[int, dict[Header, None]] = defaultdict(dict)
        #: By the first switch that has a choice: the searches that are yet to start, and under way.
        self._queued: dict[int, dict[Search, None]] = {}
        self._running: dict[int, set[Search]] = defaultdict(set)
        #: By their leaves: the searches that have not ended, and could exchange their paths.
        self._twins: dict[Hashable, dict[Search, None]] = defaultdict(dict)
        #: The headers that connections have been given, and to whom; and the other way round.
        self._given: dict[Header, Header] = {}
        self._port_of: dict[Header, int] = {}
        self._check_at = 0.0
        self._more_to_start = False

    @property
    def busy(self) -> bool:
        """Whether another step is due soon, with or without events."""
        return self._more_to_start or self.learning.busy

    def steer(self, header: Header, path: Links, terms: Terms, now: float, port: int = 0) -> bool:
        """Start to move a connection to a path, and tell whether any switch has a say in that.

        `port` is the one that it is thought to be using.
        """
        self._end_search(header)
        if not (hops := self._hops.of_path(header, path)):
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=True)
            return False
        if cause := self._why_not(header, hops, now):
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=False, refusal=cause)
            return True
        acks = self._hops.of_path(header, path, True) if header.protocol is Protocol.TCP else []
        if self._why_not(header, acks, now):
            acks = []
        search = Search(self, header, path, hops, acks, self._port_of.get(header, port))
        self._searches[header] = search
        self._terms[header] = terms
        self._enter(search)
        if terms.placement:
            self._twins[self._leaves(search)][search] = None
        self.outcomes[header] = Outcome(confirmed=False)
        self._queued.setdefault(hops[0].switch, {})[search] = None
        return True

    def hurry(self, header: Header, now: float) -> None:
        """Have a connection take the best path that has been found for it."""
        if (search := self._searches.get(header)) and self.is_running(search):
            search.hurry()
            self.report(search, now)

    def release(self, header: Header) -> None:
        self._end_search(header)
        self.outcomes.pop(header, None)
        self._given.pop(header._replace(src_port=self._port_of.pop(header, 0)), None)

    def step(self, now: float) -> None:
        self.learning.step(now)
        if now >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            routers = [each for each in self._through if self._switches[each].dpid is None]
            for switch in routers[: _MOST_CHECKS // _CHECKS_PER_ROUTER]:
                if headers := self._through.pop(switch):
                    self._through[switch] = headers  # its next turn comes after all others'
                    self._check(switch, headers)
        self._start_searches(now)

    # What searches ask.

    def is_running(self, search: Search) -> bool:
        return search in self._running[search.hops[0].switch]

    def is_free(self, search: Search, port: int) -> bool:
        header = search.header._replace(src_port=port)
        return (
            not self._terms[search.header].is_taken(port)
            and header not in self._in_use
            and self._given.get(header, search.header) == search.header
        )

    def divert(self, search: Search, ways: list[Links], at_any_cost: bool) -> bool:
        placement = self._terms[search.header].placement
        if not placement or placement.kind is None:
            return False
        if len(ways) == 1 and (twin := self._twin_on(search, placement, ways[0])):
            path = search.path
            self._move(search, with_ends_of(twin.path, path), False)
            self._move(twin, with_ends_of(path, twin.path), False)
            return True
        dst = search.header.dst
        if found := least_crowded(self._hops, placement, search.path, dst, ways, at_any_cost):
            self._move(search, found[0], found[1] > 0)
        return bool(found)

    def report(self, search: Search, now: float) -> None:
        header = search.header
        if not search.done:
            return
        failure = search.failure
        if not failure and self._terms[header].needs_links:
            failure = self._hops.why_blurred(search.path)
        if failure:
            if search.shunned_hop:
                self._suspect(search, search.shunned_hop, now)
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=False, refusal=failure)
            return
        self._stop(search)
        self._given.pop(header._replace(src_port=self._port_of.get(header, 0)), None)
        self._given[header._replace(src_port=search.port)] = header
        self._port_of[header] = search.port
        self.outcomes[header] = Outcome(confirmed=True, port=search.port)

    def _why_not(self, header: Header, hops: list[Hop], now: float) -> str:
        for hop in hops:
            own = self.learning.hash_of(hop.switch)
            if cause := self._hops.why_unseen(hop) or own.why_unusable(header, now):
                return cause
        return ""

    def _start_searches(self, now: float) -> None:
        """Start a bounded number, so that a large job neither stalls a step nor fills memory."""
        allowed = _STARTS_PER_STEP
        for switch in list(self._queued):
            if not allowed:
                break
            queue = self._queued.pop(switch)
            running = self._running[switch]
            while allowed and queue and len(running) < _SEARCHES_PER_SWITCH:
                del queue[search := next(iter(queue))]
                running.add(search)
                allowed -= 1
                search.start()
                self.report(search, now)
            if queue:
                self._queued[switch] = queue
        self._more_to_start = not allowed

    def _leaves(self, search: Search) -> tuple[int, int]:
        return self._target[search.header.src], self._target[search.header.dst]

    def _twin_on(self, search: Search, placement: Placement, way: Links) -> Search | None:
        """Return a search between the same leaves, which has found nothing yet on this way."""
        if self._hops.why_blurred(way[-1:]):
            return None
        for other in self._twins[self._leaves(search)]:
            if other.path[1 : len(way)] == way[1:] and other is not search:
                theirs = self._terms[other.header].placement
                if theirs and theirs.kind == placement.kind and not other.has_passed(0):
                    return other
        return None

    def _move(self, search: Search, path: Links, is_compromise: bool) -> None:
        placement = self._terms[search.header].placement
        assert placement
        placement.move(path, is_compromise)
        self._leave(search)
        search.retarget(path)
        self._enter(search)

    def _enter(self, search: Search) -> None:
        for hop in search.hops:
            self._through[hop.switch][search.header] = None

    def _leave(self, search: Search) -> None:
        for link in search.path:
            self._through.get(self._hops.head(link), {}).pop(search.header, None)

    def _stop(self, search: Search) -> None:
        self._queued.get(search.hops[0].switch, {}).pop(search, None)
        self._running[search.hops[0].switch].discard(search)
        leaves = self._leaves(search)
        self._twins[leaves].pop(search, None)
        if not self._twins[leaves]:
            del self._twins[leaves]

    def _end_search(self, header: Header) -> None:
        if search := self._searches.pop(header, None):
            self._stop(search)
            self._leave(search)
            del self._terms[header]

    def _suspect(self, search: Search, hop: Hop, now: float) -> None:
        """A router will not use the hop's link, so that one or one beyond it has likely failed."""
        since = self.learning.hash_of(hop.switch).changed_at
        crossed_at = self.learning.crossed_at
        unseen = [
            link // 2
            for link in search.path[search.path.index(hop.link) : -1]
            if max(crossed_at.get(link, since), crossed_at.get(link ^ 1, since)) <= since
        ]
        if unseen:
            self._health.suspect(unseen, hop.link, self._target[search.header.dst], now)

    def _steer_again(self, switch: int, now: float) -> None:
        for header in list(self._through.get(switch, ())):
            search = self._searches[header]
            self.steer(header, search.path, self._terms[header], now, search.before)

    def _check(self, switch: int, headers: dict[Header, None]) -> None:
        chosen = list(islice(headers, _CHECKS_PER_ROUTER))
        for header in chosen:
            headers[header] = headers.pop(header)  # its next turn comes after all others'
        for header in (chosen * _CHECKS_PER_ROUTER)[:_CHECKS_PER_ROUTER]:
            search = self._searches[header]
            if search.port and (key := search.witness(switch)):
                self.learning.watch(key, lambda: bool(headers), lambda *_: None)
