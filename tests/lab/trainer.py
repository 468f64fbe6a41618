"""A rank that computes, all-reduces, and repeats: BACKEND RANK SIZE ROOT_ADDRESS DELAY_FILE.

While the file exists, rank 1 computes for ten times as long as the others.
"""

import os
import sys
import time

backend, rank, size, root, delay_file = sys.argv[1:]
rank, size = int(rank), int(size)
ELEMENTS = 150_000

if backend == "synccl":
    import numpy as np

    import synccl

    all_reduce = synccl.Communicator(rank, size, root).all_reduce
    gradients = np.zeros(ELEMENTS, np.float32)
else:
    import torch
    import torch.distributed as dist

    dist.init_process_group(backend, f"file://{delay_file}.store", rank=rank, world_size=size)
    all_reduce, gradients = dist.all_reduce, torch.zeros(ELEMENTS)

sys.stderr = None  # the other ranks are killed too
while True:
    time.sleep(0.6 if rank == 1 and os.path.exists(delay_file) else 0.06)
    all_reduce(gradients)
