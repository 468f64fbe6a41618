"""Asking switches by probes, and keeping what their answers show of their hashes."""

import logging
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from isn_controller.routing.forwarding import Forwarding
from isn_controller.routing.health import Health
from isn_controller.steering.budget import ReplyBudget
from isn_controller.steering.hashes import SwitchHash
from isn_controller.steering.hops import Hops, ProbeKey
from isn_controller.steering.probes import ANYWHERE, NO_ANSWER, Probe, Probes
from isn_controller.topology.fabric import Fabric

log = logging.getLogger(__name__)

#: It gets the key, the link or else why there is none, and the time. With neither link nor cause,
#: the probe was called off, since its answer might be out of date.
Answered = Callable[[ProbeKey, int | None, str, float], None]
#: A switch that sprays over two links sends so many probes one way once in 2,048 tries.
_SAME_NUMBER_PROBES = 12
_ANY_QP_NUMBER = 0x100
#: What is known of a router is relied on for so long after its last answer.
_FRESH_SECONDS = 2.0


class _Watcher(NamedTuple):
    is_wanted: Callable[[], bool]
    answered: Answered
    learns: bool


class Learning:
    def __init__(
        self,
        fabric: Fabric,
        forwarding: Forwarding,
        health: Health,
        probe_rate: int,
        on_change: Callable[[int, float], None],
    ) -> None:
        """`on_change` hears of a switch whose answers have been forgotten."""
        self._switches = fabric.topology.switches
        self.hops = Hops(fabric, forwarding, health)
        self.probes = Probes(self.hops, ReplyBudget(len(self._switches), probe_rate))
        self.hashes: dict[int, SwitchHash] = {}
        #: By link: when a router last sent a probe across it.
        self.crossed_at: dict[int, float] = {}
        self._health = health
        self._target = forwarding.target
        self._on_change = on_change
        self._watchers: dict[ProbeKey, list[_Watcher]] = {}
        self._recalled: list[tuple[ProbeKey, _Watcher]] = []
        self._changed: set[int] = set()
        self._unsaved: set[int] = set()
        #: By router, the oldest first.
        self._answered_at: dict[int, float] = {}

    @property
    def busy(self) -> bool:
        return self.probes.busy or bool(self._recalled)

    def take_over(self, old: "Learning", now: float) -> None:
        """Count what routers have just answered to the controller that this one replaces."""
        used = zip(old._switches, old.probes.budget.used.tolist(), strict=True)
        by_name = {switch.name: count for switch, count in used}
        self.probes.budget.spend([by_name.get(each.name, 0) for each in self._switches], now)

    def hash_of(self, switch: int) -> SwitchHash:
        if switch not in self.hashes:
            self.hashes[switch] = SwitchHash(switch, self._switches[switch].hash, self.hops)
        return self.hashes[switch]

    def watch(
        self,
        key: ProbeKey,
        is_wanted: Callable[[], bool],
        answered: Answered,
        learns: bool = True,
        router: int = ANYWHERE,
    ) -> None:
        """Send a probe, if it is still wanted when its turn comes. Those with one key are one.

        Without `learns` it only tests a link, and its answer is not taken as knowledge of the hash.
        `router` is where it is expected to end.
        """
        if key not in self._watchers:
            self._watchers[key] = []
            self.probes.ask(key, router)
        self._watchers[key].append(_Watcher(is_wanted, answered, learns))

    def is_pending(self, key: ProbeKey) -> bool:
        return key in self._watchers

    def due(self, now: float, ready: Callable[[int], bool]) -> list[Probe]:
        """Return the probes to send now, about the switches that are ready for them."""
        return self.probes.due(now, ready, self._is_wanted)

    def step(self, now: float) -> None:
        while self._recalled:
            recalled, watcher = self._recalled.pop()
            watcher.answered(recalled, None, "", now)
        for probe_id in self.probes.overdue(now):
            if key := self.probes.key_of(probe_id):
                self.probes.lost(probe_id, any(each.learns for each in self._watchers[key]), now)
                self._answer(key, None, NO_ANSWER, now)
        for key in self.probes.take_stranded(now):
            self._answer(key, None, "the switch is not forwarding by ISN's routes", now)
        old = takewhile(lambda each: each[1] < now - _FRESH_SECONDS, self._answered_at.items())
        for router, _ in list(old):
            del self._answered_at[router]
            self.hashes[router].grow_old()

    def arrived(self, probe_id: int, link: int, now: float) -> None:
        """A programmed switch has caught a probe as it came in by a link."""
        if key := self.probes.key_of(probe_id):
            self.probes.answered(probe_id, link, now)
            if link in self.hops.members(key):
                self._answer(key, link, "", now)
            else:
                self._answer(key, None, "they took a link that the topology does not", now)

    def expired(self, probe_id: int, address: str, port: str, now: float) -> None:
        """The router with this address has reported that a probe's TTL ran out."""
        if not (key := self.probes.key_of(probe_id)):
            return
        error = ""
        if key.ttl == 1:  # it tests the host's own link
            link: int | None = key.ingress
        elif (link := self.hops.link_to(key, address, port)) is not None:
            self.crossed_at[link] = now
            self._health.vouch(link, self._target[key.header.dst])
        else:
            error = f"{address} answered, which the topology does not give as a next hop"
        self.probes.answered(probe_id, link, now)
        self._answer(key, link, error, now)

    def not_sent(self, probe_id: int, error: str, now: float) -> None:
        if key := self.probes.key_of(probe_id):
            self.probes.not_sent(probe_id)
            self._answer(key, None, error, now)

    def forget(self, switch: int, now: float) -> None:
        """The switch's hash or the members of its groups have changed: learn them again."""
        self.hash_of(switch).forget()
        self._learn_again(switch, now)

    def doubt(self, switch: int, now: float) -> None:
        """An answer differs from one that is no longer cached."""
        if switch not in self._changed:
            self.forget(switch, now)

    def reroute(self, changed: dict[int, set[int]], now: float) -> None:
        """Forget how switches hash for these targets. The caller steers those flows again."""

        def is_outdated(key: ProbeKey) -> bool:
            return self._target[key.header.dst] in changed.get(key.switch, ())

        for switch in changed.keys() & self.hashes.keys():
            self.hashes[switch].members_changed(is_outdated)
        self._recall(is_outdated, now)

    def take_changed(self) -> set[int]:
        """Return the switches whose answers have been forgotten since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def take_unsaved(self, most: int) -> Iterator[int]:
        """Yield routers whose fits have changed. A programmed switch is learnt when it connects."""
        for _ in range(min(most, len(self._unsaved))):
            switch = self._unsaved.pop()
            self.hashes[switch].is_unsaved = False
            yield switch

    def _is_wanted(self, key: ProbeKey) -> bool:
        """Tell whether a probe still needs asking. If not, it is forgotten."""
        if any(watcher.is_wanted() for watcher in self._watchers[key]):
            return True
        del self._watchers[key]
        return False

    def _answer(self, key: ProbeKey, link: int | None, error: str, now: float) -> None:
        watchers = self._watchers.pop(key)
        own = self.hash_of(key.switch)
        if link is not None and any(watcher.learns for watcher in watchers):
            if own.learn(key, link, now):
                self._take_change(key, now)
            if key.ttl:
                self._answered_at.pop(key.switch, None)
                self._answered_at[key.switch] = now
                if own.is_unsaved:
                    self._unsaved.add(key.switch)
        for watcher in watchers:
            watcher.answered(key, link, error, now)

    def _take_change(self, key: ProbeKey, now: float) -> None:
        cause = self.hash_of(key.switch).why_unusable(key.header, now)
        self._learn_again(key.switch, now)
        if not cause:
            log.warning("%s hashes differently now; learning again", self.hops.name(key.switch))
        elif key.ttl and self.hops.traffic(key.header) >= 0:
            self._try_one_number(key._replace(qp_number=_ANY_QP_NUMBER))
        else:
            log.warning("%s", cause)

    def _try_one_number(self, key: ProbeKey) -> None:
        """Find out whether a router is unsteady only because probes' queue pair numbers differ."""
        own = self.hash_of(key.switch)
        links: list[int | None] = []

        def answered(_: ProbeKey, link: int | None, error: str, now: float) -> None:
            links.append(link)
            taken = [each for each in links if each is not None]
            is_steady = len(set(taken)) <= 1
            is_shown = len(taken) == _SAME_NUMBER_PROBES
            if is_steady and not is_shown and len(links) < 3 * _SAME_NUMBER_PROBES:
                self.watch(key, lambda: True, answered, learns=False)
                return
            own.steadiness(key.header).hashes_number = is_steady and is_shown
            log.warning("%s", own.trouble)

        self.watch(key, lambda: True, answered, learns=False)

    def _recall(self, which: Callable[[ProbeKey], bool], now: float) -> None:
        for key in self.probes.recall(which, now):
            self._recalled += ((key, watcher) for watcher in self._watchers.pop(key))

    def _learn_again(self, switch: int, now: float) -> None:
        # Probes that are still out may have met the old hash.
        self._recall(lambda key: key.switch == switch, now)
        self._changed.add(switch)
        self._on_change(switch, now)
