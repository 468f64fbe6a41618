"""Starting an island's library, whose members find each other over SynCCL's connections."""

import numpy as np

from synccl.algorithms.doubling import Doubling
from synccl.algorithms.shards import Islands
from synccl.islands.choice import adapter
from synccl.islands.interface import MAX_SHARED_BYTES, Alone, Island, Members
from synccl.net.steps import Steps
from synccl.reductions import reduction


def join_island(
    steps: Steps, islands: Islands, library: str, address: str, timeout: float
) -> Island:
    ranks = next(members for members in islands if steps.rank in members)
    own = ranks.index(steps.rank)

    def share(data: bytes) -> list[bytes]:
        if len(data) > MAX_SHARED_BYTES:
            raise ValueError(f"a member may share {MAX_SHARED_BYTES} bytes at a time")
        table = np.zeros((len(ranks), 2 + MAX_SHARED_BYTES), np.uint8)
        table[own, : 2 + len(data)] = list(len(data).to_bytes(2, "big") + data)
        Doubling(steps, ranks).all_reduce(table.reshape(-1), reduction("or", table.dtype))
        return [row[2 : 2 + int.from_bytes(row[:2], "big")] for row in map(bytes, table)]

    kind = adapter(library) if len(ranks) > 1 else Alone
    with steps.apart():
        return kind(Members(library, own, len(ranks), address, timeout, share))
