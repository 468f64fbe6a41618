"""A running job's profile, from what its agents measure. No name has a say in it."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from statistics import fmean

from isn.v1.evidence_pb2 import Usage
from isn.v1.operator_pb2 import Flow
from isn_controller.diagnosis.windows import LAG_SECONDS
from isn_controller.errors import InputError, counted, some, suggestion
from isn_controller.topology.units import format_duration, format_size
from isn_tools.client import Client
from isn_tools.profile.draft import Draft
from isn_tools.profile.shapes import Pair, Shapes, find_shapes
from isn_tools.profile.steps import (
    LEAST_STEPS,
    PAUSE_SECONDS,
    Beat,
    Burst,
    common_step,
    find_beat,
    merged,
    within,
)

#: Agents report every 2 to 5 seconds, and each report reaches 7 back.
_POLL_SECONDS = 1.0
#: Of the time, for a job that never pauses; and of the bytes, for bursts to be trusted.
_NEVER_PAUSES, _TIMED = 0.9, 0.9
_MOST_CLOCK_SECONDS = 1e10

#: A flow's hosts, agent and id.
_Key = tuple[Pair, str, str]


class _Trace:
    """One flow's first and latest totals, and all its bursts."""

    def __init__(self, first: Usage) -> None:
        self.first = self.last = first
        self.bursts: dict[float, Burst] = {}

    def add(self, usage: Usage) -> None:
        if usage.observed_seconds < self.last.observed_seconds:  # a new connection has its id
            self.first, self.bursts = usage, {}
        self.last = usage
        for each in usage.spells:
            if math.isfinite(each.start + each.seconds) and each.seconds >= 0:
                burst = Burst(each.start, each.start + each.seconds, each.sent_bytes)
                self.bursts[each.start] = burst

    @property
    def seconds(self) -> float:
        return self.last.observed_seconds - self.first.observed_seconds

    @property
    def sent_bytes(self) -> int:
        return max(self.last.sent_bytes - self.first.sent_bytes, 0)

    @property
    def timed_bytes(self) -> float:
        """The part that is in known bursts. Those between two listings may have been missed."""
        earlier = sum(each.sent_bytes for each in self.first.spells)
        return sum(burst.size for burst in self.bursts.values()) - earlier


class Recording:
    """Listings of one job's flows, taken over some time."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._traces: dict[_Key, _Trace] = {}
        #: Every flow, with the size that it declares.
        self._declared: dict[_Key, float] = {}

    def add(self, flows: Iterable[Flow]) -> None:
        for flow in flows:
            pair = flow.intent.src.partition(":")[0], flow.intent.dst.partition(":")[0]
            if pair[0] != pair[1]:
                self._declared[key := (pair, flow.agent, flow.intent.id)] = flow.intent.size_bytes
                if flow.HasField("usage"):
                    # A copy, or it would keep its whole listing alive.
                    usage = Usage.FromString(flow.usage.SerializeToString())
                    self._traces.setdefault(key, _Trace(usage)).add(usage)

    def draft(self, step_seconds: float | None = None) -> Draft:
        """`step_seconds` overrules the step that the traffic shows."""
        if not self._declared:
            raise InputError(f"job {self._job!r} has no flow from one host to another")
        if not self._traces:
            return self._unmeasured(step_seconds)
        traffic = _Traffic(self._traces)
        if not traffic.seconds:
            raise InputError(f"job {self._job!r} was seen too briefly; it must run for 5 s more")
        shapes = find_shapes(traffic.rates)
        if not shapes.hosts:
            raise InputError(
                f"job {self._job!r} sent nothing in {traffic.seconds:.0f} s; "
                "give --seconds that cover a few steps"
            )
        step = step_seconds or traffic.step_seconds
        notes = [
            f"Job {self._job}, measured for {traffic.seconds:.0f} s: "
            f"{counted(len(self._traces), 'flow')} among {shapes.hosts:,} hosts.",
            *shapes.notes,
            *_timing_notes(traffic, shapes, step_seconds),
        ]
        if silent := sorted({key[0][0] for key in self._declared.keys() - self._traces.keys()}):
            notes.append(f"Flows that were not measured are left out, from {some(silent)}.")
        parts = {pattern: step and rate * step for pattern, rate in shapes.amounts.items()}
        return Draft(parts, shapes.hosts, step, traffic.share, notes)

    def _unmeasured(self, step_seconds: float | None) -> Draft:
        sized, traffic = all(self._declared.values()), defaultdict[Pair, float](float)
        for (pair, _, _), size in self._declared.items():
            traffic[pair] += size if sized else 1
        shapes = find_shapes(traffic)
        notes = [
            f"Job {self._job}: no host measures its {counted(len(self._declared), 'flow')}, as "
            "none does for RoCE. The pattern is that of the flows as they were declared.",
            "Bytes are those declared for one round, which is taken to be a step."
            if sized
            else "Not all declare a size, so they are taken to be alike. Fill in the bytes.",
            *shapes.notes,
        ]
        parts = {pattern: size if sized else None for pattern, size in shapes.amounts.items()}
        return Draft(parts, shapes.hosts, step_seconds, None, notes)


class _Traffic:
    """Rates in bytes a second, the step and the share; over whole steps where they show."""

    def __init__(self, traces: dict[_Key, _Trace]) -> None:
        bursts = defaultdict[Pair, list[Burst]](list)
        sent, seconds = defaultdict[Pair, float](float), defaultdict[str, float](float)
        spans = _spans(traces)
        for (pair, _, _), trace in traces.items():
            sent[pair] += trace.sent_bytes
            seconds[pair[0]] = max(seconds[pair[0]], trace.seconds)
            bursts[pair] += trace.bursts.values()
        if sum(trace.timed_bytes for trace in traces.values()) < _TIMED * sum(sent.values()):
            spans = {}
        self.seconds = max(seconds.values())
        self.rates = {pair: size and size / (seconds[pair[0]] or 1) for pair, size in sent.items()}
        beats = {
            pair: beat
            for pair, own in bursts.items()
            if pair[0] in spans and (beat := find_beat(merged(own), *spans[pair[0]]))
        }
        beats = common_step(beats, self.rates)
        self.step_seconds = fmean(beat.seconds for beat in beats.values()) if beats else None
        self.steps = max((beat.steps for beat in beats.values()), default=0)
        if self.step_seconds:
            spans = _whole_steps(spans, beats, self.step_seconds)
        by_host = defaultdict[str, list[Burst]](list)
        for pair, own in bursts.items():
            if span := spans.get(pair[0]):
                by_host[pair[0]] += own
                if self.step_seconds:
                    self.rates[pair] = within(own, *span)[1] / (span[1] - span[0])
        self.share = self._share(by_host, spans)

    def _share(
        self, bursts: dict[str, list[Burst]], spans: dict[str, tuple[float, float]]
    ) -> float | None:
        """The job goes at the pace of the host that sends for longest, of those that send much."""
        sent = {host: within(bursts[host], *span)[1] for host, span in spans.items()}
        least = max(sent.values(), default=0) / 10
        shares = (
            min(within(merged(bursts[host]), start, end)[0] / (end - start), 1.0)
            for host, (start, end) in spans.items()
            if sent[host] > least
        )
        return max(shares, default=None)


def _spans(traces: dict[_Key, _Trace]) -> dict[str, tuple[float, float]]:
    """Return the time that each host has reported on. Its ranks and agents do so out of turn."""
    clocks = defaultdict[str, list[tuple[float, float]]](list)
    for (pair, _, _), trace in traces.items():
        if 0 < trace.first.clock < trace.last.clock < _MOST_CLOCK_SECONDS:
            clocks[pair[0]].append((trace.first.clock, trace.last.clock))
    spans = {}
    for host, own in clocks.items():
        latest = max(end for _, end in own)
        spans[host] = min(own)[0], min(end for _, end in own if end > latest - LAG_SECONDS)
    return spans


def _whole_steps(
    spans: dict[str, tuple[float, float]], beats: dict[Pair, Beat], step: float
) -> dict[str, tuple[float, float]]:
    whole = {
        host: (start, start + (end - start) // step * step if end - start > step else end)
        for host, (start, end) in spans.items()
    }
    for (host, _), beat in sorted(beats.items(), key=lambda item: item[1].steps):
        whole[host] = beat.start, beat.end
    return whole


def _timing_notes(traffic: _Traffic, shapes: Shapes, given_seconds: float | None) -> list[str]:
    if traffic.share is None:
        cause = "Its agents did not time all that it sent, so no step shows"
    elif traffic.step_seconds:
        cause = f"Its traffic repeats every {format_duration(traffic.step_seconds)}"
        cause += f" ({traffic.steps:,} times)"
    elif traffic.share > _NEVER_PAUSES:
        cause = f"It hardly ever pauses for {format_duration(PAUSE_SECONDS)}, so no step shows"
    else:
        cause = f"Its pauses do not show {LEAST_STEPS} regular steps; more --seconds might"
    if given_seconds:
        notes = [f"{cause}. The bytes are those of the step that was given."]
    elif traffic.step_seconds:
        notes = [f"{cause}, which is taken to be a step. If it is not, give --step."]
    else:
        rates = [f"{format_size(rate)} ({p.value})" for p, rate in shapes.amounts.items()]
        each = f" Each second, a host sends {' and '.join(rates)}." * bool(rates)
        notes = [f"{cause}. Give --step to get the bytes.{each}"]
    if traffic.share is not None:
        notes.append(
            "Communication is the time in which the busiest host sends, on the network that it has "
            "now. Computing that overlaps it is not seen."
        )
    return notes


def record(client: Client, job: str, seconds: float) -> Recording:
    """Follow a job for this long, or until it ends."""
    recording, end = Recording(job), time.monotonic() + seconds
    listing = partial(client.call, "ListFlows", jobs=[job], with_spells=True)
    if not (flows := listing().flows):
        jobs = [each["name"] for each in client.status()["jobs"]]
        hint = suggestion(job, jobs) or (f"; it has {some(jobs)}" if jobs else "")
        raise InputError(f"the controller has no flow of a job {job!r:.200}{hint}")
    recording.add(flows)
    while any(flow.agent for flow in flows) and (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _POLL_SECONDS))
        recording.add(flows := listing().flows)
    return recording
