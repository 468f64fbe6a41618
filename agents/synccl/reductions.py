"""The ways to combine ranks' elements."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from synccl.arrays import BFLOAT16, Array, DType, narrow, real_parts, type_name, widen

#: With the kinds of type that each applies to. Their order numbers them on the wire.
OPS: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "biufc"),
    "product": (np.multiply, "biufc"),
    "min": (np.minimum, "biuf"),
    "max": (np.maximum, "biuf"),
    "average": (np.add, "fc"),
    "and": (np.bitwise_and, "biu"),
    "or": (np.bitwise_or, "biu"),
    "xor": (np.bitwise_xor, "biu"),
}


class Reduction(NamedTuple):
    op: str
    #: Takes two arrays and a third for the result, which may be either of them.
    combine: Callable[[Array, Array, Array], object]

    def finish(self, total: Array, ranks: int) -> None:
        """Turn what all ranks' elements combine to into the result."""
        if self.op == "average" and total.dtype == BFLOAT16:
            total[:] = narrow(widen(total) / ranks, BFLOAT16)
        elif self.op == "average":
            parts = real_parts(total)  # in a complex division, an infinity spoils both parts
            parts /= ranks


def _apply(ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
    ufunc(a, b, out=out)


def _in_float32(ufunc: np.ufunc, a: Array, b: Array, out: Array) -> None:
    out[:] = narrow(ufunc(widen(a), widen(b)), BFLOAT16)


@cache
def reduction(op: str, dtype: DType) -> Reduction:
    if op not in OPS:
        raise ValueError(f"unknown op {op!r}; use one of {', '.join(OPS)}")
    ufunc, kinds = OPS[op]
    if ("f" if dtype == BFLOAT16 else dtype.kind) not in kinds:
        raise TypeError(f"there is no {op} of {type_name(dtype)}")
    return Reduction(op, partial(_in_float32 if dtype == BFLOAT16 else _apply, ufunc))
