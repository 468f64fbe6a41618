"""Reading what `synccl.Recorder` wrote, and dividing each rank's time among the phases."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from isn_controller.allocator.graph import FloatArray
from isn_controller.errors import InputError, counted, some
from isn_controller.textfile import read_text
from isn_tools.energy.figures import COMMUNICATING, COMPUTING, PREPROCESSING

VERSION = 1
MAX_RUN_BYTES = 256 << 20
#: Ranks of one run start within this time of another's end, however badly their clocks are set.
_CLOCK_SLACK_SECONDS = 2.0
_Time = Annotated[float, Field(gt=-1e10, lt=1e10)]
_Count = Annotated[int, Field(ge=0, lt=1 << 62)]
_Model = TypeVar("_Model", bound=BaseModel)


class Header(BaseModel):
    rank: _Count
    size: int = Field(ge=1, le=1 << 20)
    host: str
    #: The names that a power log may know its accelerator by.
    device: list[str] = ["0"]
    kind: str = ""
    #: Its device runs behind the host, so an operation may be queued before its data is ready.
    asynchronous: bool = False
    #: The Unix time that all other times count from.
    epoch: float = Field(ge=0, lt=1e10)
    utc_offset: int = Field(0, ge=-86_400, le=86_400)


class Operation(NamedTuple):
    kind: str
    size_bytes: _Count
    ranks: _Count
    #: None if the loop waited for all of it.
    queued: _Time | None
    began: _Time
    ended: _Time


class _Step(BaseModel):
    end: _Time
    preprocessing: list[tuple[_Time, _Time]] = []
    operations: list[tuple[str, _Count, _Count, _Time | None, _Time, _Time]] = []
    waits: list[tuple[_Time, _Time, _Time]] = []
    place: tuple[str, _Count] | None = None
    incomplete: bool = False


def _pairs(spans: Sequence[Sequence[float]]) -> FloatArray:
    return np.array(spans, np.float64).reshape(-1, 2)


def _inside(spans: FloatArray, times: FloatArray) -> Any:
    begun, ended = (np.searchsorted(np.sort(edges), times, "right") for edges in spans.T)
    return begun > ended


class Rank:
    """Every moment is in one phase. An operation that the loop does not wait for is in none."""

    def __init__(self, header: Header, steps: list[_Step], skip: int) -> None:
        self.header = header
        self.place = next((step.place for step in reversed(steps) if step.place), None)
        self.step_ends = np.array([0.0, *(step.end for step in steps)])[skip:]
        self.began, self.ended = float(self.step_ends[0]), float(self.step_ends[-1])
        every = [Operation(*each) for step in steps for each in step.operations]
        #: Those that were started in the steps that count.
        self.operations = [op for op in every if (op.queued or op.began) >= self.began]
        #: Rows of: when the operation was queued, and when the wait for it began and ended.
        self.waits = np.array([w for step in steps for w in step.waits], np.float64).reshape(-1, 3)
        waited = _pairs([op[-2:] for op in every if op.queued is None])
        waited = np.concatenate([waited, self.waits[:, 1:]])
        loading = _pairs([span for step in steps for span in step.preprocessing])
        busy = _pairs([op[-2:] for op in every])
        edges = np.concatenate([waited.ravel(), loading.ravel(), busy.ravel(), self.step_ends])
        self._edges = np.unique(edges.clip(self.began, self.ended))
        starts, lengths = self._edges[:-1], np.diff(self._edges)
        phase = np.where(_inside(loading, starts), PREPROCESSING, COMPUTING)
        phase[_inside(waited, starts)] = COMMUNICATING
        self._totals = np.zeros((3, len(self._edges)))
        self._totals[:, 1:] = np.cumsum(np.eye(3)[:, phase] * lengths, axis=1)
        hidden = _inside(busy, starts) & (phase != COMMUNICATING)
        self.overlapped_seconds = float(lengths[hidden].sum())

    @property
    def seconds(self) -> FloatArray:
        """By phase."""
        return np.array(self._totals[:, -1])

    def until(self, times: FloatArray) -> FloatArray:
        """Return the seconds in each phase up to each time, as (times, phases)."""
        return np.stack([np.interp(times, self._edges, total) for total in self._totals], axis=1)


@dataclass
class Run:
    name: str
    #: Those that left a file, in order.
    ranks: list[Rank]
    size: int
    steps: int
    notes: list[str]

    @cached_property
    def seconds(self) -> FloatArray:
        """By rank and phase."""
        return np.array([rank.seconds for rank in self.ranks])

    @property
    def scale(self) -> float:
        """What makes a sum over the recorded ranks one over the job."""
        return self.size / len(self.ranks)


def read_run(path: Path, skip: int = 0) -> Run:
    """Read a recorder's folder, or one rank's file. Only steps that all ranks ended count."""
    files = sorted(path.glob("rank-*.jsonl")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: no rank-N.jsonl here; give the folder of a synccl.Recorder")
    if sum(file.stat().st_size for file in files if file.exists()) > MAX_RUN_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_RUN_BYTES >> 20} MiB for a run")
    notes: list[str] = []
    read = sorted((_read_rank(file, notes) for file in files), key=lambda each: each[0].rank)
    first, numbers = read[0][0], {header.rank for header, _ in read}
    latest = max(header.epoch for header, _ in read)
    for header, steps in read:
        over = header.epoch + steps[-1].end + _CLOCK_SLACK_SECONDS < latest
        if header.size != first.size or over or len(numbers) < len(read):
            raise InputError(
                f"{path}: its files are not of one run (see rank {header.rank} of {header.size}), "
                "or the hosts' clocks disagree; record each run in a folder of its own"
            )
    counts = [len(steps) for _, steps in read]
    if skip >= (common := min(counts)):
        raise InputError(f"{path}: --skip {skip} leaves none of its {counted(common, 'step')}")
    if common < max(counts):
        notes.append(f"Ranks ended {common:,} to {max(counts):,} steps; {common:,} count.")
    if missing := [str(rank) for rank in range(first.size) if rank not in numbers]:
        notes.append(
            f"There is no file of rank {some(missing)}. Totals take each to be like the mean "
            "of the others."
        )
    ranks = [Rank(header, steps[:common], skip) for header, steps in read]
    if first.size > 1 and not any(rank.operations for rank in ranks):
        notes.append(
            "No communication was recorded, so it counts as computing. Use SynCCL, or put "
            "`with recorder.communicating(size_bytes):` round a blocking all-reduce."
        )
    return Run(str(path), ranks, first.size, common - skip, notes)


def _read_rank(file: Path, notes: list[str]) -> tuple[Header, list[_Step]]:
    *whole, last = read_text(file).split("\n")
    lines = [(number, line) for number, line in enumerate(whole, 1) if line.strip()]
    if last.strip():
        if _object(last) is None and lines:
            notes.append(f"The last line of {file.name} was cut short, and is left out.")
        else:
            lines.append((len(whole) + 1, last))
    if lines and (version := (_object(lines[0][1]) or {}).get("version")) != VERSION:
        cause = f"of version {version!r:.20}, and this release reads {VERSION}"
        raise InputError(f"{file}:1: {cause if version else 'not a file of synccl.Recorder'}")
    if len(lines) < 2:
        raise InputError(f"{file}: no step ended; loop over `recorder.steps(batches)`")
    header, steps, then = _parse(Header, file, *lines[0]), [], 0.0
    if header.rank >= header.size:
        raise InputError(f"{file}:1: there is no rank {header.rank} among {header.size}")
    for number, line in lines[1:]:
        steps.append(step := _parse(_Step, file, number, line))
        spans = [*step.preprocessing, *(op[4:] for op in step.operations)]
        spans += (wait[1:] for wait in step.waits)
        if step.end <= then or any(began > ended for began, ended in spans):
            raise InputError(f"{file}:{number}: time runs backwards; did two ranks write to it?")
        if step.incomplete:
            raise InputError(f"{file}:{number}: the step had more operations than could be kept")
        then = step.end
    return header, steps


def _object(line: str) -> dict[str, Any] | None:
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _parse(model: type[_Model], file: Path, number: int, line: str) -> _Model:
    try:
        return model.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"][:1])
        raise InputError(f"{file}:{number}: {place}{first['msg']}") from None
