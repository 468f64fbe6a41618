"""What queue pairs put on each link, moment by moment.

A sample gives a mean rate, and the tenths of a second in which the queue pair paused. Its packets
are spread over the other tenths, so that queue pairs which take turns on a link do not add up.
Every packet is taken to be full, which errs high.
"""

from collections import defaultdict

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.diagnosis.roce.pairs import Pairs, QueuePair, Sample

#: Ethernet with its gap, IP, UDP, the transport header and its CRC.
_OVERHEAD_BYTES = 82
_PAUSE_SECONDS, _PAUSE_BITS = 0.1, 64
#: An agent's mean forgets with this time constant.
_MEAN_SECONDS = 2.0
_AGES = (np.arange(_PAUSE_BITS) + 0.5) * _PAUSE_SECONDS
_WEIGHTS = np.exp(-_AGES / _MEAN_SECONDS)
_PEAK_QUANTILE = 0.85
_MOST_MOMENTS, _LONGEST_SECONDS = 128, 30.0
#: One that receives so many times what it sends is taken to send only credits, which are small.
_RECEIVER_RATIO = 4


class Loads:
    """Each array is by moment, oldest first. A fill is a part of a link's rate."""

    def __init__(self, pairs: Pairs, chosen: list[QueuePair]) -> None:
        self._capacity_bps = np.maximum(pairs.graph.capacity_bps, 1)
        self._nic_link = pairs.graph.nic_link
        seconds = min(pairs.seconds, _LONGEST_SECONDS)
        self.step_seconds = max(_PAUSE_SECONDS, seconds / _MOST_MOMENTS)
        self.times = np.arange(pairs.now - seconds, pairs.now, self.step_seconds)
        #: On the wire, for those that have sent data. It is NaN where no sample tells.
        self.rate_bps: dict[QueuePair, FloatArray] = {}
        self.crossing: dict[int, list[QueuePair]] = defaultdict(list)
        for pair in chosen:
            if (rate_bps := self._rate(pair)) is not None:
                self.rate_bps[pair] = rate_bps
                for link in pair.path or self.ends(pair):
                    self.crossing[link].append(pair)
        self._fills: dict[int, FloatArray] = {}

    def ends(self, pair: QueuePair) -> tuple[int, int]:
        return int(self._nic_link[pair.header.src]), int(self._nic_link[pair.header.dst]) ^ 1

    def part(self, pair: QueuePair, link: int) -> FloatArray:
        return np.asarray(np.nan_to_num(self.rate_bps[pair]) / self._capacity_bps[link])

    def fill(self, link: int) -> FloatArray:
        if link not in self._fills:
            parts = (self.part(pair, link) for pair in self.crossing.get(link, ()))
            self._fills[link] = sum(parts, np.zeros(len(self.times)))
        return self._fills[link]

    def nic_fill(self, pair: QueuePair) -> FloatArray:
        """Return that of the fuller of its two hosts' links."""
        return np.maximum(*map(self.fill, self.ends(pair)))

    def mean_fill(self, link: int, seconds: float) -> float:
        """Return it for the last seconds in which each queue pair was sampled."""
        moments = max(round(seconds / self.step_seconds), 1)
        rates = (self.rate_bps[pair] for pair in self.crossing.get(link, ()))
        mean_bps = sum(rate[~np.isnan(rate)][-moments:].mean() for rate in rates)
        return float(mean_bps / self._capacity_bps[link])

    def can_overfill(self, link: int) -> bool:
        """Tell whether the hosts that send over it are together faster than it is."""
        sources = {self.ends(pair)[0] for pair in self.crossing.get(link, ())}
        return link in sources or self._capacity_bps[list(sources)].sum() > self._capacity_bps[link]

    def _rate(self, pair: QueuePair) -> FloatArray | None:
        """What has arrived is smoother than what was sent, so the peer's samples come first."""
        if pair.ended_at is not None or not _sends_data(pair.samples):
            return None
        pps = np.full(len(self.times), np.nan)
        for sample in reversed(pair.samples):
            self._spread(pps, sample, sample.sent_pps, sample.sending_pauses)
        for sample in reversed(pair.peer.samples if pair.peer else ()):
            self._spread(pps, sample, sample.received_pps, sample.receiving_pauses)
        pps[self.times < pair.rerouted_at] = np.nan
        if not (pps > 0).any():
            return None
        packet_bits = 8 * (pair.samples[-1].path_mtu + _OVERHEAD_BYTES)
        line_bps = self._capacity_bps[list(self.ends(pair))].min()
        return np.asarray(np.minimum(pps * packet_bits, line_bps))

    def _spread(self, into: FloatArray, sample: Sample, pps: float | None, pauses: int) -> None:
        """Write over the moments that the sample covers. An earlier one knows its own better."""
        if pps is None:
            return
        moves = ~np.unpackbits(np.frombuffer(pauses.to_bytes(8, "big"), np.uint8))[::-1].view(bool)
        weights = _WEIGHTS * (sample.reported_at - _AGES >= sample.born_at)
        moving = weights[moves].sum()
        if moving:
            pps *= weights.sum() / moving
        bit = (sample.reported_at - self.times) // _PAUSE_SECONDS
        covered = (bit >= 0) & (bit < _PAUSE_BITS) & (self.times >= sample.born_at)
        into[covered] = pps * moves[bit[covered].astype(np.int64)]


def peak_of(fill: FloatArray) -> float:
    """Return what a fill reaches at its busier moments."""
    return float(np.quantile(fill[fill > 0], _PEAK_QUANTILE)) if fill.any() else 0.0


def _sends_data(samples: list[Sample]) -> bool:
    sent = sum(sample.sent_pps or 0 for sample in samples)
    received = sum(sample.received_pps or 0 for sample in samples)
    return _RECEIVER_RATIO * sent > received
