"""All steered connections: their searches, the probes that they share, and checks afterwards."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container
from itertools import islice
from typing import NamedTuple

from isn_controller.routing.forwarding import Forwarding
from isn_controller.routing.health import Health
from isn_controller.routing.next_hops import Links
from isn_controller.steering.hashes import News, SwitchHash
from isn_controller.steering.hops import Hop, Hops, ProbeKey
from isn_controller.steering.probes import NO_ANSWER, Probe, Probes
from isn_controller.steering.search import Search
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Header, Protocol

log = logging.getLogger(__name__)

#: Routers do not say when a group's members change, so a few known answers are asked again.
_CHECK_SECONDS, _CHECKS_PER_ROUTER = 1.0, 4
_SEARCHES_PER_SWITCH, _STARTS_PER_STEP = 32, 128


class Outcome(NamedTuple):
    """How far a connection is from its path. It is on it once it sends from `port`."""

    confirmed: bool
    refusal: str = ""
    port: int = 0


class _Watcher(NamedTuple):
    is_wanted: Callable[[], bool]
    answered: Callable[[ProbeKey, int | None, str, float], None]
    learns: bool


class Steering:
    """Connections go by the header that their intent gives. Results gather in `outcomes`."""

    def __init__(
        self, fabric: Fabric, forwarding: Forwarding, health: Health, in_use: Container[Header]
    ) -> None:
        self.outcomes: dict[Header, Outcome] = {}
        self.hops, self.probes = Hops(fabric, forwarding), Probes()
        self._switches, self._in_use = fabric.topology.switches, in_use
        self._health, self._target = health, forwarding.target
        #: By cable: when a router last sent a probe across it.
        self._crossed_at: dict[int, float] = {}
        self._hashes: dict[int, SwitchHash] = {}
        self._searches: dict[Header, Search] = {}
        self._paths: dict[Header, tuple[Links, Callable[[int], bool]]] = {}
        self._through: dict[int, dict[Header, None]] = defaultdict(dict)
        self._waiters: dict[ProbeKey, list[tuple[Search, int] | None]] = {}
        self._watchers: dict[ProbeKey, list[_Watcher]] = {}
        self._recalled: list[tuple[ProbeKey, _Watcher]] = []
        self._changed: set[int] = set()
        #: By the first switch that has a choice: the searches that are yet to start, and under way.
        self._queued: dict[int, dict[Search, None]] = {}
        self._running: dict[int, set[Search]] = defaultdict(set)
        #: The headers that connections have been given, and to whom; and the other way round.
        self._given: dict[Header, Header] = {}
        self._port_of: dict[Header, int] = {}
        self._check_at, self._more_to_start = 0.0, False

    def steer(
        self, header: Header, path: Links, taken: Callable[[int], bool], now: float, port: int = 0
    ) -> bool:
        """Start to move a connection to a path, and tell whether any switch has a say in that.

        `port` is the one that it is thought to be using.
        """
        self._end_search(header)
        if not (hops := self.hops.of_path(header, path)):
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=True)
            return False
        acks = self.hops.of_path(header, path, True) if header.protocol is Protocol.TCP else []
        causes = [
            self.hops.why_unseen(hop) or self.hash_of(hop.switch).why_unusable(now)
            for hop in hops + acks
        ]
        if cause := next(filter(None, causes[: len(hops)]), ""):
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=False, refusal=cause)
            return True
        before = self._port_of.get(header, port)
        search = Search(self, header, hops, [] if any(causes) else acks, before)
        self._searches[header], self._paths[header] = search, (path, taken)
        for hop in search.hops:
            self._through[hop.switch][header] = None
        self.outcomes[header] = Outcome(confirmed=False)
        self._queued.setdefault(hops[0].switch, {})[search] = None
        return True

    def release(self, header: Header) -> None:
        self._end_search(header)
        self.outcomes.pop(header, None)
        self._given.pop(header._replace(src_port=self._port_of.pop(header, 0)), None)

    def forget(self, switch: int, now: float) -> None:
        """The switch's hash or the members of its groups have changed: learn them again."""
        self.hash_of(switch).forget()
        self._learn_again(switch, now)

    def reroute(self, changed: dict[int, set[int]]) -> None:
        """Forget how switches hash for these targets. The caller steers those flows again."""

        def is_outdated(key: ProbeKey) -> bool:
            return self._target[key.header.dst] in changed.get(key.switch, ())

        for switch in changed.keys() & self._hashes.keys():
            self._hashes[switch].members_changed(is_outdated)
        self._recall(is_outdated)

    def doubt(self, switch: int, now: float) -> None:
        """An answer differs from one that is no longer cached."""
        if switch not in self._changed:
            self.forget(switch, now)

    def take_changed(self) -> set[int]:
        """Return the switches whose answers have been forgotten since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def arrived(self, probe_id: int, link: int, now: float) -> None:
        """A programmed switch has caught a probe as it came in by a link."""
        if key := self.probes.land(probe_id):
            if link in self.hops.members(key):
                self._answer(key, link, "", now)
            else:
                self._answer(key, None, "they took a link that the topology does not", now)

    def expired(self, probe_id: int, address: str, now: float) -> None:
        """The router with this address has reported that a probe's TTL ran out."""
        if key := self.probes.land(probe_id):
            error = f"{address} answered, which the topology does not give as a next hop"
            if key.ttl == 1:  # it tests the host's own link
                link: int | None = key.ingress
            elif (link := self.hops.link_to(key, address)) is not None:
                self._crossed_at[link // 2] = now
                self._health.vouch(link, self._target[key.header.dst])
            self._answer(key, link, error, now)

    def failed(self, probe_id: int, error: str, now: float) -> None:
        if key := self.probes.land(probe_id):
            self._answer(key, None, error, now)

    def step(self, now: float) -> None:
        while self._recalled:
            key, watcher = self._recalled.pop()
            watcher.answered(key, None, "", now)
        for probe_id in self.probes.overdue(now):
            self.failed(probe_id, NO_ANSWER, now)
        if now >= self._check_at:
            self._check_at = now + _CHECK_SECONDS
            for switch, headers in self._through.items():
                if headers and self._switches[switch].dpid is None:
                    self._check(switch, headers)

    def start_searches(self, now: float) -> None:
        """Start a bounded number, so that a large job neither stalls a step nor fills memory."""
        allowed = _STARTS_PER_STEP
        for switch in list(self._queued):
            if not allowed:
                break
            queue, running = self._queued.pop(switch), self._running[switch]
            while allowed and queue and len(running) < _SEARCHES_PER_SWITCH:
                del queue[search := next(iter(queue))]
                running.add(search)
                allowed -= 1
                search.start()
                self._report(search, now)
            if queue:
                self._queued[switch] = queue
        self._more_to_start = not allowed

    @property
    def busy(self) -> bool:
        """Whether another step is due soon, with or without events."""
        return self._more_to_start or self.probes.busy or bool(self._recalled)

    def due(self, now: float, ready: Callable[[int], bool]) -> list[Probe]:
        """Return the probes to send now, about the switches that are ready for them."""
        return self.probes.due(now, ready, self._is_wanted)

    def hash_of(self, switch: int) -> SwitchHash:
        if switch not in self._hashes:
            self._hashes[switch] = SwitchHash(switch, self._switches[switch].hash, self.hops)
        return self._hashes[switch]

    def ask(self, key: ProbeKey, waiter: tuple[Search, int] | None) -> None:
        if key not in self._waiters:
            self._waiters[key] = []
            self.probes.ask(key)
        self._waiters[key].append(waiter)

    def watch(
        self,
        key: ProbeKey,
        is_wanted: Callable[[], bool],
        answered: Callable[[ProbeKey, int | None, str, float], None],
        learns: bool = True,
    ) -> None:
        """Send a probe, if it is still wanted when its turn comes.

        `answered` gets the key, the link or else why there is none, and the time. With neither link
        nor cause, the probe was called off, since its answer might be out of date. Without
        `learns` it only tests a link, and its answer is not taken as knowledge of the hash.
        """
        if key not in self._waiters:
            self._waiters[key] = []
            self.probes.ask(key)
        self._watchers.setdefault(key, []).append(_Watcher(is_wanted, answered, learns))

    def is_pending(self, key: ProbeKey) -> bool:
        return key in self._waiters

    def is_free(self, search: Search, port: int) -> bool:
        header = search.header._replace(src_port=port)
        return (
            not self._paths[search.header][1](port)
            and header not in self._in_use
            and self._given.get(header, search.header) == search.header
        )

    def _end_search(self, header: Header) -> None:
        if search := self._searches.pop(header, None):
            self._queued.get(search.hops[0].switch, {}).pop(search, None)
            self._running[search.hops[0].switch].discard(search)
            for link in self._paths.pop(header)[0]:
                self._through.get(self.hops.head(link), {}).pop(header, None)

    def _suspect(self, search: Search, hop: Hop, now: float) -> None:
        """A router will not use the hop's link, so that one or one beyond it has likely failed."""
        path, since = self._paths[search.header][0], self.hash_of(hop.switch).changed_at
        cables = [link // 2 for link in path[path.index(hop.link) : -1]]
        if unseen := [cable for cable in cables if self._crossed_at.get(cable, since) <= since]:
            self._health.suspect(unseen, hop.link, self._target[search.header.dst], now)

    def _report(self, search: Search, now: float) -> None:
        header = search.header
        if search.failure:
            if search.shunned_hop:
                self._suspect(search, search.shunned_hop, now)
            self.release(header)
            self.outcomes[header] = Outcome(confirmed=False, refusal=search.failure)
        elif search.port:
            self._running[search.hops[0].switch].discard(search)
            self._given.pop(header._replace(src_port=self._port_of.get(header, 0)), None)
            self._given[header._replace(src_port=search.port)] = header
            self._port_of[header] = search.port
            self.outcomes[header] = Outcome(confirmed=True, port=search.port)

    def _is_running(self, search: Search) -> bool:
        return search in self._running[search.hops[0].switch]

    def _awaits(self, waiter: tuple[Search, int], key: ProbeKey) -> bool:
        return self._is_running(waiter[0]) and waiter[0].awaits(waiter[1], key)

    def _is_wanted(self, key: ProbeKey) -> bool:
        """Tell whether a probe still needs asking. If not, it is forgotten."""
        # A repeat has no waiter. It serves whichever connections depend on the switch.
        waiters = self._waiters[key] if self._through[key.switch] else ()
        if any(each is None or self._awaits(each, key) for each in waiters):
            return True
        if any(watcher.is_wanted() for watcher in self._watchers.get(key, ())):
            return True
        self._watchers.pop(key, None)
        del self._waiters[key]
        return False

    def _answer(self, key: ProbeKey, link: int | None, error: str, now: float) -> None:
        switch, waiters = key.switch, self._waiters.pop(key)
        watchers = self._watchers.pop(key, ())
        news = News.NONE
        if link is not None and (waiters or any(watcher.learns for watcher in watchers)):
            news = self.hash_of(switch).learn(key, link, now)
        if news is News.CHANGED:
            cause = self.hash_of(switch).why_unusable(now)
            log.warning(cause or f"{self.hops.name(switch)} hashes differently now; learning again")
            self._learn_again(switch, now)
        elif news is News.CRC_TRUSTED:
            for search in [self._searches[header] for header in self._through[switch]]:
                if self._is_running(search):
                    search.start()
                    self._report(search, now)
        for search, port in filter(None, waiters):
            if self._awaits((search, port), key):
                search.answer(port, key, link, error)
                self._report(search, now)
        for watcher in watchers:
            watcher.answered(key, link, error, now)

    def _recall(self, which: Callable[[ProbeKey], bool]) -> None:
        for key in self.probes.recall(which):
            del self._waiters[key]
            self._recalled += ((key, watcher) for watcher in self._watchers.pop(key, ()))

    def _learn_again(self, switch: int, now: float) -> None:
        # Probes that are still out may have met the old hash. Their searches all start afresh.
        self._recall(lambda key: key.switch == switch)
        self._changed.add(switch)
        for header in list(self._through[switch]):
            self.steer(header, *self._paths[header], now, self._searches[header].before)

    def _check(self, switch: int, headers: dict[Header, None]) -> None:
        chosen = list(islice(headers, _CHECKS_PER_ROUTER))
        for header in chosen:
            headers[header] = headers.pop(header)  # its next turn comes after all others'
        for header in (chosen * _CHECKS_PER_ROUTER)[:_CHECKS_PER_ROUTER]:
            search = self._searches[header]
            if search.port and (key := search.witness(switch)):
                self.ask(key, None)
