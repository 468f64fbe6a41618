"""The collectives, as slices to send and what to do with those that arrive."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from synccl.transport import Receiver, Transport

Array = NDArray[Any]

# Enough slices to keep a pipeline full and to divide among connections, within these sizes.
_SLICES, _MIN_SLICE_BYTES, _MAX_SLICE_BYTES = 32, 4 << 10, 512 << 10


def _slice_count(size_bytes: int) -> int:
    return max(min(_SLICES, size_bytes // _MIN_SLICE_BYTES), -(-size_bytes // _MAX_SLICE_BYTES), 1)


def _piece(flat: Array, index: int, count: int) -> Array:
    return flat[len(flat) * index // count : len(flat) * (index + 1) // count]


def _bytes(flat: Array) -> memoryview:
    return flat.view(np.uint8).data


def ring_all_reduce(transport: Transport, rank: int, size: int, flat: Array) -> None:
    """Sum in place. Each slice is passed on as soon as it arrives, so no link waits for a step.

    In the first `size - 1` steps a chunk gathers every rank's part; in the rest the finished
    chunk goes round. One rank computes each sum, so all hold the same bits.
    """
    right, left = (rank + 1) % size, (rank - 1) % size
    slices = _slice_count(flat.nbytes // size)
    summing, total = (size - 1) * slices, 2 * (size - 1) * slices

    def part(sender: int, index: int) -> Array:
        step, offset = divmod(index, slices)
        return _piece(flat, (sender - step) % size * slices + offset, size * slices)

    def place(peer: int, index: int) -> memoryview | int:
        return part(left, index).nbytes if index < summing else _bytes(part(left, index))

    def arrived(peer: int, index: int, data: memoryview) -> None:
        own = part(left, index)
        if index < summing:
            own += np.frombuffer(data, flat.dtype)
        if index + slices < total:
            transport.send(right, index + slices, _bytes(own))

    for index in range(slices):
        transport.send(right, index, _bytes(part(rank, index)))
    transport.finish(Receiver(Counter({left: total}), place, arrived))


def exchange(
    transport: Transport, outgoing: Mapping[int, Array], incoming: Mapping[int, Array]
) -> None:
    """Send flat arrays to some peers and fill others from them, all at once."""
    for peer, flat in outgoing.items():
        slices = _slice_count(flat.nbytes)
        for index in range(slices):
            transport.send(peer, index, _bytes(_piece(flat, index, slices)))
    counts = {peer: _slice_count(flat.nbytes) for peer, flat in incoming.items()}

    def place(peer: int, index: int) -> memoryview:
        return _bytes(_piece(incoming[peer], index, counts[peer]))

    transport.finish(Receiver(Counter(counts), place))
