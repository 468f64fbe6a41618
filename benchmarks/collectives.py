"""SynCCL beside Gloo over loopback, through torch.distributed in the same processes.

python -m benchmarks.collectives
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.targets import Targets, print_table

SMALL, LARGE = (4, 1 << 10, 16 << 10), (16 << 20, 64 << 20, 256 << 20)
BETWEEN = (256 << 10, 2 << 20)
TURNS = 15


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def memory(size: int) -> None:
    """Print what a rank needs beyond its buffer at the peak, from before its group forms."""
    import torch
    import torch.distributed as dist

    import_module("synccl.pytorch.meeting")
    tensor = torch.ones(size // 4)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak_bytes()
    os.environ["SYNCCL_ISLAND"] = f"gloo:{int(os.environ['RANK']) // 2}"
    dist.init_process_group("synccl")
    for _ in range(3):
        dist.all_reduce(tensor)
    dist.all_reduce(peak := torch.tensor(_peak_bytes() - before), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(int(peak) / size)
    dist.destroy_process_group()


def speed() -> None:
    """Print each size's seconds, with the libraries taking turns."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("synccl")
    groups = {"synccl": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    half = 2 * dist.get_rank() // dist.get_world_size()
    os.environ.update(SYNCCL_ALGORITHM="islands", SYNCCL_ISLAND=f"gloo:{half}")
    groups["islands"] = dist.new_group()

    def seconds(tensor: torch.Tensor, name: str) -> float:
        repeats = max(1, min(100, (16 << 20) // tensor.nbytes))
        dist.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(tensor, group=groups[name])
        return (time.perf_counter() - began) / repeats

    cases = [(size, "float32") for size in (*SMALL, *BETWEEN, *LARGE)]
    rows = []
    for size, kind in (*cases, (LARGE[0], "bfloat16"), (LARGE[0], "float16")):
        tensor = torch.zeros(size, dtype=torch.uint8).view(getattr(torch, kind))
        names = ["synccl", "gloo", *["islands"] * (size == LARGE[1])]
        turns = [[seconds(tensor, name) for name in names] for _ in range(TURNS)]
        rows.append([size, kind, *map(median, zip(*turns, strict=True))])
    if dist.get_rank() == 0:
        print(json.dumps(rows))
    dist.destroy_process_group()


def launch(ranks: int, *arguments: object, algorithm: str = "auto") -> Any:
    torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [
        sys.executable,
        "-m",
        *torchrun,
        "-m",
        "benchmarks.collectives",
        *map(str, arguments),
    ]
    settings = {"OMP_NUM_THREADS": "1", "SYNCCL_ALGORITHM": algorithm}
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main() -> None:
    targets, table = Targets(), []
    for algorithm, size in product(("auto", "islands"), (LARGE[0], LARGE[-1])):
        extra = launch(4, "memory", size, algorithm=algorithm)
        targets.check(f"{algorithm}, {size:,} bytes: extra memory over the buffer", extra, "<", 1.5)
    for ranks in (2, 4):
        for size, kind, own, gloo, *islands in launch(ranks, "speed"):
            name = f"{ranks} ranks, {size:,} bytes of {kind}"
            if size not in BETWEEN:
                targets.check(
                    f"{name}: time over Gloo's", own / gloo, "<=", 2 if size in SMALL else 1
                )
            bus_bytes = 2 * (ranks - 1) / ranks * size
            rates = [f"{8 * bus_bytes / seconds / 1e9:.2f}" for seconds in (own, *islands)]
            table.append([name, f"{own * 1e3:.3f}", f"{gloo * 1e3:.3f}", " and ".join(rates)])
    header = ["", "SynCCL, ms", "Gloo, ms", "bus Gbit/s; and forced across two islands"]
    print_table("All-reduce over loopback (measured), medians", [header, *table])
    targets.exit()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["memory", size]:
            memory(int(size))
        case ["speed"]:
            speed()
        case _:
            main()
