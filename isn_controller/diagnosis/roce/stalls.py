"""Queue pairs whose packets do not get through, and the links that could be the cause.

When one connection of a collective stops, all stop, so silence shows nothing. What shows is a
sender whose PSN stays ahead of its peer's. One that fails though all its packets arrived has lost
its ACKs, which take its peer's path. One whose peer went first has no quarrel with the network.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from enum import Enum
from typing import NamedTuple

from isn_controller.diagnosis.roce.pairs import NEVER, QueuePair, Sample
from isn_controller.routing.next_hops import Links

_PSNS, _MOST_IN_FLIGHT = 1 << 24, 1 << 20
#: Packets that have not arrived after this long are not just queued.
STALL_SECONDS = 2.0
#: By how much the times of two hosts' samples may be off.
_SLACK_SECONDS = 1.0
#: Twice NCCL's default.
_TIMEOUT_SECONDS = 9.0


class Lost(Enum):
    DATA = "the packets do not arrive"
    ACKS = "the packets arrived, so the ACKs were lost on the way back"
    EITHER = "either the packets or their ACKs were lost"
    PEER = "the other end had gone"


class Stall(NamedTuple):
    pair: QueuePair
    lost: Lost
    #: Nothing has got through after this.
    since: float
    failed: bool

    @property
    def links(self) -> Links:
        """Those that the lost packets should have crossed, as far as they are known."""
        return tuple(link for end in self._senders if end for link in end.path)

    @property
    def is_whole(self) -> bool:
        """Whether `links` has all that could be the cause, and had them when it stalled."""
        return all(
            end and end.path and end.moved_at <= self.since + _SLACK_SECONDS
            for end in self._senders
        )

    @property
    def may_predate_path(self) -> bool:
        """Packets that an earlier path lost are missed until a timeout, though more are sent."""
        ends = filter(None, (self.pair, self.pair.peer))
        return any(end.rerouted_at > self.since - _TIMEOUT_SECONDS for end in ends)

    @property
    def failed_at_once(self) -> bool:
        """It had no time to send anything again, so its own host may have refused the work."""
        failed_at = self.pair.last.failed_at if self.pair.last else None
        return failed_at is not None and failed_at - self.since < STALL_SECONDS

    @property
    def goes_on(self) -> bool:
        return not self.failed and self.pair.ended_at is None

    @property
    def _senders(self) -> list[QueuePair | None]:
        """Those that sent what may have been lost."""
        both = [self.pair, self.pair.peer]
        return {Lost.DATA: both[:1], Lost.ACKS: both[1:], Lost.EITHER: both}.get(self.lost, [])


def in_flight(pair: QueuePair) -> int | None:
    """Return how many packets it had sent, at its last sample, that its peer had not at its own."""
    own = pair.last
    peer = pair.peer.last if pair.peer else None
    if not own or not peer or own.send_psn is None or peer.receive_psn is None:
        return None
    ahead = (own.send_psn - peer.receive_psn) % _PSNS
    return ahead if ahead < _MOST_IN_FLIGHT else 0


def stall_of(pair: QueuePair) -> Stall | None:
    if not (own := pair.last):
        return None
    peer = pair.peer.last if pair.peer else None
    if pair.peer and peer and _has_only_lost_its_agent(pair.peer, peer, own):
        peer = None
    failed = own.failed_at is not None
    since = max(own.sent_at, own.born_at, peer.received_at if peer else NEVER)
    if own.failed_at is not None:
        since = min(since, own.failed_at)
    if not pair.peer or not peer:
        return Stall(pair, Lost.EITHER, since, True) if failed else None
    gone_at = _gone_at(pair.peer, peer)
    # The peer is known to have been there, and ready to receive, until this time.
    listened_until = peer.at if peer.failed_at is None else peer.failed_at - _SLACK_SECONDS
    has_waited = min(listened_until, own.at + STALL_SECONDS) - since >= STALL_SECONDS
    missing = in_flight(pair)
    if has_waited and missing and (failed or own.at - since >= _SLACK_SECONDS):
        return Stall(pair, Lost.DATA, since, failed)
    if own.failed_at is None:
        is_abandoned = gone_at is not None and own.sent_at > gone_at + _SLACK_SECONDS
        return Stall(pair, Lost.PEER, since, False) if is_abandoned else None
    if gone_at is not None and gone_at < own.failed_at and not has_waited:
        return Stall(pair, Lost.PEER, since, True)
    if missing is None or peer.at < since:
        return Stall(pair, Lost.EITHER, since, True)
    return Stall(pair, Lost.DATA if missing else Lost.ACKS, since, True)


def _has_only_lost_its_agent(peer: QueuePair, last: Sample, own: Sample) -> bool:
    """A peer that vanished with its agent may run on. Only a failure here speaks against that."""
    if peer.ended_at is None or last.ended or last.failed_at is not None:
        return False
    return own.failed_at is None or own.received_after > peer.ended_at + _SLACK_SECONDS


def _gone_at(pair: QueuePair, last: Sample) -> float | None:
    """Return when it failed or ended. One that went with its agent was last seen long before."""
    if last.failed_at is not None:
        return last.failed_at
    if pair.ended_at is not None:
        return pair.ended_at if last.ended else last.at
    return None


def deliveries(pairs: list[QueuePair], when: Callable[[Sample], float]) -> dict[int, float]:
    """Return, by link, when packets that crossed it last arrived."""
    found: dict[int, float] = defaultdict(lambda: NEVER)
    for pair in pairs:
        arrived_at = when(pair.peer.last) if pair.peer and pair.peer.last else NEVER
        if arrived_at > pair.moved_at + _SLACK_SECONDS:
            for link in pair.path:
                found[link] = max(found[link], arrived_at)
    return found


def suspects(stall: Stall, delivered_after: dict[int, float]) -> set[int]:
    """Return the links of its way over which nothing has arrived since."""
    return {link for link in stall.links if delivered_after[link] <= stall.since + _SLACK_SECONDS}


def fewest_causes(left: dict[Stall, set[int]]) -> list[tuple[list[int], list[Stall]]]:
    """Group stalls by a cable that they share. Each group has every link that would explain it."""
    groups = []
    left = {stall: links for stall, links in left.items() if links}
    while left:
        counts = Counter(cable for links in left.values() for cable in _cables(links))
        ((likeliest, _),) = counts.most_common(1)
        group = [stall for stall, links in left.items() if likeliest in _cables(links)]
        common = set.intersection(*(_cables(left[stall]) for stall in group))
        links = {link // 2: link for link in left[group[0]] if link // 2 in common}
        groups.append((sorted(links.values(), key=group[0].links.index), group))
        for stall in group:
            del left[stall]
    return groups


def _cables(links: Collection[int]) -> set[int]:
    return {link // 2 for link in links}
