"""Ranks that share one NVIDIA GPU, for the benchmarks that need it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from tests.support.processes import ROOT, free_port


def gpu_name() -> str:
    if not shutil.which("nvidia-smi"):
        sys.exit("This benchmark needs an NVIDIA GPU, and a CUDA build of PyTorch.")
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip()


def rank_environment(rank: int, device: str) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": "0" if device == "cuda" else "",
        # NCCL refuses two ranks on one GPU of a host. So each is a host, and they talk over TCP.
        "NCCL_HOSTID": f"host-{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "4",
    }


def launch(
    words: Sequence[object], ranks: Sequence[str], settings: Mapping[str, str] | None = None
) -> str:
    """Run Python as ranks like `cuda` or `cuda/ISLAND`, and return what the first one prints.

    Each gets its device as a last argument.
    """
    shared = {"WORLD_SIZE": len(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        processes = []
        for rank, spelling in enumerate(ranks):
            device, _, island = spelling.partition("/")
            own = {"RANK": rank, "SYNCCL_ISLAND": island, **rank_environment(rank, device)}
            variables = {**os.environ, **shared, **own, **(settings or {})}
            process = subprocess.Popen(
                [sys.executable, *map(str, words), device],
                env={name: str(value) for name, value in variables.items()},
                cwd=ROOT,
                stdout=None if rank else subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = processes[0].communicate(timeout=300)[0]
        if any(process.wait(60) for process in processes):
            sys.exit(f"a rank failed\n{printed}")
    return printed
