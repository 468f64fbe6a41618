"""What one rank does in each workload. Every result is checked against its right value."""

import time
from typing import NamedTuple

import numpy as np

from synccl import Communicator


class Step(NamedTuple):
    """`repeat` operations on buffers of this many float32; for `compute`, a wait in seconds."""

    operation: str
    amount: float = 0
    repeat: int = 1

    def payload_bytes(self, ranks: int) -> float:
        """Return what all ranks together send. For a collective this is nccl-tests' bus count."""
        copies = {"all_reduce": 2 * (ranks - 1), "all_to_all": ranks - 1, "gather": ranks - 1}
        copies["pipeline"] = 2 * (ranks - 1)
        return copies.get(self.operation, 0) * 4 * self.amount * self.repeat


class WrongResultError(Exception):
    pass


class Task:
    """A step with its buffers. They are made ahead, because page faults would idle the links.

    In turn `t`, rank `r` contributes a fixed pattern plus `r + t`.
    """

    def __init__(self, comm: Communicator, step: Step) -> None:
        self._comm, self._step = comm, step
        count = 0 if step.operation == "compute" else int(step.amount)
        self._pattern = pattern = (np.arange(count) % 1021).astype(np.float32)
        self._mine = pattern.copy()
        ranks = np.arange(comm.size, dtype=np.float32)[:, None]
        #: The right result of turn 0, and what each turn adds to it.
        self._right, self._gain = np.empty(0, np.float32), 1
        if step.operation == "all_reduce":
            self._right, self._gain = pattern * comm.size + ranks.sum(), comm.size
        elif step.operation == "all_to_all":
            self._right = (pattern.reshape(comm.size, -1)[comm.rank] + ranks).ravel()
        elif step.operation == "gather" and comm.rank == 0:
            self._right = pattern + ranks
        elif step.operation == "pipeline":
            self._right = pattern + ranks[self._neighbours()]
        self._result = self._mine if step.operation == "all_reduce" else self._right - 1

    def _neighbours(self) -> list[int]:
        rank = self._comm.rank
        return [peer for peer in (rank - 1, rank + 1) if 0 <= peer < self._comm.size]

    def _pass_on(self) -> None:
        """A full pipeline's turn: activations to the next stage, gradients to the one before."""
        comm, peers = self._comm, self._neighbours()
        under_way = [comm.start_receive(self._result[i], peer) for i, peer in enumerate(peers)]
        for each in [*under_way, *(comm.start_send(self._mine, peer) for peer in peers)]:
            each.result()

    def perform(self) -> None:
        comm, operation, result = self._comm, self._step.operation, self._result
        for turn in range(self._step.repeat):
            np.add(self._pattern, comm.rank + turn, out=self._mine)
            if operation == "all_reduce":
                comm.all_reduce(self._mine)
            elif operation == "all_to_all":
                comm.all_to_all(self._mine, out=result)
            elif operation == "gather":
                comm.gather(self._mine, out=None if comm.rank else result)
            elif operation == "pipeline":
                self._pass_on()
            elif operation == "barrier":
                comm.barrier()
            else:
                time.sleep(self._step.amount)
            if result.size:
                result -= self._right
                if not result.min() == result.max() == turn * self._gain:
                    raise WrongResultError(f"{operation} gave rank {comm.rank} a wrong result")
