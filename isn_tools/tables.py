"""Tables as people, loggers and spreadsheets save them.

    def is_header(cells):
        return {"src", "dst"} <= set(map(column_name, cells))

    table = find_table(path, read_lines(path, read_text(path)), is_header)
    for line, cells in table.rows():
        ...

The caller says what its header looks like. That finds the separator too, and passes over titles
and `sep=` lines. If a header is optional, the caller finds the first record in that way, looks
`above` it, and has the table `headed` anew. `isn_tools.cells` reads numbers and dates.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, product
from pathlib import Path

from isn_controller.errors import InputError, counted, shortened
from isn_controller.topology.lines import MAX_LINE_CHARACTERS, MAX_LINES, split_lines

#: In the order tried. Commas come last, since they may be decimal marks.
SEPARATORS = ";\t|,"
HEADER_WITHIN_LINES = 200
#: So much of a row is enough to recognise it.
_RECOGNISED_CHARACTERS = 10_000
#: Between spaces, a date keeps its time of day, and a number or a title its unit.
_SPACES = re.compile(r"(?<!/\d\d)(?<!-\d\d)\s+(?![kKm]?W\b|\[)")

RowTest = Callable[[list[str]], bool]


def is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("#")


@dataclass(frozen=True)
class Table:
    path: Path
    lines: list[str]
    separator: str
    header: list[str]
    header_line: int
    #: The line at which the rows begin.
    first_line: int

    def error(self, line: int, cause: object) -> InputError:
        return InputError(f"{self.path}:{line}: {shortened(cause)}")

    def above(self) -> list[tuple[int, list[str]]]:
        """Return the rows above the header, with their lines."""
        found = []
        line = 1
        for read, cells in split_rows(self.lines[: self.header_line - 1], self.separator):
            found.append((line, cells))
            line = read + 1
        return found

    def headed(self, line: int, header: list[str]) -> "Table":
        """Return the table that begins at a line, under this header."""
        return replace(self, header=header, header_line=line, first_line=line)

    def rows(self, skip: RowTest = is_remark, pad: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line and its stripped cells, one for each column of the header.

        Empty rows, repeated headers and the rows that pass `skip` are left out. Without `pad`,
        a row that ends early is an error.
        """
        width = len(self.header)
        for line, cells in self.raw_rows():
            if cells == self.header or skip(cells):
                continue
            if len(cells) != width:
                cause = f"{counted(len(cells), 'cell')} under {width} columns"
                if any(cells[width:]):
                    raise self.error(line, f"{cause}; quote any {self.separator!r} in a cell")
                if len(cells) < width and not pad:
                    raise self.error(line, f"{cause}; complete the row, or remove it")
                cells = cells[:width] + [""] * (width - len(cells))
            yield line, cells

    def raw_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield every row that is not empty, whatever its width."""
        line = self.first_line
        try:
            for read, cells in split_rows(islice(self.lines, line - 1, None), self.separator, True):
                if any(cells):
                    yield line, cells
                line = self.first_line + read
        except csv.Error as error:
            raise self.error(line, f"{error}; look for a quote that is not closed") from None


def read_lines(
    path: Path, text: str, most: int = MAX_LINES, longest: int = MAX_LINE_CHARACTERS
) -> list[str]:
    """Return a table's lines, with plain spaces, and without the zeros that a crash leaves."""
    for space in "\xa0\u202f\v\f\x85\u2028\u2029":
        text = text.replace(space, " ")
    return split_lines(path, text.replace("\0", ""), most, longest)


def find_table(
    path: Path, lines: list[str], is_header: RowTest, separators: str = SEPARATORS
) -> Table | None:
    """Return the table under the first row that passes the test with one of the separators."""
    beginnings = [line[:_RECOGNISED_CHARACTERS] for line in lines[:HEADER_WITHIN_LINES]]
    for separator, start in product(separators, range(len(beginnings))):
        # A quoted title may hold line breaks.
        read, cells = next(split_rows(beginnings[start : start + 10], separator))
        if len(cells) > 1 and is_header(cells):
            _, header = next(split_rows(lines[start : start + read], separator), (read, cells))
            return Table(path, lines, separator, header, start + 1, start + 1 + read)
    return None


@lru_cache(1 << 12)
def column_name(title: str) -> str:
    """Return a title in one spelling: `Src Port`, `srcPort` and `# src.port` are `src_port`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", title.strip("# \t"))
    return re.sub(r"[\s._-]+", "_", words.casefold())


def split_rows(
    lines: Iterable[str], separator: str, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, after the count of lines read so far.

    Without `strict`, this is for a first look: it bears stray quotes, and stops at a huge cell.
    """
    if separator == " ":
        for read, line in enumerate(lines, 1):
            yield read, _SPACES.split(line.strip())
        return
    # A strict reader notices a lost quote, but would also refuse spaces after a closing one.
    padding = re.compile(rf'" +(?=[{separator}]|$)')
    tidy = (padding.sub('"', line) + "\n" if '"' in line else line + "\n" for line in lines)
    reader = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error:
        if strict:
            raise
