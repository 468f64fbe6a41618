"""What a topology says of a host's accelerators. Only the commands that use it read it."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from isn_controller.errors import InputError
from isn_controller.fabric.topology import Host
from isn_controller.fabric.units import parse_size

_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"
_FLOPS = {"": 1.0, "g": 1e-3, "t": 1.0, "p": 1e3}


class Inventory(NamedTuple):
    """All but the site and the count are of one accelerator. 0 and empty stand for unknown."""

    gpus: int
    site: str = ""
    vendor: str = ""
    model: str = ""
    #: In TFLOPS, or on any one scale.
    speed: float = 0.0
    memory_bytes: float = 0.0
    #: While it computes, and while it waits.
    watts: float = 0.0
    idle_watts: float = 0.0


def parse_memory(text: str) -> float:
    if (size := parse_size(text)) < 1e6:
        raise InputError(f"{text!r} needs a unit, like 80GB")
    return size


def parse_watts(text: str) -> float:
    match = re.fullmatch(_NUMBER + r"(?:(k?)w(?:atts?)?)?", text.strip().lower())
    if not match or not 0 < (watts := float(match[1]) * (1000 if match[2] else 1)) <= 1e6:
        raise InputError(f"{text!r} is not a power; write it like 700W")
    return watts


def parse_speed(text: str) -> float:
    match = re.fullmatch(_NUMBER + r"(?:([gtp])flop(?:s|/s)?|x)?", text.strip().lower())
    if not match or not 1e-6 <= (speed := float(match[1]) * _FLOPS[match[2] or ""]) <= 1e12:
        raise InputError(f"{text!r} is not a speed; write it like 989TFLOPS, or 0.5")
    return speed


#: By key of the file.
_READERS: dict[str, Callable[[str], Any]] = {
    "site": str.strip,
    "vendor": lambda text: text.strip().casefold(),
    "model": str.strip,
    "speed": parse_speed,
    "memory": parse_memory,
    "power": parse_watts,
    "idle_power": parse_watts,
}


def inventory_of(host: Host) -> Inventory:
    """A host that gives no `gpus` has one for each NIC."""
    texts = (str(host.inventory[key]) if key in host.inventory else None for key in _READERS)
    try:
        return _read(int(host.inventory.get("gpus", len(host.nics))), *texts)
    except InputError as error:
        raise InputError(f"host {host.name}: {error}") from None


@lru_cache(1024)
def _read(gpus: int, *texts: str | None) -> Inventory:
    values = []
    for (key, read), text, field in zip(
        _READERS.items(), texts, Inventory._fields[1:], strict=True
    ):
        try:
            values.append(Inventory._field_defaults[field] if text is None else read(text))
        except InputError as error:
            raise InputError(f"{key} {error}") from None
    return Inventory(gpus, *values)
