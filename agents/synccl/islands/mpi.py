"""An island of the ranks that one mpirun started, through mpi4py, on host memory.

MPI's blocking calls spin on a core and never time out, so this uses the nonblocking ones.
"""

import atexit
import math
import signal
import sys
import threading
import time
from collections.abc import Callable

from mpi4py import MPI
from mpi4py.run import set_abort_status

from synccl.arrays import Array, as_bytes
from synccl.islands.interface import Members
from synccl.islands.neighbours import RingIsland
from synccl.reductions import reduction

_MAX_NAP_SECONDS = 0.001
#: Groups take turns, so that MPI need not support calls from several threads at once.
_turn = threading.Lock()
#: MPI may still write to the buffers of a request that was given up.
_abandoned: list[MPI.Request] = []


def _limit_finalize(timeout: float) -> None:
    """MPI_Finalize waits for a rank that may be stuck. Have mpirun end both instead."""
    if hasattr(sys, "last_value"):  # nothing caught the error
        set_abort_status(1)
    signal.alarm(math.ceil(timeout))


class MpiIsland(RingIsland):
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
        self._requests: list[MPI.Request] = []
        self._closed = False

    def pass_round(self, outgoing: Array, incoming: Array) -> None:
        self._complete(
            lambda: [
                self._comm.Irecv(as_bytes(incoming), self.left),
                self._comm.Isend(as_bytes(outgoing), self.right),
            ]
        )

    def combine(self, op: str, a: Array, b: Array, out: Array) -> None:
        reduction(op, out.dtype).combine(a, b, out)

    def broadcast(self, buffer: Array, root: int) -> None:
        self._complete(lambda: [self._comm.Ibcast(as_bytes(buffer), root)])

    def close(self) -> None:
        with _turn:
            self._closed = True
            if self._requests:
                _abandoned.extend(self._requests)
                set_abort_status(1)  # MPI_Finalize would wait for the rank that is gone
            elif not MPI.Is_finalized():
                self._comm.Free()

    def abort(self) -> None:
        self.close()
        atexit.register(_limit_finalize, self.members.timeout)

    def _complete(self, start: Callable[[], list[MPI.Request]]) -> None:
        """Poll, less often the longer it takes."""
        began = time.monotonic()
        while True:
            with _turn:
                if self._closed:
                    raise RuntimeError("the island is closed")
                self._requests = self._requests or start()
                if MPI.Request.Testall(self._requests):
                    self._requests = []
                    return
            time.sleep(min((time.monotonic() - began) / 20, _MAX_NAP_SECONDS))
