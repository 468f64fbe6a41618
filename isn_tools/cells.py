"""The numbers, dates and gaps in a table's cells, in any of their usual spellings."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from dateutil import parser

from isn_controller.errors import InputError
from isn_controller.topology.units import MAX_CHARACTERS

DAY_S = 86_400
DATE_ORDERS = ("day-first", "month-first")
#: A number, by its decimal mark. The group is what separates its thousands.
DECIMALS = {
    name: re.compile(
        rf"[-+]?[1-9]\d?\d?([{other}\s'_\u2019])\d\d\d(?:\1\d\d\d)*(?:[{mark}]\d*)?"
        rf"|[-+]?(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for name, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
#: A time of day ends its cell. The groups are hour, minute, second, half of the day, and zone.
CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)(?::([0-5]\d)(?::([0-5]?\d(?:[.,]\d+)?|60))?|(?=\s?[ap]\.?m))"
    r"\s*(?:([ap])\.?m\.?)?\s*((?:z|utc|[a-z]{2,3}t)?\s*(?:[-+]\d\d?(?::?\d\d)?)?)$",
    re.IGNORECASE,
)
_COMPACT = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)[T ]?(\d\d)(\d\d)(\d\d)?(Z?)")
_MISSING = re.compile(r"\[.*\]|#?n/?a|nan|null|none|err!|-*|\?|\\n|not supported|unknown error")


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.lower()))


def number_with(cell: str, decimal: str) -> float | None:
    """Return the number that a cell is with a decimal `point` or `comma`, if it is one."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if len(cell) > MAX_CHARACTERS or not (found := DECIMALS[decimal].fullmatch(cell)):
        return None
    digits = cell.replace(found[1], "") if found[1] else cell
    return float(digits.replace(",", "."))


def read_number(cell: str, english_marks: str) -> float | None:
    """Read either decimal mark. `1.200` and `1,200` need theirs to be among the `english_marks`."""
    point = number_with(cell, "point")
    comma = number_with(cell, "comma")
    if point is None:
        return comma
    mark = "." if "." in cell else ","
    if comma is None or comma == point or mark in english_marks:
        return point
    raise InputError(f"{cell} could be a thousand times more or less; write it without {mark!r}")


def read_stamp(cell: str, order: str | None = None) -> tuple[float, str | None] | None:
    """Return a date's seconds since 1970 on its writer's clock, and its zone as it was written.

    The zone is None if there is no time of day. `01/02/2024` needs an `order`.
    """
    if compact := _COMPACT.fullmatch(cell):
        cell = "{} {}:{}:{}{}".format(*compact.groups("00"))
    clock = CLOCK.search(cell) if len(cell) <= MAX_CHARACTERS else None
    midnight = _midnight(cell[: clock.start()] if clock else cell, order)
    if midnight is None:
        return None
    if not clock:
        return midnight, None
    hours, minutes, seconds, half, zone = clock.groups("")
    hour = int(hours)
    if half and hour <= 12:
        hour = hour % 12 + (12 if half in "pP" else 0)
    time = hour * 3600 + int(minutes or 0) * 60 + float(seconds.replace(",", ".") or 0)
    return (midnight + time, zone) if time <= DAY_S else None


@lru_cache(1 << 14)
def _midnight(date: str, order: str | None) -> float | None:
    """dateutil is too slow for two million rows, so it sees each date once, without its time.

    It takes most numbers for dates, fills in missing parts, and swaps a day and a month that do not
    fit. Each of these would be a silent misreading, so each is refused here.
    """
    date = " ".join(re.findall(r"\d+[a-z]*|[a-z]+", date[:MAX_CHARACTERS].lower()))
    year_last = re.search(r"\b(\d\d?) \d\d? (\d\d|\d{4})t?\b", date)
    if not year_last and not re.search(r"^\d{4} \d\d? \d|^(19|20)\d{6}t?$|[a-z]{3}", date):
        return None
    day_first = bool(year_last) and order == "day-first"
    try:
        day = parser.parse(date, default=datetime(2000, 1, 1), dayfirst=day_first)
        again = parser.parse(date, default=datetime(2004, 3, 3), dayfirst=day_first)
    except (ValueError, OverflowError):
        return None
    if day != again or day.hour or day.minute:
        return None
    if year_last and (not order or int(year_last[1]) != (day.day if day_first else day.month)):
        return None
    return day.replace(tzinfo=UTC).timestamp()
