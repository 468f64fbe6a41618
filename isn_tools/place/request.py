"""What a job asks for, which hosts could give it, and what is short if none can."""

from dataclasses import dataclass

import numpy as np

from isn_controller.allocator.graph import BoolArray
from isn_controller.errors import InputError, counted, some, suggestion
from isn_tools.place.pool import Pool


@dataclass(frozen=True)
class Request:
    gpus: int
    #: Empty for any.
    vendors: tuple[str, ...] = ()
    sites: tuple[str, ...] = ()
    #: Of each accelerator.
    memory_bytes: float = 0.0


def unfit(pool: Pool, request: Request) -> dict[str, BoolArray]:
    """Return the hosts that each limit rules out, under words that follow a number of them."""
    causes = {"on hosts with no live link": pool.host_bps == 0}
    for key, wanted, have in (
        ("vendor", request.vendors, pool.vendor),
        ("site", request.sites, np.char.lower(pool.site)),
    ):
        known = sorted(set(have.tolist()) - {""})
        for name in wanted:
            if name.lower() not in known:
                hint = suggestion(name, known) or f"; the topology has {some(known) or 'none'}"
                raise InputError(f"no host has the {key} {name!r:.80}{hint}")
        if wanted:
            words = f"of another {key} than {' or '.join(wanted)}"
            causes[words] = ~np.isin(have, [name.lower() for name in wanted])
    if least := request.memory_bytes:
        causes["with no memory stated"] = pool.memory_bytes == 0
        # Makers say GB for both GB and GiB, so 80GB does for 80GiB.
        enough = (pool.memory_bytes >= least) | np.isclose(pool.memory_bytes * 2**30 / 1e9, least)
        causes[f"with under {least / 1e9:.4g} GB of memory"] = ~enough
    return causes


def eligible(pool: Pool, request: Request, busy: BoolArray) -> list[BoolArray]:
    """Return sets of hosts that could each hold the job. They mix vendors only if they must."""
    left, losses = pool.gpus > 0, []
    for words, hosts in (unfit(pool, request) | {"in use": busy}).items():
        if lost := int(pool.gpus[left & hosts].sum()):
            losses.append(f"{lost:,} {words}")
        left = left & ~hosts
    parts = [left & (pool.part == label) for label in np.unique(pool.part[left])]
    most = max((int(pool.gpus[part].sum()) for part in parts), default=0)
    if most < request.gpus:
        if apart := int(pool.gpus[left].sum()) - most:
            losses.append(f"{apart:,} with no path to the rest")
        total = f"{pool.fabric.topology.name} has {int(pool.gpus.sum()):,}"
        raise InputError(
            f"{counted(request.gpus - most, 'accelerator')} short: the job needs {request.gpus:,} "
            f"and can have {most:,}. {total}{', less ' * bool(losses)}{', '.join(losses)}"
        )
    alike = [
        part & (pool.vendor == name) for part in parts for name in np.unique(pool.vendor[part])
    ]
    fitting = [hosts for hosts in alike if pool.gpus[hosts].sum() >= request.gpus]
    return fitting or [part for part in parts if pool.gpus[part].sum() >= request.gpus]
