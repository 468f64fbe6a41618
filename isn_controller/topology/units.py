"""Quantities as people write them. Every file and option is read by the one parser of its kind.

A capital B means bytes, and a small b after a capital prefix means bits. Neither is ever taken for
the other. Units in a single letter case, like `100GBPS` and `2gb`, are read as the kind expected.
"""

import re
import string

from isn_controller.errors import InputError

MAX_RATE_BPS = 1e15
MAX_SIZE_BYTES = 1e18
MAX_SECONDS = 1e10
MAX_WATTS = 1e6
#: No quantity is longer. Regular expressions that could be slow on long text check this first.
MAX_CHARACTERS = 100

_MICRO = "\N{GREEK SMALL LETTER MU}"
_UNIT_CHARACTERS = string.ascii_letters + _MICRO + "\N{MICRO SIGN}\N{MULTIPLICATION SIGN}/%"
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_BIT_RATE = re.compile(r"([kmgt]?)(?:bps|b/s(?:ec)?|bits?(?:/s(?:ec)?)?|be|b|)", re.IGNORECASE)
_BYTE_RATE = re.compile(r"(?i:([kmgt]i?)?)(?:B|(?i:bytes?))(?i:ps|/s|/sec)?")
_SIZE = re.compile(r"([kmgt]i?)?(b|bytes?|bits?)?", re.IGNORECASE)
_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nanosecond"), 1e-9),
    **dict.fromkeys(("us", f"{_MICRO}s", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
    **dict.fromkeys(("h", "hr", "hour"), 3600.0),
}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kwatt": 1e3, "kwatts": 1e3, "mw": 1e-3}
_SPEED = re.compile(r"(?:([gtp])flop(?:s|/s)?|x)?", re.IGNORECASE)
_TERAFLOPS = {"": 1.0, "g": 1e-3, "t": 1.0, "p": 1e3}


def split_unit(text: str) -> tuple[str, str]:
    """Return what stands before a unit, and the unit: `2,5` and `Gbps` for `2,5 Gbps`."""
    text = text.strip()
    number = text.rstrip(_UNIT_CHARACTERS)
    return number.rstrip(), text[len(number) :]


def _read(text: str, kind: str, example: str) -> tuple[float, str]:
    number, unit = split_unit(text)
    if len(text.strip()) > MAX_CHARACTERS or not _NUMBER.fullmatch(number):
        raise _not_a(text, kind, example)
    return float(number), unit


def _not_a(text: str, kind: str, example: str) -> InputError:
    return InputError(f"{text!r:.60} is not a {kind}; write it like {example}")


def _prefix_scale(prefix: str) -> float:
    prefix = prefix.lower()
    if prefix.endswith("i"):
        return 1024.0 ** " kmgt".index(prefix[0])
    return _PREFIXES[prefix]


def parse_rate(text: str) -> float:
    """Return the bits per second in `100Gbps`, `100G`, `25 Mbit/s` and the like."""
    example = "100Gbps or 2.5Gbps"
    number, unit = _read(text, "rate", example)
    if not unit:
        raise InputError(f"rate {text} has no unit; write it like {text}Gbps or {text}bps")
    in_bytes = _BYTE_RATE.fullmatch(unit)
    in_bits = _BIT_RATE.fullmatch(unit)
    if in_bytes and not (in_bits and unit.endswith("BPS")):
        meant = number * _prefix_scale(in_bytes[1] or "")
        raise InputError(
            f"rate {text} counts bytes; write it in bits: {format_rate(8 * meant)}, "
            f"or {format_rate(meant)} if you meant bits"
        )
    if not in_bits:
        raise _not_a(text, "rate", example)
    rate = number * _prefix_scale(in_bits[1])
    if not 1 <= rate <= MAX_RATE_BPS:
        raise InputError(f"rate {text} is out of range; it must be from 1bps to 1000Tbps")
    return rate


def format_rate(rate_bps: float, digits: int = 4) -> str:
    """Return a rate in the form that `parse_rate` reads."""
    prefix = next((p for p in "TGMk" if rate_bps >= _PREFIXES[p.lower()]), "")
    return f"{rate_bps / _PREFIXES[prefix.lower()]:.{digits}g}{prefix}bps"


def split_size(text: str) -> tuple[str, float]:
    """Return the number in `64MiB`, `2 GB` or `1000`, as text, and the bytes in its unit."""
    number, unit = split_unit(text)
    match = _SIZE.fullmatch(unit)
    if not match:
        return text, 1.0
    prefix, noun = match.groups("")
    if noun.lower().startswith("bit"):
        raise InputError(f"size {text:.60} counts bits; write bytes, like 2GB")
    if noun == "b" and prefix[:1].isupper():
        raise InputError(f"size {text:.60} could be bits or bytes; write bytes, like 2GB")
    return number, _prefix_scale(prefix)


def parse_size(text: str) -> float:
    """Return the bytes in `2GB`, `64MiB` or `1000`."""
    number, scale = split_size(text)
    if not _NUMBER.fullmatch(number) or not 1 <= float(number) * scale <= MAX_SIZE_BYTES:
        raise _not_a(text, "size", "1GB or 64MiB")
    return float(number) * scale


def format_size(size: float) -> str:
    size = max(float(f"{size:.4g}"), 1)
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.4g}{('', 'k', 'M', 'G', 'T')[power]}B"


def seconds_in(unit: str) -> float | None:
    """Return the seconds in a unit like `ms`, or None if it is no unit of time."""
    unit = unit.casefold()
    return _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))


def parse_duration(text: str, *, bare: bool = False, signed: bool = False) -> float:
    """Return the seconds in `500us`, `1.2 s` or `1h`. With `bare`, a number alone is seconds."""
    example = "0.5s, 100ms or -8h" if signed else "350ms or 1.2s"
    number, unit = _read(text, "time", example)
    scale = seconds_in(unit) if unit else 1.0
    if scale is None or (number < 0 and not signed):
        raise _not_a(text, "time", example)
    if number and not unit and not bare:
        raise InputError(f"{text} has no unit; write it like {text}ms or {text}s")
    if abs(number * scale) > MAX_SECONDS:
        raise InputError(f"{text} is longer than the limit of {MAX_SECONDS:.0e} s")
    return number * scale


def format_duration(seconds: float) -> str:
    return f"{seconds * 1e3:.4g}ms" if seconds < 1 else f"{seconds:.4g}s"


def watts_in(unit: str) -> float | None:
    """Return the watts in a unit like `kW`, or None if it is no unit of a device's power."""
    if unit.startswith("M"):  # megawatts, or milliwatts in capitals
        return None
    return _WATTS.get(unit.lower())


def parse_power(text: str) -> float:
    """Return the watts in `700W`, `0.7 kW` or `700`."""
    number, unit = _read(text, "power", "700W")
    scale = watts_in(unit) if unit else 1.0
    if scale is None or not 0 < number * scale <= MAX_WATTS:
        raise _not_a(text, "power", "700W")
    return number * scale


def parse_speed(text: str) -> float:
    """Return the TFLOPS in `989TFLOPS`, or a number on the user's own scale."""
    example = "989TFLOPS, or 0.5"
    number, unit = _read(text, "speed", example)
    match = _SPEED.fullmatch(unit)
    speed = number * _TERAFLOPS[(match[1] or "").lower()] if match else 0.0
    if not 1e-6 <= speed <= 1e12:
        raise _not_a(text, "speed", example)
    return speed


def parse_share(text: str, *, bare: bool = False) -> float:
    """Return the fraction in `30%`. With `bare`, a number alone is a fraction."""
    example = "30% or 0.3" if bare else "90% or 0.1%"
    number, unit = _read(text, "share", example)
    if unit != "%" and (unit or not bare):
        raise _not_a(text, "share", example)
    share = number / 100 if unit else number
    if not 0 <= share <= 1:
        raise InputError(f"{text} is not from 0 to 100%; write it like {example}")
    return share


def parse_factor(text: str) -> float | None:
    """Return the number in `2x`, or None if the text has another unit."""
    if split_unit(text)[1] not in ("x", "X", "\N{MULTIPLICATION SIGN}"):
        return None
    number, _ = _read(text, "factor", "2x or 0.5x")
    if not 1e-6 <= number <= 1e6:
        raise _not_a(text, "factor", "2x or 0.5x")
    return number
