"""Getting source ports from the controller, without keeping a rank waiting for each.

One request serves a group: the queue pairs that a process connects from one place in its code, on
one NIC, to one peer. The shim keeps the process's budget for waiting, and says what is left of it.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from isn.v1.agent_pb2 import PortOffer, PortRequest
from isn_agent.rdma.messages import Facts
from isn_common.rate_limit import RateLimit

MAX_GROUP = 16
#: The shim's budget is 1.75 s. The rest of it is kept for the trips to the agent itself.
_WAITING_SECONDS, _RESERVE_SECONDS = 1.5, 0.25
_LONGEST_WAIT_SECONDS, _SHORTEST_WAIT_SECONDS = 1.0, 0.002
#: The controller keeps an offered port free for two seconds.
_FRESH_SECONDS = 1.5
_FORGET_SECONDS = 5.0
_MAX_SITES = 1024
#: For each user.
_REQUESTS_PER_SECOND, _REQUEST_BURST = 2000, 16_384

NO_CONTROLLER = "the agent had no controller when it connected"
TOO_LATE = "the controller offered no port in time"
BUDGET_SPENT = "its process had already waited as long as it may"
RECEIVES = "it only receives"


class Question(NamedTuple):
    facts: Facts
    site: int
    age_seconds: float
    #: The process's queue pairs on this device that are yet to connect, this one included.
    in_init: int
    budget_seconds: float

    @property
    def patience(self) -> float:
        return self.budget_seconds - _RESERVE_SECONDS


class Answer(NamedTuple):
    label: int = 0
    turn: int = 0
    reason: str = ""


@dataclass
class _Site:
    groups_begun: int = 0
    last_dst: str = ""
    receives: bool = False
    groups: dict[str, "_Group"] = field(default_factory=dict)


@dataclass
class _Group:
    site: _Site
    dst: str
    size: int
    begun: float
    taken: int = 0
    #: By index: each offer, and when it came.
    offers: dict[int, tuple[PortOffer, float]] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    #: Its stream has ended.
    lost: bool = False

    def is_usable(self, now: float) -> bool:
        since = self.offers[self.taken][1] if self.taken in self.offers else self.begun
        return not self.lost and self.taken < self.size and now - since < _FRESH_SECONDS


@dataclass
class Asker:
    """A process that connects queue pairs."""

    uid: int
    job: str = ""
    sites: dict[tuple[str, int], _Site] = field(default_factory=dict)


class Offers:
    def __init__(self, send: Callable[[PortRequest], bool]) -> None:
        """`send` tells whether there is a controller."""
        self._send = send
        self._ids = count(1)
        #: By request, oldest first.
        self._groups: dict[int, _Group] = {}
        self._limits: dict[int, RateLimit] = {}

    def take(self, offers: Iterable[PortOffer]) -> None:
        for offer in offers:
            group = self._groups.get(offer.request)
            if group and offer.index < group.size:
                group.offers[offer.index] = (offer, time.monotonic())
                group.site.receives |= offer.receives
                group.changed.set()

    def stream_ended(self) -> None:
        for group in self._groups.values():
            group.lost = True
            group.changed.set()

    async def answer(self, asker: Asker, question: Question, asked_at: float) -> Answer:
        now = time.monotonic()
        self._forget_old(now)
        key = question.facts.device, question.site
        if key not in asker.sites and len(asker.sites) >= _MAX_SITES:
            return Answer(reason=f"its process connects from more than {_MAX_SITES:,} places")
        site = asker.sites.setdefault(key, _Site())
        if site.receives:
            return Answer(reason=RECEIVES)
        dst = question.facts.dst
        # Coming back to a peer is likely a new connection, which is worth a plan of its own.
        came_back = site.last_dst != dst and question.patience > _WAITING_SECONDS / 2
        site.last_dst = dst
        group = site.groups.get(dst)
        if group is None or came_back or not group.is_usable(now):
            begun = self._begin(asker, site, question, now)
            if isinstance(begun, str):
                return Answer(reason=begun)
            group = begun
        seconds = min(question.patience, _LONGEST_WAIT_SECONDS) - (now - asked_at)
        return await _next_offer(group, seconds)

    def _begin(self, asker: Asker, site: _Site, question: Question, now: float) -> _Group | str:
        """Return a new group, or why there is none."""
        size = max(1, min(question.in_init, MAX_GROUP))
        if size == 1 and question.patience < _SHORTEST_WAIT_SECONDS:
            return BUDGET_SPENT
        limit = self._limits.setdefault(asker.uid, RateLimit(_REQUESTS_PER_SECOND, _REQUEST_BURST))
        if not limit.take(now):
            return f"its user asks for ports more than {_REQUESTS_PER_SECOND:,} times a second"
        facts = question.facts
        request = PortRequest(
            id=next(self._ids),
            job=asker.job,
            src=facts.src,
            dst=facts.dst,
            count=size,
            site=question.site,
            ordinal=site.groups_begun,
            number=facts.number,
            peer_number=facts.peer_number,
            age_seconds=question.age_seconds,
        )
        if not self._send(request):
            return NO_CONTROLLER
        site.groups_begun += 1
        group = _Group(site, facts.dst, size, now)
        site.groups[facts.dst] = self._groups[request.id] = group
        return group

    def _forget_old(self, now: float) -> None:
        while self._groups:
            request, group = next(iter(self._groups.items()))
            if now - group.begun < _FORGET_SECONDS:
                return
            del self._groups[request]
            if group.site.groups.get(group.dst) is group:
                del group.site.groups[group.dst]


async def _next_offer(group: _Group, seconds: float) -> Answer:
    deadline = time.monotonic() + seconds
    while group.taken not in group.offers:
        if group.lost:
            return Answer(reason=NO_CONTROLLER)
        if group.site.receives:
            return Answer(reason=RECEIVES)
        if seconds < _SHORTEST_WAIT_SECONDS:
            return Answer(reason=BUDGET_SPENT)
        if time.monotonic() >= deadline or group.taken >= group.size:
            return Answer(reason=TOO_LATE)
        group.changed.clear()
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(group.changed.wait(), deadline - time.monotonic())
    offer, _ = group.offers[group.taken]
    group.taken += 1
    if offer.flow_label:
        return Answer(offer.flow_label, offer.turn)
    return Answer(reason=RECEIVES if offer.receives else offer.reason)
