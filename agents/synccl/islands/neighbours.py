"""Reduce-scatter and all-gather as rings, on a library's own sends and receives.

Gloo's reduce-scatter is an all-reduce, which sends twice as much, and MPI's has no 16-bit floats.
Their all-to-all would do, but its many senders overrun a switch's queue.
"""

from abc import abstractmethod

from synccl.arrays import split
from synccl.islands.interface import Buffer, Island, Members
from synccl.scratch import Scratch


class RingIsland(Island):
    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._scratch = Scratch(self.empty)
        self.left, self.right = ((members.rank + side) % members.size for side in (-1, 1))

    @abstractmethod
    def pass_round(self, outgoing: Buffer, incoming: Buffer) -> None:
        """Send to the right while receiving from the left."""

    @abstractmethod
    def combine(self, op: str, a: Buffer, b: Buffer, out: Buffer) -> None: ...

    def reduce_scatter(self, out: Buffer, buffer: Buffer, op: str) -> None:
        rank, size = self.members.rank, self.members.size
        blocks, dtype = split(buffer, size), self.to_host(out[:0]).dtype
        total = blocks[rank - 1]
        for turn in range(size - 1):
            incoming = out if turn == size - 2 else self._scratch.take(turn % 2, len(out), dtype)
            self.pass_round(total, incoming)
            self.combine(op, incoming, blocks[(rank - 2 - turn) % size], total := incoming)

    def all_gather(self, out: Buffer, buffer: Buffer) -> None:
        rank, blocks = self.members.rank, split(out, self.members.size)
        blocks[rank][:] = buffer
        for turn in range(len(blocks) - 1):
            self.pass_round(blocks[rank - turn], blocks[rank - turn - 1])
