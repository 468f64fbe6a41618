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
        return copies.get(self.operation, 0) * 4 * self.amount * self.repeat


class WrongResultError(Exception):
    pass


def perform(comm: Communicator, step: Step) -> None:
    if step.operation == "compute":
        time.sleep(step.amount)
        return
    pattern = (np.arange(int(step.amount), dtype=np.int32) % 1021).astype(np.float32)
    ranks = np.arange(comm.size, dtype=np.float32)[:, None]
    for turn in range(step.repeat):
        mine = pattern + np.float32(comm.rank + turn)
        if step.operation == "all_reduce":
            got, right = comm.all_reduce(mine), (pattern + turn) * comm.size + ranks.sum()
        elif step.operation == "all_to_all":
            part = pattern.reshape(comm.size, -1)[comm.rank]
            got, right = comm.all_to_all(mine), (part + ranks + turn).ravel()
        elif step.operation == "barrier":
            comm.barrier()
            continue
        elif (gathered := comm.gather(mine)) is not None:
            got, right = gathered, pattern + ranks + turn
        else:
            continue
        if not np.array_equal(got, right):
            raise WrongResultError(f"{step.operation} gave rank {comm.rank} a wrong result")
