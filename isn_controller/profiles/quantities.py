"""Patterns, times, shares and sizes as people write them."""

import re

from isn_controller.errors import InputError, suggestion
from isn_controller.profiles.profile import Pattern

#: Of the file.
VERSION = 1
UNKNOWN = "unknown"
MAX_SECONDS = 86_400.0
_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
_SECONDS = {
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond"), 1e-6),
    **dict.fromkeys(("ms", "msec", "millisecond"), 1e-3),
    **dict.fromkeys(("s", "sec", "second"), 1.0),
    **dict.fromkeys(("min", "minute"), 60.0),
}
_SPELLINGS = {
    Pattern.RING: "ring allreduce ringallreduce allgather reducescatter dataparallel dp ddp fsdp",
    Pattern.ALL_TO_ALL: "alltoall all2all a2a alltoallv expertparallel ep moe",
    Pattern.PIPELINE: "pipeline pipelineparallel pp",
    Pattern.INCAST: "incast gather manytoone alltoone",
}
_PATTERNS = {word: pattern for pattern, words in _SPELLINGS.items() for word in words.split()}


def pattern_named(text: str) -> Pattern | None:
    return _PATTERNS.get(re.sub(r"[\s_\-]", "", text.casefold()))


def parse_pattern(text: str) -> Pattern:
    if not (pattern := pattern_named(text)):
        names = [each.value for each in Pattern]
        raise InputError(f"{text!r:.60} is not one of {', '.join(names)}{suggestion(text, names)}")
    return pattern


def parse_seconds(text: str, bare: bool = False) -> float:
    """Return the seconds in `350ms` or `1.2 s`; and with `bare`, in a number alone."""
    match = re.fullmatch(_NUMBER + r"(\w*)", text.strip().casefold())
    if match and not match[2]:
        if float(match[1]) and not bare:
            raise InputError(f"{text:.60} has no unit; write it like {text:.60}ms or {text:.60}s")
        scale: float | None = 1.0
    else:
        scale = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if not match or not scale:
        raise InputError(f"{text!r:.60} is not a time; write it like 350ms or 1.2s")
    if (seconds := float(match[1]) * scale) > MAX_SECONDS:
        raise InputError(f"{text:.60} is longer than the limit of a day")
    return seconds


def parse_share(text: str) -> float:
    match = re.fullmatch(_NUMBER + r"(%?)", text.strip().casefold())
    if not match or (share := float(match[1]) / (100 if match[2] else 1)) > 1:
        raise InputError(f"{text!r:.60} is not a share of the step; write it like 30% or 0.3")
    return share


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g}ms" if seconds < 1 else f"{seconds:.4g}s"


def format_size(size: float) -> str:
    size = max(float(f"{size:.4g}"), 1)
    power = min((len(str(int(size))) - 1) // 3, 4)
    return f"{size / 1000**power:.4g}{('', 'k', 'M', 'G', 'T')[power]}B"
