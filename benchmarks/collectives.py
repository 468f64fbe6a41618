"""SynCCL beside Gloo over loopback, through torch.distributed in the same processes.

python -m benchmarks.collectives [memory] [speed] [groups]

The libraries take turns. "Waited for" is a run of blocking calls. "Beside Python" is one
asynchronous call at a time, while the main thread runs Python and asks whether it is complete.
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

SIZES = (1 << 10, 16 << 10, 256 << 10, 2 << 20, 16 << 20, 64 << 20, 256 << 20)
GROUPS = 8
_LEAD_BYTES = 16 << 20


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def memory_rank(size: str) -> float:
    """Return what a rank needs beyond its buffer at the peak, from before its group forms."""
    import torch
    import torch.distributed as dist

    import_module("synccl.pytorch.creation")
    tensor = torch.ones(int(size) // 4)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak_bytes()
    os.environ["SYNCCL_ISLAND"] = f"gloo:{int(os.environ['RANK']) // 2}"
    dist.init_process_group("synccl")
    for _ in range(3):
        dist.all_reduce(tensor)
    dist.all_reduce(peak := torch.tensor(_peak_bytes() - before), dist.ReduceOp.MAX)
    return int(peak) / int(size)


def speed_rank() -> list[list[Any]]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("synccl")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")

    def waited_for(tensor: torch.Tensor, group: Any) -> None:
        dist.all_reduce(tensor, group=group)

    def beside_python(tensor: torch.Tensor, group: Any) -> None:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        while not work.is_completed():
            for _ in range(2000):
                pass
        work.wait()

    def seconds(way: Any, tensor: torch.Tensor, group: Any) -> float:
        repeats = max(1, min(100 if way is waited_for else 8, (16 << 20) // tensor.nbytes))
        dist.barrier(group)
        began = time.perf_counter()
        for _ in range(repeats):
            way(tensor, group)
        return (time.perf_counter() - began) / repeats

    cases = [(waited_for, size, "float32") for size in SIZES]
    cases += [(waited_for, _LEAD_BYTES, kind) for kind in ("bfloat16", "float16")]
    cases += [(beside_python, size, "float32") for size in SIZES]
    rows = []
    for way, size, kind in cases:
        tensor = torch.zeros(size, dtype=torch.uint8).view(getattr(torch, kind))
        count = 15 if size <= _LEAD_BYTES else 7
        turns = [[seconds(way, tensor, group) for group in groups] for _ in range(count)]
        name = way.__name__.replace("_", " ").replace("python", "Python")
        rows.append([name, size, kind, *map(median, zip(*turns, strict=True))])
    return rows


def groups_rank() -> list[float]:
    """Return SynCCL's seconds and descriptors for a group and its first barrier, then Gloo's."""
    import torch.distributed as dist

    dist.init_process_group("synccl")

    def make(backend: str) -> tuple[float, float]:
        dist.barrier()
        descriptors = len(os.listdir("/proc/self/fd"))
        began = time.perf_counter()
        made = [dist.new_group(backend=backend) for _ in range(GROUPS)]
        for group in made:
            dist.barrier(group)
        seconds = time.perf_counter() - began
        descriptors = len(os.listdir("/proc/self/fd")) - descriptors
        dist.barrier()
        for group in made:
            dist.destroy_process_group(group)
        return seconds / GROUPS, descriptors / GROUPS

    turns = [(*make("synccl"), *make("gloo")) for _ in range(7)]
    return [median(each) for each in zip(*turns, strict=True)]


def launch(ranks: int, *arguments: object, algorithm: str = "auto") -> Any:
    torchrun = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    words = ["-m", *torchrun, "-m", "benchmarks.collectives", "rank", *map(str, arguments)]
    settings = {"OMP_NUM_THREADS": "1", "SYNCCL_ALGORITHM": algorithm}
    return json.loads(subprocess.check_output([sys.executable, *words], env=os.environ | settings))


def memory(targets: Targets) -> None:
    for algorithm, size in product(("auto", "islands"), (_LEAD_BYTES, SIZES[-1])):
        extra = launch(4, "memory_rank", size, algorithm=algorithm)
        targets.check(f"{algorithm}, {size:,} bytes: extra memory over the buffer", extra, "<", 1.5)


def speed(targets: Targets) -> None:
    table: list[list[object]] = [["", "SynCCL, ms", "Gloo, ms", "bus Gbit/s"]]
    for ranks in (2, 4):
        for way, size, kind, own, gloo in launch(ranks, "speed_rank"):
            name = f"{ranks} ranks, {size:,} bytes of {kind}, {way}"
            leads = (ranks, size, kind, way) == (2, _LEAD_BYTES, "float32", "waited for")
            targets.check(f"{name}: speed over Gloo's", gloo / own, ">=", 1.5 if leads else 1)
            bus_bps = 16 * (ranks - 1) / ranks * size / own
            table.append([name, f"{own * 1e3:.3f}", f"{gloo * 1e3:.3f}", f"{bus_bps / 1e9:.2f}"])
    print_table("All-reduce over loopback (measured), medians", table)


def groups(targets: Targets) -> None:
    table: list[list[object]] = [["ranks", "SynCCL, ms", "descriptors", "Gloo, ms", "descriptors"]]
    for ranks in (2, 4):
        own, own_fds, gloo, gloo_fds = launch(ranks, "groups_rank")
        targets.check(f"{ranks} ranks, a new group: time over Gloo's", own / gloo, "<=", 3)
        table.append([ranks, f"{own * 1e3:.1f}", own_fds, f"{gloo * 1e3:.1f}", gloo_fds])
    print_table("A new group and its first barrier (measured), medians", table)


def main() -> None:
    targets = Targets()
    for part in (memory, speed, groups):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part(targets)
    targets.exit()


def rank(function: str, *arguments: str) -> None:
    import torch.distributed as dist

    result = globals()[function](*arguments)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
