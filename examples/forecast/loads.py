"""A table's loads: which columns hold them, and how their numbers are spelled."""

import math
import re
from collections.abc import Sequence

from table import Table, is_missing

MAX_LOAD = 1e15
#: For each decimal mark, itself and the marks that may group thousands.
DECIMALS = {"point": (".", ",'\u2019 \xa0\u202f"), "comma": (",", ".'\u2019 \xa0\u202f")}
_NUMBER = {
    name: re.compile(
        rf"[+-]?(([1-9]\d?\d?([{groups}]\d\d\d)+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for name, (mark, groups) in DECIMALS.items()
}
_PLAIN = {name: str.maketrans(mark, ".", groups) for name, (mark, groups) in DECIMALS.items()}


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
        if len(columns) > 1:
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
    readings: dict[str, list[float]] = {}
    failures: dict[str, int] = {}
    for mark in [decimal] if decimal else DECIMALS:
        reading: list[float] = []
        for cell in cells:
            if (number := _number(cell, mark)) is None:
                failures[mark] = len(reading)
                break
            reading.append(number)
        else:
            readings[mark] = reading

    def fault(index: int, cause: str) -> Exception:
        row, column = divmod(index, len(columns))
        name = table.names[columns[column]]
        return table.error(rows[row], f"{cells[index]!r} in {name!r} {cause}")

    if not readings:
        mark, index = max(failures.items(), key=lambda failure: failure[1])
        raise fault(index, f"is not a load with a decimal {mark}; correct it, or leave it empty")
    values, *others = readings.values()
    # Between commas, a point in every load is a decimal point.
    if others and not (
        table.separator == "," and all("." in cell or is_missing(cell) for cell in cells)
    ):
        for index, (point, comma) in enumerate(zip(values, others[0], strict=True)):
            if abs(point - comma) > 0:
                raise fault(
                    index,
                    f"could be {point:g} or {comma:g}; give --decimal point or --decimal comma",
                )
    return [sum(values[at : at + len(columns)]) for at in range(0, len(values), len(columns))]


def _number(cell: str, mark: str) -> float | None:
    if is_missing(cell):
        return math.nan
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return None
    number = float(cell.translate(_PLAIN[mark]))
    return number if abs(number) <= MAX_LOAD else None
