"""What a topology says of a host's accelerators. Only the commands that use it read it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from isn_controller.errors import InputError
from isn_controller.topology.model import Host
from isn_controller.topology.units import parse_power, parse_size, parse_speed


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


#: By key of the file.
_READERS: dict[str, Callable[[str], Any]] = {
    "site": str.strip,
    "vendor": lambda text: text.strip().casefold(),
    "model": str.strip,
    "speed": parse_speed,
    "memory": parse_memory,
    "power": parse_power,
    "idle_power": parse_power,
}


def inventory_of(host: Host) -> Inventory:
    """A host that gives no `gpus` has one for each NIC."""
    try:
        texts = [_text(key, host.inventory.get(key)) for key in _READERS]
        return _read(int(host.inventory.get("gpus", len(host.nics))), *texts)
    except InputError as error:
        raise InputError(f"host {host.name}: {error}") from None


def _text(key: str, value: object) -> str | None:
    if isinstance(value, list | dict):
        raise InputError(f"{key} takes one value, not a list or a mapping")
    return None if value is None else str(value)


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
