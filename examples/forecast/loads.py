"""A table's loads: which columns hold them, and how their numbers are spelled."""

import math
import re
from collections.abc import Sequence

from table import Table, read_alike

from isn_tools.cells import DECIMALS, is_missing, number_with

MAX_LOAD = 1e15
#: "512 kW" counts, so that it is refused and not passed over for another column.
_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[^-/:]*(?:[eE]-\d+)?$")
_LOAD_NAME = re.compile("(?i)load|demand|consumption|power")


def load_columns(table: Table, wanted: Sequence[str], times: list[int]) -> list[int]:
    """Return the columns to sum: those asked for, the only numeric one, or those named as loads."""
    if wanted:
        columns = sorted({at for name in wanted for at in table.find(name)} - set(times))
    else:
        columns = [at for at in table.holding(_NUMERIC.match) if at not in times]
        named = [at for at, name in enumerate(table.names) if _LOAD_NAME.search(name)]
        empty = set(named) - set(table.holding(bool))
        if len(columns) > 1 or empty:
            columns = [at for at in named if at in columns]
        if len(columns) > 1 and re.search("(?i)total|forecast|factor", table.listing(columns)):
            cause = f"{table.listing(columns)} may not be parts of one load"
            raise table.error(None, f"{cause}; choose with --load")
    if not columns:
        cure = f"choose from {table.listing()} with --load"
        raise table.error(None, f"cannot tell which column is the load; {cure}")
    return columns


def read_loads(
    table: Table, columns: list[int], rows: list[int], decimal: str | None
) -> list[float]:
    """Return each row's sum, or NaN where a part is missing. All cells share a decimal mark."""
    cells = [table.rows[row][at] for row in rows for at in columns]
    mark, values, doubt = read_alike(cells, [decimal] if decimal else DECIMALS, _number)

    def fault(index: int, cause: str) -> Exception:
        row, column = divmod(index, len(columns))
        name = table.names[columns[column]]
        return table.error(rows[row], f"{cells[index]!r} in {name!r} {cause}")

    if len(values) < len(cells):
        cause = f"is not a load with a decimal {mark}; correct it, or leave it empty"
        raise fault(len(values), cause)
    # Between commas, a point in every load is a decimal point.
    all_points = all("." in cell or is_missing(cell) for cell in cells)
    if doubt is not None and not (all_points and table.source.separator == ","):
        point, comma = (_number(cells[doubt], mark) for mark in DECIMALS)
        cure = "give --decimal point or --decimal comma"
        raise fault(doubt, f"could be {point:g} or {comma:g}; {cure}")
    return [sum(values[at : at + len(columns)]) for at in range(0, len(values), len(columns))]


def _number(cell: str, mark: str) -> float | None:
    if is_missing(cell):
        return math.nan
    number = number_with(cell, mark)
    return number if number is not None and abs(number) <= MAX_LOAD else None
