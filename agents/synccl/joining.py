"""Forming islands. A library's members find each other over SynCCL's connections."""

import numpy as np

from synccl.algorithms.flat import Flat, all_reduce_call
from synccl.algorithms.shards import Islands
from synccl.islands.choice import NONE, adapter, library_of
from synccl.islands.interface import MAX_SHARED_BYTES, Alone, Island, Members
from synccl.net.steps import Steps
from synccl.reductions import reduction


def group_islands(names: list[str], ring: list[int]) -> Islands:
    """Return each island's ranks, in the ring's order."""
    members: dict[object, list[int]] = {}
    for rank in ring:
        library = library_of(names[rank])
        key = rank if library in ("", NONE) else (library, names[rank].partition(":")[2].strip())
        members.setdefault(key, []).append(rank)
    return tuple(map(tuple, members.values()))


def join_island(steps: Steps, islands: Islands, library: str, address: str) -> Island:
    ranks = next(members for members in islands if steps.rank in members)
    own = ranks.index(steps.rank)

    def share(data: bytes) -> list[bytes]:
        if len(data) > MAX_SHARED_BYTES:
            raise ValueError(f"a member may share {MAX_SHARED_BYTES} bytes at a time")
        table = np.zeros((len(ranks), 2 + MAX_SHARED_BYTES), np.uint8)
        table[own, : 2 + len(data)] = list(len(data).to_bytes(2, "big") + data)
        call = all_reduce_call(table.reshape(-1), reduction("or", table.dtype))
        Flat(steps, ranks).run("doubling", call)
        return [row[2 : 2 + int.from_bytes(row[:2], "big")] for row in map(bytes, table)]

    kind = adapter(library) if len(ranks) > 1 else Alone
    with steps.apart():
        return kind(Members(library, own, len(ranks), address, steps.timeout, share))
