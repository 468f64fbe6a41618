"""Sum a buffer across ranks with SynCCL, and print how fast it went.

Start one copy a host with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set. The lab does that:

    isn-lab run --modes ecmp,isn --seeds 1 -- python examples/all_reduce.py
"""

import time

import numpy as np

import synccl

with synccl.Communicator() as comm:
    gradients = np.full(500_000, comm.rank, np.float32)
    began = time.monotonic()
    comm.all_reduce(gradients)
    seconds = time.monotonic() - began
    if comm.rank == 0:
        print(f"sum {gradients[0]:g} from {comm.size} ranks in {seconds:.2f} s")
