"""Record a data-parallel loop for `isn energy`. Timed waits stand in for loading and computing.

python examples/energy.py RUN    # one copy a rank, with RANK, WORLD_SIZE, MASTER_ADDR and _PORT
"""

import argparse
import time
from collections.abc import Iterator

import numpy as np

import synccl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--load", type=float, default=0.05, help="seconds a batch")
parser.add_argument("--compute", type=float, default=0.2, help="seconds a step")
parser.add_argument("--bytes", type=int, default=400_000, help="of all gradients")
parser.add_argument("--buckets", type=int, default=4, help="each is sent while the next computes")
options = parser.parse_args()


def batches() -> Iterator[int]:
    for number in range(options.steps):
        time.sleep(options.load)
        yield number


with synccl.Communicator() as comm:
    buckets = np.zeros((options.buckets, options.bytes // 4 // options.buckets), np.float32)
    recorder = synccl.Recorder(options.folder)
    for _ in recorder.steps(batches()):
        started = []
        for bucket in buckets:
            time.sleep(options.compute / options.buckets)
            started.append(comm.start(comm.all_reduce, bucket))
        for future in started:
            future.result()
