"""The element types that SynCCL moves, and flat views of arrays of them."""

from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

#: NumPy has no bfloat16, so its bits travel under this type.
BFLOAT16: DType = np.dtype([("bfloat16", np.uint16)])


@cache
def type_name(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype.name)


def named_type(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def is_numpys_own(dtype: DType) -> bool:
    """Packages such as ml_dtypes add types, and give some the kind of an ordinary float."""
    return dtype.isbuiltin != 2


def widen(array: Array) -> Array:
    """Return bfloat16 as float32, and any other type as it is."""
    if array.dtype != BFLOAT16:
        return array
    return np.left_shift(array.view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def narrow(array: Array, dtype: DType) -> Array:
    """Return a copy in another type. Floats round to nearest, and ties to even."""
    if dtype != BFLOAT16:
        return array.astype(dtype)
    bits = array.astype(np.float32).view(np.uint32)
    bits += (bits >> 16 & 1) + 0x7FFF
    return np.where(np.isnan(array), 0x7FC0, bits >> 16).astype(np.uint16).view(BFLOAT16)


def real_parts(flat: Array) -> Array:
    """Return a view with two real numbers for each complex one."""
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def flatten(array: Array) -> Array:
    """Return the elements in C order: a view if the array is contiguous, otherwise a copy."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array of numbers, not {type(array).__name__}")
    flat = np.ascontiguousarray(array).reshape(-1)
    if type_name(array.dtype) == "bfloat16":  # ml_dtypes has one by this name
        return flat.view(BFLOAT16)
    if not (array.dtype.kind in "biufc" and array.dtype.isnative and is_numpys_own(array.dtype)):
        raise TypeError(f"expected a NumPy array of numbers in native order, not {array.dtype}")
    return flat


def as_bytes(flat: Array) -> memoryview:
    return flat.view(np.uint8).data


class _Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Any: ...


_Flat = TypeVar("_Flat", bound=_Sliceable)


def split(flat: _Flat, count: int) -> list[_Flat]:
    """Return views of nearly equal length."""
    return [flat[part] for part in even_parts(len(flat), count)]


def even_parts(length: int, count: int) -> list[slice]:
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]
