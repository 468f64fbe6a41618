"""Testing a job's links with probes, one link at a time.

A switch that ISN programs sends a probe over one link, and the next one catches it. A router only
answers a TTL that runs out, and its answer has to come back. From a switch down to a host there is
as a rule one way, so every cable is tested from a host below it, there and back, and is compared
with the part of the way that comes before it. A lost probe does not say where it was going, so
ports that lead over the link are found first.
"""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_common.rate_limit import RateLimit
from isn_controller.controller import Controller
from isn_controller.routing.forwarding import way_back
from isn_controller.routing.next_hops import Links
from isn_controller.steering.hops import ProbeKey
from isn_controller.steering.probes import ANYWHERE, LOST_AFTER_SECONDS, NO_ANSWER
from isn_controller.topology.headers import FIRST_STEERED_PORT, ROCE_PORT, Header, Protocol

MOST_LINKS = 64
#: Probes a second: in all, and that end at one programmed switch.
_RATE, _SWITCH_RATE = 500, 300
#: Of what a router may be asked. The rest is left to the checks that steering makes.
_ROUTER_SHARE = 0.85
_ROUTER_BURST = 4
#: So many await their answers, so that they do not queue in an agent. One that is late makes way.
_AT_ONCE, _MAKES_WAY_SECONDS = 16, 0.2
_SEARCH_SECONDS, _TEST_SECONDS, _CONTROL_SECONDS = 3.0, 7.0, 5.0
#: A link that has lost a probe has this much longer.
_PURSUIT_SECONDS = 5.0
_PORTS_PER_LINK = 8
#: A link that none of this many probes for each next hop has taken is not in use.
_TRIES_PER_MEMBER = 14
#: Every link gets the first number of probes, this far apart. A loss of 2% takes the second.
_FEW, _GAP_SECONDS, _MANY = 20, 0.1, 600
_ENOUGH_LOSSES = 10
_ENOUGH_FOR_ONE_LOSS = 400
#: A link that loses some probes is compared with so many of its tier, by so many probes each.
_CONTROLS, _CONTROL_PROBES = 8, 80


class Outcome(NamedTuple):
    sent_at: float
    port: int
    #: None if it was lost.
    seconds: float | None


@dataclass(eq=False)
class Test:
    """Of the last link of `way`. On routers the way begins at the header's source."""

    way: Links
    header: Header
    is_routed: bool
    #: That of the way without its last link.
    before: "Test | None"
    #: Other cables by which the answers may have come back.
    or_cables: set[int]
    ports: list[int] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    lost: int = 0

    @property
    def link(self) -> int:
        return self.way[-1]


@dataclass
class _Choices:
    """Where one switch sends each port that has been tried."""

    ports: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    unanswered: list[int] = field(default_factory=list)
    tried: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Survey:
    def __init__(self, controller: Controller, wake: Callable[[], None]) -> None:
        self.tests: list[Test] = []
        #: By link that its router sends nothing over: the links after it. BGP also leaves a link
        #: that leads only to failed ones.
        self.unused: dict[int, Links] = {}
        #: How many links were not tested, by reason.
        self.untested = Counter[str]()
        self.probes = 0
        self._tracer = controller.tracer
        self._learning = controller.learning
        self._graph = controller.network.cabled.graph
        self._with_agents = {nic for each in controller.telemetry.values() for nic in each.nics}
        self._wake = wake
        self._loop = asyncio.get_running_loop()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._total = RateLimit(_RATE, _AT_ONCE)
        self._by_switch: dict[int, RateLimit] = defaultdict(
            lambda: RateLimit(_SWITCH_RATE, _AT_ONCE)
        )
        self._by_router: dict[int, RateLimit] = defaultdict(
            lambda: RateLimit(_ROUTER_SHARE * controller.settings.probe_rate, _ROUTER_BURST)
        )
        self._pursued: set[Test] = set()
        self._has_found_loss = False
        self._until = 0.0
        self._tests: dict[Links, Test] = {}
        self._choices: dict[tuple[Links, int], _Choices] = defaultdict(_Choices)
        self._ports = random.sample(range(FIRST_STEERED_PORT, 1 << 16), 4096)

    async def run(
        self,
        paths: list[tuple[Header, Links]],
        troubled: Collection[int],
        thorough: Collection[int],
    ) -> None:
        """Test the links of these paths, the first ones first.

        `troubled` NICs are poor places to test from. `thorough` cables may have a slight loss.
        """
        own_headers = self._choose(paths, troubled)
        self._until = self._loop.time() + _SEARCH_SECONDS
        await asyncio.gather(*map(self._find_ports, self._tests.values()))
        for test in list(self._tests.values()):
            if not test.ports and test.link in own_headers and test.link not in self.unused:
                self._use_own_header(test, *own_headers[test.link])
        self._until = self._loop.time() + _TEST_SECONDS + _PURSUIT_SECONDS
        ready = [test for test in self._tests.values() if test.ports]
        await asyncio.gather(*(self._test(test, test.link // 2 in thorough) for test in ready))
        self._until = self._loop.time() + _CONTROL_SECONDS
        await asyncio.gather(
            *(self._top_up(*each) for each in _controls(ready, self._head).items())
        )
        self.tests = [test for test in ready if test.outcomes]
        chosen = {test.link for test in self._tests.values()}
        if missed := chosen - {test.link for test in self.tests} - self.unused.keys():
            self.untested["no probe could be sent over them in time"] += len(missed)

    def _choose(
        self, paths: list[tuple[Header, Links]], troubled: Collection[int]
    ) -> dict[int, tuple[Header, Links]]:
        """Make the tests. Return, by link, a queue pair's own header and way over it."""
        nic_link = self._graph.nic_link
        origins: dict[int, int] = {}
        nics = dict.fromkeys(nic for header, _ in paths for nic in header[:2])
        for nic in sorted(nics, key=lambda nic: nic in troubled):
            if nic in self._with_agents:
                origins.setdefault(self._head(nic_link[nic]), nic)
        reasons: dict[int, str] = {}
        own_headers: dict[int, tuple[Header, Links]] = {}
        for header, path in paths:
            for src, dst, way in self._ways(header, path):
                link = way[-1]
                if src == header.src and header.src_port:
                    own_headers.setdefault(link, (header, way))
                if reasons.get(link) == "":
                    continue
                if self._is_routed(way) and len(way) > 1:
                    src = origins.get(self._head(way[0]), src)
                    way = (int(nic_link[src]), *way[1:])
                probing = Header(src, dst, Protocol.UDP, 0, ROCE_PORT)
                reasons[link] = self._why_not(probing, way)
                if not reasons[link]:
                    self._make_test(probing, way)
        self.untested.update(filter(None, reasons.values()))
        return own_headers

    def _ways(self, header: Header, path: Links) -> Iterator[tuple[int, int, Links]]:
        """Yield, for each link of a path, the NICs and the way by which to test it."""
        half = len(path) // 2
        for src, dst, links in ((*header[:2], path), (header.dst, header.src, way_back(path))):
            for length in range(1, half + 1):
                if self._is_routed(links[:length]):
                    yield src, dst, links[:length]
        for length in range(2, len(path)):
            if not self._is_routed(path[:length]):
                yield header.src, header.dst, path[:length]

    def _why_not(self, header: Header, way: Links) -> str:
        hop = self._tracer.hop(header, way[:-1] or way)
        if len(way) == 1:
            hop = hop._replace(ingress=way[0], among=way)
        if why := self._tracer.why_no_probes(hop):
            return why
        if len(way) > 1:
            if way[-1] not in hop.among:
                return "they are out of service"
            if why := self._tracer.why_not_asked(header, hop, self._loop.time()):
                return why
            if why := self._learning.hops.why_blurred(hop.among):
                return why
        if hop.ttl and header.src not in self._with_agents:
            return "no agent runs on the job's hosts below them"
        if len(self._tests) >= MOST_LINKS:
            return f"one answer tests about {MOST_LINKS}, the likeliest first"
        return ""

    def _make_test(self, header: Header, way: Links) -> Test:
        if way not in self._tests:
            is_routed = self._is_routed(way)
            before = self._make_test(header, way[:-1]) if is_routed and len(way) > 1 else None
            others = self._ways_down(way, header.src) if is_routed else set()
            self._tests[way] = Test(way, header, is_routed, before, others)
        return self._tests[way]

    def _ways_down(self, way: Links, nic: int) -> set[int]:
        """Return the cables, other than the way's own, that lead from its end down to the NIC."""
        home = Header(nic, nic, Protocol.UDP, 0, ROCE_PORT)
        found: set[int] = set()
        arrivals = {way[-1]}
        for _ in way[1:]:
            arrivals = {link for each in arrivals for link in self._tracer.hop(home, (each,)).among}
            found |= {link // 2 for link in arrivals}
        return found - {link // 2 for link in way}

    def _use_own_header(self, test: Test, header: Header, way: Links) -> None:
        """It is the one header that is known to cross a link which answers no probe."""
        if test.is_routed and header.src not in self._with_agents:
            return
        own: Test | None = self._make_test(header, way) if test.is_routed else test
        if own and not own.ports:
            own.header = header
            own.ports = [header.src_port]
        while own and (own := own.before):
            if not own.ports:
                own.header = header
                own.ports = [header.src_port]

    async def _find_ports(self, test: Test) -> None:
        found = await self._ports_over(test.header, test.way, _PORTS_PER_LINK)
        if not found and len(test.way) > 1:
            # If one next hop alone was never heard from, the lost probes probably went there.
            choices = self._choices_at(test.header, test.way)
            among = self._tracer.hop(test.header, test.way[:-1]).among
            if all(choices.ports[link] for link in among if link != test.link):
                found = choices.unanswered
        test.ports = found[:_PORTS_PER_LINK]

    def _choices_at(self, header: Header, way: Links) -> _Choices:
        return self._choices[way[:-1], header.dst]

    async def _ports_over(self, header: Header, way: Links, count: int) -> list[int]:
        """Return about so many source ports that lead over the way's last link."""
        among = self._tracer.hop(header, way[:-1]).among if len(way) > 1 else way
        is_routed = self._is_routed(way)

        async def candidates(count: int) -> list[int]:
            if is_routed and len(way) > 2:
                return await self._ports_over(header, way[:-1], count)
            return self._ports[:count]

        if len(among) == 1:
            return await candidates(count)
        choices = self._choices_at(header, way)
        found = choices.ports[way[-1]]
        most = max(_TRIES_PER_MEMBER, 2 * count) * len(among)

        def wants_more() -> bool:
            may_be_unused = is_routed and len(way) == 2 and not choices.unanswered
            is_any_unseen = not all(choices.ports[link] for link in among)
            return len(found) < count or (may_be_unused and is_any_unseen)

        async with choices.lock:
            while wants_more() and choices.tried < most and self._loop.time() < self._until:
                wanted = choices.tried + _PORTS_PER_LINK * len(among)
                if not (ports := (await candidates(wanted))[choices.tried : wanted]):
                    break
                choices.tried += len(ports)
                await asyncio.gather(*(self._try_port(header, way, port) for port in ports))
                if not found and len(choices.unanswered) >= _PORTS_PER_LINK // 2:
                    break
        answers = sum(map(len, choices.ports.values()))
        if is_routed and not choices.unanswered and answers >= _TRIES_PER_MEMBER * len(among):
            for link in among:
                if not choices.ports[link]:
                    self.unused[link] = tuple(self._tracer.hop(header, (*way[:-1], link)).among)
        return list(found)

    async def _try_port(self, header: Header, way: Links, port: int) -> None:
        key = self._key(header, way, port)
        link = self._learning.hash_of(key.switch).known(key)
        outcome = None
        if link is None:
            link, outcome = await self._probe(key, ANYWHERE)
        choices = self._choices_at(header, way)
        if link is not None:
            choices.ports[link].append(port)
        elif outcome:
            choices.unanswered.append(port)

    async def _test(self, test: Test, is_thorough: bool) -> None:
        idle_ports = asyncio.Queue[int]()
        for port in test.ports:
            idle_ports.put_nowait(port)

        async def send(port: int) -> None:
            await self._send(test, port)
            idle_ports.put_nowait(port)

        sending: list[asyncio.Task[None]] = []
        for number in range(_MANY):
            if number == _FEW:
                await asyncio.gather(*sending)
            if number >= _FEW and not await self._deserves_more(test, is_thorough):
                break
            port = await idle_ports.get()
            if self._loop.time() >= self._until:
                break
            sending.append(asyncio.create_task(send(port)))
            if number < _FEW:
                await asyncio.sleep(_GAP_SECONDS)
        self._pursued.discard(test)
        await asyncio.gather(*sending)

    async def _top_up(self, test: Test, count: int) -> None:
        async def send_from(port: int) -> None:
            for _ in range((count - len(test.outcomes)) // len(test.ports)):
                if test.lost < _ENOUGH_LOSSES:
                    await self._send(test, port)

        await asyncio.gather(*map(send_from, test.ports))

    async def _send(self, test: Test, port: int) -> None:
        key = self._key(test.header, test.way, port)
        link, outcome = await self._probe(key, self._head(test.link))
        if outcome and link in (None, test.link):
            test.outcomes.append(outcome)
            test.lost += link is None

    async def _deserves_more(self, test: Test, is_thorough: bool) -> bool:
        """Links that have lost a probe get the time that is left. Others wait for them."""
        if len(test.ports) < 2:
            return False
        if test.lost >= _ENOUGH_LOSSES:
            self._has_found_loss = True
            return False
        if test.lost:
            self._pursued.add(test)
            return test.lost > 1 or len(test.outcomes) < _ENOUGH_FOR_ONE_LOSS
        while is_thorough and self._pursued and not test.lost:
            await asyncio.sleep(_GAP_SECONDS)
        has_time = self._loop.time() < self._until - _PURSUIT_SECONDS
        return is_thorough and has_time and not self._has_found_loss

    async def _probe(self, key: ProbeKey, far_end: int) -> tuple[int | None, Outcome | None]:
        """Return the link that it took, and how it fared unless that tells nothing of a link."""
        loop = self._loop
        answer: asyncio.Future[tuple[int | None, str, float]] = loop.create_future()

        def answered(link: int | None, error: str) -> None:
            if not answer.done():
                answer.set_result((link, error, loop.time()))

        sent_at = 0.0

        def sending() -> bool:
            nonlocal sent_at
            sent_at = loop.time()
            return not answer.cancelled()

        by_switch = self._by_router if key.ttl and far_end != ANYWHERE else self._by_switch
        await self._take_turn(by_switch[key.switch if far_end == ANYWHERE else far_end])
        async with self._slots:
            await self._take_turn(self._total)
            if (sent_at := loop.time()) >= self._until:
                return None, None
            self._tracer.test_link(key, far_end, sending, answered)
            self._wake()
            await asyncio.wait([answer], timeout=_MAKES_WAY_SECONDS)
        await asyncio.wait([answer], timeout=2 * LOST_AFTER_SECONDS)
        link, error, at = answer.result() if answer.done() else (None, "", sent_at)
        answer.cancel()
        if link is None and error != NO_ANSWER:
            return None, None
        self.probes += 1
        return link, Outcome(sent_at, key.header.src_port, None if link is None else at - sent_at)

    async def _take_turn(self, limit: RateLimit) -> None:
        """Wait for it in the order of asking, but not past the end."""
        now = self._loop.time()
        delay = min(limit.delay(now), self._until - now)
        limit.spend(1)
        if delay > 0:
            await asyncio.sleep(delay)

    def _key(self, header: Header, way: Links, port: int) -> ProbeKey:
        header = header._replace(src_port=port)
        if len(way) == 1:
            return ProbeKey(self._head(way[0]), way[0], header, 1)
        return self._tracer.hop(header, way[:-1]).key(header, port)

    def _is_routed(self, way: Links) -> bool:
        """Tell whether its last link leaves a router, or leads from a host to one."""
        return bool(self._learning.hops.ttl(way[:-1] or way))

    def _head(self, link: int) -> int:
        return self._learning.hops.head(link)


def _controls(tests: list[Test], head: Callable[[int], int]) -> dict[Test, int]:
    """Return how many probes each test needs, for slight losses to be placed."""
    wanted: dict[Test, int] = {}
    for test in tests:
        if 2 < test.lost < len(test.outcomes) / 4:
            peers = [other for other in tests if len(other.way) == len(test.way)]
            peers.sort(key=lambda other: head(other.link) != head(test.link))
            wanted = dict.fromkeys(peers[:_CONTROLS], _CONTROL_PROBES) | wanted
            before: Test | None = test
            while before and (before := before.before):
                wanted[before] = max(wanted.get(before, 0), len(test.outcomes))
    return wanted
