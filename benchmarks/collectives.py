"""SynCCL beside Gloo over loopback, through torch.distributed in the same processes.

python -m benchmarks.collectives
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.targets import Targets, print_table

SMALL, LARGE = (4, 1 << 10, 16 << 10), (16 << 20, 64 << 20, 256 << 20)
BETWEEN = (256 << 10, 2 << 20)
TURNS, MEMORY_BYTES = 9, 64 << 20


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def rank() -> None:
    """Print each size's seconds, with the libraries taking turns; and each algorithm's memory."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("synccl")
    groups = {"synccl": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    for name, algorithm, island in (
        ("ring", "ring", "none"),
        ("islands", "islands", f"gloo:{dist.get_rank() // 2}"),
    ):
        os.environ.update(SYNCCL_ALGORITHM=algorithm, SYNCCL_ISLAND=island)
        groups[name] = dist.new_group()

    extra = {}
    for name in ("ring", "islands"):
        tensor = torch.ones(MEMORY_BYTES // 4)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = _peak_bytes()
        for _ in range(3):
            dist.all_reduce(tensor, group=groups[name])
        dist.all_reduce(peak := torch.tensor(_peak_bytes() - before), dist.ReduceOp.MAX)
        extra[name] = int(peak) / MEMORY_BYTES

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
        names = ["synccl", "gloo", *["islands"] * (size == MEMORY_BYTES)]
        turns = [[seconds(tensor, name) for name in names] for _ in range(TURNS)]
        rows.append([size, kind, *map(median, zip(*turns, strict=True))])
    if dist.get_rank() == 0:
        print(json.dumps({"rows": rows, "extra": extra}))
    dist.destroy_process_group()


def main() -> None:
    targets, table = Targets(), []
    for ranks in (2, 4):
        launch = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [sys.executable, "-m", *launch, "-m", "benchmarks.collectives", "rank"]
        result = json.loads(
            subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
        )
        for size, kind, own, gloo, *islands in result["rows"]:
            name = f"{ranks} ranks, {size:,} bytes of {kind}"
            if size not in BETWEEN:
                targets.check(
                    f"{name}: time over Gloo's", own / gloo, "<=", 2 if size in SMALL else 1
                )
            bus_bytes = 2 * (ranks - 1) / ranks * size
            rates = [f"{8 * bus_bytes / seconds / 1e9:.2f}" for seconds in (own, *islands)]
            table.append([name, f"{own * 1e3:.3f}", f"{gloo * 1e3:.3f}", " and ".join(rates)])
        for name, extra in result["extra"].items():
            targets.check(f"{ranks} ranks, {name}: extra memory over the buffer", extra, "<", 1.5)
    header = ["", "SynCCL, ms", "Gloo, ms", "bus Gbit/s; and forced through islands of 2"]
    print_table("All-reduce over loopback (measured), medians", [header, *table])
    targets.exit()


if __name__ == "__main__":
    rank() if sys.argv[1:] == ["rank"] else main()
