"""How the sequential loops are compiled: once, cached on disk, and running without the GIL."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Widens an index. Numba compiles a kernel again for each integer type that it is called with.
wide = cast(Callable[[Any], int], numba.int64)
unsigned = cast(Callable[[Any], int], numba.uint64)


def kernel(function: _Function) -> _Function:
    return cast(_Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def leaf_kernel(function: _Function) -> _Function:
    """Compile a kernel that allocates nothing, and so need not count references to its arrays."""
    compile_ = numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
    return cast(_Function, compile_(function))


def is_cached(function: Any) -> bool:
    return any(Path(function.stats.cache_path).glob(f"*.{function.__name__}-*.nbi"))


@leaf_kernel
def scramble(value: int) -> int:
    """Return 30 bits that look random and depend on the value alone."""
    value = (value * 0x2C1B3C6D + 0x297A2D39) & 0x7FFFFFFF
    value = ((value ^ (value >> 15)) * 0x297A2D39) & 0x7FFFFFFF
    return (value ^ (value >> 14)) & 0x3FFFFFFF
