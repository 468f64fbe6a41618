"""What each column of a power log holds: from its header, `--columns`, or its cells."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_controller.topology.units import MAX_CHARACTERS, split_unit, watts_in
from isn_tools.cells import DECIMALS, is_missing, number_with, read_stamp
from isn_tools.tables import SEPARATORS, Table, column_name, find_table

#: The names of each role's columns, the best first.
_NAMES = {
    "time": "timestamp time_stamp datetime date_time time epoch unix_time seconds t",
    "date": "date",
    "watts": "power_draw_instant power_draw power_draw_average watts watt power power_usage "
    "gpu_power w",
    "index": "index gpu_index gpu_id gpu device",
    "uuid": "uuid gpu_uuid",
    "bus": "pci_bus_id gpu_bus_id",
    "kind": "name gpu_name model kind",
    "host": "host hostname host_name node",
}
_UNIT = re.compile(r"(.+?)(?:\s*[\[(](.*)[\])]|[ _](w|kw|mw|watts|s|ms|us|ns|seconds|utc))", re.I)
#: A column for one device of several, like gpu0_watts.
_NUMBERED = re.compile(r"gpu_?(\d{1,4})(?:_(\w+))?")
#: How the cells of a column without a title begin.
_LOOKS = {
    "uuid": r"GPU-",
    "pci.bus_id": r"(?i)[\dA-F]{4,8}:[\dA-F]{2}:[\dA-F]{2}\.\d$",
    "name": r"NVIDIA|Tesla|GeForce|Quadro|AMD|Intel|[A-Z]{1,2}\d{2,3}",
}
_CURE = "name its columns, like --columns timestamp,index,name,power.draw"


class Column(NamedTuple):
    """`power.draw [W]` has the name power_draw, and the unit W."""

    place: int
    name: str
    unit: str
    #: The index in a title like `gpu0_power` or `GPU 0 [W]`.
    device: str


def roles(header: list[str]) -> dict[str, list[Column]]:
    """Return the columns of each role that the header has, the best first."""
    columns = [_column(place, title) for place, title in enumerate(header)]
    found = {
        role: [column for name in names.split() for column in columns if column.name == name]
        for role, names in _NAMES.items()
    }
    found["watts"] = [column for column in found["watts"] if not column.device] or found["watts"]
    if not found["time"]:
        found["time"] = found.pop("date")
    return {role: own for role, own in found.items() if own}


def _column(place: int, title: str) -> Column:
    unit = ""
    if len(title) <= MAX_CHARACTERS and (found := _UNIT.fullmatch(title.strip())):
        title = found[1]
        unit = found[2] or found[3] or ""
    name = column_name(title)
    if numbered := _NUMBERED.fullmatch(name):
        reading = numbered[2] or ("watts" if watts_in(unit) else "")
        if reading in _NAMES["watts"].split():
            return Column(place, reading, unit, str(int(numbered[1])))
    return Column(place, name, unit, "")


def powers_by_device(table: Table) -> dict[str, list[Column]]:
    """Return the power columns by device index. That is empty where a row is of one sensor."""
    found = roles(table.header)
    devices: dict[str, list[Column]] = {}
    for column in found["watts"]:
        own = devices.setdefault(column.device, [])
        if any(column.name == other.name for other in own):
            cure = "keep one, or if each is a device's, name them like gpu0_watts"
            raise table.error(table.header_line, f"two columns are {column.name}; {cure}")
        own.append(column)
    if any(devices) and found.keys() & {"index", "uuid", "bus"}:
        raise InputError(f"{table.path}: a row is of one device, and has several powers; keep one")
    return devices


def is_header(cells: list[str]) -> bool:
    return not any(cell[:1].isdigit() for cell in cells) and {"time", "watts"} <= set(roles(cells))


def _is_stamp(cell: str) -> bool:
    stamp = read_stamp(cell)
    return stamp is not None and stamp[1] is not None


def _unit_of(cell: str) -> str | None:
    """Return the unit of a number, which may be empty; None if the cell is no number."""
    digits, unit = split_unit(cell)
    return unit if any(number_with(digits, mark) is not None for mark in DECIMALS) else None


def _is_sample(cells: list[str]) -> bool:
    numbers = sum(_unit_of(cell) is not None or cell.startswith("[") for cell in cells)
    if numbers > 1 and _unit_of(cells[0]) == "":
        return True
    return numbers > 0 and any(map(_is_stamp, cells))


def find_log(path: Path, lines: list[str], titles: str | None, notes: list[str]) -> Table:
    """Return the log's table, with a header that names a time and a power."""
    named = None if titles else find_table(path, lines, is_header, SEPARATORS + " ")
    table = find_table(path, lines, _is_sample, named.separator if named else SEPARATORS + " ")
    if not table:
        if named:
            return named
        command = "nvidia-smi --query-gpu=timestamp,index,name,power.draw --format=csv -lms 100"
        raise InputError(f"{path}: found no times with watts; log them with: {command}")
    if titles:
        return table._replace(header=_stated_titles(titles.split(","), notes))
    first = table.header_line
    if named:  # The header may be the last of several, or that of a log appended later.
        above = [row for row in table.raw_rows(1, first - 1) if is_header(row[1])]
        line, header = above[-1] if above else (first, named.header)
        return table._replace(header=header, header_line=line)
    for line, cells in table.raw_rows(max(first - 1, 1), first - 1):
        if len(cells) == len(table.header):
            raise table.error(line, f"{', '.join(cells)!r:.200} lacks a time or a power; {_CURE}")
    rows = [row for _, row in table.raw_rows(first, first + 999) if len(row) == len(table.header)]
    guess = _guess_titles(list(zip(*rows[:-1] or rows, strict=True)))  # The last may be cut.
    if not guess:
        raise table.error(first, f"no header, and its cells do not tell; {_CURE}")
    notes.append(f"{path.name} has no header; its columns are taken as {','.join(guess)}.")
    return table._replace(header=guess)


def _stated_titles(titles: list[str], notes: list[str]) -> list[str]:
    """Powers of the same name are those of devices 0, 1 and so on."""
    if not is_header(titles):
        raise InputError("--columns must name a time and a power, like timestamp,index,power.draw")
    powers = [column for column in roles(titles)["watts"] if not column.device]
    if len({column.name for column in powers}) < len(powers):
        for at, (place, name, unit, _) in enumerate(powers):
            device = sum(other.name == name for other in powers[:at])
            titles[place] = f"gpu{device}_{name} [{unit or 'W'}]"
        notes.append(f"The power logs' columns are taken as {','.join(titles)}.")
    return titles


def _guess_titles(columns: list[tuple[str, ...]]) -> list[str] | None:
    """Return titles for a log without any, if its cells leave no doubt."""
    first = [next((cell for cell in column if not is_missing(cell)), "") for column in columns]
    time = next((at for at, cell in enumerate(first) if _is_stamp(cell)), 0)
    units = {at: _unit_of(cell) for at, cell in enumerate(first) if at != time}
    bare = [at for at, unit in units.items() if unit == ""]
    powers = [at for at, unit in units.items() if unit and watts_in(unit)]
    if powers:  # Then a temperature or a clock rate beside it leaves no doubt.
        indices = [at for at in bare if _could_be_indices(columns[at])]
    else:
        powers = [at for at in bare if "." in first[at] or len(columns) == 2]
        indices = [at for at in bare if at not in powers]
    if len(powers) != 1 or not all(_could_be_indices(columns[at]) for at in indices):
        return None
    for turns in (Counter(columns[at]).values() for at in indices):
        if min(turns) < 0.7 * max(turns) - 1:  # Devices take equal turns.
            return None
    titles = {time: "time", powers[0]: "watts"} | dict.fromkeys(indices, "index")
    for title, look in _LOOKS.items():
        titles |= {at: title for at, cell in enumerate(first) if re.match(look, cell)}
    if len(set(titles.values())) < len(titles):
        return None
    return [titles.get(at, "-") for at in range(len(columns))]


def _could_be_indices(column: tuple[str, ...]) -> bool:
    """Devices count from 0, so their indices begin below any temperature."""
    indices = [int(cell) if re.fullmatch(r"\d\d?", cell) else 99 for cell in column]
    return min(indices) < 16 and max(indices) < 32
