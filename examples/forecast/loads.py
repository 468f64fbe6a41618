"""A table's loads: which columns hold them, and how their numbers are spelled."""

import math
import re
from collections.abc import Sequence

from table import Table, read_every_way

from isn_tools.cells import DECIMALS, is_missing, number_with

MAX_LOAD = 1e15


def load_columns(table: Table, wanted: Sequence[str], times: list[int]) -> list[int]:
    """Return the columns to sum: those asked for, the only numeric one, or those named as loads."""
    if wanted:
        columns = sorted({at for name in wanted for at in table.find(name)} - set(times))
    else:
        # "512 kW" counts, so that it is refused and not passed over for another column.
        numeric = table.holding(
            lambda cell: re.match(r"[-+\u2212]?[.,]?\d[^-/:]*(?:[eE]-\d+)?$", cell)
        )
        columns = [at for at in numeric if at not in times]
        named = [
            at
            for at, name in enumerate(table.names)
            if re.search("(?i)load|demand|consumption|power", name)
        ]
        empty = set(named) - set(table.holding(bool))
        if len(columns) > 1 or empty:
            columns = [at for at in named if at in columns]
        if len(columns) > 1 and re.search("(?i)total|forecast|factor", table.listing(columns)):
            raise table.error(
                None, f"{table.listing(columns)} may not be parts of one load; choose with --load"
            )
    if not columns:
        raise table.error(
            None, f"cannot tell which column is the load; choose from {table.listing()} with --load"
        )
    return columns


def read_loads(
    table: Table, columns: list[int], rows: list[int], decimal: str | None
) -> list[float]:
    """Return each row's sum, or NaN where a part is missing. All cells share a decimal mark."""
    cells = [table.rows[row][at] for row in rows for at in columns]
    readings = read_every_way(cells, [decimal] if decimal else DECIMALS, _number)
    (mark, values), *others = readings.items()

    def fault(index: int, cause: str) -> Exception:
        row, column = divmod(index, len(columns))
        name = table.names[columns[column]]
        return table.error(rows[row], f"{cells[index]!r} in {name!r} {cause}")

    if len(values) < len(cells):
        cause = f"is not a load with a decimal {mark}; correct it, or leave it empty"
        raise fault(len(values), cause)
    # Between commas, a point in every load is a decimal point.
    all_points = all("." in cell or is_missing(cell) for cell in cells)
    if others and not (all_points and table.source.separator == ","):
        for index, (point, comma) in enumerate(zip(values, others[0][1], strict=True)):
            if abs(point - comma) > 0:
                raise fault(
                    index,
                    f"could be {point:g} or {comma:g}; give --decimal point or --decimal comma",
                )
    return [sum(values[at : at + len(columns)]) for at in range(0, len(values), len(columns))]


def _number(cell: str, mark: str) -> float | None:
    if is_missing(cell):
        return math.nan
    number = number_with(cell, mark)
    return number if number is not None and abs(number) <= MAX_LOAD else None
