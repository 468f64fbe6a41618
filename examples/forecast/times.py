"""A table's dates and times, as seconds on the local clock.

Load follows the clock on the wall, so an offset from UTC is dropped and not applied.
"""

import re
from collections.abc import Sequence

from table import Table, read_alike

from isn_tools.cells import CLOCK, DATE_ORDERS, read_stamp

_UNIX = re.compile(r"([12]\d{9})(?:\d{3}|\.\d+)?")


def is_date(cell: str) -> bool:
    """Tell whether a cell is a date, with or without a time of day."""
    return any(_seconds(cell, order) is not None for order in DATE_ORDERS)


def time_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """Return the column of times, or those of the date and the time of day."""
    columns = [at for name in wanted for at in table.find(name)]
    if len(columns) > 2:
        raise table.error(None, f"--time matches {table.listing(columns)}; name one or two")
    dates = table.holding(is_date)
    columns = sorted(columns, key=lambda at: at not in dates) or dates[:1]
    if not columns or columns[0] not in dates:
        cure = "write them as 2024-01-31 18:00, and name their column with --time"
        raise table.error(None, f"no dates in {table.listing(columns)}; {cure}")
    if len(columns) == 1 and columns[0] not in table.holding(_has_clock):
        hours = [at for at, name in enumerate(table.names) if re.match(r"(?i)(hour|hr)\b", name)]
        columns += (table.holding(CLOCK.match) or hours)[:1]
    return columns


def read_times(table: Table, columns: list[int], order: str | None) -> dict[int, int]:
    """Return each row's seconds since 1970, but for undated rows above or below the records."""
    stamps = [_joined(*(row[at] for at in columns)) for row in table.rows]
    first = next((row for row, stamp in enumerate(stamps) if is_date(stamp)), 0)
    last = next((row for row in reversed(range(len(stamps))) if is_date(stamps[row])), first)
    ways = [order] if order else DATE_ORDERS
    way, times, doubt = read_alike(stamps[first : last + 1], ways, _seconds)
    if (row := first + len(times)) <= last:
        if not is_date(stamps[row]):
            cause = "is not a date and time; write it as 2024-01-31 18:00, or remove the row"
        elif order:
            cause = f"is not {order}; correct it, or change --dates"
        else:
            cause = f"is not {way}, as the dates above it are; write all in one order"
        raise table.error(row, f"{stamps[row]!r} {cause}")
    if doubt is not None:
        cause = "could be day-first or month-first; give --dates day-first or --dates month-first"
        raise table.error(first + doubt, f"{stamps[first + doubt]!r} {cause}")
    return dict(enumerate(map(int, times), first))


def _joined(date: str, clock: str | None = None) -> str:
    """Return a date with the hour or the time of day from another column."""
    if clock is None:
        return date
    if clock.isdigit():
        clock += ":00"
    return f"{CLOCK.sub('', date)} {clock}".strip()


def _has_clock(cell: str) -> bool:
    stamps = (read_stamp(cell, order) for order in DATE_ORDERS)
    return bool(_UNIX.fullmatch(cell)) or any(stamp and stamp[1] is not None for stamp in stamps)


def _seconds(cell: str, order: str) -> float | None:
    if unix := _UNIX.fullmatch(cell):
        return int(unix[1])
    stamp = read_stamp(cell, order)
    return stamp[0] if stamp else None
