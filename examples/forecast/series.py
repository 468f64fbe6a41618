"""Evenly spaced loads, read from a CSV file or generated.

Rows may be in any order, and equal ones count once. Unequal rows with one time are averaged, as
daylight saving causes them. No sample is scored or trained on if it, or its load a day or a week
before, was filled.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from loads import load_columns, read_loads
from numpy.typing import NDArray
from table import Table
from times import is_date, read_times, time_columns

from isn_tools.cells import DAY_S

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]

MAX_MISSING = 0.25
HOUR_S = 3600


@dataclass(frozen=True)
class Series:
    name: str
    start_s: int
    step_s: int
    load: Floats
    #: False where the load fills a gap.
    measured: NDArray[np.bool_]
    generated: bool = False
    #: What the reader decided, for the user to check.
    notes: tuple[str, ...] = ()

    @property
    def per_day(self) -> int:
        return DAY_S // self.step_s

    def seconds(self, samples: Indices) -> Indices:
        """Return the samples' seconds since 1970, on the local clock."""
        return self.start_s + samples * self.step_s

    def midnight(self, samples: Indices) -> Indices:
        """Return the first sample of each sample's day."""
        return samples - self.seconds(samples) % DAY_S // self.step_s


def generate() -> Series:
    """Return 52 weeks of hourly load: two daily peaks, quiet weekends, seasons and weather."""
    random = np.random.default_rng(0)
    hours = np.arange(52 * 7 * 24)
    hour, weekend = hours % 24, hours // 24 % 7 >= 5
    morning = np.exp(-(((hour - 9 - 2 * weekend) / 3) ** 2)) * np.where(weekend, 0.15, 0.35)
    evening = 0.45 * np.exp(-(((hour - 18.5) / 2.5) ** 2))
    season = 0.1 * np.cos(2 * np.pi * hours / len(hours))
    memory = np.exp(-np.arange(500) / 72)
    weather = np.convolve(random.normal(0, 0.006, len(hours)), memory)[: len(hours)]
    noise = random.normal(0, 0.008, len(hours))
    load = 500 * (1 + morning + evening - 0.06 * weekend) * (1 + season + weather + noise)
    monday = int(np.datetime64("2024-01-01", "s").astype(np.int64))
    return Series("generated series", monday, HOUR_S, load, np.ones(len(load), bool), True)


def read_series(
    path: Path,
    time: Sequence[str] = (),
    load: Sequence[str] = (),
    dates: str | None = None,
    decimal: str | None = None,
) -> Series:
    """Return a file's loads, or raise `InputError`. The arguments are the command's options."""
    table = Table(path, is_date)
    when = time_columns(table, time)
    what = load_columns(table, load, when)
    times = read_times(table, when, dates)
    loads = np.array(read_loads(table, what, list(times), decimal))
    summed = "summed " if len(what) > 1 else ""
    notes = [f"times from {table.listing(when)}; load {summed}from {table.listing(what)}"]
    if undated := [line for row, line in enumerate(table.lines) if row not in times]:
        notes.append(f"rows skipped for having no date: {len(undated)}, from line {undated[0]}")

    rows, seconds = np.array(list(times.items())).T
    order = np.argsort(seconds, kind="stable")
    order = order[~np.isnan(loads[order])]
    rows, seconds, loads = rows[order], seconds[order], loads[order]
    start_s, step_s, samples = _grid(table, rows, seconds)
    fresh = np.r_[True, (np.diff(samples) != 0) | (np.diff(loads) != 0)]
    rows, samples, loads = rows[fresh], samples[fresh], loads[fresh]
    _check_repeats(table, rows, samples * step_s, step_s)
    _check_gaps(table, rows, samples)

    counts = np.bincount(samples)
    if repeated := np.count_nonzero(counts > 1):
        notes.append(f"repeated times averaged, as at a daylight-saving change: {repeated}")
    if missing := np.count_nonzero(counts == 0):
        notes.append(f"missing samples filled in, and not scored: {missing}")
    means = np.bincount(samples, loads) / np.maximum(counts, 1)
    _fill(means, counts > 0, step_s)
    return Series(path.name, start_s, step_s, means, counts > 0, notes=tuple(notes))


def _grid(table: Table, rows: Indices, seconds: Indices) -> tuple[int, int, Indices]:
    """Return the first time, the commonest interval, and each row's number of intervals."""
    intervals = np.diff(np.unique(seconds))
    if not len(intervals):
        raise table.error(None, "fewer than two times have a load; check --time and --load")
    minutes, counts = np.unique((intervals + 30) // 60, return_counts=True)
    step_s, start_s = 60 * int(minutes[counts.argmax()]), 60 * round(seconds[0] / 60)
    if not step_s or HOUR_S % step_s:
        raise table.error(
            rows[1],
            f"samples are {np.median(intervals) / 60:g} minutes apart; give times of day, at a "
            "whole number of minutes that divides an hour",
        )
    samples = (seconds - start_s + step_s // 2) // step_s
    astray = np.abs(seconds - start_s - samples * step_s) > max(step_s / 10, 30)
    if astray.any():
        raise table.error(
            rows[astray.argmax()],
            f"this time is not a multiple of {step_s // 60} minutes after that of line "
            f"{table.lines[rows[0]]}; correct one of them, or resample the series",
        )
    return start_s, step_s, samples


def _check_repeats(table: Table, rows: Indices, seconds: Indices, step_s: int) -> None:
    """Allow what daylight saving causes: an hour of repeated times in half a year."""
    repeats, per_hour = np.flatnonzero(np.diff(seconds) == 0), HOUR_S // step_s
    crowded = seconds[repeats[per_hour:]] - seconds[repeats[:-per_hour]] < 180 * DAY_S
    if crowded.any():
        at = repeats[crowded.argmax() + per_hour]
        raise table.error(
            rows[at + 1],
            f"line {table.lines[rows[at]]} has the same time and another load, and daylight "
            "saving does not explain it; keep one row for each time, with a column for each meter",
        )


def _check_gaps(table: Table, rows: Indices, samples: Indices) -> None:
    missing = 1 - len(np.unique(samples)) / (samples[-1] + 1)
    if missing > MAX_MISSING:
        at = np.diff(samples).argmax()
        raise table.error(
            rows[at + 1],
            f"{missing:.0%} of the samples are missing, and the limit is {MAX_MISSING:.0%}; the "
            f"longest gap is from line {table.lines[rows[at]]} to here; correct their dates, or "
            "keep one side of it",
        )


def _fill(load: Floats, measured: NDArray[np.bool_], step_s: int) -> None:
    """Fill gaps from the past alone: the last load for two hours, then the day before's."""
    per_day, age = DAY_S // step_s, 0
    for at in np.flatnonzero(~measured):
        age = 1 if measured[at - 1] else age + 1
        load[at] = load[at - (per_day if age * step_s > 2 * HOUR_S and at >= per_day else 1)]
