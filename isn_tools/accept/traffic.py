"""Sending a round of ways as one kind of traffic, and judging what each way did."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isn.v1 import acceptance_pb2 as pb
from isn_common.framing import Framing
from isn_controller.defaults import MAX_TRANSFERS
from isn_controller.errors import rounded
from isn_controller.routing.next_hops import Links
from isn_controller.topology.units import format_rate
from isn_tools.accept import criteria as checks
from isn_tools.accept.covering import Way, loads
from isn_tools.accept.criteria import Criteria
from isn_tools.accept.fault_isolation import Symptom
from isn_tools.accept.session import Session

_USUAL_SIZES = (576, 1280, 1400, 1500, 2048, 4200, 9000)
#: Datagrams keep to this part of a path's rate, so that a slow link does not look lossy.
_GENTLE = 0.1
_STREAM_BPS, _MAX_STREAMS = 10e9, 16
#: IP, UDP, RoCE's transport header and its checksum; and what Linux keeps free of an MTU for them.
_ROCE_HEADER_BYTES = 44
_ROCE_ROOM_BYTES = 96
_MOST_ROCE_PAYLOAD = 4096
#: How long routers are probed: beside bulk traffic, and for some hundreds of probes each.
_QUEUE_SECONDS = 3.0
_LOSS_SECONDS = 10.0
CORRUPT = Symptom(checks.ACCURACY, "data arrived changed, with good checksums", stands=True)


class Reading(NamedTuple):
    path: Links
    symptom: Symptom | None
    #: Round trips in seconds; or one figure, which is a loss or a rate of payload.
    values: Sequence[float] = ()
    #: The rate that the topology allows.
    expected_bps: float = 0.0


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 1 else f"{100 * share:.3g}%"


def milliseconds(seconds: float) -> str:
    return f"{rounded(1000 * seconds)} ms"


class Traffic:
    def __init__(self, session: Session, criteria: Criteria, mtu: int, by_rdma: bool) -> None:
        """With `by_rdma`, bulk traffic is RDMA writes."""
        self.checked_bytes, self._sent, self._lost = 0, Counter[Links](), Counter[Links]()
        self._session, self._criteria, self._mtu = session, criteria, mtu
        self._by_rdma = by_rdma
        graph = session.fabric.graph
        self._rate_bps = graph.capacity_bps.tolist()
        self._overhead = {
            int(graph.nic_link[nic]): machine.frame_overhead
            for nic, (machine, _) in session.nics.items()
        }

    def datagrams(self, ways: Sequence[Way]) -> list[Reading]:
        transfers = [self._transfer(path, _GENTLE * self._slowest(path)) for path, _ in ways]
        # The slowest path's packets must fit in the round.
        least = self._criteria.packets * 1000 / min(each.payload_bps for each in transfers)
        seconds = min(max(self._criteria.seconds / 2, least), 60)
        sizes = [size for size in _USUAL_SIZES if size < self._mtu] + [self._mtu]
        found = self._run(pb.TRAFFIC_DATAGRAMS, transfers, seconds, sizes)
        return [
            self._judge_datagrams(way.path, each) for way, each in zip(ways, found, strict=True)
        ]

    def echoes(self, ways: Sequence[Way]) -> list[Reading]:
        transfers = [self._transfer(path) for path, _ in ways]
        found = self._run(pb.TRAFFIC_ECHO, transfers, self._criteria.seconds / 2)
        readings = []
        for (path, _), each in zip(ways, found, strict=True):
            trips, symptom = list(each.round_trip_seconds), _mishap(each)
            if not symptom and (p99 := np.percentile(trips, 99)) > self._criteria.max_p99_seconds:
                text = f"1 round trip in 100 takes {milliseconds(float(p99))} or more"
                symptom = Symptom(checks.LATENCY, text)
            readings.append(Reading(path, symptom, trips))
        return readings

    def bulk(self, ways: Sequence[Way], least: float | None = None) -> list[Reading]:
        """Ways that share a link are paced to their loads. The others go as fast as they can."""
        most = 1 if self._by_rdma else self._most_streams(ways)
        counts = [min(self._criteria.streams or _streams(load), most) for _, load in ways]
        paces = self._pacing(ways, self._by_rdma)
        transfers = [
            self._transfer(way.path, paced_bps / count)
            for way, paced_bps, count in zip(ways, paces, counts, strict=True)
            for _ in range(count)
        ]
        traffic = pb.TRAFFIC_RDMA if self._by_rdma else pb.TRAFFIC_BULK
        found = iter(self._run(traffic, transfers, self._criteria.seconds))
        return [
            self._judge_rate(way, [next(found) for _ in range(count)], least, self._by_rdma)
            for way, count in zip(ways, counts, strict=True)
        ]

    def probe_hops(self, way: Way, under_load: bool) -> Sequence[pb.HopProbes]:
        """Return what befalls probes to each router of a path: beside bulk traffic, or alone."""
        if under_load:
            traffic = pb.TRAFFIC_RDMA if self._by_rdma else pb.TRAFFIC_BULK
            transfer = self._transfer(way.path)
        else:
            traffic = pb.TRAFFIC_DATAGRAMS
            transfer = self._transfer(way.path, _GENTLE * self._slowest(way.path))
        seconds = _QUEUE_SECONDS if under_load else _LOSS_SECONDS
        return self._run(traffic, [transfer], seconds, probes_hops=True)[0].hops

    def rings(self, rings: Sequence[Sequence[Way]]) -> list[Reading]:
        """Each ring's ways are in the order of its ranks, and have one load."""
        ways = [way for ring in rings for way in ring]
        places = [(rank, len(ring)) for ring in rings for rank in range(len(ring))]
        transfers = list(map(self._transfer, (way.path for way in ways), self._pacing(ways, False)))
        for transfer, way, place in zip(transfers, ways, places, strict=True):
            transfer.rank, transfer.ranks = place
            transfer.ring_bytes = way.load * self._criteria.seconds / 8
        found = self._run(pb.TRAFFIC_RING, transfers, self._criteria.seconds)
        return [
            self._judge_rate(way, [each], 0, False) for way, each in zip(ways, found, strict=True)
        ]

    def _most_streams(self, ways: Sequence[Way]) -> int:
        """A round has room for so many transfers, and a switch for so many rules: two each."""
        fabric = self._session.fabric
        visits = Counter(fabric.graph.head[link] for path, _ in ways for link in path[:-1])
        rooms = (
            fabric.rule_room[at] // (2 * n) for at, n in visits.items() if fabric.rule_room[at] >= 0
        )
        return max(int(min([MAX_TRANSFERS // len(ways), *rooms])), 1)

    def _slowest(self, path: Links) -> float:
        return float(min(self._rate_bps[link] for link in path))

    def _payload_share(self, path: Links, by_rdma: bool, mss: int = 0) -> float:
        overhead = self._overhead[path[0]]
        if by_rdma:
            payload = min(1 << int(math.log2(self._mtu - _ROCE_ROOM_BYTES)), _MOST_ROCE_PAYLOAD)
            return payload / (payload + _ROCE_HEADER_BYTES + overhead)
        return (
            Framing(mss, overhead) if mss else Framing.of_mtu(self._mtu, overhead)
        ).payload_share

    def _pacing(self, ways: Sequence[Way], by_rdma: bool) -> list[float]:
        totals = loads(ways)
        return [
            load * self._payload_share(path, by_rdma)
            if max(map(totals.__getitem__, path)) > load
            else 0
            for path, load in ways
        ]

    def _transfer(self, path: Links, payload_bps: float = 0.0) -> pb.Transfer:
        return pb.Transfer(path=self._session.fabric.path_names(path), payload_bps=payload_bps)

    def _run(
        self,
        traffic: pb.Traffic,
        transfers: list[pb.Transfer],
        seconds: float,
        sizes: Sequence[int] = (),
        probes_hops: bool = False,
    ) -> list[pb.Measurement]:
        round_ = pb.Round(traffic=traffic, transfers=transfers, seconds=seconds, sizes=sizes)
        round_.port, round_.packets = self._criteria.port, self._criteria.packets
        round_.probes_hops = probes_hops
        if self._criteria.traffic_class is not None:
            round_.traffic_class = self._criteria.traffic_class
        found = self._session.run(round_)
        self.checked_bytes += sum(each.checked_bytes for each in found)
        return found

    def _judge_datagrams(self, path: Links, found: pb.Measurement) -> Reading:
        if symptom := _mishap(found):
            return Reading(path, symptom)
        # Attempts are pooled, or the best of three would let rare loss pass.
        self._sent[path] += self._criteria.packets
        self._lost[path] += self._criteria.packets - found.received
        sent, loss = self._sent[path], self._lost[path] / self._sent[path]
        if not found.received:
            symptom = Symptom(
                checks.CONNECTIVITY, f"none of {self._criteria.packets:,} packets arrived"
            )
        elif loss > self._criteria.max_loss:
            symptom = Symptom(checks.LOSS, f"it loses {percent(loss)} of {sent:,} small packets")
        elif found.largest < self._mtu:
            text = f"packets of {self._mtu:,} bytes do not pass, and those of {found.largest:,} do"
            symptom = Symptom(checks.MTU, text)
        return Reading(path, symptom, [loss])

    def _judge_rate(
        self, way: Way, found: list[pb.Measurement], least: float | None, by_rdma: bool
    ) -> Reading:
        expected = way.load * self._payload_share(way.path, by_rdma, found[0].mss)
        rate = sum(each.payload_bps for each in found)
        symptom = next(filter(None, map(_mishap, found)), None)
        least = self._criteria.min_bandwidth if least is None else least
        if not symptom and rate < least * expected:
            text = f"it carries {percent(rate / expected)} of its rate ({format_rate(rate, 3)})"
            symptom = Symptom(checks.BANDWIDTH, text)
        return Reading(way.path, symptom, [] if found[0].unplaced else [rate], expected)


def _streams(rate_bps: float) -> int:
    return min(math.ceil(rate_bps / _STREAM_BPS), _MAX_STREAMS)


def _mishap(found: pb.Measurement) -> Symptom | None:
    if found.unplaced:
        return Symptom(checks.COVERAGE, f"no traffic could be held to it: {found.unplaced}")
    if found.corrupt:
        return CORRUPT
    return Symptom(checks.CONNECTIVITY, f"sending failed: {found.error}") if found.error else None
