"""SynCCL with ranks on a GPU beside ranks on CPUs. Needs one NVIDIA GPU.

python -m benchmarks.device [checks] [conformance] [speed]
"""

import json
import sys
import time
from statistics import median
from typing import Any

from benchmarks.gpu import gpu_name, launch
from benchmarks.targets import Targets, print_table
from tests.support.processes import ROOT

_ISLANDS = {"SYNCCL_ALGORITHM": "islands", "SYNCCL_CHUNK_KB": "16"}
_MIXED = ["cuda/nccl", "cuda/nccl", "cpu/gloo", "cpu/gloo"]
JOBS = {
    "a CUDA rank and three CPU ranks, with no setting": (["cuda", "cpu", "cpu", "cpu"], {}),
    "an NCCL island and a Gloo island": (_MIXED, _ISLANDS),
    "the same, by the model's choice": (_MIXED, {}),
    "CUDA ranks in two Gloo islands": (["cuda/gloo:a"] * 3 + ["cuda/gloo:b"], _ISLANDS),
}
SIZES = (4, 1 << 20, 16 << 20, 256 << 20)
TURNS = 15


def checks(targets: Targets) -> None:
    for name, (ranks, settings) in JOBS.items():
        printed = launch([ROOT / "tests/synccl/job.py"], ranks, settings)
        outcomes = dict(json.loads(line) for line in printed.splitlines() if line[:2] == '["')
        print(outcomes.pop("islands")[0])
        failed = {check: next(filter(None, all_)) for check, all_ in outcomes.items() if any(all_)}
        for check, problem in failed.items():
            print(f"{check}: {problem}")
        targets.check(f"{name}: failures in {len(outcomes)} checks", len(failed), "<=", 0)


def conformance(targets: Targets) -> None:
    launch_as = "from synccl.cli.main import app; app(['conformance', 'nccl'])"
    printed = launch(["-c", launch_as], ["cuda"] * 3)
    print(printed)
    targets.check("NCCL's adapter: failed checks", printed.count("FAILED"), "<=", 0)


def timed_rank(device: str) -> None:
    """Print the seconds of all-reduces, alone and behind compute, with libraries taking turns."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("synccl")
    groups = {"synccl": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    square = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)

    def seconds(tensor: Any, group: Any, products: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        work = group and dist.all_reduce(tensor, group=group, async_op=True)
        for _ in range(products * (device == "cuda")):
            square @ square
        if work:
            work.wait()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    rows = []
    for size, products in (*((size, 0) for size in SIZES), (SIZES[-1], 150)):
        tensor = torch.zeros(size // 4, device=device)
        turns = [
            [seconds(tensor, g, products) for g in (*groups.values(), None)] for _ in range(TURNS)
        ]
        rows.append([size, products, *map(median, zip(*turns, strict=True))])
    print(json.dumps(rows) if dist.get_rank() == 0 else "")
    dist.destroy_process_group()


def speed(targets: Targets) -> None:
    rows = json.loads(launch(["-m", "benchmarks.device", "rank"], ["cuda", "cpu"]))
    table: list[list[object]] = [["bytes", "compute, ms", "SynCCL, ms", "Gloo, ms", "Gbit/s"]]
    for size, products, own, gloo, compute in rows:
        times = (f"{each * 1e3:.2f}" for each in (compute * bool(products), own, gloo))
        table.append([f"{size:,}", *times, f"{8 * size / own / 1e9:.1f}"])
        name = f"{size:,} bytes{' behind compute' * bool(products)}: time over Gloo's"
        targets.check(name, own / gloo, "<=", 1 if size >= 16 << 20 else 2)
    print_table("All-reduce of a CUDA rank and a CPU rank (measured), medians", table)


def main() -> None:
    print(gpu_name())
    targets = Targets()
    for part in (checks, conformance, speed):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part(targets)
    targets.exit()


if __name__ == "__main__":
    timed_rank(sys.argv[2]) if sys.argv[1:2] == ["rank"] else main()
