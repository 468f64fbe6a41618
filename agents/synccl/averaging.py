"""Averages whose sum does not fit their type.

An average is a sum that is then divided, so small values do not underflow. Where some rank holds
values so large that the sum could overflow, all ranks also sum a copy that is scaled down by a
power of two. That sum is used only for the elements that did overflow.
"""

import numpy as np

from synccl.arrays import BFLOAT16, Array, DType, narrow, real_parts, widen
from synccl.staging import Buffer, DeviceBuffer

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


def may_overflow(buffer: Buffer, dtype: DType, ranks: int) -> bool:
    """Tell whether so many values like the largest of these could add up to an infinity."""
    limit = _largest_finite(dtype) / _scale(ranks)
    return not _largest_magnitude(buffer) <= limit  # a NaN hides the other values


def scaled_down(array: Array, ranks: int) -> Array:
    parts = real_parts(array)
    return narrow(_wide(parts) / _scale(ranks), parts.dtype).view(array.dtype)


def mend(average: Array, scaled_sum: Array, ranks: int) -> None:
    """Replace the elements of `average` that overflowed."""
    average = real_parts(average)
    lost = ~np.isfinite(widen(average))
    sums = _wide(real_parts(scaled_sum)[lost])
    largest = _largest_finite(average.dtype)
    # An average of finite values is finite, though rounding can push it just past the largest.
    means = np.clip(sums / ranks * _scale(ranks), -largest, largest)
    average[lost] = narrow(np.where(np.isfinite(sums), means, sums), average.dtype)


def _scale(ranks: int) -> int:
    """Return a power of two above the number of ranks, with room for the sum's rounding."""
    return 4 << (ranks - 1).bit_length()


def _largest_finite(dtype: DType) -> "np.floating":
    if dtype == BFLOAT16:
        return np.float64(_LARGEST_BFLOAT16)
    return np.longdouble(np.finfo(dtype).max)


def _largest_magnitude(buffer: Buffer) -> "np.floating":
    if isinstance(buffer, DeviceBuffer):
        return np.float64(buffer.on_device().abs().max().item())
    parts = real_parts(buffer)
    if parts.itemsize == 2:
        # NumPy is slow on 16-bit floats. Their bits sort by magnitude, within each sign.
        bits = max(int(parts.view(kind).max()) & 0x7FFF for kind in (np.int16, np.uint16))
        parts = _wide(np.array([bits], np.uint16).view(parts.dtype))
    return np.maximum(parts.max(), -parts.min())  # type: ignore[no-any-return]


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float16 else widen(array)
