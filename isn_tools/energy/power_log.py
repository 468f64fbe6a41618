"""Reading power logs: the CSV of `nvidia-smi --query-gpu`, or plain times and watts."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, counted
from isn_controller.textfile import read_text
from isn_controller.topology.lines import split_lines
from isn_tools.energy import power_cells as cells
from isn_tools.energy.power_cells import COLUMNS, Clock

MAX_LINES = 2_000_000
MAX_SENSORS = 16_384
_LONGEST_LINE = 10_000
_SEPARATORS, _HEADER_WITHIN_LINES = ";\t|, ", 100
#: What nvidia-smi prints among its rows when a device fails.
_COMPLAINT = re.compile(r"Unable to determine|Failed to initialize|No devices were found")
#: The most that nvidia-smi takes from one device to the next.
_BURST_SECONDS = 0.05
#: A column's place, name and unit.
_Column = tuple[int, str, str]
#: Its host, index, UUID and bus, as far as the log gives them.
_Sensor = tuple[str, str, str, str]
_Roles = dict[str, list[_Column]]
#: A column for one device of several, like gpu0_watts.
_NUMBERED = re.compile(r"gpu_?(\d{1,4})(?:_(\w+))?")
#: The seconds to which a stamp may have been cut.
_TICKS = (60, 1, 0.1, 0.01, 0.001)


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
    lines = split_lines(path, text.replace("\0", "").replace("\xa0", " "), MAX_LINES, _LONGEST_LINE)
    first, separator, header = _layout(path, lines, titles, notes)
    roles, end = _roles(header), len(lines)
    devices = _devices(path, roles, notes)
    if end - first > 1 and not text.endswith(("\n", "\r")) and _is_cut(lines[-2:], separator):
        notes.append(f"The last line of {path.name} looks cut short, and is left out.")
        end -= 1
    samples: dict[_Sensor, list[tuple[float, float]]] = {}
    kinds: dict[_Sensor, str] = {}
    clocks, used, absent, number = set(), set(), 0, first
    try:
        for number in range(first + 1, end + 1):
            row = _split(line := lines[number - 1], separator)
            if not any(row) or line.lstrip().startswith("#") or _is_header(row):
                continue
            if _COMPLAINT.match(line):
                absent += 1
                continue
            if len(row) < len(header) or any(row[len(header) :]):
                raise InputError(f"{counted(len(row), 'cell')} under {len(header)} columns")
            own = {role: row[places[0][0]] for role, places in roles.items()}
            powers = _readings(row, devices)
            if not powers or cells.is_absent(own["time"]):
                absent += 1
                continue
            if len(powers) < len(devices):
                absent += 1
            stamp = own["time"]
            if ":" in stamp and "date" in own and not cells.is_stamp(stamp):
                stamp = f"{own['date']} {stamp}"
            time, clock = cells.moment(stamp, roles["time"][0][2])
            clocks.add(clock)
            if len(clocks) > 1:
                raise InputError(f"{stamp!r} is in {clock.value}, unlike the rows above it")
            host, index, uuid, bus = (own.get(r, "") for r in ("host", "index", "uuid", "bus"))
            for numbered, (place, name, unit) in powers:
                used.add(name)
                key = (host, numbered or index, uuid, bus)
                if key not in kinds:
                    if len(kinds) == MAX_SENSORS:
                        raise InputError(f"more than {MAX_SENSORS:,} sensors, the limit for a file")
                    kinds[key] = " ".join(own.get("kind", "").split())
                value = cells.watts(row[place], unit, separator == ",")
                samples.setdefault(key, []).append((time, value))
    except InputError as error:
        raise InputError(f"{path}:{number}: {error}") from None
    if not samples:
        cause = "every power is missing or [N/A]" if absent else "it has no rows"
        raise InputError(f"{path}: no samples, since {cause}")
    if absent:
        notes.append(f"{path.name}: left out {counted(absent, 'row')} with no reading.")
    buses: dict[str, dict[str, int]] = {}
    for host, bus in sorted((key[0], key[3]) for key in samples):
        own_buses = buses.setdefault(host, {})
        own_buses.setdefault(bus, len(own_buses))
    found = []
    for key, pairs in sorted(samples.items()):
        host, index, uuid, bus = key
        if bus and not index:  # nvidia-smi numbers devices in the order of their buses
            index = str(buses[host][bus])
        if not (index or uuid):
            _check_one_sensor(path, np.sort(np.array(pairs)[:, 0]))
        times, watts = _in_order(path, pairs, notes)
        device = tuple(name for name in map(device_name, (index, uuid)) if name)
        instant = used == {"power_draw_instant"}
        found.append(Series(path, host, device, kinds[key], clock, times, watts, instant))
    return found


def _numbered(column: _Column) -> tuple[int, str] | None:
    """Return the device and the kind of reading, for titles like `gpu0_power` and `GPU 0 [W]`."""
    _, name, unit = column
    match = _NUMBERED.fullmatch(name)
    if match and (match[2] in COLUMNS["watts"] or (not match[2] and cells.is_power(unit))):
        return int(match[1]), match[2] or "watts"
    return None


def _devices(path: Path, roles: _Roles, notes: list[str]) -> dict[str, list[_Column]]:
    """Return the power columns by device index. That is empty where a row is of one sensor."""
    powers = roles["watts"]
    names = [name for _, name, _ in powers]
    if len(set(names)) == len(names) and not _numbered(powers[0]):
        return {"": powers}
    if roles.keys() & {"index", "uuid", "bus"}:
        raise InputError(f"{path}: a row is of one device, and has several powers; keep one")
    devices: dict[str, list[_Column]] = {}
    turns = Counter[str]()
    for place, name, unit in powers:
        if numbered := _numbered((place, name, unit)):
            index, name = numbered
        else:
            index = turns[name]
            turns[name] += 1
        own = devices.setdefault(str(index), [])
        if any(name == other for _, other, _ in own):
            raise InputError(f"{path}: two columns are the {name} of device {index}; keep one")
        own.append((place, name, unit))
    if turns:
        notes.append(
            f"The power columns of {path.name} are taken as devices 0 to {len(devices) - 1}."
        )
    return devices


def _readings(row: list[str], devices: dict[str, list[_Column]]) -> list[tuple[str, _Column]]:
    """Return for each device the best of its columns that has a reading in this row."""
    found = []
    for index, columns in devices.items():
        for column in columns:
            if not cells.is_absent(row[column[0]]):
                found.append((index, column))
                break
    return found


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


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return re.split(r"(?<!/\d\d)(?<!-\d\d)\s+(?![kKm]?W\b|\[)", line.strip())
    row = line.split(separator)
    if '"' in line:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in row]


def _roles(header: Iterable[str]) -> _Roles:
    """Return for each role its columns, the best first: their places, names and units."""
    named = [(place, *cells.column(title)) for place, title in enumerate(header)]
    roles = {
        role: [column for name in names for column in named if column[1] == name]
        for role, names in COLUMNS.items()
    }
    if not roles["watts"]:
        roles["watts"] = [column for column in named if _numbered(column)]
    if not roles["time"]:
        roles["time"], roles["date"] = roles["date"], []
    return {role: columns for role, columns in roles.items() if columns}


def _is_header(row: list[str]) -> bool:
    return not any(cell[:1].isdigit() for cell in row) and {"time", "watts"} <= set(_roles(row))


def _is_data(row: list[str]) -> bool:
    timed = any(map(cells.is_stamp, row)) or cells.unit_of(row[0]) == ""
    numbers = sum(cells.unit_of(c) is not None or c.startswith("[") for c in row)
    return timed and numbers + any(map(cells.is_stamp, row)) > 1


def _tables(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for separator in _SEPARATORS:
            if len(row := _split(line, separator)) > 1:
                yield number, separator, row


def _layout(
    path: Path, lines: list[str], titles: str | None, notes: list[str]
) -> tuple[int, str, list[str]]:
    """Return how many lines stand above the rows, the separator, and the columns' titles."""
    if titles and not _is_header(titles.split(",")):
        raise InputError("--columns must name a time and a power, like timestamp,index,power.draw")
    named = [table for table in _tables(lines) if _is_header(table[2])]
    data = next((table for table in _tables(lines) if _is_data(table[2])), None)
    if named and not titles:
        above = [table for table in named if not data or table[0] < data[0]] or named
        number, separator, header = max(above, key=lambda table: (table[1] != " ", table[0]))
        powers = _roles(header)["watts"]
        if len({name for _, name, _ in powers}) < len(powers):
            raise InputError(
                f"{path}:{number + 1}: two columns are {powers[0][1]}; keep one, or if each is "
                "a device's, name them like gpu0_watts"
            )
        return (min(number + 1, data[0]) if data else number + 1), separator, header
    cure = "name its columns, like --columns timestamp,index,name,power.draw"
    if not data:
        raise InputError(
            f"{path}: found no times with watts; log them with: nvidia-smi "
            "--query-gpu=timestamp,index,name,power.draw --format=csv -lms 100"
        )
    number, separator, row = data
    if titles:
        return number, separator, titles.split(",")
    if number and len(over := _split(lines[number - 1], separator)) == len(row):
        raise InputError(
            f"{path}:{number}: {', '.join(over)!r:.200} lacks a time or a power; {cure}"
        )
    rows = [r for line in lines[number:][:1000] if len(r := _split(line, separator)) == len(row)]
    if not (guess := _guess(list(zip(*rows[: max(1, len(rows) - 1)], strict=True)))):
        raise InputError(f"{path}:{number + 1}: no header, and its cells do not tell; {cure}")
    notes.append(f"{path.name} has no header; its columns are taken as {','.join(guess)}.")
    return number, separator, guess


def _guess(columns: list[tuple[str, ...]]) -> list[str] | None:
    """Return titles for a log without any, if its cells leave no doubt."""
    first = [next((c for c in column if not cells.is_absent(c)), "") for column in columns]
    titles, units = ["-"] * len(columns), list(map(cells.unit_of, first))
    titles[time := next((i for i, cell in enumerate(first) if cells.is_stamp(cell)), 0)] = "time"
    bare = [i for i, unit in enumerate(units) if unit == "" and i != time]
    powers = [i for i, unit in enumerate(units) if cells.is_power(unit)]
    powers = powers or (bare if len(columns) == 2 else [i for i in bare if "." in first[i]])
    if len(powers) != 1:
        return None
    titles[powers[0]] = "watts"
    whole = [i for i in bare if i != powers[0]]
    if len(whole) > 1 or not all(_is_index(columns[i]) for i in whole):
        return None
    for i, cell in enumerate(first):
        if i in whole:
            titles[i] = "index"
        elif cell.startswith("GPU-"):
            titles[i] = "uuid"
        elif re.fullmatch(r"[\dA-F]{4,8}:[\dA-F]{2}:[\dA-F]{2}\.\d", cell, re.I):
            titles[i] = "pci.bus_id"
        elif re.match(r"NVIDIA|Tesla|GeForce|Quadro|AMD|Intel|[A-Z]{1,2}\d{2,3}", cell):
            titles[i] = "name"
    return titles if max(Counter(t for t in titles if t != "-").values()) == 1 else None


def _is_index(column: tuple[str, ...]) -> bool:
    """Whether small whole numbers take equal turns, as those of devices do."""
    counts = Counter(column)
    small = all(cell.isdecimal() and len(cell) < 3 and int(cell) < 32 for cell in counts)
    return small and min(counts.values()) >= 0.7 * max(counts.values()) - 1


def _is_cut(last_two: list[str], separator: str) -> bool:
    """Whether a logger was killed within its last line: that lacks a cell, a unit or decimals."""
    before, last = (_split(line, separator) for line in last_two)
    if len(last) != len(before):
        return len(last) < len(before)
    if cells.is_absent(before[-1]) or cells.is_absent(last[-1]):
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
