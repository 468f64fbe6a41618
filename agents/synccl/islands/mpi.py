"""An island of the ranks that one mpirun started, through mpi4py, on host memory.

MPI has no 16-bit floats, and its blocking calls spin on a core and never time out. So this moves
bytes with the nonblocking collectives, and combines them itself.
"""

import threading
import time
from collections.abc import Callable

from mpi4py import MPI
from mpi4py.run import set_abort_status

from synccl.arrays import Array, as_bytes, split
from synccl.islands.interface import Island, Members
from synccl.reductions import reduction
from synccl.scratch import Scratch

_MAX_NAP_SECONDS = 0.001
#: Groups take turns, so that MPI need not support calls from several threads at once.
_turn = threading.Lock()
#: MPI may still write to the buffers of a request that was given up.
_abandoned: list[MPI.Request] = []


class MpiIsland(Island):
    def __init__(self, members: Members) -> None:
        super().__init__(members)
        world = MPI.COMM_WORLD
        ranks = [int(rank) for rank in members.share(str(world.rank).encode())]
        if len(set(ranks)) < len(ranks) or max(ranks) >= world.size:
            raise ValueError(
                "one mpirun must start all ranks of an MPI island; with several, give each its "
                "own SYNCCL_ISLAND=mpi:NAME"
            )
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise ValueError("MPI must be initialised for threads, as mpi4py does by default")
        with _turn:
            self._comm = world.Create_group(world.group.Incl(ranks))
        self._request: MPI.Request | None = None
        self._closed, self._scratch = False, Scratch()

    def reduce_scatter(self, out: Array, buffer: Array, op: str) -> None:
        parts = self._scratch.take("parts", len(buffer), buffer.dtype)
        self._complete(lambda: self._comm.Ialltoall(as_bytes(buffer), as_bytes(parts)))
        reduction(op, out.dtype).fold(split(parts, self.members.size), out)

    def all_gather(self, out: Array, buffer: Array) -> None:
        self._complete(lambda: self._comm.Iallgather(as_bytes(buffer), as_bytes(out)))

    def broadcast(self, buffer: Array, root: int) -> None:
        self._complete(lambda: self._comm.Ibcast(as_bytes(buffer), root))

    def close(self) -> None:
        with _turn:
            self._closed = True
            if self._request:
                _abandoned.append(self._request)
                set_abort_status(1)  # MPI_Finalize would wait for the rank that is gone
            elif not MPI.Is_finalized():
                self._comm.Free()

    def _complete(self, start: Callable[[], MPI.Request]) -> None:
        """Poll, less often the longer it takes."""
        began, request = time.monotonic(), None
        while True:
            with _turn:
                if self._closed:
                    raise RuntimeError("the island is closed")
                self._request = request = start() if request is None else request
                if request.Test():
                    return
            time.sleep(min((time.monotonic() - began) / 20, _MAX_NAP_SECONDS))
