"""Collectives over islands: the vendor's library inside each, and SynCCL's connections across.

A buffer goes through in chunks. The library has a thread of its own, and works on the chunks
before and after the one that is crossing.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from synccl.algorithms.across import cross, sent_elements
from synccl.algorithms.shards import Islands, Sharding, by_block, by_range
from synccl.arrays import Array, DType
from synccl.islands.interface import Buffer, Island
from synccl.net.steps import Steps
from synccl.net.wire import Pattern
from synccl.reductions import Reduction
from synccl.scratch import Scratch
from synccl.worker import Worker

T = TypeVar("T")
_AHEAD = 2


class IslandError(Exception):
    pass


class _Chunk(NamedTuple):
    number: int
    #: Elements of the buffer; or where it has a block for each rank, of each block.
    part: slice
    sharding: Sharding


class Hierarchy:
    """Buffers are NumPy arrays or the island's own. Set `chunk_bytes` before each operation."""

    def __init__(self, steps: Steps, islands: Islands, island: Island) -> None:
        self.islands, self.island, self.chunk_bytes = islands, island, 0
        self._steps, self._rank, self._ranks = steps, steps.rank, sum(map(len, islands))
        self.members = islands[self._island_of(steps.rank)]
        self._worker = Worker("synccl-island")
        self._scratch = Scratch(island.empty)

    def inside(self, function: Callable[[], T]) -> T:
        """Run calls to the library in its thread."""
        return self._steps.wait(self._submit(function))

    def close(self, failed: bool) -> None:
        self._worker.stop()
        self.island.abort() if failed else self.island.close()

    def all_reduce(self, flat: Buffer, reduction: Reduction) -> None:
        self._pipeline(
            self._ranges(flat, None),
            lambda chunk: self._reduced(self._padded(flat, chunk), chunk, reduction),
            lambda chunk, shard: self._store(flat, chunk.part, self._gathered(shard)),
            reduction,
        )

    def reduce(self, flat: Buffer, reduction: Reduction, root: int) -> None:
        def after(chunk: _Chunk, shard: Buffer) -> None:
            if root in self.members:
                whole = self._gathered(shard)
                if root == self._rank:
                    self._store(flat, chunk.part, whole)

        self._pipeline(
            self._ranges(flat, self._island_of(root)),
            lambda chunk: self._reduced(self._padded(flat, chunk), chunk, reduction),
            after,
            reduction,
            spread=False,
        )

    def broadcast(self, flat: Buffer, root: int) -> None:
        dtype = self.dtype_of(flat)

        def before(chunk: _Chunk) -> Buffer:
            shard = self._shard(chunk, dtype)
            if root in self.members:
                self.island.broadcast(whole := self._padded(flat, chunk), self.members.index(root))
                if root != self._rank:
                    self._store(flat, chunk.part, whole)
                shard[:] = whole[self.members.index(self._rank) * len(shard) :][: len(shard)]
            return shard

        def after(chunk: _Chunk, shard: Buffer) -> None:
            if root not in self.members:
                self._store(flat, chunk.part, self._gathered(shard))

        self._pipeline(self._ranges(flat, self._island_of(root)), before, after, None)

    def reduce_scatter(self, out: Buffer, flat: Buffer, reduction: Reduction) -> None:
        def before(chunk: _Chunk) -> Buffer:
            whole = self._all_shards(chunk.sharding.shard_length, self.dtype_of(flat))
            for there, here in self._block_parts(chunk, len(out)):
                whole[here] = self._own(flat[there])
            return self._reduced(whole, chunk, reduction)

        def after(chunk: _Chunk, shard: Buffer) -> None:
            self._store(out, chunk.part, shard)

        self._pipeline(self._blocks(out), before, after, reduction, spread=False)

    def all_gather(self, out: Buffer, own: Buffer) -> None:
        def before(chunk: _Chunk) -> Buffer:
            shard = self._shard(chunk, self.dtype_of(own))
            shard[: chunk.part.stop - chunk.part.start] = self._own(own[chunk.part])
            return shard

        def after(chunk: _Chunk, shard: Buffer) -> None:
            whole = self._gathered(shard)
            for there, here in self._block_parts(chunk, len(own)):
                self._store(out, there, whole[here])

        self._pipeline(self._blocks(own), before, after, None)

    def dtype_of(self, buffer: Buffer) -> DType:
        return (buffer if isinstance(buffer, np.ndarray) else self.island.to_host(buffer[:0])).dtype

    def _pipeline(
        self,
        chunks: list[_Chunk],
        before: Callable[[_Chunk], Buffer],
        after: Callable[[_Chunk, Buffer], None],
        reduction: Reduction | None,
        spread: bool = True,
    ) -> None:
        """`before` gives this rank's shard of a chunk, and `after` takes it once it has crossed."""
        steps, island = self._steps, self.island
        if len(self.islands) == 1 and not (reduction and reduction.op == "average"):
            for chunk in chunks:
                self.inside(lambda chunk=chunk: after(chunk, before(chunk)))  # type: ignore[misc]
            return

        def stage_out(chunk: _Chunk) -> Array:
            return island.to_host(before(chunk))

        def stage_in(chunk: _Chunk, shard: Array) -> None:
            after(chunk, island.from_host(shard))

        coming = deque(self._submit(partial(stage_out, chunk)) for chunk in chunks[:_AHEAD])
        going: deque[Future[None]] = deque()
        for chunk in chunks:
            shard, pieces, number = (
                steps.wait(coming.popleft()),
                chunk.sharding.pieces,
                chunk.number,
            )
            for later in chunks[number + _AHEAD : number + _AHEAD + 1]:
                coming.append(self._submit(partial(stage_out, later)))
            if number == 0:
                sent = sent_elements(self._rank, pieces, bool(reduction), spread)
                scale = shard.itemsize * len(chunks)
                steps.announce(Pattern.ACROSS, {peer: n * scale for peer, n in sent.items()})
            cross(steps, shard, pieces, reduction, spread)
            going.append(self._submit(partial(stage_in, chunk, shard)))
            while going and (going[0].done() or number == len(chunks) - 1):
                steps.wait(going.popleft())

    def _submit(self, function: Callable[[], T]) -> "Future[T]":
        def guarded() -> T:
            try:
                with np.errstate(all="ignore"), self.island.own_stream():
                    return function()
            except Exception as error:
                raise IslandError(f"{type(error).__name__}: {error}") from error

        return self._worker.submit(guarded)

    def _island_of(self, rank: int) -> int:
        return next(i for i, members in enumerate(self.islands) if rank in members)

    def _parts(self, buffer: Buffer, blocks: int, multiple: int) -> list[slice]:
        """Cut a buffer into nearly equal parts; all but the last are a multiple of a length."""
        size = len(buffer) * blocks * self.dtype_of(buffer).itemsize
        length = max(1, math.ceil(len(buffer) / max(1, math.ceil(size / self.chunk_bytes))))
        length += -length % multiple if multiple < length else 0
        return [slice(at, min(at + length, len(buffer))) for at in range(0, len(buffer), length)]

    def _ranges(self, flat: Buffer, owning: int | None) -> list[_Chunk]:
        return [
            _Chunk(number, part, by_range(self.islands, self._rank, part.stop - part.start, owning))
            for number, part in enumerate(self._parts(flat, 1, math.lcm(*map(len, self.islands))))
        ]

    def _blocks(self, block: Buffer) -> list[_Chunk]:
        return [
            _Chunk(number, part, by_block(self.islands, self._rank, part.stop - part.start))
            for number, part in enumerate(self._parts(block, self._ranks, 1))
        ]

    def _block_parts(self, chunk: _Chunk, block_length: int) -> list[tuple[slice, slice]]:
        """Return where each span lies in the whole buffer, and among the island's shards."""
        parts = []
        for start, stop, offset in chunk.sharding.spans:
            rank, column = divmod(start, chunk.part.stop - chunk.part.start)
            first, length = rank * block_length + chunk.part.start + column, stop - start
            parts.append((slice(first, first + length), slice(offset, offset + length)))
        return parts

    def _own(self, buffer: Buffer) -> Buffer:
        return self.island.from_host(buffer) if isinstance(buffer, np.ndarray) else buffer

    def _store(self, target: Buffer, part: slice, source: Buffer) -> None:
        source = source[: part.stop - part.start]
        target[part] = self.island.to_host(source) if isinstance(target, np.ndarray) else source

    def _shard(self, chunk: _Chunk, dtype: DType) -> Buffer:
        """The library's thread is done with a chunk before it starts on the third after it."""
        return self._scratch.take(chunk.number % (_AHEAD + 1), chunk.sharding.shard_length, dtype)

    def _all_shards(self, shard_length: int, dtype: DType) -> Buffer:
        return self._scratch.take("whole", shard_length * len(self.members), dtype)

    def _padded(self, flat: Buffer, chunk: _Chunk) -> Buffer:
        """Return a chunk as equal shards. What lies beyond its end is never sent or stored."""
        data = self._own(flat[chunk.part])
        if len(data) % len(self.members) == 0:
            return data
        whole = self._all_shards(chunk.sharding.shard_length, self.dtype_of(flat))
        whole[: len(data)] = data
        return whole

    def _reduced(self, whole: Buffer, chunk: _Chunk, reduction: Reduction) -> Buffer:
        shard = self._shard(chunk, self.dtype_of(whole))
        self.island.reduce_scatter(shard, whole, reduction.op.replace("average", "sum"))
        return shard

    def _gathered(self, shard: Buffer) -> Buffer:
        self.island.all_gather(whole := self._all_shards(len(shard), self.dtype_of(shard)), shard)
        return whole
