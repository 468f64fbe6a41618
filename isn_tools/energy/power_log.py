"""Reading power logs: the CSV of `nvidia-smi --query-gpu`, or plain times and watts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from dateutil.parser import isoparse

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, counted
from isn_controller.textfile import read_text
from isn_controller.topology.units import MAX_WATTS, seconds_in, split_unit, watts_in
from isn_tools.cells import is_missing, read_number, read_stamp
from isn_tools.energy.power_columns import Column, find_log, is_header, powers_by_device, roles
from isn_tools.tables import Table, is_remark, read_lines

MAX_LINES = 2_000_000
MAX_SENSORS = 16_384
_LONGEST_LINE = 10_000
#: What nvidia-smi prints among its rows when a device fails.
_COMPLAINTS = ("Unable to determine", "Failed to initialize", "No devices were found")
#: The most that nvidia-smi takes from one device to the next.
_BURST_SECONDS = 0.05
#: Its host, index, bus and UUID, as far as the log gives them.
_Sensor = tuple[str, str, str, str]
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


def read_log(path: Path, titles: str | None, notes: list[str]) -> list[Series]:
    """`titles` names the columns, with commas, in place of the log's own header."""
    text = read_text(path)
    table = find_log(path, read_lines(path, text, MAX_LINES, _LONGEST_LINE), titles, notes)
    if not text.endswith(("\n", "\r")) and _is_cut(table):
        notes.append(f"The last line of {path.name} looks cut short, and is left out.")
        table.lines.pop()
    samples: dict[_Sensor, list[tuple[float, float]]] = {}
    kinds: dict[_Sensor, str] = {}
    clocks, used = set(), set()
    english_marks = ".," if table.separator == "," else "."
    time_unit = roles(table.header)["time"][0].unit
    for line, row, power in _readings(table, notes):
        sensor = (row["host"], power.device or row["index"], row["bus"], row["uuid"])
        try:
            time, clock = _moment(row["time"], row["date"], time_unit)
            watts = _watts(row["watts"], power.unit, english_marks)
        except InputError as error:
            raise table.error(line, error) from None
        clocks.add(clock)
        if len(clocks) > 1:
            raise table.error(line, f"{row['time']!r} is in {clock.value}, unlike the rows above")
        if sensor not in kinds:
            kinds[sensor] = " ".join(row["kind"].split())
        if len(kinds) > MAX_SENSORS:
            raise table.error(line, f"more than {MAX_SENSORS:,} sensors, the limit for a file")
        used.add(power.name)
        samples.setdefault(sensor, []).append((time, watts))
    if not samples:
        raise InputError(f"{path}: no samples; it has no rows, or every power is missing or [N/A]")

    found = []
    instant = used == {"power_draw_instant"}
    buses: dict[str, dict[str, int]] = defaultdict(dict)
    for sensor, pairs in sorted(samples.items()):
        host, index, bus, uuid = sensor
        if bus and not index:  # nvidia-smi numbers a host's devices in the order of their buses.
            index = str(buses[host].setdefault(bus, len(buses[host])))
        if not (index or uuid):
            _check_one_sensor(path, np.sort(np.array(pairs)[:, 0]))
        times, powers = _in_order(path, pairs, notes)
        device = tuple(name for name in map(device_name, (index, uuid)) if name)
        found.append(Series(path, host, device, kinds[sensor], clock, times, powers, instant))
    return found


def _readings(table: Table, notes: list[str]) -> Iterator[tuple[int, dict[str, str], Column]]:
    """Yield each reading's line, its cells by role, and the best column that has its power."""
    places = {role: columns[0].place for role, columns in roles(table.header).items()}
    devices = powers_by_device(table)
    absent = {line for line, text in enumerate(table.lines, 1) if text.startswith(_COMPLAINTS)}
    for line in absent:
        table.lines[line - 1] = ""
    row = defaultdict[str, str](str)
    for line, cells in table.rows(skip=lambda row: is_remark(row) or is_header(row), pad=False):
        for role, place in places.items():
            row[role] = cells[place]
        for columns in devices.values():
            present = [column for column in columns if not is_missing(cells[column.place])]
            if present and not is_missing(row["time"]):
                row["watts"] = cells[present[0].place]
                yield line, row, present[0]
            else:
                absent.add(line)
    if absent:
        notes.append(f"{table.path.name}: left out {counted(len(absent), 'row')} with no reading.")


@lru_cache(1 << 17)
def _watts(cell: str, column_unit: str, english_marks: str) -> float:
    digits, unit = split_unit(cell)
    number = read_number(digits, english_marks)
    scale = watts_in(unit or column_unit or "W")
    if number is None or scale is None or not 0 <= number * scale <= MAX_WATTS:
        cause = f" in {column_unit}" if column_unit and not watts_in(column_unit) else ""
        raise InputError(f"{cell!r:.60}{cause} is not a power; write it like 312.5 W")
    return number * scale


def _moment(cell: str, date: str, column_unit: str) -> tuple[float, Clock]:
    in_utc = column_unit.upper() == "UTC"
    if ":" in cell and (stamp := read_stamp(cell) or read_stamp(f"{date} {cell}")):
        seconds, zone = stamp
        return seconds - _utc_offset(zone or ""), Clock.UNIX if zone or in_utc else Clock.LOCAL
    digits, unit = split_unit(cell)
    number = read_number(re.sub(r"^(\d+),(\d+)$", r"\1.\2", digits), ".,")  # 1,250 s is 1.25 s.
    scale = seconds_in(unit or ("" if in_utc else column_unit) or "s")
    if number is None or scale is None or not -1e8 < number * scale < 1e19:
        cure = "write it like 2026/01/31 14:05:09.250, or in seconds"
        raise InputError(f"{cell!r:.60} is not a time; {cure}")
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
    end = len(table.lines)
    rows = [cells for _, cells in table.raw_rows(max(end - 1, table.header_line), end)]
    if len(rows) < 2 or rows[0] == table.header:
        return False
    before, last = rows
    if len(last) != len(before):
        return len(last) < len(before)
    if is_missing(before[-1]) or is_missing(last[-1]):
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
