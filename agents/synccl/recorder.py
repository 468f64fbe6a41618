"""A record of a training loop's phases, for `isn energy`."""

import json
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from synccl import timings
from synccl.settings import MAX_RANKS, whole_number
from synccl.timings import Operation, Timings

T = TypeVar("T")
VERSION = 1


class Recorder:
    """Writes a line for each step to `rank-N.jsonl` in a folder. A process has one at a time.

    Fetching a batch is preprocessing, waiting for SynCCL is communicating, and the rest is
    computing. Each line is written as its step ends, so a killed job loses only that step.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        rank: int | None = None,
        size: int | None = None,
        device: int | str | None = None,
        kind: str | None = None,
        synchronize: Callable[[], object] | None = None,
    ) -> None:
        """`rank` and `size` default to PyTorch's, or to RANK and WORLD_SIZE.

        `device` is the accelerator's index or UUID in the power log, and `kind` its model.
        `synchronize` waits for the device's queued work; by default, for PyTorch's current stream.
        """
        own_rank, own_size = _launched()
        self._size = whole_number("size", own_size if size is None else size, 1, MAX_RANKS)
        self._rank = whole_number("rank", own_rank if rank is None else rank, 0, self._size - 1)
        self._device, self._kind = device, kind
        self._path = Path(folder, f"rank-{self._rank}.jsonl").absolute()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        _set_aside(self._path)
        self._path.touch()
        self._timings = Timings(synchronize or _wait_for_device)
        self._preprocessing: list[tuple[float, float]] = []
        self._origin: float | None = None
        self._place: tuple[str, int] | None = None
        self._failed = False

    def steps(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield the batches; each turn of the loop is a step. Call it anew for every epoch."""
        if self._origin is None:
            self._begin()
        with self.preprocessing():
            source = iter(batches)
        while True:
            with self.preprocessing():
                try:
                    batch = next(source)
                except StopIteration:
                    return
            try:
                yield batch
            finally:
                self._end_step()

    @contextmanager
    def preprocessing(self) -> Iterator[None]:
        """Count a part of the step as preprocessing."""
        began = self._now()
        yield
        self._preprocessing.append((began, self._now()))

    @contextmanager
    def communicating(self, size_bytes: int) -> Iterator[None]:
        """Count a blocking all-reduce of another library than SynCCL, which times its own."""
        began = self._now()
        yield
        self._timings.add(
            Operation("all_reduce", int(size_bytes), self._size, None, began, self._now())
        )

    def _now(self) -> float:
        self._timings.synchronize()
        return time.monotonic()

    def _begin(self) -> None:
        index, uuid, name = _device()
        self._origin, epoch = self._now(), time.time()
        self._write(
            {
                "version": VERSION,
                "rank": self._rank,
                "size": self._size,
                "host": socket.gethostname(),
                "device": [index, uuid] if self._device is None else [str(self._device)],
                "kind": name if self._kind is None else self._kind,
                "asynchronous": bool(name) or self._timings.synchronize is not _wait_for_device,
                "epoch": epoch,
                "utc_offset": time.localtime(epoch).tm_gmtoff,
            }
        )
        timings.current = self._timings

    def _end_step(self) -> None:
        ended, origin, events = self._now(), self._origin or 0.0, self._timings.take()

        def since(times: Iterable[float | None]) -> list[float | None]:
            return [None if each is None else round(each - origin, 6) for each in times]

        step: dict[str, Any] = {
            "end": round(ended - origin, 6),
            "preprocessing": list(map(since, self._preprocessing)),
            "operations": [[*e[:3], *since(e[3:])] for e in events if isinstance(e, Operation)],
            "waits": [since(e) for e in events if not isinstance(e, Operation)],
        }
        self._preprocessing.clear()
        if len(events) >= timings.MAX_EVENTS:
            step["incomplete"] = True
        if self._timings.place != self._place:
            step["place"] = self._place = self._timings.place
        self._write(step)

    def _write(self, line: dict[str, Any]) -> None:
        if self._failed:
            return
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
        except OSError as error:
            self._failed = True
            warnings.warn(f"{self._path}: {error.strerror}; recording stops", stacklevel=2)


def _set_aside(path: Path) -> None:
    """Keep an earlier run's file, such as that of a job which its launcher has restarted."""
    if path.exists():
        places = (path.parent / f"earlier-{number}" / path.name for number in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        path.rename(place)


def _launched() -> tuple[object, object]:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return os.environ.get("RANK", 0), os.environ.get("WORLD_SIZE", 1)


def _accelerator() -> Any:
    """Return PyTorch's module for the accelerator, if the job is using one."""
    torch = sys.modules.get("torch")
    modules = (getattr(torch, name, None) for name in ("cuda", "xpu"))
    return next((module for module in modules if module and module.is_initialized()), None)


def _wait_for_device() -> None:
    if accelerator := _accelerator():
        accelerator.current_stream().synchronize()


def _device() -> tuple[str, str, str]:
    """Return the index that the host knows this rank's device by, its UUID and its name."""
    local, uuid, name = os.environ.get("LOCAL_RANK", "0"), "", ""
    if accelerator := _accelerator():
        properties = accelerator.get_device_properties(number := accelerator.current_device())
        local, uuid, name = str(number), str(getattr(properties, "uuid", "")), properties.name
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    if local.isdecimal() and visible:
        local = visible[min(int(local), len(visible) - 1)]
    return local, uuid, name
