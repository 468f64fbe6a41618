"""Reading power logs: the CSV of `nvidia-smi --query-gpu`, or plain times and watts."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from dateutil.parser import isoparse

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, counted
from isn_controller.textfile import read_text
from isn_controller.topology.units import MAX_WATTS, seconds_in, split_unit, watts_in
from isn_tools.cells import is_missing, number_with, read_number, read_stamp
from isn_tools.energy.power_columns import find_log, is_header, is_stamp, powers_by_device, roles
from isn_tools.tables import Table, is_remark, read_lines, split_rows

MAX_LINES = 2_000_000
MAX_SENSORS = 16_384
_LONGEST_LINE = 10_000
#: What nvidia-smi prints among its rows when a device fails.
_COMPLAINTS = ("Unable to determine", "Failed to initialize", "No devices were found")
#: The most that nvidia-smi takes from one device to the next.
_BURST_SECONDS = 0.05
#: The seconds to which a stamp may have been cut.
_TICKS = (60, 1, 0.1, 0.01, 0.001)


class Clock(Enum):
    UNIX = "Unix time"
    #: A stamp with no zone, read as if it were in UTC.
    LOCAL = "local time"
    RELATIVE = "seconds from the start"


@dataclass
class Series:
    """One sensor's samples, in order of time."""

    file: Path
    host: str
    #: Its index and its UUID, as far as the log gives them.
    device: tuple[str, ...]
    kind: str
    clock: Clock
    times: FloatArray
    watts: FloatArray
    #: The log says that its readings are not averages.
    instant: bool


class _Samples(NamedTuple):
    """One sensor's times and watts, in the log's order."""

    kind: str
    clock: Clock
    pairs: list[tuple[float, float]]
    #: The names of the columns that they came from.
    columns: set[str]


def read_log(path: Path, titles: str | None, notes: list[str]) -> list[Series]:
    """`titles` names the columns, with commas, in place of the log's own header."""
    text = read_text(path)
    lines = read_lines(path, text, MAX_LINES, _LONGEST_LINE)
    table = find_log(path, lines, titles, notes)
    if len(lines) > table.first_line and not text.endswith(("\n", "\r")) and _is_cut(table):
        notes.append(f"The last line of {path.name} looks cut short, and is left out.")
        lines.pop()
    sensors = _read_samples(table, notes)

    # nvidia-smi numbers a host's devices in the order of their buses.
    buses: dict[str, dict[str, int]] = {}
    for host, bus in sorted((host, bus) for host, _, _, bus in sensors):
        own = buses.setdefault(host, {})
        own.setdefault(bus, len(own))
    found = []
    for (host, index, uuid, bus), samples in sorted(sensors.items()):
        if bus and not index:
            index = str(buses[host][bus])
        if not (index or uuid):
            _check_one_sensor(path, np.sort(np.array(samples.pairs)[:, 0]))
        times, watts = _in_order(path, samples.pairs, notes)
        device = tuple(name for name in map(device_name, (index, uuid)) if name)
        instant = samples.columns == {"power_draw_instant"}
        found.append(Series(path, host, device, samples.kind, samples.clock, times, watts, instant))
    return found


def _read_samples(table: Table, notes: list[str]) -> dict[tuple[str, ...], _Samples]:
    """Return the samples by host, index, UUID and bus, as far as the log gives these."""
    columns = {role: own[0] for role, own in roles(table.header).items()}
    devices = powers_by_device(table, notes)
    english_marks = ".," if table.separator == "," else "."
    sensors: dict[tuple[str, ...], _Samples] = {}
    first_clock = None
    absent = sum(line.startswith(_COMPLAINTS) for line in table.lines)

    def is_no_sample(cells: list[str]) -> bool:
        return is_remark(cells) or " ".join(cells).startswith(_COMPLAINTS) or is_header(cells)

    for line, cells in table.rows(skip=is_no_sample, pad=False):
        row = {role: cells[column.place] for role, column in columns.items()}
        powers = {}
        for device, choices in devices.items():
            for column in choices:
                if device not in powers and not is_missing(cells[column.place]):
                    powers[device] = column
        if not powers or is_missing(row["time"]):
            absent += 1
            continue
        if len(powers) < len(devices):
            absent += 1
        try:
            time, clock = _moment(row["time"], row.get("date"), columns["time"].unit)
            first_clock = first_clock or clock
            if clock is not first_clock:
                raise InputError(f"{row['time']!r} is in {clock.value}, unlike the rows above it")
            for device, column in powers.items():
                index = device or row.get("index", "")
                key = (row.get("host", ""), index, row.get("uuid", ""), row.get("bus", ""))
                if key not in sensors:
                    sensors[key] = _Samples(" ".join(row.get("kind", "").split()), clock, [], set())
                watts = _watts(cells[column.place], column.unit, english_marks)
                sensors[key].pairs.append((time, watts))
                sensors[key].columns.add(column.name)
            if len(sensors) > MAX_SENSORS:
                raise InputError(f"more than {MAX_SENSORS:,} sensors, the limit for a file")
        except InputError as error:
            raise table.error(line, error) from None
    if not sensors:
        cause = "every power is missing or [N/A]" if absent else "it has no rows"
        raise InputError(f"{table.path}: no samples, since {cause}")
    if absent:
        notes.append(f"{table.path.name}: left out {counted(absent, 'row')} with no reading.")
    return sensors


@lru_cache(1 << 17)
def _watts(cell: str, column_unit: str, english_marks: str) -> float:
    digits, unit = split_unit(cell)
    number = read_number(digits, english_marks)
    scale = watts_in(unit or column_unit or "W")
    if number is None or scale is None or not 0 <= number * scale <= MAX_WATTS:
        cause = f" in {column_unit}" if column_unit and not watts_in(column_unit) else ""
        raise InputError(f"{cell!r:.60}{cause} is not a power; write it like 312.5 W")
    return number * scale


def _moment(cell: str, date: str | None, column_unit: str) -> tuple[float, Clock]:
    in_utc = column_unit.upper() == "UTC"
    if date and ":" in cell and not is_stamp(cell):
        cell = f"{date} {cell}"
    if ":" in cell and (stamp := read_stamp(cell)) and stamp.has_clock:
        if stamp.zone or in_utc:
            return stamp.seconds - _utc_offset(stamp.zone), Clock.UNIX
        return stamp.seconds, Clock.LOCAL
    digits, unit = split_unit(cell)
    number = number_with(digits, "comma") if "." not in digits else None
    if number is None:
        number = read_number(digits, ".,")
    scale = seconds_in(unit or ("" if in_utc else column_unit) or "s")
    if number is None or scale is None or not -1e8 < number * scale < 1e19:
        raise InputError(
            f"{cell!r:.60} is not a time; write it like 2026/01/31 14:05:09.250, or in seconds"
        )
    seconds = number * scale
    while seconds > 1e11:  # Unix time in milli-, micro- or nanoseconds
        seconds /= 1000
    return seconds, Clock.UNIX if seconds > 1e8 else Clock.RELATIVE


@lru_cache(16)
def _utc_offset(zone: str) -> float:
    offset = re.sub(r"(?i)^(z|utc|gmt)\s*", "", zone) or "Z"
    try:
        return -isoparse(f"1970-01-01T00:00{offset}").timestamp()
    except ValueError:
        raise InputError(f"{zone!r} is not an offset from UTC; write it like +01:00") from None


def _in_order(
    path: Path, pairs: list[tuple[float, float]], notes: list[str]
) -> tuple[FloatArray, FloatArray]:
    """Drop repeated rows, and spread readings that share a coarse stamp over its tick."""
    times, watts = np.unique(np.array(pairs), axis=0).T
    if np.diff(times).all():
        return times, watts
    bursts = dict.fromkeys(tuple(rows) for _, rows in groupby(pairs, key=itemgetter(0)))
    times, watts = np.array(sorted(chain(*bursts), key=itemgetter(0))).T
    stamps, firsts, counts = np.unique(times, return_index=True, return_counts=True)
    ticks = (t for t in _TICKS if np.abs(stamps - (stamps / t).round() * t).max() < 1e-5)
    if (tick := next(ticks, 1e-5)) >= 0.1:
        notes.append(
            f"Readings in {path.name} share stamps, so they are spread evenly over each {tick:g} s."
        )
    # The logger began and ended within a tick, so the first and last have only some readings.
    slots = counts.astype(np.float64)
    slots[[0, -1]] = np.maximum(slots[[0, -1]], np.median(counts))
    places = np.arange(len(times)) - np.repeat(firsts, counts) + 0.5
    places[: counts[0]] += slots[0] - counts[0]
    return times + tick * places / np.repeat(slots, counts), watts


def device_name(text: str) -> str:
    """Return an index or a UUID in one spelling."""
    return re.sub(r"^(gpu|cuda)[-:_ ]?|\.0+$", "", text.strip().lower())


def _is_cut(table: Table) -> bool:
    """Whether a logger was killed within its last line: that lacks a cell, a unit or decimals."""
    before, last = (next(split_rows([line], table.separator))[1] for line in table.lines[-2:])
    if len(last) != len(before):
        return len(last) < len(before)
    if not last or is_missing(before[-1]) or is_missing(last[-1]):
        return False
    shapes = [re.sub(r"\d", "0", row[-1].lstrip("0123456789")) for row in (before, last)]
    return shapes[0] != shapes[1] and shapes[0].startswith(shapes[1])


def _check_one_sensor(path: Path, times: FloatArray) -> None:
    """Several devices' rows come in bursts of one length, with a pause after each."""
    steps = np.diff(times)
    usual = float(np.quantile(steps, 0.4)) if len(steps) else np.inf
    lengths = np.diff(np.flatnonzero(steps > max(4 * usual, 0.002)))
    if usual < _BURST_SECONDS and len(lengths) and np.mean(lengths == np.median(lengths)) > 0.6:
        raise InputError(
            f"{path}: its rows come in bursts, like those of several devices, and no column tells "
            "them apart; log `index` too, or give the times to a fraction of a second"
        )
