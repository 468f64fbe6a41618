"""Collectives over SynCCL's connections alone, by doubling or on a ring.

Where some rank has a device, all ranks take a large buffer in chunks. That rank copies the next
chunk out and the last one back while the present one crosses the network.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from synccl.algorithms.doubling import Doubling, agree
from synccl.algorithms.ring import Ring
from synccl.arrays import Array
from synccl.net.schedule import Schedule
from synccl.net.steps import Steps
from synccl.net.wire import Kind
from synccl.reductions import Reduction
from synccl.staging import Buffer, Chunk, DeviceBuffer, fetch

#: A chunk also has so much for each rank, or a large ring would only wait for its hops.
STAGED_CHUNK_BYTES, _BYTES_A_RANK = 4 << 20, 128 << 10
_ALGORITHMS: dict[str, type[Doubling | Ring]] = {"doubling": Doubling, "ring": Ring}
#: A ring's schedule grows with the ranks, so fewer are kept of large groups.
_KEPT_RANK_SCHEDULES = 1 << 15


class Call(NamedTuple):
    """For a collective that works in place, `out` is `source`."""

    kind: Kind
    out: Buffer
    source: Buffer
    reduction: Reduction | None = None
    root: int | None = None

    @property
    def size_bytes(self) -> int:
        return max(len(self.out), len(self.source)) * self.source.dtype.itemsize

    @property
    def buffers(self) -> list[Buffer]:
        in_blocks = self.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER)
        return [self.out, self.source] if in_blocks else [self.out]

    def reads_out(self, rank: int) -> bool:
        if self.kind is Kind.BROADCAST:
            return rank == self.root
        return self.kind in (Kind.ALL_REDUCE, Kind.REDUCE)

    def writes_out(self, rank: int) -> bool:
        if self.root is None:
            return True
        return (rank == self.root) == (self.kind is Kind.REDUCE)


class Flat:
    def __init__(self, steps: Steps, order: Sequence[int], staged: bool = False) -> None:
        self._steps = steps
        self._order = order
        self._staged = staged
        kept = min(max(_KEPT_RANK_SCHEDULES // len(order), 8), 1024)
        self._schedule = lru_cache(kept)(self._write_schedule)

    def run(self, algorithm: str, call: Call) -> None:
        if whole := self.in_one_piece(algorithm, call):
            self._steps.run(*whole, call.reduction)
            return
        parts = self._parts(algorithm, call)
        coming = self._fetch(call, parts[0])
        for following in [*parts[1:], None]:
            chunks = coming
            if following:
                coming = self._fetch(call, following)
            arrays = [chunk.array() for chunk in chunks]
            schedule = self._schedule(algorithm, call.kind, call.root, *map(len, arrays))
            self._steps.run(schedule, arrays, call.reduction)
            if call.writes_out(self._steps.rank):
                chunks[0].store()

    def in_one_piece(self, algorithm: str, call: Call) -> tuple[Schedule, list[Array]] | None:
        """Return the schedule and its buffers, if one schedule does it all."""
        arrays = []
        for buffer in call.buffers:
            if isinstance(buffer, DeviceBuffer):
                return None
            arrays.append(buffer)
        if self._staged and len(self._parts(algorithm, call)) > 1:
            return None
        return self._schedule(algorithm, call.kind, call.root, *map(len, arrays)), arrays

    def _parts(self, algorithm: str, call: Call) -> list[slice]:
        """Cut up the buffer, or where it has a block for each rank, each block."""
        width = min(len(call.out), len(call.source))
        count = 1
        if self._staged and algorithm == "ring":
            chunk_bytes = max(STAGED_CHUNK_BYTES, _BYTES_A_RANK * len(self._order))
            count = max(call.size_bytes // chunk_bytes, 1)
        length = max(-(-width // count), 1)
        return [slice(at, min(at + length, width)) for at in range(0, max(width, 1), length)]

    def _fetch(self, call: Call, part: slice) -> list[Chunk]:
        ranks = len(self._order)
        out_rows = ranks if call.kind is Kind.ALL_GATHER else 1
        chunks = [fetch(call.out, out_rows, part, call.reads_out(self._steps.rank))]
        if len(call.buffers) > 1:
            chunks.append(fetch(call.source, ranks // out_rows, part))
        return chunks

    def _write_schedule(
        self, algorithm: str, kind: Kind, root: int | None, *lengths: int
    ) -> Schedule:
        schedule = Schedule(self._steps.rank)
        arguments: list[object] = [schedule.buffer(length) for length in lengths]
        if root is not None:
            # Only a rank whose result depends on all others' data learns that they agree with it.
            agree(schedule, range(len(self._order)))
            arguments.append(root)
        getattr(_ALGORITHMS[algorithm](schedule, self._order), kind.name.lower())(*arguments)
        return schedule


def all_reduce_call(flat: Array, reduction: Reduction) -> Call:
    return Call(Kind.ALL_REDUCE, flat, flat, reduction)
