"""What an `Island` must do, as checks that all ranks of one island run together.

Every rank can work out every other's input, and sums of them are exact in every type.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from synccl.algorithms.hierarchy import Hierarchy
from synccl.arrays import Array, DType, named_type, narrow, split
from synccl.communicator import Communicator
from synccl.islands.interface import OPS, TYPES, Buffer, Island
from synccl.net.wire import Kind, Signature
from synccl.reductions import OPS as UFUNCS
from synccl.reductions import reduction

_LENGTHS, _LARGE = (1, 7, 1031), 1 << 20
#: Yields a line for each wrong result. It makes all of its calls regardless, as other ranks do.
_Check = Callable[[Island, DType], Iterator[str]]


class Verdict(NamedTuple):
    check: str
    #: Empty if it passed on every rank.
    problem: str


def _numbers(rank: int, size: int, count: int, dtype: DType, op: str) -> Array:
    """At each place two ranks have small numbers, and the others one that changes nothing."""
    place, rng = np.arange(count), np.random.default_rng([rank, count])
    values = rng.integers(0 if dtype.kind == "u" else -9, 10, count)
    if op in ("sum", "product"):
        values = np.where((place + rank) % size < 2, values, int(op == "product"))
    # Low bits that a detour through a narrower type would lose.
    return values + (op != "product") * (dtype.itemsize == 8) * (1 << 40)


def _combined(size: int, count: int, dtype: DType, op: str) -> Array:
    inputs = (_numbers(rank, size, count, dtype, op) for rank in range(size))
    return narrow(reduce(UFUNCS[op][0], inputs), dtype)


def _bits(rank: int, count: int, dtype: DType) -> Array:
    """Return arbitrary bits, NaNs among them."""
    data = np.random.default_rng([rank, count]).bytes(count * dtype.itemsize)
    return np.frombuffer(data, dtype).copy()


def _differs(island: Island, buffer: Buffer, right: Array, what: str) -> Iterator[str]:
    found = island.to_host(buffer)
    if (found.dtype, found.shape) != (right.dtype, right.shape) or not found.flags.carray:
        yield f"{what}: to_host must give a writable, contiguous array of this type and length"
    elif len(wrong := np.flatnonzero(found.view(np.uint8) != right.view(np.uint8))):
        yield f"{what}: element {wrong[0] // right.itemsize} of {len(right)} is wrong"


def _inside(island: Island, array: Array) -> Buffer:
    """Return a copy that starts in the middle of a buffer, as chunks do."""
    buffer = island.empty(len(array) + 1, array.dtype)[1:]
    buffer[:] = island.from_host(array)
    return buffer


def _staging(island: Island, dtype: DType) -> Iterator[str]:
    for count in (0, *_LENGTHS):
        data = _bits(0, count, dtype)
        yield from _differs(island, island.from_host(data.copy()), data, "there and back")
        yield from _differs(island, _inside(island, data), data, "assigned to a slice")


def _reduce_scatter(
    op: str, lengths: tuple[int, ...], island: Island, dtype: DType
) -> Iterator[str]:
    rank, size = island.members.rank, island.members.size
    for count in lengths:
        own = narrow(_numbers(rank, size, count * size, dtype, op), dtype)
        buffer, out = _inside(island, own), _inside(island, _bits(rank, count, dtype))
        island.reduce_scatter(out, buffer, op)
        right = split(_combined(size, count * size, dtype, op), size)[rank]
        yield from _differs(island, _unsigned_zeros(island, out), right, "the result")
        yield from _differs(island, buffer, own, "the input afterwards")


def _unsigned_zeros(island: Island, buffer: Buffer) -> Buffer:
    array = island.to_host(buffer).copy()
    if array.dtype.kind in "fV":
        bits = array.view(f"u{array.itemsize}")
        bits[bits == 1 << 8 * array.itemsize - 1] = 0
    return island.from_host(array)


def _all_gather(island: Island, dtype: DType) -> Iterator[str]:
    for count in _LENGTHS:
        parts = [_bits(rank, count, dtype) for rank in range(island.members.size)]
        out = island.empty(count * len(parts), dtype)
        island.all_gather(out, buffer := _inside(island, own := parts[island.members.rank]))
        yield from _differs(island, out, np.concatenate(parts), "the result")
        yield from _differs(island, buffer, own, "the input afterwards")


def _broadcast(island: Island, dtype: DType) -> Iterator[str]:
    for root in range(island.members.size):
        count = _LENGTHS[root % len(_LENGTHS)]
        island.broadcast(buffer := _inside(island, _bits(island.members.rank, count, dtype)), root)
        yield from _differs(island, buffer, _bits(root, count, dtype), f"from member {root}")


def _hierarchy(comm: Communicator) -> Hierarchy:
    hierarchy = comm._engine.collectives.hierarchy
    assert hierarchy
    return hierarchy


def _in_library(comm: Communicator, check: _Check, types: tuple[str, ...] = TYPES) -> Iterator[str]:
    hierarchy = _hierarchy(comm)
    for name in types:
        with comm._engine.operation(Signature(0, Kind.JOIN)):
            problems = check(hierarchy.island, named_type(name))
            found: list[str] = hierarchy.inside(partial(list, problems))
        yield from (f"{name}, {problem}" for problem in found)


def _sub_groups(comm: Communicator) -> Iterator[str]:
    """All ranks but the first, in reverse, beside the whole island."""
    if group := comm.split(comm.rank > 0 or None, -comm.rank):
        with group:
            yield from _in_library(group, _all_gather, ("int32",))
            yield from _in_library(comm, _all_gather, ("int32",))
    else:
        yield from _in_library(comm, _all_gather, ("int32",))


def _whole(comm: Communicator) -> Iterator[str]:
    """An all-reduce in chunks on the library's own buffer, and one on a NumPy array."""
    hierarchy, dtype, count = _hierarchy(comm), np.dtype(np.float32), 100_003
    island, right = hierarchy.island, _combined(comm.size, count, dtype, "sum")
    own = narrow(_numbers(comm.rank, comm.size, count, dtype, "sum"), dtype)
    buffer = _inside(island, own)
    with comm._engine.operation(Signature(0, Kind.JOIN)):
        hierarchy.chunk_bytes = 64 << 10
        hierarchy.all_reduce(buffer, reduction("sum", dtype))
    yield from _differs(island, buffer, right, "on a buffer")
    if not np.array_equal(comm.all_reduce(own, "average"), right / comm.size):
        yield "on an array: the average is wrong"


def conform(comm: Communicator) -> Iterator[Verdict]:
    """Yield the same verdicts on all ranks. A call that raises or hangs ends the run."""
    checks = {
        "buffers and staging": _in_library(comm, _staging),
        **{
            f"reduce_scatter, {op}": _in_library(comm, partial(_reduce_scatter, op, _LENGTHS))
            for op in OPS
        },
        "all_gather": _in_library(comm, _all_gather),
        "broadcast": _in_library(comm, _broadcast),
        "large buffers": _in_library(comm, partial(_reduce_scatter, "sum", (_LARGE,)), TYPES[:1]),
        "sub-groups": _sub_groups(comm),
        "a whole all-reduce": _whole(comm),
    }
    for name, problems in checks.items():
        own = "".join([f"rank {comm.rank}: {problem}" for problem in problems][:1])
        texts = np.frombuffer(own.encode().ljust(256)[:256] * comm.size, np.uint8)
        rows = split(comm.all_to_all(texts), comm.size)  # this does not depend on the library
        yield Verdict(
            name, next(filter(None, (row.tobytes().decode().strip() for row in rows)), "")
        )
