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
