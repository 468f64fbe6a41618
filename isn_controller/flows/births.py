"""Requests for the ports of queue pairs that are about to connect, and the paths planned for them.

A rank waits for the answer, so most are planned at once. Only a NIC's first few connections are
held back while more keep coming: they are few and heavy, and are best planned together.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, Graph, IntArray
from isn_controller.allocator.turns import ingress_ranks, plan_connections

#: The most queue pairs of a connection to plan at once.
GROUP = 16
#: Of a NIC's connections: so many may be held back, and so many have turns of their own.
_HELD = 4
_ORDINALS = 1024
MAX_TURN = 2 * _ORDINALS * GROUP
#: A burst has ended when no request has come for the first time, or the second has passed.
QUIET_SECONDS = 0.02
LONGEST_HOLD_SECONDS = 0.1
#: A step plans so many queue pairs, in so many separate plans.
MOST_IN_A_STEP = 16_384
MOST_ORDINALS_IN_A_STEP = 64
_MOST_UNMATCHED = 65_536
_MOST_SITES = 64


def idle_weight(turn: Any) -> Any:
    """Return how an idle queue pair counts beside others. One that may only receive is light."""
    is_senders = (turn > 0) & ((turn - 1) // GROUP % 2 == 0)
    return np.where(is_senders, 1.0, 0.02)


def rival_turns(turn: int) -> tuple[int, ...]:
    """Return the turns that a queue pair is kept apart from. Senders give way to no receiver."""
    return (turn - GROUP, turn) if (turn - 1) // GROUP % 2 else (turn,)


class PortRequest(NamedTuple):
    """As in the API. The ends are NIC indices."""

    agent: str
    id: int
    job: str
    src: int
    dst: int
    size: int = 1
    site: int = 0
    ordinal: int = 0
    number: int = 0
    peer_number: int = 0
    age_seconds: float = 0.0


class Planned(NamedTuple):
    request: PortRequest
    #: Of its first queue pair.
    turn: int
    #: A row for each queue pair.
    paths: IntArray


class Roles:
    """Which of a job's sites connect senders, and which receivers.

    NCCL's sender makes its queue pair first and connects it last, so it is the older of the two
    when it asks. A program that connects both ends at one site has no roles.
    """

    def __init__(self) -> None:
        #: By job and site: how often it had the older end, less how often the younger.
        self._votes: dict[str, dict[int, int]] = {}
        self._unmatched: dict[tuple[int, int, int, int], PortRequest] = {}

    def learn(self, request: PortRequest) -> None:
        own = request.src, request.number, request.dst, request.peer_number
        peer = self._unmatched.pop((*own[2:], *own[:2]), None)
        if peer is None:
            self._unmatched[own] = request
            if len(self._unmatched) > _MOST_UNMATCHED:
                del self._unmatched[next(iter(self._unmatched))]
        elif peer.job == request.job and peer.site != request.site:
            votes = self._votes.setdefault(request.job, {})
            younger, older = sorted((peer, request), key=lambda each: each.age_seconds)
            if len(votes.keys() | {younger.site, older.site}) <= _MOST_SITES:
                votes[older.site] = votes.get(older.site, 0) + 1
                votes[younger.site] = votes.get(younger.site, 0) - 1

    def sends(self, request: PortRequest) -> bool:
        return self._votes.get(request.job, {}).get(request.site, 0) > 0

    def receives(self, request: PortRequest) -> bool:
        return self._votes.get(request.job, {}).get(request.site, 0) < 0

    def keep_only(self, jobs: Container[str]) -> None:
        self._votes = {job: votes for job, votes in self._votes.items() if job in jobs}


class Births:
    def __init__(
        self, graph: Graph, in_turns: Callable[[int, int], tuple[IntArray, IntArray]]
    ) -> None:
        """`in_turns` gives the turns and paths of the queue pairs that are in a range of turns."""
        self._in_turns = in_turns
        self._ranks = ingress_ranks(graph)
        self.roles = Roles()
        #: By job and site, and then by NIC: its next ordinal as a sender; and a bit for each in
        #: which it receives.
        self._ordinals: dict[tuple[str, int], tuple[dict[int, int], dict[int, int]]] = {}
        self._ready: list[PortRequest] = []
        self._held: list[PortRequest] = []
        self._first_held_at = math.inf
        self._last_held_at = math.inf

    def __len__(self) -> int:
        return len(self._ready) + len(self._held)

    def ask(self, request: PortRequest, now: float, at_once: bool = False) -> None:
        if at_once or request.ordinal >= _HELD:
            self._ready.append(request)
        else:
            self._held.append(request)
            self._first_held_at = min(self._first_held_at, now)
            self._last_held_at = now

    def plan(self, graph: Graph, load: FloatArray, now: float) -> Iterator[Planned]:
        """Plan those that are due. `load` is by link: the weight of all flows."""
        due_at = min(self._last_held_at + QUIET_SECONDS, self._first_held_at + LONGEST_HOLD_SECONDS)
        if now >= due_at:
            self._ready += self._held
            self._held = []
            self._first_held_at = self._last_held_at = math.inf
        if not self._ready:
            return
        by_ordinal: dict[tuple[int, bool], list[PortRequest]] = defaultdict(list)
        count = ports = 0
        for request in self._ready:
            if ports >= MOST_IN_A_STEP or len(by_ordinal) >= MOST_ORDINALS_IN_A_STEP:
                break
            by_ordinal[self._ordinal(request), not self.roles.sends(request)].append(request)
            count += 1
            ports += request.size
        del self._ready[:count]
        for (ordinal, may_receive), requests in sorted(by_ordinal.items()):
            # Senders' turns come first. They are in the way of the rest, and not the reverse.
            senders_turn = 1 + 2 * GROUP * ordinal
            turn = senders_turn + GROUP * may_receive
            turns, rivals = self._in_turns(senders_turn, turn + GROUP)
            asked = np.array([(each.src, each.dst, each.size) for each in requests], np.int32).T
            paths = plan_connections(
                graph, self._ranks, asked[:2], asked[2], (turns - 1) % GROUP, rivals, load
            )
            for request, own in zip(requests, paths, strict=True):
                yield Planned(request, turn, own[: request.size])

    def keep_only(self, jobs: Container[str]) -> None:
        self.roles.keep_only(jobs)
        self._ordinals = {key: each for key, each in self._ordinals.items() if key[0] in jobs}

    def _ordinal(self, request: PortRequest) -> int:
        """Return the first after its sender's last in which its receiver has no connection yet.

        Counting the sender's alone would put ranks out of step that sit out a pattern, as the last
        stage of a pipeline does.
        """
        sent, received = self._ordinals.setdefault((request.job, request.site), ({}, {}))
        ordinal = min(max(request.ordinal, sent.get(request.src, 0)), _ORDINALS - 1)
        taken = received.get(request.dst, 0)
        while taken >> ordinal & 1 and ordinal < _ORDINALS - 1:
            ordinal += 1
        sent[request.src] = ordinal + 1
        received[request.dst] = taken | 1 << ordinal
        return ordinal
