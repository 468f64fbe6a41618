"""Starting ranks: as part of a job that several launchers share, or all on this host."""

import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack

from synccl.islands.choice import library_of
from synccl.settings import MAX_RANKS, parse_address, whole_number

#: Where launchers put a process's rank among their own, and among those of its host. torchrun comes
#: first, and then mpirun, since each may have been started by one that comes later.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_LOCALID"),
)
#: Where they put how many they started.
_LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
#: Ranks whose peer has failed end by themselves, with its name.
_LINGER_SECONDS = 10


def joined(
    environment: Mapping[str, str], first: int, size: int, rendezvous: str
) -> dict[str, str]:
    """Return a launcher's environment, with its ranks numbered from `first` in a larger job."""
    host, port = parse_address(rendezvous)
    whole_number("--world-size", size, 1, MAX_RANKS)
    own, local = next((pair for pair in _LAUNCHERS if pair[0] in environment), ("", ""))
    if (rank := first + whole_number(own, environment.get(own, 0), 0, MAX_RANKS)) >= size:
        raise ValueError(f"this process would be rank {rank}, and --world-size is {size}")
    return {
        "ISN_JOB": rendezvous,
        **environment,
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": environment.get(local, "0"),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        # torchrun's own store is for its own ranks. Rank 0 serves the job's.
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def run_here(ranks: int, island: str, launcher: str | None, arguments: list[str]) -> int:
    """Run `synccl ARGUMENTS` as each rank of a job on loopback, and return the worst status."""
    if any(os.environ.get(name, "1") != "1" for name in _LAUNCHED):
        raise ValueError("under mpirun or srun, start this through `synccl join`, as one job")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = f"127.0.0.1:{probe.getsockname()[1]}"
    # These ranks need no home to share a secret.
    inherited = os.environ | {"SYNCCL_SECRET": secrets.token_hex(32)}
    synccl = [sys.executable, "-m", "synccl"]
    launcher = launcher or ("mpirun --oversubscribe -n" if library_of(island) == "mpi" else "")
    if launcher:
        if not shutil.which((words := shlex.split(launcher))[0]):
            raise ValueError(f"cannot run {words[0]}: no such program")
        join = [
            "join",
            "--first-rank=0",
            f"--world-size={ranks}",
            f"--rendezvous={rendezvous}",
            "--",
        ]
        command = [*words, str(ranks), *synccl, *join, *synccl, *arguments]
        return subprocess.call(command, env=inherited)
    with ExitStack() as stack:
        processes = []
        for rank in map(str, range(ranks)):
            # As under torchrun, ranks that share a host do not each take all its cores.
            own = {"OMP_NUM_THREADS": "1", **inherited, "RANK": rank, "LOCAL_RANK": rank}
            environment = joined(own, 0, ranks, rendezvous)
            processes.append(subprocess.Popen([*synccl, *arguments], env=environment))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        deadline = float("inf")
        while None in (statuses := [p.poll() for p in processes]) and time.monotonic() < deadline:
            if any(statuses):
                deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
            time.sleep(0.02)
        return max(1 if status is None or status < 0 else status for status in statuses)
