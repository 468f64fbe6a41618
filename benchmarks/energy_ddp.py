"""A rank of benchmarks/energy.py that trains with DDP: the lab's model of 16 timed layers.

python -m benchmarks.energy_ddp FOLDER STEPS LOAD_SECONDS COMPUTE_SECONDS BYTES
"""

import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import synccl
from isn_lab.training.rank import Model


def main() -> None:
    steps, load, compute, size = map(float, sys.argv[2:])

    def batches() -> Iterator[Any]:
        for _ in range(int(steps)):
            time.sleep(load)
            yield torch.ones(8)

    dist.init_process_group("synccl")
    model = Model(int(size))
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=4 * model.layers[0].nbytes / 2**20, init_sync=False
    )
    for batch in synccl.Recorder(sys.argv[1]).steps(batches()):
        model.zero_grad()
        ddp(batch, compute).backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
