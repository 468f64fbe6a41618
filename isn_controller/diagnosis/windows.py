"""From agents' running totals to what happened lately. Totals that make no sense are left out."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from isn.v1.evidence_pb2 import Evidence, NicCounters, QueuePairSample, RankTime, Usage
from isn_controller.flows.telemetry import Telemetry

#: Less than this shows nothing. Totals also reach the controller up to about this late.
LEAST_SECONDS, LAG_SECONDS = 1.0, 3.0
_COUNTERS = [field.name for field in NicCounters.DESCRIPTOR.fields if field.name != "ip"]
_SECONDS = [field.name for field in Usage.DESCRIPTOR.fields if field.name.endswith("_seconds")]


class Lately(NamedTuple):
    """A flow's rates of payload, and parts of its time as in `Usage`. With no seconds: unknown."""

    seconds: float = 0.0
    sent_bps: float = 0.0
    retransmitted_bps: float = 0.0
    busy: float = 0.0
    backlogged: float = 0.0
    receiver_limited: float = 0.0
    prompted: float = 0.0


def _part(seconds: float, whole: float) -> float:
    return min(seconds / whole, 1.0) if seconds > 0 else 0.0


class Window:
    """The difference between two reports of one agent."""

    def __init__(self, telemetry: Telemetry | None, seconds: float, now: float) -> None:
        span = telemetry.span(seconds, now) if telemetry else None
        self._before, self._after = (
            [Evidence.FromString(totals.encoded) for totals in span] if span else [Evidence()] * 2
        )
        self._seconds = span[1].at - span[0].at if span else 0.0

    @cached_property
    def _usage(self) -> tuple[dict[str, Usage], dict[str, Usage]]:
        return {u.id: u for u in self._before.flows}, {u.id: u for u in self._after.flows}

    @cached_property
    def samples(self) -> dict[str, QueuePairSample]:
        """The latest of each queue pair, by id."""
        return {sample.id: sample for sample in self._after.queue_pairs}

    def totals(self, flow_id: str) -> Usage | None:
        usage = self._usage[1].get(flow_id)
        return usage if usage and all(0 <= getattr(usage, n) < 1e10 for n in _SECONDS) else None

    def flow(self, flow_id: str) -> Lately:
        if not (new := self._usage[1].get(flow_id)):
            return Lately()
        old = self._usage[0].get(flow_id) or Usage()
        if not (seconds := self._covered(old, new)):
            return Lately()
        return Lately(
            seconds,
            max(new.sent_bytes - old.sent_bytes, 0) * 8 / seconds,
            max(new.retransmitted_bytes - old.retransmitted_bytes, 0) * 8 / seconds,
            _part(new.busy_seconds - old.busy_seconds, seconds),
            _part(new.backlogged_seconds - old.backlogged_seconds, seconds),
            _part(new.receiver_limited_seconds - old.receiver_limited_seconds, seconds),
            _part(new.prompted_seconds - old.prompted_seconds, seconds),
        )

    def ranks(self, job: str) -> Iterator[tuple[int, float, float]]:
        """Yield each of a job's ranks, the seconds covered, and the part spent communicating."""
        before = {each.rank: each for each in self._before.ranks if each.job == job}
        for new in self._after.ranks:
            # A rank's first seconds go on meeting the others, so they count only from a report.
            if new.job == job and (seconds := self._covered(old := before.get(new.rank, new), new)):
                inside = new.communicating_seconds - old.communicating_seconds
                yield new.rank, seconds, _part(inside, seconds)

    def has_ranks(self, job: str) -> bool:
        return any(each.job == job for each in self._after.ranks)

    def counters(self, ip: str) -> dict[str, float]:
        """Return how fast each counter that a NIC has is rising, a second."""
        old, new = (
            next((nic for nic in evidence.nics if nic.ip == ip), NicCounters())
            for evidence in (self._before, self._after)
        )
        return {
            name: max(getattr(new, name) - getattr(old, name), 0) / self._seconds
            for name in _COUNTERS
            if self._seconds and old.HasField(name) and new.HasField(name)
        }

    def _covered(self, old: Usage | RankTime, new: Usage | RankTime) -> float:
        seconds = new.observed_seconds - old.observed_seconds
        return seconds if LEAST_SECONDS <= seconds <= self._seconds + 2 * LAG_SECONDS else 0.0


class Windows(dict[str, Window]):
    """By agent. Each is decoded when first wanted."""

    def __init__(self, telemetry: dict[str, Telemetry], seconds: float, now: float) -> None:
        super().__init__()
        self.telemetry, self._seconds, self._now = dict(telemetry), seconds, now

    def __missing__(self, agent: str) -> Window:
        self[agent] = window = Window(self.telemetry.get(agent), self._seconds, self._now)
        return window
