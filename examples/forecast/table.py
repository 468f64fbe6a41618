"""A CSV file as named columns of text, with the line that each row came from."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

MAX_BYTES = 32 * 2**20
MAX_LINES = 500_000
#: The rows that decide the separator, the header and what each column holds.
SAMPLE_ROWS = 200
MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}


class InputError(Exception):
    """A fault in the user's file or options. The message has the place, cause and cure."""


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    names: list[str]
    header_line: int
    lines: list[int]
    rows: list[list[str]]

    def error(self, row: int | None, message: str) -> InputError:
        """Return an error at a row's line, or at the header's."""
        line = self.header_line if row is None else self.lines[row]
        return InputError(f"{self.path}:{line}: {message}")

    def listing(self, columns: list[int] | None = None) -> str:
        """Return some columns' names, or all, for a message."""
        return ", ".join(repr(self.names[at]) for at in columns or range(len(self.names)))

    def find(self, wanted: str) -> list[int]:
        """Return the column of this name, or else those that match it as a pattern."""
        names, key = [_fold(name) for name in self.names], _fold(wanted)
        found = [at for at, name in enumerate(names) if name == key]
        if len(found) > 1:
            raise self.error(None, f"{len(found)} columns are named {wanted!r}; rename one")
        found = found or [at for at, name in enumerate(names) if fnmatchcase(name, key)]
        if not found:
            raise self.error(None, f"no column matches {wanted!r}; choose from {self.listing()}")
        return found

    def holding(self, test: Callable[[str], object]) -> list[int]:
        """Return the columns in which most values pass a test."""
        sample = self.rows[:: len(self.rows) // SAMPLE_ROWS + 1]
        columns = (
            [cell for cell in cells if not is_missing(cell)] for cells in zip(*sample, strict=True)
        )
        return [
            at
            for at, cells in enumerate(columns)
            if 2 * sum(bool(test(cell)) for cell in cells) > len(cells)
        ]


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def read_table(path: Path, is_date: Callable[[str], bool]) -> Table:
    """Return the rows under the header, which is the fullest row above the first dated record."""
    text = _read_text(path)
    separator = _separator(text)
    rows = _read_rows(path, text, separator)
    dated = {at for at, (_, cells) in enumerate(rows[:SAMPLE_ROWS]) if any(map(is_date, cells))}
    first = min((at for at in dated if _is_record(rows[at][1])), default=None)
    if first is None:
        raise InputError(
            f"{path}:1: no row has a date and a load; write rows such as 2024-01-31 18:00,512.5 "
            "(in a spreadsheet, format the times as dates before saving)"
        )
    above = [at for at in range(first) if at not in dated and _filled(rows[at][1]) > 1]
    if above:
        at = max(reversed(above), key=lambda at: _filled(rows[at][1]))
        (header_line, header), rows = rows[at], rows[at + 1 :]
    else:
        header_line, header, rows = rows[first][0], [""] * len(rows[first][1]), rows[first:]
    names = [" ".join(name.split()) or f"column {n}" for n, name in enumerate(header, 1)]

    rows = [row for row in rows if row[1] != header and not row[1][0].startswith("#")]
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}:{line}: {len(cells)} values for {len(names)} columns; "
                f"put quotes around a value that contains {separator!r}"
            )
        cells[:] = (cells + [""] * len(names))[: len(names)]
    if not rows:
        raise InputError(f"{path}:{header_line}: every row is a comment; remove the leading #")
    lines, body = zip(*rows, strict=True)
    return Table(path, separator, names, header_line, list(lines), list(body))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(
                f"{path}: larger than {MAX_BYTES >> 20} MiB; keep fewer rows or columns"
            )
        if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
            raise InputError(f"{path}: more than {MAX_LINES:,} lines; keep fewer, or resample")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a CSV file") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text; save it as CSV UTF-8") from None


def _read_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """Return each row that is not empty, after the number of its first line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}; look for an unclosed quote") from None
    if rows and rows[-1][1][-1].count("\n") > 1:
        raise InputError(f"{path}:{rows[-1][0]}: a quote runs to the end of the file; close it")
    return rows


def _separator(text: str) -> str:
    """Return the separator that splits most rows. Commas come last: they may be decimal."""
    lines = list(islice(filter(str.strip, io.StringIO(text, newline="")), SAMPLE_ROWS))
    unquoted = [re.sub('"[^"]*"', "", line) for line in lines]
    for separator in "\t;|":
        if 2 * sum(separator in line for line in unquoted) > len(lines):
            return separator
    return ","


def _is_record(cells: list[str]) -> bool:
    """Tell a record from a title such as `Exported, 2024-01-31`."""
    return sum(bool(re.search(r"\d", cell)) for cell in cells) > 1


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _fold(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
