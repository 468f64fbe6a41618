"""An island of the ranks that one mpirun started, through mpi4py, on host memory.

MPI's blocking calls spin on a core and never time out, so this uses the nonblocking ones.
"""

import atexit
import ctypes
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
#: Of the islands whose groups have failed.
_timeouts: list[float] = []


@atexit.register  # before any group's own handler, so that it runs after them
def _limit_finalize() -> None:
    """MPI_Finalize waits for a rank that may be stuck. Have mpirun end both instead."""
    if _timeouts:
        if hasattr(sys, "last_value"):  # nothing caught the error
            set_abort_status(1)
        signal.alarm(math.ceil(max(_timeouts)))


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
        self._closed = self._failed = False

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
                # MPI may use their buffers until MPI_Finalize, which comes after Python's own end.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._requests))
            elif not self._failed and not MPI.Is_finalized():
                self._comm.Free()

    def abort(self) -> None:
        """Keep MPI's communicator: the next to take its number could get its stray messages."""
        self._failed = True
        _timeouts.append(self.members.timeout)
        self.close()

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
