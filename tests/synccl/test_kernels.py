"""C's reductions against NumPy's, on awkward values. Rank 0 has C's, and rank 1 NumPy's.

A reduce is computed by its root.
"""

from itertools import product

import numpy as np
import pytest

from synccl.arrays import BFLOAT16, widen
from synccl.reductions import OPS, reduction
from tests.support.ranks import each, group

TYPES = [*map(np.dtype, "?bBhHiIlLefdgFDG"), BFLOAT16]


@pytest.fixture(scope="module")
def comms():
    with group("--", algorithm="doubling") as made:
        yield made


def operands(dtype, length):
    """Any bits at all, and so NaNs, infinities and subnormals; not aligned."""
    rng = np.random.default_rng(length)
    if dtype.char in "?gFDG":  # not all bits are a value, or libraries differ in how they round
        values = rng.integers(-9, 10, (2, length)) * (dtype.kind == "c") * 1j
        values += rng.integers(-9, 10, (2, length))
        return (values if dtype.kind == "c" else values.real.clip(0)).astype(dtype)
    size = length * dtype.itemsize
    return [rng.integers(256, size=size + 1, dtype=np.uint8)[1:].view(dtype) for _ in range(2)]


def reduced(comms, arrays, root, op):
    return each(lambda comm: comm.reduce(arrays[comm.rank], root, op), comms)[root]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_both_pumps_compute_the_same(comms, dtype):
    ops = [op for op, (_, kinds) in OPS.items() if dtype.kind.replace("V", "f") in kinds]
    # Lengths under eight take the conversions of a processor that has none for float16.
    for op, length in product(ops, [20_001, *range(1, 8)]):
        arrays = operands(dtype, length)
        right = arrays[0].copy()
        with np.errstate(all="ignore"):
            reduction(op, dtype).combine(*arrays, right)
        in_c = reduced(comms, operands(dtype, length), 0, op)
        in_numpy = reduced(comms, operands(dtype, length), 1, op)
        assert np.array_equal(widen(in_c), widen(in_numpy), equal_nan=True), (op, length)
        assert op == "average" or np.array_equal(widen(in_c), widen(right), equal_nan=True)
