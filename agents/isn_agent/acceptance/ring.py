"""One rank of a ring all-reduce of 32-bit integers. Its data is made as it goes, and never held."""

import math
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance import pattern
from isn_agent.acceptance.streams import read_exactly

_MAX_CHUNK_BYTES, _SLICES = 1 << 20, 4
#: The other ranks may still be loading NumPy.
_BARRIER_SECONDS = 10.0


def all_reduce(
    out: socket.socket,
    into: socket.socket,
    transfer: pb.Transfer,
    seconds: float,
    found: pb.Measurement,
) -> None:
    """Give up after `seconds`, with the rate so far."""
    patience = into.gettimeout()
    into.settimeout(_BARRIER_SECONDS)
    for _ in range(transfer.ranks - 1):
        out.sendall(b".")
        read_exactly(into, 1)
    into.settimeout(patience)
    outbox: SimpleQueue[bytes | None] = SimpleQueue()

    def forward() -> None:
        with suppress(OSError):
            while (data := outbox.get()) is not None:
                out.sendall(data)

    sender = threading.Thread(target=forward, daemon=True)
    sender.start()
    began = time.monotonic()
    try:
        for size, intact in _steps(into, outbox, transfer):
            found.checked_bytes += size
            found.corrupt |= not intact
            found.payload_bps = found.checked_bytes * 8 / (time.monotonic() - began)
            if time.monotonic() > began + seconds:
                break
    except OSError:
        if time.monotonic() < began + seconds:  # otherwise the rank before has given up first
            raise
    finally:
        outbox.put(None)
        sender.join()


def _steps(
    into: socket.socket, outbox: "SimpleQueue[bytes | None]", transfer: pb.Transfer
) -> Iterator[tuple[int, bool]]:
    """Yield each slice's size, and whether it held the sum that it should by then."""
    rank, ranks = transfer.rank, transfer.ranks
    steps = 2 * (ranks - 1)
    repeats = math.ceil(transfer.ring_bytes / steps / _MAX_CHUNK_BYTES)
    size = 4 * math.ceil(transfer.ring_bytes / steps / repeats / _SLICES / 4)
    # Rank r holds r + 1 times the noise, which differs from chunk to chunk.
    factors = [(rank - 1 - back) % ranks + 1 for back in range(ranks)]

    def noise(chunk: int, part: int, times: int) -> Any:
        offset = (chunk % ranks * _SLICES + part) * size
        return np.frombuffer(pattern.piece(offset, size), "<u4") * np.uint32(times)

    for _ in range(repeats):
        for part in range(_SLICES):
            outbox.put(noise(rank, part, rank + 1).tobytes())
        for step in range(steps):
            for part in range(_SLICES):
                data, chunk = np.frombuffer(read_exactly(into, size), "<u4"), rank - step - 1
                intact = np.array_equal(data, noise(chunk, part, sum(factors[: step + 1])))
                if step < ranks - 1:
                    data = data + noise(chunk, part, rank + 1)
                if step < steps - 1:
                    outbox.put(data.tobytes())
                yield size, intact
