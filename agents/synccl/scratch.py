"""Working memory that is kept between calls. Fresh memory costs a page fault every 4 KiB."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from synccl.arrays import DType


class Scratch:
    def __init__(self, empty: Callable[[int, DType], Any] = np.empty) -> None:
        self._empty = empty
        self._buffers: dict[tuple[Hashable, DType], Any] = {}

    def take(self, use: Hashable, count: int, dtype: DType) -> Any:
        """Return a buffer that is the caller's until it next asks for one with this use."""
        if len(self._buffers.get((use, dtype), ())) < max(count, 1):
            self._buffers[use, dtype] = self._empty(max(count, 1), dtype)
        return self._buffers[use, dtype][:count]
