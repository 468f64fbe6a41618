"""Tables as people, loggers and spreadsheets save them.

The caller tells `find_table` what its header looks like. That finds the separator too, and passes
over titles and `sep=` lines. Where a header is optional, the caller finds the first record in that
way, and puts a header of its own in the `Table`. `isn_tools.cells` reads numbers and dates.
"""

import csv
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from isn_controller.errors import InputError, counted, shortened
from isn_controller.topology.lines import MAX_LINE_CHARACTERS, MAX_LINES, split_lines

#: In the order tried. Commas come last, since they may be decimal marks.
SEPARATORS = ";\t|,"
HEADER_WITHIN_LINES = 200
#: Between spaces, a date keeps its time of day, and a number or a title its unit.
_SPACES = re.compile(r"(?<!/\d\d)(?<!-\d\d)\s+(?![kKm]?W\b|\[)")

RowTest = Callable[[list[str]], bool]
Rows = Iterator[tuple[int, list[str]]]


def is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("#")


class Table(NamedTuple):
    path: Path
    lines: list[str]
    separator: str
    header: list[str]
    header_line: int

    def error(self, line: int, cause: object) -> InputError:
        return InputError(f"{self.path}:{line}: {shortened(cause)}")

    def rows(self, skip: RowTest = is_remark, pad: bool = True) -> Rows:
        """Yield each row's line and its cells, one for each column, but for headers and `skip`."""
        width = len(self.header)
        for line, cells in self.raw_rows(self.header_line, len(self.lines), strict=True):
            if cells == self.header or skip(cells):
                continue
            if len(cells) == width:
                yield line, cells
            elif any(cells[width:]) or (len(cells) < width and not pad):
                cause = f"{counted(len(cells), 'cell')} under {width} columns"
                raise self.error(line, f"{cause}; mend the row, and quote any separator in a cell")
            else:
                yield line, cells[:width] + [""] * (width - len(cells))

    def raw_rows(self, first: int, last: int, strict: bool = False) -> Rows:
        """Yield the stripped cells of these lines, but for empty rows. `strict` checks quotes."""
        lines: Iterator[str] = islice(self.lines, first - 1, last)
        separator = self.separator
        if separator == " ":
            lines = (_SPACES.sub("\t", text.strip()) for text in lines)
            separator = "\t"
        padding = re.compile(rf'" +(?=[{separator}]|$)')  # A strict reader would refuse it.
        lines = (padding.sub('"', text) + "\n" if '"' in text else text + "\n" for text in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        line = first
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield line, cells
                line = first + reader.line_num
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
    """Return the table under the first row whose beginning passes the test, with any separator."""
    beginnings = [line[:10_000] for line in lines[:HEADER_WITHIN_LINES]]
    for separator, first in product(separators, range(1, len(beginnings) + 1)):
        table = Table(path, beginnings, separator, [], first)
        last = first + 9  # A quoted title may hold line breaks.
        line, cells = next(table.raw_rows(first, last), (first, []))
        if len(cells) > 1 and is_header(cells):
            _, header = next(table._replace(lines=lines).raw_rows(line, last))
            return Table(path, lines, separator, header, line)
    return None


@lru_cache(1 << 12)
def column_name(title: str) -> str:
    """Return a title in one spelling: `Src Port`, `srcPort` and `# src.port` are `src_port`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", title.strip("# \t"))
    return re.sub(r"[\s._-]+", "_", words.casefold())
