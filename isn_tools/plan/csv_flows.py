"""Flows from a CSV file, as people and spreadsheets write it."""

import re
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from typing import Any

from isn_controller.defaults import MAX_STRIPES
from isn_controller.errors import InputError, check_name, check_range
from isn_controller.flows.intents import MAX_SIZE_BYTES, WEIGHT_RANGE
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol
from isn_controller.topology.units import parse_rate, split_size, split_unit
from isn_tools.cells import read_number
from isn_tools.plan.traffic import Demand, Traffic
from isn_tools.tables import Table, column_name, find_table, is_remark, read_lines

#: Other titles that a column goes by.
_ALIASES = {
    "src": ("source",),
    "dst": ("destination", "dest"),
    "bytes": ("size", "size_bytes"),
    "protocol": ("proto",),
    "src_port": ("sport", "source_port"),
    "dst_port": ("dport", "destination_port"),
}
#: The columns that `Demand` has another name for.
_FIELDS = {"bytes": "size_bytes", "demand": "demand_bps", "stripes": "max_stripes"}
_Readers = dict[str, Callable[[str], Any]]


def read_csv(path: Path, text: str, fabric: Fabric) -> Traffic:
    table = find_table(path, read_lines(path, text), _is_header)
    if not table:
        raise InputError(f"{path}:1: found no header with src and dst, like: src,dst,bytes")
    traffic = Traffic()
    readers = _cell_readers(fabric, table.separator)
    columns = _columns(table, readers, traffic.notes)

    def is_plain_remark(cells: list[str]) -> bool:
        """A remark that names two hosts could be a flow of a job like `#1`."""
        if not is_remark(cells):
            return False
        row = dict(zip(columns, cells, strict=False))
        return not all(fabric.knows_host(row.get(end, "")) for end in ("src", "dst"))

    for line, cells in table.rows(skip=is_plain_remark):
        try:
            traffic.add(_demand(cells, columns, readers))
        except InputError as error:
            if is_remark(cells):
                continue
            raise table.error(line, error) from None
        if is_remark(cells):
            cause = f"{cells[0]!r} could begin a remark or a flow; drop the '#' or the row"
            raise table.error(line, cause)
    if not traffic.flows:
        raise table.error(table.header_line, "the header has no flows below it")
    return traffic


def has_header(text: str) -> bool:
    """Whether this is a flows file."""
    return bool(find_table(Path(), read_lines(Path(), text[:100_000]), _is_header))


def _name(title: str) -> str:
    name = column_name(title)
    return next((column for column, others in _ALIASES.items() if name in others), name)


def _is_header(cells: list[str]) -> bool:
    return {"src", "dst"} <= set(map(_name, cells))


def _columns(table: Table, known: _Readers, notes: list[str]) -> list[str]:
    """Return the columns' names. One that looks like a misspelt known one is refused."""
    columns = list(map(_name, table.header))
    counts = Counter(columns)
    absent = [column for column in known if column not in counts]
    for title, name in zip(table.header, columns, strict=True):
        if name in known and counts[name] > 1:
            raise table.error(table.header_line, f"there are two {name} columns; keep one")
        if name in known or not name:
            continue
        quantities = {"bytes", "weight", "demand"}.intersection(absent, re.findall("[a-z]+", name))
        if close := get_close_matches(name, absent, 1, 0.8) or sorted(quantities):
            cause = f"unknown column {title!r}; call it {close[0]}, or something unlike it"
            raise table.error(table.header_line, cause)
        notes.append(f"The column {title!r} was ignored.")
    return columns


def _demand(cells: list[str], columns: list[str], readers: _Readers) -> Demand:
    fields = {}
    for column, cell in zip(columns, cells, strict=True):
        if cell and column in readers:
            fields[_FIELDS.get(column, column)] = readers[column](cell)
    for end in ("src", "dst"):
        if end not in fields:
            raise InputError(f"{end} is empty")
    if fields["src"] == fields["dst"]:
        raise InputError("src and dst are the same NIC")
    fields.setdefault("job", "default")
    fields.setdefault("collective", fields["job"])
    return Demand(**fields, protocol_stated="protocol" in fields)


def _cell_readers(fabric: Fabric, separator: str) -> _Readers:
    # Commas between cells show that the author writes decimal points; semicolons, perhaps not.
    english_marks = {",": ".,", ";": ""}.get(separator, ".")

    def name(column: str, text: str) -> str:
        text = " ".join(text.split())
        check_name(column, text)
        return text

    def number(column: str, low: float, high: float, text: str, scale: float = 1.0) -> float:
        value = read_number(text, english_marks)
        if value is None:
            raise InputError(f"{column} {text!r:.60} is not a number")
        check_range(column, value * scale, low, high)
        return value * scale

    def whole(column: str, low: int, high: int, text: str) -> int:
        value = number(column, low, high, text)
        if not value.is_integer():
            raise InputError(f"{column} {text} is not a whole number")
        return int(value)

    def demand(text: str) -> float:
        digits, unit = split_unit(text)
        value = read_number(digits, english_marks)
        return parse_rate(text if value is None else f"{value:.15g}{unit}")

    readers: _Readers = {
        "src": fabric.nic,
        "dst": fabric.nic,
        "job": partial(name, "job"),
        "collective": partial(name, "collective"),
        "bytes": lambda text: max(1.0, number("bytes", 0, MAX_SIZE_BYTES, *split_size(text))),
        "weight": partial(number, "weight", *WEIGHT_RANGE),
        "demand": demand,
        "protocol": _protocol,
        "src_port": partial(whole, "src_port", 0, 65535),
        "dst_port": partial(whole, "dst_port", 0, 65535),
        "stripes": partial(whole, "stripes", 1, MAX_STRIPES),
    }
    return {column: cache(reader) for column, reader in readers.items()}


def _protocol(text: str) -> Protocol:
    for protocol in Protocol:
        if text.upper() in (protocol.name, str(protocol.value)):
            return protocol
    raise InputError(f"protocol {text!r} is neither tcp nor udp")
