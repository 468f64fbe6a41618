"""Collectives over SynCCL's connections alone, by doubling or on a ring.

A ring takes a large buffer in chunks, a step for each, so that the data stays in the processor's
cache. A rank with a device runs each chunk as a schedule of its own. It copies the next chunk out,
and the last one back, while the present one crosses the network.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from synccl.algorithms.doubling import Doubling, agree
from synccl.algorithms.ring import Ring
from synccl.arrays import Array, even_parts
from synccl.net.schedule import Schedule
from synccl.net.steps import Steps
from synccl.net.wire import Kind, Pattern
from synccl.reductions import Reduction
from synccl.staging import Buffer, Chunk, DeviceBuffer, fetch

#: A chunk also has so much for each rank, or a large ring would only wait for its hops.
_CHUNK_BYTES, _BYTES_A_RANK = 4 << 20, 256 << 10
_ALGORITHMS: dict[str, type[Doubling | Ring]] = {"doubling": Doubling, "ring": Ring}
#: A ring's schedule grows with the ranks, so fewer are kept of large groups.
_KEPT_RANK_SCHEDULES = 1 << 13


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


class _Shape(NamedTuple):
    kind: Kind
    root: int | None
    #: Of the buffers.
    lengths: tuple[int, ...]
    #: Those in this schedule, and those of the whole collective.
    chunks: int
    chunks_in_all: int


class Flat:
    def __init__(self, steps: Steps, order: Sequence[int], computes_alike: bool = True) -> None:
        self._steps = steps
        self._order = order
        self._computes_alike = computes_alike
        kept = min(max(_KEPT_RANK_SCHEDULES // len(order), 8), 256)
        self._schedule = lru_cache(kept)(self._write_schedule)

    def run(self, algorithm: str, call: Call) -> None:
        if whole := self.in_one_piece(algorithm, call):
            self._steps.run(*whole, call.reduction)
            return
        parts = even_parts(min(map(len, call.buffers)), self._chunk_count(algorithm, call))
        coming = self._fetch(call, parts[0])
        for following in [*parts[1:], None]:
            chunks = coming
            if following:
                coming = self._fetch(call, following)
            arrays = [chunk.array() for chunk in chunks]
            shape = _Shape(call.kind, call.root, tuple(map(len, arrays)), 1, len(parts))
            self._steps.run(self._schedule(algorithm, shape), arrays, call.reduction)
            if call.writes_out(self._steps.rank):
                chunks[0].store()

    def in_one_piece(self, algorithm: str, call: Call) -> tuple[Schedule, list[Array]] | None:
        """Return the schedule and its buffers, unless they must come from a device."""
        buffers = call.buffers
        arrays = [buffer for buffer in buffers if not isinstance(buffer, DeviceBuffer)]
        if len(arrays) < len(buffers):
            return None
        count = self._chunk_count(algorithm, call)
        shape = _Shape(call.kind, call.root, tuple(map(len, arrays)), count, count)
        return self._schedule(algorithm, shape), arrays

    def _chunk_count(self, algorithm: str, call: Call) -> int:
        if algorithm != "ring":
            return 1
        return max(call.size_bytes // max(_CHUNK_BYTES, _BYTES_A_RANK * len(self._order)), 1)

    def _fetch(self, call: Call, part: slice) -> list[Chunk]:
        ranks = len(self._order)
        out_rows = ranks if call.kind is Kind.ALL_GATHER else 1
        chunks = [fetch(call.out, out_rows, part, call.reads_out(self._steps.rank))]
        if len(call.buffers) > 1:
            chunks.append(fetch(call.source, ranks // out_rows, part))
        return chunks

    def _write_schedule(self, algorithm: str, shape: _Shape) -> Schedule:
        schedule = Schedule(self._steps.rank)
        write = getattr(_ALGORITHMS[algorithm](schedule, self._order), shape.kind.name.lower())
        buffers = [schedule.buffer(length) for length in shape.lengths]
        width = min(shape.lengths)
        for number, part in enumerate(even_parts(width, shape.chunks)):
            if number:
                schedule.finish()
            spans = [whole[part.start : len(whole) - width + part.stop] for whole in buffers]
            if shape.root is None:
                write(*spans)
                continue
            # Only a rank whose result depends on all others' data learns that they agree with it.
            schedule.use(Pattern.SMALL)
            agree(schedule, range(len(self._order)))
            write(*spans, shape.root)
        if (algorithm, shape.kind, self._computes_alike) == ("doubling", Kind.ALL_REDUCE, False):
            schedule.finish()  # every rank has computed the result, and one's bits must hold
            Doubling(schedule, self._order).broadcast(buffers[0], 0)
        if schedule.announced:
            chunks = shape.chunks_in_all
            schedule.announced = {peer: n * chunks for peer, n in schedule.announced.items()}
        return schedule


def all_reduce_call(flat: Array, reduction: Reduction) -> Call:
    return Call(Kind.ALL_REDUCE, flat, flat, reduction)
