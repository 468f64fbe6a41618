"""Rates as people write them."""

import re

from isn_controller.errors import InputError

MAX_RATE_BPS = 1e15
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_RATE = re.compile(
    r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([kmgt]?)(bps|b/s|bits?(?:/s(?:ec)?)?|be|b|)",
    re.IGNORECASE,
)


def parse_rate(text: str) -> float:
    """Return the bits per second in `100Gbps`, `100G`, `25 Mbit/s` and the like."""
    match = _RATE.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a rate; write it like 100Gbps or 2.5Gbps")
    number, prefix, unit = match.groups()
    if not prefix and not unit:
        raise InputError(f"rate {text} has no unit; write it like {text}Gbps or {text}bps")
    if unit in ("Bps", "B/s"):
        raise InputError(f"rate {text} counts bytes; write it in bits, like 100Gbps")
    rate = float(number) * _PREFIXES[prefix.lower()]
    if not 1 <= rate <= MAX_RATE_BPS:
        raise InputError(f"rate {text} is out of range; it must be from 1bps to 1000Tbps")
    return rate


def format_rate(rate_bps: float, digits: int = 4) -> str:
    """Return a rate in the form that `parse_rate` reads."""
    prefix = next((p for p in "TGMk" if rate_bps >= _PREFIXES[p.lower()]), "")
    return f"{rate_bps / _PREFIXES[prefix.lower()]:.{digits}g}{prefix}bps"


_SIZE = re.compile(r"(.*?)\s*(?:([kmgt])(i?))?(b|bytes?)?", re.IGNORECASE)


def split_size(text: str) -> tuple[str, float]:
    """Return the number in `64MiB`, `2 GB` or `1000`, as text, and the bytes in its unit."""
    match = _SIZE.fullmatch(text.strip())
    number, prefix, binary, unit = match.groups("") if match else (text, "", "", "")
    if unit == "b" and prefix.isupper():
        raise InputError(f"size {text} could be bits or bytes; write bytes, like 2GB")
    scale = 1024.0 ** " kmgt".index(prefix.lower()) if binary else _PREFIXES[prefix.lower()]
    return number, scale


def parse_size(text: str) -> float:
    number, scale = split_size(text)
    if (
        not re.fullmatch(r"\d+\.?\d*(e\+?\d+)?", number, re.IGNORECASE)
        or not 1 <= float(number) * scale <= 1e18
    ):
        raise InputError(f"{text!r} is not a size; write it like 1GB or 64MiB")
    return float(number) * scale
