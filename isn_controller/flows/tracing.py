"""Finding the links that the switches' hash gives each queue pair.

A queue pair that took an offer has its path from that. Any other is followed hop by hop, by what is
known of each hash, or else by a probe with its very header. A few are asked about again each
second, since routers do not say when their choices change.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import NO_LINK, BoolArray, IndexArray
from isn_controller.allocator.routes import rows_crossing
from isn_controller.flows.columns import Planning, Stale, Trace
from isn_controller.flows.intents import DST, DST_PORT, PROTOCOL, SRC, SRC_PORT
from isn_controller.flows.offers import WHY_PAIR_PINNED, Offers
from isn_controller.flows.table import FlowTable
from isn_controller.routing.forwarding import Forwarding
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links, links_of
from isn_controller.steering.hops import Hop, ProbeKey
from isn_controller.steering.learning import Learning
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol

#: So many start in a step, and so many may wait for probes. Offers need the probes more.
_STARTS_PER_STEP = 512
_MOST_UNDER_WAY = 256
_TRIES = 3
#: Each second, so many queue pairs are drawn, and each switch is asked about so many of them.
_CHECKED = 256
_CHECKS_PER_SWITCH = 4
#: Those that failed are tried again: no sooner than this, and no more of them a second than that.
_RETRY_SECONDS = 10.0
_RETRIES_PER_SECOND = 100


@dataclass(slots=True)
class _Walk:
    lost: int = 0
    #: Until a hash has proved steady, an answer counts only when it has come twice.
    repeated: set[ProbeKey] = field(default_factory=set)


class Tracer:
    def __init__(
        self,
        table: FlowTable,
        network: Network,
        learning: Learning,
        offers: Offers,
        why_no_probes: tuple[str, str],
    ) -> None:
        """`why_no_probes` is for routers, and for programmed switches. Empty allows them."""
        self._table = table
        self._network = network
        self._learning = learning
        self._offers = offers
        self._why_no_probes = why_no_probes
        self._walks: dict[Header, _Walk] = {}
        self._random = np.random.default_rng(0)
        self._check_at = 0.0
        self._retried_at = 0.0
        self.is_behind = False

    def reroute(self, changed: dict[int, set[int]]) -> None:
        aggregates = self._table.aggregates
        crossing = self._network.forwarding.rerouted(changed, aggregates.hashed, aggregates.header)
        self._trace_again(np.flatnonzero(crossing))

    def step(self, now: float) -> None:
        if changed := self._learning.take_changed():
            links = np.isin(self._network.cabled.graph.tail, list(changed))
            self._trace_again(rows_crossing(self._table.aggregates.hashed, links))
        self._start(now)
        if now >= self._check_at:
            self._check_at = now + 1
            self._fail_overruled()
            self._check()
            self._retry(now)

    def hops(self, header: Header, path: Links) -> list[Hop]:
        """Return the places on a path where a hash chooses."""
        found = (self.hop(header, path[:length]) for length in range(1, len(path)))
        return [
            hop._replace(link=link)
            for hop, link in zip(found, path[1:], strict=True)
            if len(hop.among) > 1
        ]

    def test_link(
        self,
        key: ProbeKey,
        router: int,
        sending: Callable[[], bool],
        answered: Callable[[int | None, str], None],
    ) -> None:
        """Send a probe for diagnosis. With neither a link nor a cause, it was not sent.

        `router` is where it is expected to end. `sending` hears when it goes, and may stop it.
        """

        def is_allowed() -> bool:
            if self._why_no_probes[not key.ttl] or self._meets_a_pin(key.header):
                answered(None, "")
                return False
            return True

        if is_allowed():
            self._learning.watch(
                key,
                lambda: is_allowed() and sending(),
                lambda _, link, error, now: answered(link, error),
                learns=False,
                router=router,
            )

    @cached_property
    def _as_cabled(self) -> Forwarding:
        return Forwarding(self._network.cabled)

    def hop(self, header: Header, so_far: Links) -> Hop:
        """A router may use a link that ISN has given up."""
        hops = self._learning.hops
        switch = hops.head(so_far[-1])
        ttl = hops.ttl(so_far)
        forwarding = self._as_cabled if ttl else self._network.forwarding
        return Hop(
            switch, so_far[-1], NO_LINK, forwarding.next_links(switch, header.dst), ttl, False
        )

    def _trace_again(self, rows: IndexArray) -> None:
        """A probe with a pinned header would only follow the pin."""
        aggregates = self._table.aggregates
        pinned = self._are_pinned(rows)
        aggregates.hashed[rows[pinned]] = NO_LINK
        aggregates.trace[rows[~pinned]] = Trace.WANTED
        aggregates.stale[rows] = np.maximum(aggregates.stale[rows], Stale.LARGE_PLAN)
        self._offers.forget_paths()

    def _are_pinned(self, rows: IndexArray) -> BoolArray:
        return np.asarray((self._table.aggregates.pin_link[rows] != NO_LINK).any(axis=1))

    def _meets_a_pin(self, header: Header) -> bool:
        own = np.array([self._table.row_of(header)])
        return bool(self._are_pinned(own)[0]) or self._table.is_pair_pinned(header)

    def _fail_overruled(self) -> None:
        """The hash has no say between two NICs whose RoCE traffic is pinned as a whole."""
        aggregates = self._table.aggregates
        header = aggregates.header
        wide = np.flatnonzero((header[:, SRC_PORT] == 0) & (header[:, PROTOCOL] == Protocol.UDP))
        wide = wide[np.isin(header[wide, DST_PORT], (0, ROCE_PORT)) & self._are_pinned(wide)]
        if not len(wide):
            return

        def pairs(rows: IndexArray) -> IndexArray:
            return np.asarray(header[rows, SRC].astype(np.int64) << 32 | header[rows, DST])

        rows = np.flatnonzero(aggregates.trace == Trace.DONE)
        rows = rows[np.isin(pairs(rows), pairs(wide))]
        rows = rows[~aggregates.why_untraced[rows].astype(np.bool_)]
        for row in rows[:_STARTS_PER_STEP].tolist():
            self._fail(row, WHY_PAIR_PINNED)

    def _start(self, now: float) -> None:
        table, aggregates = self._table, self._table.aggregates
        rows = np.flatnonzero(aggregates.trace == Trace.WANTED)
        lead = aggregates.lead[rows]
        has_offer = (table.flows.turn[lead] > 0) & (aggregates.state[rows] == 0)
        urgency = np.where(has_offer, 0, 1 + table.flows.idle[lead]).astype(np.int8)
        chosen = np.argsort(urgency, kind="stable")[:_STARTS_PER_STEP]
        self.is_behind = len(rows) > _STARTS_PER_STEP
        for row, was_offered in zip(rows[chosen].tolist(), has_offer[chosen].tolist(), strict=True):
            header = table.header_of(row)
            if was_offered and (path := self._offers.redeem(header)) is not None:
                self._finish(row, links_of(path))
            elif len(self._walks) < _MOST_UNDER_WAY:
                aggregates.trace[row] = Trace.UNDER_WAY
                if header not in self._walks:
                    self._walks[header] = _Walk()
                    self._go_on(header, now)
            else:
                self.is_behind = False

    def _is_under_way(self, header: Header) -> bool:
        if self._table.aggregates.trace[self._table.row_of(header)] == Trace.UNDER_WAY:
            return True
        self._walks.pop(header, None)
        return False

    def _go_on(self, header: Header, now: float) -> None:
        """Walk from the sender as far as is known, and ask about the next hop."""
        learning = self._learning
        row = self._table.row_of(header)
        if self._table.is_pair_pinned(header):
            self._fail(row, WHY_PAIR_PINNED)
            return
        walk = self._walks[header]
        path: Links = (int(self._network.cabled.graph.nic_link[header.src]),)
        while path[0] == NO_LINK or learning.hops.head(path[-1]) >= 0:
            if path[0] == NO_LINK or not (hop := self.hop(header, path)).among:
                self._fail(row, self._network.fabric.why_unreachable(header.src, header.dst))
                return
            link: int | None = hop.among[0]
            if len(hop.among) > 1:
                if cause := self.why_not_asked(header, hop, now):
                    self._fail(row, cause)
                    return
                key = hop.key(header, header.src_port)
                own = learning.hash_of(hop.switch)
                link = own.known(key)
                if link is not None and not (own.is_sure(key) or key in walk.repeated):
                    walk.repeated.add(key)
                    link = None
            if link is None:
                learning.watch(key, lambda: self._is_under_way(header), self._answered)
                return
            if cause := learning.hops.why_blurred([link]):
                self._fail(row, cause)
                return
            path = (*path, link)
        self._finish(row, path)

    def why_no_probes(self, hop: Hop) -> str:
        return self._why_no_probes[not hop.ttl]

    def why_not_asked(self, header: Header, hop: Hop, now: float) -> str:
        learning = self._learning
        return (
            self.why_no_probes(hop)
            or learning.hops.why_unseen(hop._replace(link=hop.among[0]))
            or learning.hash_of(hop.switch).why_unusable(header, now)
        )

    def _answered(self, key: ProbeKey, link: int | None, error: str, now: float) -> None:
        if not self._is_under_way(key.header):
            return
        walk = self._walks[key.header]
        if link is None:
            walk.repeated.discard(key)
            walk.lost += bool(error)
        if walk.lost < _TRIES:
            self._go_on(key.header, now)
        else:
            cause = f"probes of {self._learning.hops.name(key.switch)} failed: {error}"
            self._fail(self._table.row_of(key.header), cause)

    def _finish(self, row: int, path: Links) -> None:
        flows, aggregates = self._table.flows, self._table.aggregates
        before = links_of(aggregates.hashed[row])
        if aggregates.state[row] == 0:
            aggregates.turn[row] = flows.turn[aggregates.lead[row]]
        elif path != before:
            aggregates.turn[row] = 0  # its port no longer leads where it was meant to
        aggregates.hashed[row] = NO_LINK
        aggregates.hashed[row, : len(path)] = path
        if cause := self._learning.hops.why_blurred(path):  # its port reaches the right routers
            self._fail(row, cause)
        else:
            self._end(row, "")

    def _fail(self, row: int, cause: str) -> None:
        """Its last known path is kept, for whoever asks why it stalled."""
        self._end(row, f"its path is unknown: {cause}")

    def _end(self, row: int, why_untraced: str) -> None:
        aggregates = self._table.aggregates
        self._walks.pop(self._table.header_of(row), None)
        if not why_untraced or why_untraced != aggregates.why_untraced[row]:
            aggregates.planning[row] = Planning.DUE
        aggregates.trace[row] = Trace.DONE
        aggregates.why_untraced[row] = why_untraced
        aggregates.stale[row] = Stale.SMALL_PLAN

    def _check(self) -> None:
        table, aggregates = self._table, self._table.aggregates
        rows = np.flatnonzero(aggregates.trace == Trace.DONE)
        rows = self._random.choice(rows, min(len(rows), _CHECKED), replace=False)
        rows = rows[~self._are_pinned(rows) & ~aggregates.why_untraced[rows].astype(np.bool_)]
        asked = Counter[int]()
        for row in rows.tolist():
            header = table.header_of(row)
            path = links_of(aggregates.hashed[row])
            for hop in self.hops(header, path) if path else ():
                asked[hop.switch] += 1
                if asked[hop.switch] <= _CHECKS_PER_SWITCH:
                    self._ask_again(hop, header)

    def _ask_again(self, hop: Hop, header: Header) -> None:
        table, aggregates = self._table, self._table.aggregates

        def still_holds() -> bool:
            row = table.row_of(header)
            return (
                aggregates.trace[row] == Trace.DONE
                and hop.link in aggregates.hashed[row]
                and not self._meets_a_pin(header)
            )

        def compare(key: ProbeKey, link: int | None, error: str, now: float) -> None:
            if link not in (None, hop.link) and still_holds():
                self._learning.doubt(hop.switch, now)

        self._learning.watch(hop.key(header, header.src_port), still_holds, compare)

    def _retry(self, now: float) -> None:
        aggregates = self._table.aggregates
        if now < self._retried_at + _RETRY_SECONDS:
            return
        rows = np.flatnonzero(aggregates.trace == Trace.DONE)
        rows = rows[aggregates.why_untraced[rows].astype(np.bool_)]
        self._retried_at = now + len(rows) / _RETRIES_PER_SECOND
        aggregates.trace[rows[~self._are_pinned(rows)]] = Trace.WANTED
