"""Columns whose rows keep their numbers, and names that stand for numbers in them."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import IndexArray, IntArray
from isn_controller.allocator.routes import widened
from isn_controller.flows.intents import Columns

#: Filling new rows takes time, so a large table grows by no more than this beyond its need.
_MOST_SPARE_ROWS = 4096


def column(kind: Any, blank: Any = 0, width: int | None = None) -> NDArray[Any]:
    values = np.empty(1 if width is None else (1, width), kind)
    values.fill(blank)
    return values


class Rows:
    """Every attribute is a column. Row 0 holds the blank values, and stands for no row.

    A column is the start of a longer array, and moves when that is full. So nobody may keep one.
    """

    def __init__(self) -> None:
        self.live = column(np.bool_)

    def __len__(self) -> int:
        return len(self.live)

    def allocate(self, count: int) -> IndexArray:
        """Return the lowest free rows, which are now live."""
        first = 1 + int(self.live[1:].argmin()) if len(self) > 1 else 1
        rows = first + np.arange(count)
        if self.live[first : first + count].any():
            free = np.flatnonzero(~self.live)[1 : count + 1]
            rows = np.append(free, len(self) + np.arange(count - len(free)))
        self.claim(rows)
        return rows

    def claim(self, rows: IndexArray) -> None:
        self.make_room(int(rows.max(initial=0)) + 1)
        self.live[rows] = True

    def make_room(self, needed: int) -> None:
        if needed <= (before := len(self)):
            return
        size = needed + min(needed // 2, _MOST_SPARE_ROWS)
        for number, (name, values) in enumerate(vars(self).items()):
            whole = values.base
            if whole is None or len(whole) < size:
                # Each has its own margin, so that they do not all move in the same step.
                length = size + size * (16 + number) // 128
                whole = np.empty((length, *values.shape[1:]), values.dtype)
                whole[:before] = values
            whole[before:size] = values[:1]
            setattr(self, name, whole[:size])

    def free(self, rows: IndexArray) -> None:
        for values in vars(self).values():
            values[rows] = values[:1]

    def take(self, rows: IndexArray, names: Iterable[str]) -> Columns:
        return {name: getattr(self, name).take(rows, axis=0) for name in names}

    def put(self, rows: IndexArray, columns: Columns) -> None:
        for name, values in columns.items():
            getattr(self, name)[rows] = values


class Names:
    """Each name has a code for as long as some row has the name. Code 0 is nobody's."""

    def __init__(self) -> None:
        self.codes: dict[Any, int] = {}
        self._names: list[Hashable] = [None]
        self._users = np.zeros(1, np.int64)
        self._spare: list[int] = []

    @property
    def size(self) -> int:
        """Every code is less than this."""
        return len(self._names)

    def take(self, names: list[Any]) -> IntArray:
        for name in dict.fromkeys(names):
            if name not in self.codes:
                if not self._spare:
                    self._spare.append(len(self._names))
                    self._names.append(None)
                self.codes[name] = code = self._spare.pop()
                self._names[code] = name
        codes = np.fromiter(map(self.codes.__getitem__, names), np.int32, len(names))
        self._users = widened(self._users, self.size)
        np.add.at(self._users, codes, 1)
        return codes

    def give_back(self, codes: IntArray) -> None:
        np.subtract.at(self._users, codes, 1)
        for code in np.unique(codes[self._users[codes] == 0]).tolist():
            del self.codes[self._names[code]]
            self._spare.append(code)

    def count(self, name: Any) -> int:
        return int(self._users[self.codes.get(name, 0)])

    def marks(self, names: Iterable[Any]) -> NDArray[np.bool_]:
        """Return, by code, whether its name is among these."""
        marks = np.zeros(self.size, np.bool_)
        marks[[self.codes[name] for name in names if name in self.codes]] = True
        return marks
