"""Timing a collective over a range of sizes, in the columns of nccl-tests."""

import time
from collections.abc import Callable, Iterator
from enum import Enum
from functools import reduce
from typing import NamedTuple

import numpy as np

from synccl.arrays import Array, DType, narrow, split, type_name, widen
from synccl.communicator import Communicator
from synccl.reductions import OPS


class Collective(str, Enum):
    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    ALL_TO_ALL = "all_to_all"


_IN_BLOCKS = (Collective.ALL_GATHER, Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL)
_REDUCING = (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER, Collective.REDUCE)
_PERIOD = 61
HEADING = "\n".join(
    (
        f"#{'':54}{'out-of-place':^33}{'in-place':^33}",
        f"#{'size':>11}{'count':>14}{'type':>10}{'redop':>8}{'root':>8}"
        + f"{'time':>11}{'algbw':>8}{'busbw':>8}{'#wrong':>8}" * 2,
        f"#{'(B)':>11}{'(elements)':>14}{'':26}"
        + f"{'(us)':>11}{'(GB/s)':>8}{'(GB/s)':>8}{'':8}" * 2,
    )
)


class Timing(NamedTuple):
    seconds: float
    algbw_bytes_per_second: float
    busbw_bytes_per_second: float
    wrong: int

    def __str__(self) -> str:
        rates = (rate / 1e9 for rate in self[1:3])
        cells = "".join(f"{rate:8.{2 if rate >= 0.1 else 5}f}" for rate in rates)
        return f"{self.seconds * 1e6:11.1f}{cells}{self.wrong:8}"


class Row(NamedTuple):
    size: int
    elements: int
    type: str
    redop: str
    root: int
    algorithm: str
    out_of_place: Timing
    in_place: Timing | None

    def __str__(self) -> str:
        in_place = self.in_place or f"{'N/A':>11}{'N/A':>8}{'N/A':>8}{'N/A':>8}"
        facts = f"{self.size:12}{self.elements:14}{self.type:>10}{self.redop:>8}{self.root:8}"
        return f"{facts}{self.out_of_place}{in_place}"


class Bench:
    def __init__(
        self,
        comm: Communicator,
        collective: Collective,
        dtype: DType,
        op: str,
        iters: int,
        warmup: int,
    ) -> None:
        self._comm, self._collective, self._dtype = comm, collective, dtype
        self._op, self._iters, self._warmup = op, iters, warmup

    def rows(self, sizes: list[int]) -> Iterator[Row]:
        collective, blocks = self._collective, self._comm.size ** (self._collective in _IN_BLOCKS)
        for size in sizes:
            count, before = (
                size // self._dtype.itemsize // blocks,
                self._comm.statistics().algorithms,
            )
            timings = self._time(count * blocks, False)
            in_place = (
                None if collective is Collective.ALL_TO_ALL else self._time(count * blocks, True)
            )
            after = self._comm.statistics().algorithms
            used = [name for name in after if after[name] > before.get(name, 0)]
            yield Row(
                count * blocks * self._dtype.itemsize,
                count,
                type_name(self._dtype),
                self._op if collective in _REDUCING else "none",
                0 if collective in (Collective.BROADCAST, Collective.REDUCE) else -1,
                next(iter(used), "direct"),
                timings,
                in_place,
            )

    def _pattern(self, rank: int) -> Array:
        """Return one period of a rank's input. Most are neutral, so that results are exact."""
        place = np.arange(_PERIOD)
        if self._collective not in _REDUCING:
            return place + rank % _PERIOD
        return np.where(place % self._comm.size == rank, place % 2 + 2, int(self._op == "product"))

    def _right(self, count: int) -> Array:
        """Return what this rank should end with."""
        comm, collective = self._comm, self._collective
        patterns = [self._pattern(rank) for rank in range(comm.size)]
        if collective is Collective.ALL_GATHER:
            return np.concatenate([np.resize(each, count // comm.size) for each in patterns])
        if collective is Collective.ALL_TO_ALL:
            parts = (split(np.resize(each, count), comm.size)[comm.rank] for each in patterns)
            return np.concatenate(list(parts))
        if collective is Collective.BROADCAST:
            return np.resize(patterns[0], count)
        if collective is Collective.REDUCE and comm.rank:
            return np.resize(patterns[comm.rank], count)
        total = reduce(OPS[self._op][0], patterns) / (comm.size if self._op == "average" else 1)
        whole = np.resize(total, count)
        return split(whole, comm.size)[comm.rank] if collective in _IN_BLOCKS else whole

    def _buffers(self, count: int, in_place: bool) -> tuple[Array, Array]:
        comm, collective = self._comm, self._collective
        whole = np.empty(count, self._dtype)
        part = split(whole, comm.size)[comm.rank] if collective in _IN_BLOCKS else whole
        part = whole if collective is Collective.ALL_TO_ALL else part
        part = part if in_place else np.empty_like(part)
        source, out = (part, whole) if collective is Collective.ALL_GATHER else (whole, part)
        source[:] = np.resize(narrow(self._pattern(comm.rank), self._dtype), len(source))
        return source, out

    def _call(self, source: Array, out: Array) -> Callable[[], object]:
        comm, op = self._comm, self._op

        def copied() -> Array:
            if out is not source:
                out[:] = source
            return out

        calls: dict[Collective, Callable[[], object]] = {
            Collective.ALL_REDUCE: lambda: comm.all_reduce(copied(), op),
            Collective.REDUCE: lambda: comm.reduce(copied(), 0, op),
            Collective.BROADCAST: lambda: comm.broadcast(copied()),
            Collective.ALL_GATHER: lambda: comm.all_gather(
                source, out=out.reshape(comm.size, len(source))
            ),
            Collective.REDUCE_SCATTER: lambda: comm.reduce_scatter(source, op, out=out),
            Collective.ALL_TO_ALL: lambda: comm.all_to_all(source, out=out),
        }
        return calls[self._collective]

    def _time(self, count: int, in_place: bool) -> Timing:
        comm, (source, out) = self._comm, self._buffers(count, in_place)
        (call := self._call(source, out))()
        wrong = np.count_nonzero(widen(out) != widen(narrow(self._right(count), self._dtype)))
        for _ in range(self._warmup):
            call()
        comm.barrier()
        began = time.perf_counter()
        for _ in range(self._iters):
            call()
        own = np.array([[(time.perf_counter() - began) / self._iters, wrong]] * comm.size)
        seconds, wrongs = comm.all_to_all(own).T
        algbw, others = count * self._dtype.itemsize / seconds.mean(), (comm.size - 1) / comm.size
        factor = 2 * others if self._collective is Collective.ALL_REDUCE else 1.0
        busbw = algbw * (others if self._collective in _IN_BLOCKS else factor)
        return Timing(float(seconds.mean()), float(algbw), float(busbw), int(wrongs.sum()))
