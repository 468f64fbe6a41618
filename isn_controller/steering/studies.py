"""Learning routers' hashes before a job needs them.

A rank waits only a moment for its port. So each leaf is studied as soon as one of its hosts has an
agent, with probes like RoCE's. If its hash is linear, ports can be aimed at each router above it,
and those are studied in turn.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from isn_common.rate_limit import RateLimit
from isn_controller.allocator.graph import NO_LINK
from isn_controller.allocator.ports import Ports
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.steering.candidates import candidates
from isn_controller.steering.hashes import SwitchHash
from isn_controller.steering.hops import Hop, ProbeKey
from isn_controller.steering.learning import Learning
from isn_controller.steering.probes import PORT_TAKEN
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol

#: Studies leave most of the probes to jobs.
_PER_SECOND = 1000
_AT_ONCE = 8
_MOST_STUDIES = 32
_REVIEW_SECONDS = 1.0
_UPPER_PER_REVIEW = 64
#: A study that could not finish is tried again after this.
_RETRY_SECONDS = 60.0
#: A linear fit takes about one probe for each next hop, and the rest of these.
_PROBES_PER_CHOICE = 4
_SPARE_PROBES = 96


@dataclass(eq=False)
class _Study:
    header: Header
    #: The hops that have a choice, up to the router that is studied. Its own has no link.
    hops: list[Hop]
    #: The links from the host to that router.
    way: Links
    probes: int = 0
    under_way: int = 0
    answered: list[ProbeKey] = field(default_factory=list)
    lost: set[int] = field(default_factory=set)
    error: str = ""

    @property
    def switch(self) -> int:
        return self.hops[-1].switch


class _State(NamedTuple):
    """A study is out of date once any of these changes."""

    members: Links
    changed_at: float
    is_known: bool

    @classmethod
    def of(cls, own: SwitchHash, members: Links) -> "_State":
        return cls(members, own.changed_at, own.predicts(members) or own.is_not_linear(members))


class Studies:
    def __init__(self, network: Network, learning: Learning) -> None:
        #: By router: why its last study came to nothing.
        self.failures: dict[int, str] = {}
        self.is_paused = False
        self._network = network
        self._learning = learning
        self._hops = learning.hops
        self._is_router = [switch.dpid is None for switch in network.cabled.topology.switches]
        #: By leaf, and then by NIC: how many agents can send its probes.
        self._origins: dict[int, dict[int, int]] = {}
        #: By leaf; and the cables that were out of service when one was found to have none.
        self._far_nic: dict[int, int | None] = {}
        self._out: set[int] = set()
        #: By router above the leaves: how it was last reached.
        self._upper: dict[int, tuple[Header, list[Hop], Links]] = {}
        self._queued: deque[_Study] = deque()
        self._running: list[_Study] = []
        #: By router: what its last study was of, and when another may begin all the same.
        self._studied: dict[int, tuple[_State, float]] = {}
        self._limit = RateLimit(_PER_SECOND, _AT_ONCE * _MOST_STUDIES)
        self._review_at = 0.0

    @property
    def busy(self) -> bool:
        return not self.is_paused and bool(self._queued or self._running)

    def count_agent(self, nics: Iterable[int], change: int) -> None:
        """An agent with these NICs has come, or with -1 gone."""
        for nic in nics:
            link = int(self._network.cabled.graph.nic_link[nic])
            if link == NO_LINK or not self._is_router[leaf := self._hops.head(link)]:
                continue
            agents = self._origins.setdefault(leaf, {})
            agents[nic] = agents.get(nic, 0) + change
            if not agents[nic]:
                del agents[nic]

    def step(self, now: float) -> None:
        if self.is_paused:
            return
        if now >= self._review_at:
            self._review_at = now + _REVIEW_SECONDS
            self._review(now)
        while self._queued and len(self._running) < _MOST_STUDIES:
            self._running.append(self._queued.popleft())
        for study in list(self._running):
            if self._learning.probes.is_throttled or self._limit.delay(now):
                return
            if not study.under_way:
                self._go_on(study, now)

    def _review(self, now: float) -> None:
        if self._out != self._network.health.out.keys():
            self._out = set(self._network.health.out)
            self._far_nic = {leaf: nic for leaf, nic in self._far_nic.items() if nic is not None}
        for leaf, nics in self._origins.items():
            self._consider_leaf(leaf, nics, now)
        for switch in list(islice(self._upper, _UPPER_PER_REVIEW)):
            header, hops, way = self._upper[switch] = self._upper.pop(switch)
            if header.src in self._origins[hops[0].switch]:
                self._consider(header, hops, way, now)

    def _consider_leaf(self, leaf: int, nics: Iterable[int], now: float) -> None:
        graph = self._network.fabric.graph
        src = next((nic for nic in nics if graph.capacity_bps[graph.nic_link[nic]]), None)
        if src is not None and (dst := self._far_from(leaf)) is not None:
            header = Header(src, dst, Protocol.UDP, 0, ROCE_PORT)
            self._consider(header, [], (int(graph.nic_link[src]),), now)

    def _far_from(self, leaf: int) -> int | None:
        """Return a NIC that the leaf reaches by the highest tier."""
        if leaf not in self._far_nic:
            graph = self._network.cabled.graph
            cabled = np.flatnonzero(graph.nic_link != NO_LINK)
            leaves, places = np.unique(graph.head[graph.nic_link[cabled]], return_index=True)
            distance = (graph.pod[:, leaves] != graph.pod[:, [leaf]]).sum(axis=0)
            nics = cabled[places[np.argsort(-distance, kind="stable")]].tolist()
            next_links = self._network.forwarding.next_links
            self._far_nic[leaf] = next((n for n in nics if len(next_links(leaf, n)) > 1), None)
        return self._far_nic[leaf]

    def _consider(self, header: Header, hops: list[Hop], way: Links, now: float) -> None:
        switch = self._hops.head(way[-1])
        among = self._hops.next_links(way, header.dst)
        if len(among) < 2 or not self._is_router[switch]:
            return
        if hops:
            self._upper[switch] = header, hops, way
        own = self._learning.hash_of(switch)
        state = _State.of(own, among)
        last_state, again_at = self._studied.get(switch, (None, 0.0))
        if own.why_unusable(header, now) or (state == last_state and now < again_at):
            return
        if any(study.switch == switch for study in self._running):
            return
        self._studied[switch] = state, np.inf
        hop = Hop(switch, way[-1], NO_LINK, among, self._hops.ttl(way), False)
        study = _Study(header, [*hops, hop], way)
        if cause := self._hops.why_unseen(hop._replace(link=among[0])):
            self.failures[switch] = cause
        else:
            self._queued.append(study)

    def _go_on(self, study: _Study, now: float) -> None:
        hop = study.hops[-1]
        own = self._learning.hash_of(hop.switch)
        most = _PROBES_PER_CHOICE * len(hop.among) + _SPARE_PROBES
        if own.why_unusable(study.header, now):
            self._end(study, "", now)
        elif len(study.lost) >= _AT_ONCE + len(study.answered):
            count = f"{len(study.lost)} of {len(study.lost) + len(study.answered)}"
            name = self._hops.name(hop.switch)
            self._end(study, f"{count} probes of {name} failed: {study.error}", now)
        elif study.probes < most and (keys := self._questions(study)):
            study.probes += len(keys)
            study.under_way = len(keys)
            self._limit.spend(len(keys))
            for key in keys:
                self._learning.watch(key, lambda: True, partial(self._answered, study))
        else:
            self._end(study, "", now)
            for link in hop.among if own.predicts(hop.among) else ():
                hops = [*study.hops[:-1], hop._replace(link=link)]
                self._consider(study.header, hops, (*study.way, link), now)

    def _questions(self, study: _Study) -> list[ProbeKey]:
        hop = study.hops[-1]
        own = self._learning.hash_of(hop.switch)
        study.answered = [key for key in study.answered if own.answer_to(key) is not None]
        if study.answered and not own.steadiness(study.header).is_proved:
            return study.answered[-_AT_ONCE:]
        if study.answered and own.is_not_linear(hop.among):
            return []
        ports = self._ports_to(study)
        if own.predicts(hop.among) and study.answered:
            ports = own.unpredicted(hop, study.header, ports)
        found = []
        for port in ports[: study.probes + _AT_ONCE].tolist():
            key = hop.key(study.header, port)
            if port not in study.lost and key not in study.answered:
                found.append(key)
        return found[:_AT_ONCE]

    def _ports_to(self, study: _Study) -> Ports:
        ports = candidates(study.header)
        for hop in study.hops[:-1]:
            own = self._learning.hash_of(hop.switch)
            if not own.predicts(hop.among):
                return ports[:0]
            ports = own.sift(hop, study.header, ports).hits
        return ports

    def _answered(
        self, study: _Study, key: ProbeKey, link: int | None, error: str, now: float
    ) -> None:
        study.under_way -= 1
        if link is not None and key not in study.answered:
            study.answered.append(key)
        elif error:
            study.lost.add(key.header.src_port)
            study.error = study.error if error == PORT_TAKEN else error

    def _end(self, study: _Study, failure: str, now: float) -> None:
        self._running.remove(study)
        hop = study.hops[-1]
        own = self._learning.hash_of(hop.switch)
        state = _State.of(own, hop.among)
        is_done = state.is_known and own.steadiness(study.header).is_proved
        again_at = np.inf if is_done else now + _RETRY_SECONDS
        self._studied[hop.switch] = state, again_at
        self.failures.pop(hop.switch, None)
        if failure:
            self.failures[hop.switch] = failure
