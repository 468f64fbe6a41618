"""One RoCE job as its samples show it, and what is worth probing."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.diagnosis.roce import collisions
from isn_controller.diagnosis.roce.loads import Loads, peak_of
from isn_controller.diagnosis.roce.pairs import LOAD_SECONDS, NEVER, Pairs, QueuePair
from isn_controller.diagnosis.roce.stalls import Lost, Stall, deliveries, stall_of
from isn_controller.routing.next_hops import Links
from isn_controller.topology.headers import Header

#: A host's link this full leaves nothing that can be told from the host's own pauses.
NEAR_LINE_RATE = 0.75
#: At this with no pause, not even a slight loss can be hiding.
_LINE_RATE = 0.88
#: A host sends much if it sends this part of what the busiest does.
_MUCH = 0.25
#: Reports are about this old.
_LATELY_SECONDS = 3.0


class Job:
    """Making one takes long, and may be done in any thread."""

    def __init__(self, pairs: Pairs, name: str) -> None:
        self.pairs = pairs
        self.name = name
        self.all = pairs.of_job(name)
        self.live = [pair for pair in self.all if pair.ended_at is None]
        self.stalls = [stall for pair in self.all if (stall := stall_of(pair))]
        self.links = {link for pair in self.all if has_sent(pair) for link in pair.path}
        cuts = set(pairs.graph.cut[list(self.links)].tolist()) - {-1}
        near = pairs.with_peers(collisions.neighbours(pairs, cuts)) if self.live else []
        known = list(dict.fromkeys([*self.all, *near]))
        self.loads = Loads(pairs, known)
        self.senders = [pair for pair in self.live if pair in self.loads.rate_bps]
        #: By link: the latest and the earliest that its last packets can have arrived.
        self.delivered_at = deliveries(known, lambda sample: sample.received_at)
        self.delivered_after = deliveries(known, lambda sample: sample.received_after)
        #: The links whose load is not known, since queue pairs have just come or are not measured.
        self.unsteady = {link for pair in known if self._is_unsteady(pair) for link in pair.path}
        fills = self._host_fills()
        #: The part of its link's rate at which the slowest host sends: as a rule, and at its best.
        #: Those that wait for that one send in bursts, at full speed.
        self.pace = min((float(fill.mean()) for fill in fills), default=None)
        self.peak = min((peak_of(fill) for fill in fills), default=0.0)

    @cached_property
    def began_at(self) -> float:
        return min((pair.last.born_at for pair in self.all if pair.last), default=self.pairs.now)

    @cached_property
    def has_ended(self) -> bool:
        """Its queue pairs also go when only their agents do."""
        samples = [pair.last for pair in self.all if pair.last]
        is_said = any(each.ended or each.failed_at is not None for each in samples)
        return not self.live and (is_said or any(map(self.pairs.awaits_last_report, self.all)))

    @cached_property
    def last_sent_at(self) -> float:
        return max((pair.last.sent_at for pair in self.all if pair.last), default=NEVER)

    @cached_property
    def delivering(self) -> set[int]:
        """The links that packets are crossing now."""
        since = self.pairs.now - _LATELY_SECONDS
        return {link for link, at in self.delivered_at.items() if at > since}

    @property
    def network_stalls(self) -> list[Stall]:
        return [stall for stall in self.stalls if stall.lost is not Lost.PEER]

    @cached_property
    def resending(self) -> list[QueuePair]:
        """Those that were seen to go back and send packets again."""
        return [
            pair
            for pair in self.live
            if pair.samples and pair.samples[-1].rewinds > pair.samples[0].rewinds
        ]

    def to_probe(self) -> tuple[list[tuple[Header, Links]], set[int], set[int]]:
        """Return the arguments of `Survey.run`."""
        stalled = [stall.pair for stall in self.network_stalls]
        troubled = [*stalled, *self.resending]
        peers = [pair.peer for pair in troubled if pair.peer]
        ordered = dict.fromkeys([*troubled, *peers, *self.senders, *filter(has_sent, self.all)])
        thorough = [pair.path for pair in (*troubled, *peers)]
        if not stalled and self.live and not self._never_pauses():
            thorough += [pair.path[1:-1] for pair in ordered]
        return (
            [(pair.header, pair.path) for pair in ordered if pair.path],
            {nic for pair in stalled for nic in pair.header[:2]},
            {link // 2 for path in thorough for link in path},
        )

    def _never_pauses(self) -> bool:
        """A wait for a lost packet's timeout looks like any other pause."""
        links = {self.loads.ends(pair)[0] for pair in self.senders}
        fills = (self.loads.mean_fill(link, LOAD_SECONDS) for link in links)
        return min(fills, default=0) >= _LINE_RATE

    def _is_unsteady(self, pair: QueuePair) -> bool:
        if pair.ended_at is not None:
            return False
        if pair.rerouted_at > self.pairs.now - self.pairs.seconds:
            return True
        return bool(self.pairs.is_busy[pair.row]) and (not pair.last or pair.last.sent_pps is None)

    def _host_fills(self) -> list[FloatArray]:
        """Return, for each NIC that sends much, how full its way's hosts' links are as it sends."""
        volume = defaultdict[int, float](float)
        fills: dict[int, FloatArray] = {}
        for pair in self.senders:
            nic = pair.header.src
            rate_bps = np.nan_to_num(self.loads.rate_bps[pair])
            volume[nic] += rate_bps.sum()
            fill = self.loads.nic_fill(pair) * (rate_bps > 0)
            fills[nic] = np.maximum(fills.get(nic, fill), fill)
        least = _MUCH * max(volume.values(), default=0)
        return [fill[fill > 0] for nic, fill in fills.items() if volume[nic] >= least]


def has_sent(pair: QueuePair) -> bool:
    """One that is not measured may have."""
    if not (last := pair.last) or (last.send_psn is None and last.sent_pps is None):
        return True
    return last.sent_at > NEVER or last.failed_at is not None
