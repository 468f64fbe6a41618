"""A table's dates and times, as seconds on the local clock.

Load follows the clock on the wall, so an offset from UTC is dropped and not applied.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from table import Table

DAY_S = 86_400
ORDERS = {"day-first": ["%d %m %Y", "%d %m %y"], "month-first": ["%m %d %Y", "%m %d %y"]}
_PLAIN = ["%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%b %d %y", "%Y %b %d"]
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)(?::(\d\d)(?::(\d\d)(?:[.,]\d+)?)?|(?=\s?[ap]\.?m))\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt|[a-z]{2,3}t)?\s*(?:[+-]\d\d?(?::?\d\d)?)?$",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)[T ]?(\d\d)(\d\d)(\d\d)?Z?")
_UNIX = re.compile(r"([12]\d{9})(?:\d{3}|\.\d+)?")
_FILLER = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th|t)\b|\bat\b")


def is_date(cell: str) -> bool:
    """Tell whether a cell is a date, with or without a time of day."""
    return any(_seconds(cell, order) is not None for order in ORDERS)


def time_columns(table: Table, wanted: Sequence[str]) -> list[int]:
    """Return the column of times, or those of the date and the time of day."""
    columns = [at for name in wanted for at in table.find(name)]
    if len(columns) > 2:
        raise table.error(None, f"--time matches {table.listing(columns)}; name one or two")
    dates = table.holding(is_date)
    columns = sorted(columns, key=lambda at: at not in dates) or dates[:1]
    if not columns or columns[0] not in dates:
        raise table.error(
            None,
            f"no dates in {table.listing(columns)}; write them as 2024-01-31 18:00, "
            "and name their column with --time",
        )
    if len(columns) == 1 and columns[0] not in table.holding(lambda cell: _split(cell)[1]):
        hours = [at for at, name in enumerate(table.names) if re.match(r"(?i)(hour|hr)\b", name)]
        columns += (table.holding(_CLOCK.match) or hours)[:1]
    return columns


def read_times(table: Table, columns: list[int], order: str | None) -> dict[int, int]:
    """Return each row's seconds since 1970, but for undated rows above or below the records."""
    stamps = [row[columns[0]] for row in table.rows]
    if len(columns) == 2:
        clocks = (row[columns[1]] for row in table.rows)
        stamps = [
            f"{_split(date)[0]} {clock}{':00' * clock.isdigit()}".strip()
            for date, clock in zip(stamps, clocks, strict=True)
        ]
    first = next((row for row, stamp in enumerate(stamps) if is_date(stamp)), 0)
    last = next((row for row in reversed(range(len(stamps))) if is_date(stamps[row])), first)

    readings: dict[str, dict[int, int]] = {}
    failures: dict[str, int] = {}
    for candidate in [order] if order else ORDERS:
        reading = {}
        for row in range(first, last + 1):
            if (seconds := _seconds(stamps[row], candidate)) is None:
                failures[candidate] = row
                break
            reading[row] = seconds
        else:
            readings[candidate] = reading

    if not readings:
        candidate, row = max(failures.items(), key=lambda failure: failure[1])
        if not is_date(stamps[row]):
            cause = "is not a date and time; write it as 2024-01-31 18:00, or remove the row"
        elif order:
            cause = f"is not {order}; correct it, or change --dates"
        else:
            cause = f"is not {candidate}, as the dates above it are; write all in one order"
        raise table.error(row, f"{stamps[row]!r} {cause}")
    one, *others = readings.values()
    if others and one != others[0]:
        row = next(row for row in one if one[row] != others[0][row])
        raise table.error(
            row,
            f"{stamps[row]!r} could be day-first or month-first, and no other date settles it; "
            "give --dates day-first or --dates month-first",
        )
    return one


def _split(stamp: str) -> tuple[str, re.Match[str] | None]:
    """Return the date's text and the time of day."""
    if unix := _UNIX.fullmatch(stamp):
        days, seconds = divmod(int(unix[1]), DAY_S)
        date = datetime.fromordinal(datetime(1970, 1, 1).toordinal() + days)
        stamp = f"{date:%Y-%m-%d} {seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    elif compact := _COMPACT.fullmatch(stamp):
        stamp = "{} {}:{}:{}".format(*compact.groups("00"))
    clock = _CLOCK.search(stamp) if len(stamp) < 64 else None
    return (stamp[: clock.start()] if clock else stamp), clock


def _seconds(stamp: str, order: str) -> int | None:
    date, clock = _split(stamp)
    if len(date) >= 64 or (days := _days(date, order)) is None:
        return None
    if not clock:
        return days * DAY_S
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    if clock[4] and hour <= 12:
        hour = hour % 12 + 12 * (clock[4] in "pP")
    seconds = hour * 3600 + minute * 60 + second
    return days * DAY_S + seconds if max(minute, second) < 60 and seconds <= DAY_S else None


@lru_cache(maxsize=2**14)
def _days(date: str, order: str) -> int | None:
    date = re.sub(r"^((?:19|20)\d\d)(\d\d)(\d\d)\b", r"\1 \2 \3", _FILLER.sub(" ", date.lower()))
    parts = [part[:3] if part.isalpha() else part for part in re.findall(r"\d+|[a-z]+", date)]
    if len(parts) == 3:
        for spelling in _PLAIN + ORDERS[order]:
            with suppress(ValueError):
                return (datetime.strptime(" ".join(parts), spelling) - datetime(1970, 1, 1)).days
    return None
