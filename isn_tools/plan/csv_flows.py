"""Flows from a CSV file, as people and spreadsheets write it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from isn_controller.defaults import MAX_STRIPES
from isn_controller.errors import InputError, check_name, check_range, shortened
from isn_controller.flows.intents import MAX_SIZE_BYTES, WEIGHT_RANGE
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol
from isn_controller.topology.lines import split_lines
from isn_controller.topology.units import MAX_CHARACTERS, parse_rate, split_size, split_unit
from isn_tools.plan.traffic import Demand, Traffic

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_LINES = 100
_HEADER_CHARACTERS = 10_000
_ALIASES = {
    "source": "src",
    "destination": "dst",
    "dest": "dst",
    "size": "bytes",
    "proto": "protocol",
}
_ALIASES |= {"size_bytes": "bytes", "sport": "src_port", "dport": "dst_port"}
_ALIASES |= {"source_port": "src_port", "destination_port": "dst_port"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)


def read_csv(path: Path, text: str, fabric: Fabric) -> Traffic:
    split_lines(path, text)  # for its limits; a quoted cell may hold a line break
    lines = io.StringIO(text, newline="")
    header_line, separator, header = _find_header(path, lines)
    traffic, readers = Traffic(), _cell_readers(fabric, separator)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        columns = _columns(header, readers, traffic.notes)
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and row != header and not _is_remark(cells, columns, readers, fabric):
                traffic.add(_demand(cells, columns, readers))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}:{header_line + rows.line_num}: {shortened(error)}") from None
    if not traffic.flows:
        raise InputError(f"{path}:{header_line}: the header has no flows below it")
    return traffic


def has_header(text: str) -> bool:
    """Whether this is a flows file."""
    try:
        _find_header(
            Path(), io.StringIO(text[: _HEADER_WITHIN_LINES * _HEADER_CHARACTERS], newline="")
        )
    except InputError:
        return False
    return True


def _column_name(title: str) -> str:
    name = re.sub(
        r"[\s\-.]+", "_", re.sub(r"(?<=[a-z])(?=Port)", "_", title.strip("# \t\xa0")).lower()
    )
    return _ALIASES.get(name, name)


def _find_header(path: Path, lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Return the first line that names `src` and `dst`, whatever title stands above it."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN_LINES), 1):
        for separator in _SEPARATORS:
            header = next(
                csv.reader(
                    [line[:_HEADER_CHARACTERS].replace("\0", "")],
                    delimiter=separator,
                    skipinitialspace=True,
                )
            )
            if {"src", "dst"} <= set(map(_column_name, header)):
                return number, separator, header
    raise InputError(f"{path}:1: found no header with the columns src and dst, like: src,dst,bytes")


def _columns(header: list[str], known: dict[str, Any], notes: list[str]) -> list[str]:
    columns = list(map(_column_name, header))
    counts = Counter(columns)
    absent = [column for column in known if column not in counts]
    for title, name in zip(header, columns, strict=True):
        if name in known and counts[name] > 1:
            raise InputError(f"there are two {name} columns; keep one")
        if name and name not in known:
            alike = [column for column in absent if column in re.findall("[a-z]+", name)]
            if close := get_close_matches(name, absent, 1, 0.8) or [
                c for c in alike if c in ("bytes", "weight", "demand")
            ]:
                raise InputError(
                    f"unknown column {title!r}; call it {close[0]}, or something unlike it"
                )
            notes.append(f"The column {title.strip()!r} was ignored.")
    return columns


def _is_remark(
    cells: list[str], columns: list[str], readers: dict[str, Callable[[str], Any]], fabric: Fabric
) -> bool:
    if not cells[0].startswith("#"):
        return False
    ends = (cell for name, cell in zip(columns, cells, strict=False) if name in ("src", "dst"))
    if not all(map(fabric.knows_host, ends)):
        return True
    try:
        _demand(cells, columns, readers)
    except InputError:
        return True
    raise InputError(f"{cells[0]!r} could begin a remark or a flow; drop the '#' or the row")


def _demand(
    cells: list[str], columns: list[str], readers: dict[str, Callable[[str], Any]]
) -> Demand:
    if any(cells[len(columns) :]):
        raise InputError(
            f"{len(cells)} cells under {len(columns)} columns; quote any separator in a cell"
        )
    found = {
        n: readers[n](cell)
        for n, cell in zip(columns, cells, strict=False)
        if cell and n in readers
    }
    if "src" not in found or "dst" not in found:
        raise InputError(f"{'dst' if 'src' in found else 'src'} is empty")
    if found["src"] == found["dst"]:
        raise InputError("src and dst are the same NIC")
    job = found.get("job", "default")
    return Demand(
        found["src"],
        found["dst"],
        job,
        found.get("collective", job),
        found.get("bytes", 0.0),
        found.get("weight", 1.0),
        found.get("demand", 0.0),
        found.get("protocol", Protocol.TCP),
        found.get("src_port", 0),
        found.get("dst_port", 0),
        found.get("stripes", 0),
        "protocol" in found,
    )


def _cell_readers(fabric: Fabric, separator: str) -> dict[str, Callable[[str], Any]]:
    plain = partial(_plain_number, separator=separator)

    def name(column: str, text: str) -> str:
        check_name(column, text := " ".join(text.split()))
        return text

    def number(column: str, low: float, high: float, text: str, scale: float = 1.0) -> float:
        if not _NUMBER.fullmatch(digits := plain(text)):
            raise InputError(f"{column} {text!r} is not a number")
        check_range(column, value := float(digits) * scale, low, high)
        return value

    def whole(column: str, low: int, high: int, text: str) -> int:
        if not (value := number(column, low, high, text)).is_integer():
            raise InputError(f"{column} {text} is not a whole number")
        return int(value)

    def demand(text: str) -> float:
        digits, unit = split_unit(text)
        return parse_rate(plain(digits) + unit)

    readers: dict[str, Callable[[str], Any]] = {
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


def _plain_number(text: str, separator: str) -> str:
    """Return a number without its thousands separators, and with a decimal point."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"{text[:20]!r}… is longer than the {MAX_CHARACTERS} characters of a number"
        )
    text = re.sub(r"(?<=\d)[\s'_\u2019](?=\d{3})", "", text).replace("\u2212", "-")
    if lone := re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", text):
        # Only a comma-separated file shows that its author writes decimal points.
        if separator == ";" or (lone[1] == "," and separator != ","):
            raise InputError(
                f"{text} could be a thousand times more or less; write it without {lone[1]!r}"
            )
        return text.replace(",", "")
    for thousands, point in (",.", ".,"):
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{point}]\d*)?", text):
            return text.replace(thousands, "").replace(",", ".")
    return text.replace(",", ".")
