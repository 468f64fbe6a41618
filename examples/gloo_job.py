"""A PyTorch job on Gloo that knows nothing of ISN. It times its own collectives.

    isn-lab run --modes ecmp,isn -- isn-agent run -- python examples/gloo_job.py

Rank 0 prints one line of JSON: when each round began and ended, and the bus bytes of a round.
"""

import argparse
import json
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--elements", type=int, default=240_000, help="float32 in the large buffer")
parser.add_argument("--rounds", type=int, default=8)
parser.add_argument("--mixed", action="store_true", help="add an all-to-all and small messages")
options = parser.parse_args()

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
large, small = torch.ones(options.elements // size * size), torch.ones(256)
outgoing = torch.ones(2 * len(large))
incoming = torch.ones_like(outgoing)
dist.barrier()

start, rounds = time.monotonic(), []
for _ in range(options.rounds):
    began = time.monotonic() - start
    dist.all_reduce(large.fill_(rank))
    assert large[0] == large[-1] == sum(range(size))
    if options.mixed:
        dist.all_to_all_single(incoming, outgoing)
        for _ in range(10):
            dist.all_reduce(small.fill_(1))
    rounds.append((began, time.monotonic() - start))

if rank == 0:
    bus_bytes = (2 * large.nbytes + outgoing.nbytes * options.mixed) * (size - 1) / size
    print(json.dumps({"rounds": rounds, "bus_bytes": bus_bytes}), flush=True)
dist.barrier()
dist.destroy_process_group()
