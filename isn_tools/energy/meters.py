"""Which ranks each sensor of the power logs measured, and when."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, counted, some
from isn_tools.energy.power_log import Clock, Series, device_name, read_log
from isn_tools.energy.recording import Rank, Run

#: A pause of this many usual intervals is a gap, and nothing is assumed about it.
_GAP_INTERVALS = 3
#: A fast logger is often held up for a moment, which is no gap.
_SHORTEST_GAP_SECONDS = 0.25


@dataclass
class Meter:
    """A sensor's samples while all of its ranks were recorded. Times are Unix times."""

    name: str
    kind: str
    ranks: list[Rank]
    times: FloatArray
    watts: FloatArray
    instant: bool
    #: What was added to the log's times at the user's word.
    shift: float

    @property
    def span(self) -> tuple[float, float]:
        return _span(self.ranks)

    @property
    def interval(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 0.0

    def shares(self, times: FloatArray, window: float) -> FloatArray:
        """Return each phase's part of the window before each time, summed over the ranks."""
        window, total = max(window, 1e-4), np.zeros((len(times), 3))
        for rank in self.ranks:
            own = times - rank.header.epoch
            total += (rank.until(own) - rank.until(own - window)) / window
        return total

    def logged(self) -> tuple[float, float]:
        """Return the joules under the samples, and the seconds that they cover."""
        began, ended = self.span
        # The first and last readings hold out to the run's ends, unless a gap lies between.
        steps = np.diff(self.times, prepend=began, append=ended)
        watts = np.pad(self.watts, 1, mode="edge")
        steps[steps > max(_GAP_INTERVALS * self.interval, _SHORTEST_GAP_SECONDS)] = 0
        return float(steps @ (watts[1:] + watts[:-1]) / 2), float(steps.sum())


def read_meters(
    run: Run, sources: list[str], titles: str | None, shift: float, notes: list[str]
) -> list[Meter]:
    """A source is `FILE`, or `HOST=FILE`."""
    by_host: dict[str, list[Rank]] = {}
    for rank in run.ranks:
        by_host.setdefault(_short(rank.header.host), []).append(rank)
    by_rank: dict[int, Meter] = {}
    unused = []
    for source in sources:
        given, _, file = ("", "", source) if Path(source).exists() else source.rpartition("=")
        outside, found = "", 0
        every = read_log(Path(file), titles, notes)
        if not given and not all(series.host for series in every):
            given = _host_of(Path(file), list(by_host))
        for series in every:
            host = _short(series.host or given)
            if not (ranks := _ranks_of(series, by_host.get(host, []))):
                unused.append(_name(host, series))
                continue
            times = series.times + _offset(series, ranks[0], notes) + shift
            began, ended = _span(ranks)
            if not (inside := (times >= began) & (times <= ended)).any():
                outside = _no_overlap(series, times, ranks)
                continue
            name, found = _name(host, series), found + 1
            meter = Meter(
                name, series.kind, ranks, times[inside], series.watts[inside], series.instant, shift
            )
            _add(by_rank, meter, file)
        if not found:
            logged = some([_name(s.host or given, s) for s in every])
            ran = some([f"{r.header.host} device {r.header.device[0]}" for r in run.ranks])
            raise InputError(outside or f"{file}: it is of {logged}, and the run was on {ran}")
    if unused:
        notes.append(f"No rank ran on {some(unused)}, whose samples are left out.")
    meters = [
        meter for rank, meter in sorted(by_rank.items()) if rank == meter.ranks[0].header.rank
    ]
    for meter in meters:
        if len(meter.ranks) > 1:
            notes.append(
                f"The sensor of {meter.name} is taken to measure "
                f"{counted(len(meter.ranks), 'rank')} together; watts are one rank's part."
            )
    return meters


def _add(meters: dict[int, Meter], meter: Meter, file: str) -> None:
    """File a sensor under each of its ranks, and join its log to its earlier part."""
    numbers = [rank.header.rank for rank in meter.ranks]
    shared = [number for number in numbers if number in meters]
    if shared:
        other = meters[shared[0]]
        apart = meter.times[0] > other.times[-1] or meter.times[-1] < other.times[0]
        if meter.ranks != other.ranks or not apart:
            raise InputError(
                f"{file}: rank {shared[0]} has two sensors at once; give each log "
                "once, with its host: --power HOST=FILE"
            )
        times = np.concatenate([other.times, meter.times])
        order = np.argsort(times)
        meter.times = times[order]
        meter.watts = np.concatenate([other.watts, meter.watts])[order]
    meters.update(dict.fromkeys(numbers, meter))


def _short(host: str) -> str:
    return host.casefold() if host[:1].isdigit() else host.casefold().partition(".")[0]


def _name(host: str, series: Series) -> str:
    return f"{host} device {series.device[0]}".strip() if series.device else host


def _span(ranks: list[Rank]) -> tuple[float, float]:
    began = max(rank.header.epoch + rank.began for rank in ranks)
    return began, min(rank.header.epoch + rank.ended for rank in ranks)


def _host_of(file: Path, hosts: list[str]) -> str:
    if len(hosts) == 1:
        return hosts[0]
    name = file.name.casefold()
    hosts_within = (host for host in hosts if host in name)
    named = [h for h in hosts_within if re.search(rf"(?<![a-z\d]){re.escape(h)}(?![a-z\d])", name)]
    if not named:
        raise InputError(
            f"{file}: the run was on {some(hosts)}; say which this log is of: --power HOST=FILE"
        )
    return max(named, key=len)


def _ranks_of(series: Series, ranks: list[Rank]) -> list[Rank]:
    if not series.device:
        if series.kind and len({rank.header.device[0] for rank in ranks}) > 1:
            raise InputError(
                f"{series.file}: it does not say which of the host's devices it is of; "
                "log `index` too"
            )
        return ranks

    def is_its(rank: Rank) -> bool:
        own = {device_name(name) for name in rank.header.device if name}
        # An index depends on who counts, so UUIDs decide where both sides have one.
        uuids = [{n for n in names if not n.isdecimal()} for names in (own, series.device)]
        return bool(uuids[0] & uuids[1] if all(uuids) else own & set(series.device))

    return list(filter(is_its, ranks))


def _offset(series: Series, rank: Rank, notes: list[str]) -> float:
    if series.clock is Clock.RELATIVE:
        notes.append(
            f"Time 0 in {series.file.name} is taken as the start of the first step; "
            "if it is not, give --shift."
        )
        return rank.header.epoch
    return -rank.header.utc_offset if series.clock is Clock.LOCAL else 0.0


def _no_overlap(series: Series, times: FloatArray, ranks: list[Rank]) -> str:
    zone = timezone(timedelta(seconds=ranks[0].header.utc_offset))

    def text(began: float, ended: float) -> str:
        a, b = (datetime.fromtimestamp(min(max(t, 0), 1e11), zone) for t in (began, ended))
        return f"{a:%Y-%m-%d %H:%M:%S} to {b:%Y-%m-%d %H:%M:%S}"

    began, ended = _span(ranks)
    message = (
        f"{series.file}: no sample lies within the run. The log goes from "
        f"{text(times[0], times[-1])}, and the run from {text(began, ended)} ({zone})"
    )
    if series.clock is Clock.RELATIVE and 40_000 < series.times[0] < series.times[-1] < 70_000:
        return message + ". If its times are a spreadsheet's day numbers, format them as dates"
    hours = round((began + ended - times[0] - times[-1]) / 3600) / 2
    if (
        0 < abs(hours) <= 26
        and times[0] < ended - hours * 3600
        and began - hours * 3600 < times[-1]
    ):
        message += f". If its clock was in another zone, add {hours:+g}h to --shift"
    return message
