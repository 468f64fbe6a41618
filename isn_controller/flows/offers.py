"""Source ports for queue pairs that are about to connect.

An offer is not a flow. Its port and its room on the links are kept for a moment, and pass to the
flow table when a queue pair takes it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import NO_LINK, IntArray
from isn_controller.flows.births import Births, PortRequest, idle_weight, rival_turns
from isn_controller.flows.enforcement import Enforcement
from isn_controller.flows.intents import ALL_JOBS, IDLE_SHARE, OBSERVING, WHY_DISABLED
from isn_controller.flows.table import FlowTable
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links, links_of
from isn_controller.steering.steering import Outcome, Terms
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol

#: For its search, and again from when its port is found.
KEPT_SECONDS = 2.0
#: A rank waits a second at most. By this time the best path that has been found must do.
_HURRY_SECONDS = 0.7
#: Ports that are asked for and have not yet been taken or given up: by one agent, and by all.
MOST_PER_AGENT = 16_384
MOST = 1 << 18
#: A step hands so many to steering, which starts fewer still.
_SEARCHES_PER_STEP = 1024
#: A receiver's first connections are steered all the same, as other programs send both ways.
_STEERED_RECEIVERS = 2
#: A job that has had no flow for this long starts its turns from the first again.
_FORGET_JOB_SECONDS = 3.0
WHY_PAIR_PINNED = "another intent's pin covers all source ports of this pair"
WHY_RECEIVES = "it only receives"


class Offer(NamedTuple):
    """As in the API."""

    request: int
    place: int
    port: int = 0
    turn: int = 0
    reason: str = ""
    receives: bool = False


@dataclass(slots=True, eq=False)
class _Reservation:
    request: PortRequest
    place: int
    turn: int
    path: IntArray
    #: What steering knows it by. Its source port is too large for any flow to have.
    guest: Header
    until: float
    port: int = 0


class _Placement(NamedTuple):
    """Among the queue pairs of its turn."""

    kind: int
    fill: Callable[[int], float]
    move: Callable[[Links, bool], None]


def _header(request: PortRequest, port: int) -> Header:
    return Header(request.src, request.dst, Protocol.UDP, port, ROCE_PORT)


class Offers:
    def __init__(
        self, table: FlowTable, network: Network, enforcement: Enforcement, observing: bool
    ) -> None:
        self._table = table
        self._network = network
        self._enforcement = enforcement
        self._observing = observing
        self._births = Births(network.fabric.graph, self._in_turns)
        self.disabled: Collection[str] = ()
        #: By agent, until they are taken.
        self.made: dict[str, list[Offer]] = defaultdict(list)
        self._by_turn: dict[int, set[_Reservation]] = {}
        self._by_header: dict[Header, _Reservation] = {}
        self._expiring: deque[tuple[float, _Reservation]] = deque()
        self._to_search: deque[_Reservation] = deque()
        self._to_hurry: deque[tuple[float, _Reservation]] = deque()
        #: By turn: its queue pairs on each link. They are counted when first wanted in a step.
        self._crossings: dict[int, Counter[int]] = {}
        self._load = np.zeros(len(network.fabric.ports) + 1)
        self._open = Counter[str]()
        self._open_count = 0
        self._asked_at: dict[str, float] = {}
        self._forget_at = 0.0
        self._guest_ports = count(1 << 16)
        self._now = 0.0

    @property
    def is_holding(self) -> bool:
        return bool(len(self._births) or self._to_search)

    def ask(self, request: PortRequest, now: float) -> None:
        roles, leaf = self._births.roles, self._table.leaf_of_nics
        if self._observing:
            self._decline(request, OBSERVING)
        elif ALL_JOBS in self.disabled or request.job in self.disabled:
            self._decline(request, WHY_DISABLED)
        elif self._table.is_pair_pinned(_header(request, 0)):
            self._decline(request, WHY_PAIR_PINNED)
        elif self._open[request.agent] >= MOST_PER_AGENT or self._open_count >= MOST:
            self._decline(request, "too many queue pairs were connecting at once")
        else:
            self._asked_at[request.job] = now
            roles.learn(request)
            if roles.receives(request) and request.ordinal >= _STEERED_RECEIVERS:
                self._decline(request, WHY_RECEIVES, receives=True)
                return
            self._count(request.agent, request.size)
            has_no_rival = roles.receives(request) or leaf[request.src] == leaf[request.dst]
            self._births.ask(request, now, at_once=bool(has_no_rival))

    def step(self, now: float) -> None:
        self._now = now
        self._crossings.clear()
        while self._expiring and self._expiring[0][0] <= now:
            until, reservation = self._expiring.popleft()
            if until == reservation.until:
                self._give_up(reservation, "no port was found in time")
        while self._to_hurry and self._to_hurry[0][0] <= now:
            self._enforcement.steering.hurry(self._to_hurry.popleft()[1].guest, now)
        if now >= self._forget_at:
            self._forget_jobs(now)
        if len(self._births):
            self._plan(now)
        for _ in range(min(len(self._to_search), _SEARCHES_PER_STEP)):
            reservation = self._to_search.popleft()
            if reservation.guest in self._enforcement.guests and not reservation.port:
                self._search(reservation, now)

    def _plan(self, now: float) -> None:
        fabric = self._network.fabric
        load = self._table.loads.placed + IDLE_SHARE * np.maximum(self._load[:-1], 0)
        for request, turn, paths in self._births.plan(fabric.graph, load, now):
            links = np.count_nonzero(paths[0] != NO_LINK)
            if links > 2:  # it leaves its leaf
                for place, path in enumerate(paths):
                    self._reserve(request, place, turn + place, path, now)
                continue
            self._count(request.agent, -request.size)
            reason = "" if links else fabric.why_unreachable(request.src, request.dst)
            self._decline(request, reason)

    def redeem(self, header: Header) -> IntArray | None:
        """Return the path that a new queue pair's port was offered for, if that is still kept."""
        if reservation := self._by_header.get(header):
            self._release(reservation)
            return reservation.path
        return None

    def reroute(self, changed: dict[int, set[int]], now: float) -> None:
        """Steering has called off the probes of the searches that cross these switches."""
        searching = [each for turn in self._by_turn.values() for each in turn if not each.port]
        if not searching:
            return
        forwarding = self._network.forwarding
        paths = np.array([each.path for each in searching])
        ends = np.array([(each.request.src, each.request.dst) for each in searching], np.int32)
        is_usable = forwarding.are_paths(paths, ends[:, 1].copy())
        is_rerouted = forwarding.rerouted(changed, paths, ends)
        for place in np.flatnonzero(is_rerouted | ~is_usable).tolist():
            if is_usable[place]:
                self._search(searching[place], now)
            else:
                self._give_up(searching[place], "a link of its planned path went out of service")

    def forget_paths(self) -> None:
        """Ports may lead elsewhere now, so the queue pairs that take them must be traced."""
        for reservation in list(self._by_header.values()):
            self._release(reservation)

    def _in_turns(self, first: int, stop: int) -> tuple[IntArray, IntArray]:
        aggregates = self._table.aggregates
        rows = np.flatnonzero((aggregates.turn >= first) & (aggregates.turn < stop))
        reserved = [each for turn in range(first, stop) for each in self._by_turn.get(turn, ())]
        turns = np.array([each.turn for each in reserved], np.int32)
        paths = np.vstack([aggregates.hashed[rows], *(each.path for each in reserved)])
        return np.append(aggregates.turn[rows], turns), paths

    def _decline(self, request: PortRequest, reason: str, receives: bool = False) -> None:
        self.made[request.agent] += (
            Offer(request.id, place, reason=reason, receives=receives)
            for place in range(request.size)
        )

    def _count(self, agent: str, ports: int) -> None:
        self._open[agent] += ports
        self._open_count += ports
        if not self._open[agent]:
            del self._open[agent]

    def _reserve(
        self, request: PortRequest, place: int, turn: int, path: IntArray, now: float
    ) -> None:
        guest = _header(request, next(self._guest_ports))
        reservation = _Reservation(request, place, turn, path, guest, now + KEPT_SECONDS)
        self._expiring.append((reservation.until, reservation))
        self._by_turn.setdefault(turn, set()).add(reservation)
        self._load[path] += idle_weight(turn)
        self._enforcement.guests[guest] = partial(self._take, reservation)
        self._to_search.append(reservation)
        self._to_hurry.append((now + _HURRY_SECONDS, reservation))
        self._crossings.pop(turn, None)

    def _search(self, reservation: _Reservation, now: float) -> None:
        placement = _Placement(
            reservation.turn, partial(self._fill, reservation), partial(self._move, reservation)
        )
        terms = Terms(placement=placement, needs_links=False)
        self._enforcement.steering.steer(reservation.guest, links_of(reservation.path), terms, now)

    def _crossings_in(self, turn: int) -> Counter[int]:
        if turn not in self._crossings:
            self._crossings[turn] = Counter(self._in_turns(turn, turn + 1)[1].ravel().tolist())
        return self._crossings[turn]

    def _fill(self, reservation: _Reservation, link: int) -> float:
        count = sum(self._crossings_in(turn)[link] for turn in rival_turns(reservation.turn))
        if link not in reservation.path.tolist():
            count += 1
        return float(count / self._network.cabled.graph.capacity_bps[link])

    def _move(self, reservation: _Reservation, path: Links, is_compromise: bool) -> None:
        crossings = self._crossings_in(reservation.turn)
        crossings.subtract(links_of(reservation.path))
        crossings.update(path)
        self._load[reservation.path] -= idle_weight(reservation.turn)
        reservation.path[: len(path)] = path
        self._load[reservation.path] += idle_weight(reservation.turn)

    def _take(self, reservation: _Reservation, outcome: Outcome) -> None:
        if reservation.port:  # the hash has changed since
            self._release(reservation)
        elif outcome.refusal or (outcome.confirmed and not outcome.port):
            self._give_up(reservation, outcome.refusal)
        elif outcome.confirmed:
            reservation.port = outcome.port
            reservation.until = self._now + KEPT_SECONDS
            self._expiring.append((reservation.until, reservation))
            self._by_header[reservation.guest._replace(src_port=outcome.port)] = reservation
            offer = Offer(reservation.request.id, reservation.place, outcome.port, reservation.turn)
            self.made[reservation.request.agent].append(offer)

    def _give_up(self, reservation: _Reservation, reason: str) -> None:
        if not reservation.port:
            offer = Offer(reservation.request.id, reservation.place, reason=reason)
            self.made[reservation.request.agent].append(offer)
        self._release(reservation)

    def _release(self, reservation: _Reservation) -> None:
        reservation.until = -1
        self._count(reservation.request.agent, -1)
        self._load[reservation.path] -= idle_weight(reservation.turn)
        self._by_header.pop(reservation.guest._replace(src_port=reservation.port), None)
        self._by_turn[reservation.turn].remove(reservation)
        del self._enforcement.guests[reservation.guest]
        self._enforcement.steering.release(reservation.guest)

    def _forget_jobs(self, now: float) -> None:
        self._forget_at = now + 1
        self._asked_at = {
            job: now if job in self._table.jobs.codes else at
            for job, at in self._asked_at.items()
            if now - at < _FORGET_JOB_SECONDS
        }
        self._births.keep_only(self._asked_at)
