"""`isn energy` against a GPU's own energy counter. Needs one NVIDIA GPU, with nothing else on it.

python -m benchmarks.meter [FOLDER]

A CUDA rank trains a model with a CPU rank under DDP. Watts are fitted to one run's power log, and
then held to the counter on runs that mix the phases otherwise. FOLDER keeps the records and logs.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from benchmarks.gpu import gpu_name, launch
from benchmarks.targets import Targets, print_table
from isn_tools.energy.figures import PHASES

#: Steps, the seconds that a batch takes to load, and the micro-batches in a step.
RUNS = {
    "fitted": (40, 0.15, 5),
    "repeated": (25, 0.15, 5),
    "more-compute": (18, 0.05, 12),
    "more-loading": (25, 0.4, 2),
    "short-steps": (45, 0.02, 1),
}
FIELDS = ("power.draw", "power.draw.instant")
LAYERS, WIDTH, ROWS = 6, 4096, 65536
#: The error that the MC2 model's authors report.
TARGET = 0.0284


def counted_joules() -> float:
    nvml, gpu, millijoules = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    if (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
        or nvml.nvmlDeviceGetTotalEnergyConsumption(gpu, ctypes.byref(millijoules))
    ):
        sys.exit("this GPU has no energy counter")
    return millijoules.value / 1e3


def train(folder: str, device: str) -> None:
    """Print the counter's joules for each run. The CPU rank has one sample a step."""
    import torch
    import torch.distributed as dist

    import synccl

    dist.init_process_group("synccl")
    on_gpu = device == "cuda"
    layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*(module for layer in layers for module in layer)).to(device)
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    inputs, wanted = torch.randn(2, ROWS if on_gpu else 1, WIDTH, device=device)

    def batches(steps: int, load_seconds: float) -> Iterator[Any]:
        for _ in range(steps):
            time.sleep(load_seconds)
            yield inputs

    def step(batch: Any, parts: int) -> None:
        optimiser.zero_grad()
        for left in reversed(range(parts if on_gpu else 1)):
            with ddp.no_sync() if left else nullcontext():
                with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
                    loss = torch.nn.functional.mse_loss(ddp(batch), wanted)
                loss.backward()
        optimiser.step()

    for batch in batches(5, 0):
        step(batch, 5)
    joules = {}
    for name, (steps, load_seconds, parts) in RUNS.items():
        source, before = batches(steps, load_seconds), counted_joules()
        for batch in synccl.Recorder(Path(folder, name)).steps(source) if on_gpu else source:
            step(batch, parts)
        joules[name] = counted_joules() - before
    print(json.dumps(joules) if on_gpu else "")
    dist.destroy_process_group()


def record(folder: Path) -> None:
    with ExitStack() as stack:
        for field in FIELDS:
            query = f"--query-gpu=timestamp,index,uuid,name,{field}"
            log = stack.enter_context((folder / f"{field}.csv").open("w"))
            logger = subprocess.Popen(
                ["nvidia-smi", query, "--format=csv", "-lms", "100"], stdout=log
            )
            stack.enter_context(logger)
            stack.callback(logger.terminate)
        printed = launch(["-m", "benchmarks.meter", "rank", folder], ["cuda", "cpu"])
    (folder / "counter.json").write_text(printed)


def energy(*options: object) -> Any:
    command = [sys.executable, "-m", "isn_tools", "energy", "--json", *map(str, options)]
    return json.loads(subprocess.check_output(command))


def compare(folder: Path, field: str, targets: Targets) -> None:
    fit = energy(folder / "fitted", "--power", folder / f"{field}.csv")
    watts = ",".join(f"{p}={w['value']:.1f}" for p, w in fit["kinds"][0]["watts"].items())
    print(f"\nFitted to {field}: {watts}", fit["kinds"][0]["fit"], *fit["notes"], sep="\n")
    rows: list[list[object]] = [["run", *(f"{p}, s" for p in PHASES), "counter, J", "error"]]
    errors = {}
    for name, counted in json.loads((folder / "counter.json").read_text()).items():
        rank = energy(folder / name, "--watts", watts)["ranks"][0]
        errors[name] = rank["total"]["joules"]["value"] / counted - 1
        seconds = (f"{rank['phases'][phase]['seconds']['value']:.1f}" for phase in PHASES)
        rows.append([name, *seconds, f"{counted:,.0f}", f"{errors[name]:+.1%}"])
    print_table("Estimated joules against the counter (measured)", rows)
    held_out = [abs(error) for name, error in errors.items() if name != "fitted"]
    targets.check(f"{field}: worst error on another run", max(held_out), "<=", TARGET)


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary).absolute()
        if not (folder / "counter.json").exists():
            print(gpu_name())
            folder.mkdir(parents=True, exist_ok=True)
            record(folder)
        for field in FIELDS:
            compare(folder, field, targets)
    targets.exit()


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
