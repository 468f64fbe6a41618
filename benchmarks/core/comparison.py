"""The releases to measure, and the sizes to measure them at."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.targets import Targets
from tests.support.processes import BIN


class Release(NamedTuple):
    name: str
    command: Path


class Comparison(Targets):
    def __init__(self, baseline: Path | None, shrink: int) -> None:
        super().__init__()
        self.current = Release("current", BIN / "isn")
        self.baseline = Release("baseline", baseline.absolute()) if baseline else None
        self.shrink = shrink
        self.small = 8_192 // shrink
        self.large = 131_072 // shrink
        #: The most flows that a controller may hold.
        self.limit = 1_048_576 // shrink

    def note(self, text: str) -> None:
        print(f"       {text}", flush=True)
