"""Checking users' arrays before anything is sent, so that a mistake leaves the group usable."""

import math
import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from synccl.arrays import Array, flatten


def check_root(root: int, size: int) -> int:
    if not 0 <= operator.index(root) < size:
        raise ValueError(f"root {root} is not among {size} ranks")
    return root


def writable(array: Array) -> Array:
    """Return the elements to work on in place. Afterwards, `write_back`."""
    flat = flatten(array)
    if not array.flags.writeable:
        raise ValueError("this operation works in place, and the array is read-only")
    return flat


def write_back(array: Array, flat: Array) -> Array:
    if not array.flags.c_contiguous:
        array[...] = flat.view(array.dtype).reshape(array.shape)
    return array


def output(
    out: Array | None, shape: tuple[int, ...], source: Array, in_place_at: int | None = None
) -> Array:
    """Return where a result goes. The smaller array may be part `in_place_at` of the larger."""
    if out is None:
        return np.empty(shape, source.dtype)
    flatten(out)
    if (out.shape, out.dtype) != (shape, source.dtype) or not out.flags.carray:
        raise ValueError(
            f"out must be a writable, contiguous {source.dtype} array of shape {shape}"
        )
    if np.may_share_memory(out, source) and source.flags.c_contiguous:
        part, whole = sorted((out, source), key=np.size)
        if in_place_at is None or part.ctypes.data != whole.ctypes.data + in_place_at * part.nbytes:
            raise ValueError("out must not overlap the input")
    return out


def row_ranges(shape: Sequence[int], size: int, counts: Sequence[int] | None) -> list[slice]:
    """Return each rank's elements, given its number of rows; by default, equal numbers."""
    rows = shape[0] if shape else -1
    if counts is None and (rows < 0 or rows % size):
        raise ValueError(f"shape {tuple(shape)} does not split into {size} equal parts")
    counts = [rows // size] * size if counts is None else list(map(operator.index, counts))
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(f"counts {counts} do not divide shape {tuple(shape)} among {size} ranks")
    row = math.prod(shape[1:])
    return [slice(a * row, b * row) for a, b in pairwise(accumulate(counts, initial=0))]


def parts_by_rank(array: Array, size: int, counts: Sequence[int] | None = None) -> dict[int, Array]:
    flat = flatten(array)
    return {rank: flat[part] for rank, part in enumerate(row_ranges(array.shape, size, counts))}
