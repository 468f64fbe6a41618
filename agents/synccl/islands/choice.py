"""Which island a rank is in, and which class serves it.

An island is named `LIBRARY` or `LIBRARY:NAME`, and ranks with equal names form one.
"""

import multiprocessing
import os
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec

from synccl.islands.interface import Island

ENTRY_POINTS = "synccl.islands"
NONE = "none"


def library_of(island: str) -> str:
    return island.partition(":")[0].strip().lower()


def launched_island() -> str:
    """Return the island of a rank that mpirun started, and otherwise nothing."""
    if "TORCHELASTIC_RUN_ID" in os.environ or multiprocessing.parent_process():
        return ""  # mpirun's variables are its parent's
    if {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"} & os.environ.keys() and find_spec("mpi4py"):
        return f"mpi:{os.environ.get('PMIX_NAMESPACE', '')}"
    return ""


@cache
def adapter(library: str) -> type[Island]:
    known = entry_points(group=ENTRY_POINTS)
    try:
        if library in known.names:
            found: type[Island] = known[library].load()
            return found
        if find_spec("torch"):
            from synccl.islands.pytorch import TorchIsland, has_backend

            if has_backend(library):
                return TorchIsland
    except (ImportError, RuntimeError) as error:
        raise ValueError(f"cannot load the library {library!r} of an island: {error}") from None
    raise ValueError(
        f"an island's library is one of {', '.join(sorted({*known.names, NONE}))}, or a backend "
        f"of torch.distributed; not {library!r}"
    )
