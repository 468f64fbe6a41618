"""The columns and cells of a power log."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from enum import Enum
from functools import lru_cache

from isn_controller.errors import InputError
from isn_controller.topology.units import MAX_CHARACTERS, MAX_WATTS, seconds_in, watts_in

#: By role; the first that a log has is used.
COLUMNS = {
    "time": ("timestamp", "datetime", "date_time", "time", "epoch", "unix_time", "seconds", "t"),
    "date": ("date",),
    "watts": (
        *("power_draw_instant", "power_draw", "power_draw_average"),
        *("watts", "watt", "power", "power_usage", "gpu_power", "w"),
    ),
    "index": ("index", "gpu_index", "gpu_id", "gpu", "device"),
    "uuid": ("uuid", "gpu_uuid"),
    "bus": ("pci_bus_id", "gpu_bus_id"),
    "kind": ("name", "gpu_name", "model", "kind"),
    "host": ("host", "hostname", "node"),
}
_UNIT = re.compile(r"(.+?)(?:\s*[\[(](.*)[\])]|[ _](w|kw|mw|watts|s|ms|us|ns|seconds|utc))", re.I)
_QUANTITY = re.compile(r"([-+]?(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][-+]?\d{1,3})?)\s*([^\W\d_]*)")
_ABSENT = re.compile(r"\[.*\]|n/?a|#n/a|nan|null|none|err!|-*|not supported|unknown error", re.I)
_STAMP = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[T _]+(\d\d?):(\d\d)(?::(\d\d?(?:[.,]\d+)?))?"
    r" ?(?:([AP])M)? ?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?",
    re.I,
)


class Clock(Enum):
    UNIX = "Unix time"
    #: A stamp with no zone, read as if it were in UTC.
    LOCAL = "local time"
    RELATIVE = "seconds from the start"


def column(title: str) -> tuple[str, str]:
    """Return a title's name and unit: `power.draw [W]` is power_draw, in W."""
    title, unit = title.strip("# \t\xa0"), ""
    if len(title) > MAX_CHARACTERS:
        return "", ""
    if found := _UNIT.fullmatch(title):
        title, unit = found[1], found[2] or found[3]
    title = re.sub(r"(?<=[a-z])(?=Draw|Usage|Id|Index|Name)", "_", title)
    return re.sub(r"[\s.\-]+", "_", title.lower()), unit


def is_absent(cell: str) -> bool:
    return bool(_ABSENT.fullmatch(cell))


def is_stamp(cell: str) -> bool:
    return bool(_STAMP.fullmatch(cell))


def unit_of(cell: str) -> str | None:
    """Return the unit of a number, which may be empty; None if the cell is no number."""
    found = _match_quantity(cell)
    return found[2] if found else None


def _match_quantity(cell: str) -> re.Match[str] | None:
    return _QUANTITY.fullmatch(cell) if len(cell) <= MAX_CHARACTERS else None


def is_power(unit: str | None) -> bool:
    return unit is not None and watts_in(unit) is not None


def _quantity(
    cell: str, unit: str, scale_of: Callable[[str], float | None], commas: bool
) -> float | None:
    """`unit` is the column's, for a cell that has none."""
    found = _match_quantity(cell)
    if not found:
        return None
    unit = found[2] or unit
    scale = scale_of(unit) if unit else 1.0
    if scale is None:
        return None
    digits = found[1].replace(" ", "").replace("'", "")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits) and not commas:
        raise InputError(f"{cell} could be a thousand times more or less; write a decimal point")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+,\d*", digits):
        digits = digits.replace(".", "")
    try:
        return float(digits.replace(",", ".")) * scale
    except ValueError:
        return None


@lru_cache(1 << 17)
def watts(cell: str, unit: str, commas: bool) -> float:
    """`commas` says that they separate the cells, and so are no decimal marks."""
    value = _quantity(cell, unit, watts_in, commas)
    if value is None or not 0 <= value <= MAX_WATTS:
        cause = f" in {unit}" if unit and not is_power(unit) else ""
        raise InputError(f"{cell!r:.60}{cause} is not a power; write it like 312.5 W")
    return value


@lru_cache(16)
def _minute(numbers: tuple[str, ...], half: str, zone: str) -> float:
    year, month, day, hour, minute = map(int, numbers)
    hour = hour % 12 + 12 * (half in "Pp") if half else hour
    offset = timedelta()
    if zone[1:3].isdecimal():
        offset = timedelta(hours=int(zone[1:3]), minutes=int(zone[3:].lstrip(":") or 0))
    where = timezone(-offset if zone[:1] == "-" else offset)
    return datetime(year, month, day, hour, minute, tzinfo=where).timestamp()


def moment(cell: str, unit: str) -> tuple[float, Clock]:
    utc = unit.upper() == "UTC"
    if found := _STAMP.fullmatch(cell):
        second, half, zone = (parts := found.groups(""))[5:]
        try:
            start = _minute(parts[:5], half, zone)
        except ValueError as error:
            raise InputError(f"{cell!r} is not a time: {error}") from None
        clock = Clock.UNIX if zone or utc else Clock.LOCAL
        return start + float(second.replace(",", ".") or 0), clock
    if re.fullmatch(r"\d+,\d+", cell):
        cell = cell.replace(",", ".")
    value = _quantity(cell, "" if utc else unit, seconds_in, False)
    if value is None or not -1e8 < value < 1e19:
        raise InputError(
            f"{cell!r:.60} is not a time; write it like 2026/01/31 14:05:09.250, or in seconds"
        )
    while value > 1e11:  # Unix time in milli-, micro- or nanoseconds
        value /= 1000
    return value, Clock.UNIX if value > 1e8 else Clock.RELATIVE
