"""A CSV file as named columns of text, with the line that each row came from."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from isn_controller.errors import InputError
from isn_controller.textfile import read_text
from isn_tools.cells import is_missing
from isn_tools.tables import find_table, read_lines

MAX_BYTES = 32 * 2**20
MAX_LINES = 500_000
#: The rows that decide what each column holds.
SAMPLE_ROWS = 200


class Table:
    def __init__(self, path: Path, is_date: Callable[[str], bool]) -> None:
        """The header is the fullest row above the first dated record, if there is one."""

        def is_record(cells: list[str]) -> bool:
            """A title such as `Exported, 2024-01-31` has no second number."""
            numbers = [cell for cell in cells if re.search(r"\d", cell)]
            return len(numbers) > 1 and any(map(is_date, numbers))

        lines = read_lines(path, read_text(path, MAX_BYTES), MAX_LINES)
        records = find_table(path, lines, is_record)
        if not records:
            raise InputError(
                f"{path}:1: no row has a date and a load; write rows such as 2024-01-31 18:00,512.5"
                " (in a spreadsheet, format the times as dates before saving)"
            )
        self.source = records._replace(header=[""] * len(records.header))
        for line, cells in records.raw_rows(1, records.header_line - 1):
            fullest = max(2, sum(map(bool, self.source.header)))
            if sum(map(bool, cells)) >= fullest and not any(map(is_date, cells)):
                self.source = records._replace(header=cells, header_line=line)
        titles = enumerate(self.source.header, 1)
        self.names = [" ".join(title.split()) or f"column {number}" for number, title in titles]
        rows = dict(self.source.rows())
        self.lines = list(rows)
        self.rows = list(rows.values())
        if not rows:
            raise self.error(None, "every row is a comment; remove the leading #")

    def error(self, row: int | None, cause: str) -> InputError:
        """Return an error at a row's line, or at the header's."""
        return self.source.error(self.source.header_line if row is None else self.lines[row], cause)

    def listing(self, columns: list[int] | None = None) -> str:
        """Return some columns' names, or all, for a message."""
        return ", ".join(repr(self.names[at]) for at in columns or range(len(self.names)))

    def find(self, wanted: str) -> list[int]:
        """Return the column of this name, or else those that match it as a pattern."""
        names = [_fold(name) for name in self.names]
        key = _fold(wanted)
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
        found = []
        for at, column in enumerate(zip(*sample, strict=True)):
            passed = [bool(test(cell)) for cell in column if not is_missing(cell)]
            if 2 * sum(passed) > len(passed):
                found.append(at)
        return found


def read_alike(
    cells: list[str], ways: Iterable[str], read: Callable[[str, str], float | None]
) -> tuple[str, list[float], int | None]:
    """Return the way that reads furthest, its values, and where one as good first differs."""
    readings: dict[str, list[float]] = {way: [] for way in ways}
    for way, values in readings.items():
        for cell in cells:
            if (value := read(cell, way)) is None:
                break
            values.append(value)
    best, *others = sorted(readings, key=lambda way: -len(readings[way]))
    values = readings[best]
    rivals = [readings[way] for way in others if len(readings[way]) == len(values)]
    doubts = (at for rival in rivals for at, one in enumerate(values) if abs(one - rival[at]) > 0)
    return best, values, next(doubts, None)


def _fold(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
