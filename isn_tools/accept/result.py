"""What an acceptance test found. Its fields are those of the JSON document."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from isn_controller.errors import counted
from isn_tools.accept.criteria import CHECKS

SCOPE = "This tested TCP and UDP sockets between the hosts' agents. It did not test RDMA."
RDMA_SCOPE = (
    "Pair bandwidth and bisection tested RDMA writes, by perftest. The rest tested sockets."
)
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"


@dataclass
class Fault:
    check: str
    #: Each link's ends. There are several if the fault is in one of them, and none if in no one.
    links: list[list[str]]
    symptom: str
    #: The port whose sending is at fault, if the other way works.
    sender: str | None = None

    @property
    def place(self) -> str:
        return " or ".join(" - ".join(ends) for ends in self.links)

    def __str__(self) -> str:
        way = f", from {self.sender}" if self.sender else ""
        return f"{self.place}{way}: {self.symptom}" if self.links else self.symptom


@dataclass
class Check:
    status: str = SKIPPED
    measured: str = "not run"
    required: str = ""
    figures: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    started: str
    environment: dict[str, Any]
    criteria: dict[str, Any]
    scope: str = SCOPE
    passed: bool = False
    seconds: float = 0.0
    rounds: int = 0
    checks: dict[str, Check] = field(default_factory=lambda: {name: Check() for name in CHECKS})
    faults: list[Fault] = field(default_factory=list)
    #: Each with `endpoints` and a `reason`.
    untested: list[dict[str, Any]] = field(default_factory=list)
    #: The bandwidth test's paths, each with `path`, `payload_bps` and `expected_bps`.
    pairs: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def record(self, check: str, measured: str, required: str, **figures: float) -> None:
        self.checks[check] = Check(PASSED, measured, required, figures)

    def close(self) -> None:
        """A failed check leads with its faults: its figures may be of the paths that work."""
        for name, count in Counter(fault.check for fault in self.faults).items():
            check = self.checks[name]
            figures = "" if check.status == SKIPPED else f"; {check.measured}"
            check.status, check.measured = FAILED, counted(count, "fault") + figures
        self.passed = not self.faults
