"""The columns and cells of a power log."""

import re
from datetime import datetime, timedelta, timezone
from enum import Enum
from functools import lru_cache

from isn_controller.errors import InputError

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
_WATTS = {"": 1.0, "W": 1.0, "w": 1.0, "watt": 1.0, "watts": 1.0, "kW": 1e3, "kw": 1e3, "mW": 1e-3}
_WATTS |= {"Watt": 1.0, "Watts": 1.0, "WATTS": 1.0, "KW": 1e3, "mw": 1e-3}
_SECONDS = {"": 1.0, "s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "min": 60.0, "h": 3600.0}
_UNIT = re.compile(r"(.+?)(?:\s*[\[(](.*)[\])]|[ _](w|kw|mw|watts|s|ms|seconds|utc))", re.I)
_QUANTITY = re.compile(r"([-+]?(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][-+]?\d{1,3})?)\s*([A-Za-z]*)")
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
    return found[2] if (found := _QUANTITY.fullmatch(cell)) else None


def is_power(unit: str | None) -> bool:
    return bool(unit) and unit in _WATTS


def _quantity(cell: str, unit: str, units: dict[str, float], commas: bool) -> float | None:
    if not (found := _QUANTITY.fullmatch(cell)) or (found[2] or unit) not in units:
        return None
    digits = found[1].replace(" ", "").replace("'", "")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits) and not commas:
        raise InputError(f"{cell} could be a thousand times more or less; write a decimal point")
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", digits):
        digits = digits.replace(",", "")
    elif re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+,\d*", digits):
        digits = digits.replace(".", "")
    try:
        return float(digits.replace(",", ".")) * units[found[2] or unit]
    except ValueError:
        return None


@lru_cache(1 << 17)
def watts(cell: str, unit: str, commas: bool) -> float:
    """`commas` says that they separate the cells, and so are no decimal marks."""
    value = _quantity(cell, unit, _WATTS, commas)
    if value is None or not 0 <= value <= 1e6:
        cause = f" in {unit}" if unit not in _WATTS else ""
        raise InputError(f"{cell!r:.60}{cause} is not a power; write it like 312.5 W")
    return value


def duration(text: str) -> float:
    if (value := _quantity(text.strip(), "", _SECONDS, False)) is None or abs(value) > 1e10:
        raise InputError(f"{text!r:.60} is not a time; write it like 0.5s, 100ms or -8h")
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
    value = _quantity(cell, "" if utc else unit, _SECONDS, False)
    if value is None or not -1e8 < value < 1e19:
        raise InputError(
            f"{cell!r:.60} is not a time; write it like 2026/01/31 14:05:09.250, or in seconds"
        )
    while value > 1e11:  # Unix time in milli-, micro- or nanoseconds
        value /= 1000
    return value, Clock.UNIX if value > 1e8 else Clock.RELATIVE
