"""Reading profile files: YAML by hand, or what `isn profile` prints in YAML or JSON."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from isn_controller.errors import InputError, suggestion
from isn_controller.topology import located_yaml
from isn_controller.topology.units import (
    format_duration,
    parse_duration,
    parse_share,
    parse_size,
    parse_speed,
)
from isn_tools.profile.profile import Part, Pattern, Profile
from isn_tools.profile.quantities import UNKNOWN, VERSION, parse_pattern

MAX_STEP_SECONDS = 86_400.0
MAX_VALUES = 100_000
MAX_HOSTS = 1_000_000
#: The JSON document's keys, which name their units.
_IN_JSON = {
    "bytes": "bytes_per_step",
    "compute": "compute_seconds",
    "step": "step_seconds",
    "communication": "communication_share",
}
_PART_KEYS = ("pattern", "bytes")
_KEYS = ("version", "parts", *_PART_KEYS, "compute", "step", "communication", "hosts", "speed")
#: For people; nothing is computed from them.
_REMARKS = ("name", "job", "notes")
#: How far, as a part of the step, rounded times may disagree.
_ROUNDING = 0.01

_Value = TypeVar("_Value")


def load_profile(path: Path) -> Profile:
    """Return the profile in a file. Its parts of one pattern are added together."""
    document = located_yaml.load(path, most_values=MAX_VALUES)
    if not isinstance(document, located_yaml.Mapping):
        raise InputError(f"{path}:1: not a profile: expected lines like `pattern: ring`")
    if (version := str(document.get("version", VERSION))) not in (f"{VERSION}", f"{VERSION}.0"):
        raise InputError(
            f"{path}:{document.lines.get('version', 1)}: version is {version!r:.40}; "
            f"this release reads profiles that say `version: {VERSION}`"
        )
    top = _Entry(path, document, (*_KEYS, *_REMARKS))
    sizes: dict[Pattern, float] = {}
    for entry in _parts(path, document, top):
        pattern = entry.need("pattern", parse_pattern, "write it like `pattern: ring`")
        size = entry.need("bytes", parse_size, "give what one host sends in a step, like 2GB")
        sizes[pattern] = sizes.get(pattern, 0.0) + size
    return Profile(
        tuple(Part(*part) for part in sizes.items()),
        _compute_seconds(top),
        top.get("hosts", _parse_hosts) or 0,
        top.get("speed", parse_speed) or 0.0,
    )


class _Entry:
    """One mapping of the file."""

    def __init__(self, path: Path, mapping: located_yaml.Mapping, keys: Iterable[str]) -> None:
        self._path, self._mapping = path, mapping
        known = {spelt: key for key in keys for spelt in (key, _IN_JSON.get(key, key))}
        self._spelt: dict[str, str] = {}
        for spelt, line in mapping.lines.items():
            if spelt == "<<":
                continue
            if not (key := known.get(re.sub(r"[ \-]", "_", spelt))):
                hint = suggestion(spelt, known) or f"; it takes {', '.join(keys)}"
                raise InputError(f"{path}:{line}: unknown key {spelt!r:.60}{hint}")
            if self._spelt.setdefault(key, spelt) != spelt:
                raise InputError(f"{path}:{line}: {spelt} repeats {self._spelt[key]}; keep one")
            if spelt in _IN_JSON and spelt not in mapping:
                raise InputError(f"{path}:{line}: {spelt} is empty; give a value, or `{UNKNOWN}`")
        for spelt in mapping.keys() & known.keys():
            self._spelt.setdefault(known[spelt], spelt)

    def __contains__(self, key: str) -> bool:
        return key in self._spelt

    def error(self, key: str, cause: str) -> InputError:
        line = located_yaml.line_of(self._mapping, [self._spelt.get(key, key)])
        return InputError(f"{self._path}:{line}: {cause}")

    def get(self, key: str, parse: Callable[[str], _Value]) -> _Value | None:
        """Return None for a value that is absent, null or `unknown`."""
        value: Any = self._mapping.get(self._spelt.get(key, key), UNKNOWN)
        if not isinstance(value, str):
            several = "; list several under `parts`" * (key in _PART_KEYS)
            raise self.error(key, f"{key} takes one value{several}")
        try:
            return None if value.strip().casefold() == UNKNOWN else parse(value)
        except InputError as error:
            raise self.error(key, f"{key} {error!s:.200}") from None

    def need(self, key: str, parse: Callable[[str], _Value], cure: str) -> _Value:
        if (value := self.get(key, parse)) is None:
            raise self.error(key, f"{key} is {UNKNOWN if key in self else 'missing'}; {cure}")
        return value

    def seconds(self, key: str) -> float | None:
        names_its_unit = self._spelt.get(key) != key
        seconds = self.get(key, partial(parse_duration, bare=names_its_unit))
        if seconds is not None and seconds > MAX_STEP_SECONDS:
            raise self.error(key, f"{key} is longer than the limit of a day")
        return seconds


def _parts(path: Path, document: located_yaml.Mapping, top: _Entry) -> list[_Entry]:
    if "parts" not in top:
        return [top]
    if beside := next((key for key in _PART_KEYS if key in top), None):
        raise top.error(beside, f"give {beside} inside each of the parts, not beside them")
    parts = document.get("parts")
    if not parts or not all(isinstance(part, located_yaml.Mapping) for part in parts):
        raise top.error("parts", "parts needs a list of lines like `- {pattern: ring, bytes: 2GB}`")
    return [_Entry(path, part, _PART_KEYS) for part in parts]


def _compute_seconds(top: _Entry) -> float:
    compute, step = top.seconds("compute"), top.seconds("step")
    share = top.get("communication", partial(parse_share, bare=True))
    if step == 0:
        raise top.error("step", "step must be longer than 0")
    if compute is None:
        for given, value, other, like in (
            ("step", step, "communication", "30%"),
            ("communication", share, "step", "500ms"),
        ):
            if value is not None and other not in top:
                cure = f"add a line like `{other}: {like}`, or give compute alone"
                raise top.error(given, f"{given} does not say how long the job computes; {cure}")
        return 0.0 if step is None or share is None else step * (1 - share)
    if step is not None and compute > step:
        raise top.error("compute", f"compute is longer than the step of {format_duration(step)}")
    if step is not None and share is not None and abs(1 - share - compute / step) > _ROUNDING:
        left = format_duration(step * (1 - share))
        raise top.error("compute", f"step and communication leave {left} to compute; drop one")
    return compute


def _parse_hosts(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,7})(\.0*)?", text.strip())
    if not match or not 2 <= int(match[1]) <= MAX_HOSTS:
        raise InputError(f"{text!r:.60} must be a whole number from 2 to {MAX_HOSTS:,}")
    return int(match[1])
