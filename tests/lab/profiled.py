"""A rank that repeats the lab's steps for ever. Its one argument is its orders, in JSON.

After each round, the first rank prints the seconds that each of the steps took.
"""

import json
import sys
import time
from itertools import pairwise
from types import SimpleNamespace

from isn_lab.workloads.programs import Step, Task
from synccl import Communicator


class Gloo:
    """What a Task needs, on stock PyTorch."""

    def __init__(self, rank, size, rendezvous, **_):
        global torch, dist
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)
        self.rank, self.size, self.barrier = rank, size, dist.barrier

    def all_reduce(self, array):
        dist.all_reduce(torch.from_numpy(array))

    def all_to_all(self, array, out):
        dist.all_to_all_single(torch.from_numpy(out), torch.from_numpy(array))

    def gather(self, array, out):
        dist.gather(torch.from_numpy(array), None if out is None else [*torch.from_numpy(out)])

    def start_send(self, array, to):
        return SimpleNamespace(result=dist.isend(torch.from_numpy(array), to).wait)

    def start_receive(self, array, source):
        return SimpleNamespace(result=dist.irecv(torch.from_numpy(array), source).wait)


orders = json.loads(sys.argv[1])
steps, gloo = [Step(*step) for step in orders.pop("steps")], orders.pop("gloo")
comm = (Gloo if gloo else Communicator)(**orders)
tasks = [Task(comm, step) for step in steps]
while True:
    times = [time.monotonic()]
    for task in tasks:
        try:
            task.perform()
        except RuntimeError:  # the other ranks are being ended too
            sys.exit()
        times.append(time.monotonic())
    if not comm.rank:
        print(json.dumps([end - start for start, end in pairwise(times)]), flush=True)
