"""A profile as far as it could be derived, and writing it as a file that `load_profile` reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from textwrap import wrap
from typing import Any

from isn_controller.topology.units import format_duration, format_size
from isn_tools.profile.profile import Pattern
from isn_tools.profile.quantities import UNKNOWN, VERSION


@dataclass
class Draft:
    """None stands for unknown."""

    #: Bytes a step. With no entries, no pattern fits.
    parts: dict[Pattern, float | None] = field(default_factory=dict)
    hosts: int | None = None
    step_seconds: float | None = None
    communication_share: float | None = None
    #: Where it comes from, and then what was assumed or could not be known.
    notes: list[str] = field(default_factory=list)

    def document(self) -> dict[str, Any]:
        step, share = self.step_seconds, self.communication_share
        parts = [
            {"pattern": pattern.value, "bytes_per_step": size and max(round(size), 1)}
            for pattern, size in self.parts.items()
        ]
        return {
            "version": VERSION,
            "hosts": self.hosts,
            "parts": parts or [{"pattern": None, "bytes_per_step": None}],
            "step_seconds": step,
            "communication_share": share,
            "compute_seconds": None if step is None or share is None else step * (1 - share),
            "notes": self.notes,
        }

    def yaml(self) -> str:
        lines = [
            f"# {line}"
            for note in self.notes
            for line in wrap(_printable(note), 98, subsequent_indent="  ", break_on_hyphens=False)
        ]
        lines += [f"version: {VERSION}", *[f"hosts: {self.hosts}"] * bool(self.hosts)]
        parts = [(pattern.value, _or(format_size, size)) for pattern, size in self.parts.items()]
        if len(parts) > 1:
            lines += ["parts:", *(f"  - {{pattern: {p}, bytes: {size}}}" for p, size in parts)]
        else:
            pattern, size = parts[0] if parts else (UNKNOWN, UNKNOWN)
            lines += [f"pattern: {pattern}", f"bytes: {size}"]
        lines.append(f"step: {_or(format_duration, self.step_seconds)}")
        lines.append(f"communication: {_or('{:.1%}'.format, self.communication_share)}")
        return "\n".join(lines) + "\n"


def _or(write: Callable[[float], str], value: float | None) -> str:
    return UNKNOWN if value is None else write(value)


def _printable(text: str) -> str:
    """Names come from logs and agents, and must neither end a comment nor reach a terminal raw."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
