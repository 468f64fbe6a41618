"""Which links each flow uses, and for what share of its traffic."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, IndexArray, IntArray
from isn_controller.allocator.jit import leaf_kernel, unsigned


@leaf_kernel
def _pack(paths: IntArray, start: IndexArray, link: IntArray) -> None:
    size = 0
    for f in range(len(paths)):
        for hop in range(paths.shape[1]):
            link[unsigned(size)] = paths[f, hop]
            size += paths[f, hop] != NO_LINK
        start[f + 1] = size


def rows_crossing(paths: IntArray, links: BoolArray) -> IndexArray:
    """Return the rows that hold any of these links."""
    found = np.zeros(len(paths), np.bool_)
    _mark_rows(paths, links, found)
    return np.flatnonzero(found)


@leaf_kernel
def _mark_rows(paths: IntArray, links: BoolArray, found: BoolArray) -> None:
    for row in range(len(paths)):
        for hop in range(paths.shape[1]):
            if paths[row, hop] != NO_LINK and links[unsigned(paths[row, hop])]:
                found[row] = True


class Routes(NamedTuple):
    """Flow `f` puts `share[i]` of its traffic on `link[i]`, for `start[f] <= i < start[f + 1]`.

    One form serves a single path, stripes, and the expected spread of a flow left to ECMP.
    """

    start: IndexArray
    link: IntArray
    share: FloatArray

    @classmethod
    def of_paths(cls, paths: IntArray) -> "Routes":
        start, link = np.zeros(len(paths) + 1, np.int64), np.empty(paths.size, np.int32)
        _pack(paths, start, link)
        return cls(start, link[: start[-1]], np.ones(start[-1]))

    @classmethod
    def of_splits(cls, splits: Iterable[list[tuple[IntArray, float]]]) -> "Routes":
        """Return the routes of flows that each divide among paths by shares."""
        start, links, shares = [0], list[int](), list[float]()
        for stripes in splits:
            on: dict[int, float] = {}
            for path, share in stripes:
                for link in path[path != NO_LINK].tolist():
                    on[link] = on.get(link, 0.0) + share
            links += on.keys()
            shares += on.values()
            start.append(len(links))
        return cls(np.array(start, np.int64), np.array(links, np.int32), np.array(shares))

    @property
    def flow(self) -> IndexArray:
        """By entry: the flow that it belongs to."""
        return _runs(self.start)

    def load(self, amount: FloatArray, links: int) -> FloatArray:
        """Return the total on each link, given each flow's amount."""
        by_entry = amount[self.flow] * self.share
        return np.bincount(self.link, by_entry, links).astype(np.float64, copy=False)

    def take(self, flows: NDArray[np.integer]) -> "Routes":
        """Return the routes of these flows, in this order."""
        start, entries = _entries(self.start[flows], np.diff(self.start)[flows])
        return Routes(start, self.link[entries], self.share[entries])

    def replace(self, flows: NDArray[np.integer], routes: "Routes") -> "Routes":
        """Return these routes with those of `flows` exchanged for new ones."""
        if not len(flows):
            return self
        both = Routes(
            np.append(self.start, routes.start[1:] + self.start[-1]),
            np.append(self.link, routes.link),
            np.append(self.share, routes.share),
        )
        index = np.arange(len(self.start) - 1)
        index[flows] = len(index) + np.arange(len(flows))
        return both.take(index)


def _entries(first: IndexArray, length: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Lay runs of entries end to end. Return where each then starts, and where they came from."""
    start = np.append(0, np.cumsum(length))
    return start, np.arange(start[-1]) + (first - start[:-1])[_runs(start)]


def _runs(start: IndexArray) -> IndexArray:
    """Return each entry's run. `np.repeat` would hold the interpreter, and stall the event loop."""
    runs = np.empty(start[-1], np.int64)
    _number_runs(start, runs)
    return runs


@leaf_kernel
def _number_runs(start: IndexArray, runs: IndexArray) -> None:
    for run in range(len(start) - 1):
        for entry in range(start[run], start[run + 1]):
            runs[unsigned(entry)] = run


def widened(column: NDArray[Any], size: int) -> NDArray[Any]:
    """Return a column with room for so many rows. New ones are 0."""
    if size <= len(column):
        return column
    wider = np.zeros(max(size, 2 * len(column)), column.dtype)  # untouched pages cost nothing
    used = np.flatnonzero(column)
    wider[used] = column[used]
    return wider


class RouteStore:
    """Routes that change a few flows at a time. New entries are added, and old ones struck out."""

    def __init__(self) -> None:
        #: By flow.
        self._first = np.zeros(0, np.int64)
        self._length = np.zeros(0, np.int64)
        #: By entry. The link of one that is struck out is NO_LINK.
        self._link = np.zeros(0, np.int32)
        self._share = np.zeros(0)
        self._flow = np.zeros(0, np.int32)
        self._size = 0
        self._struck = 0

    def make_room(self, flows: int) -> None:
        self._first = widened(self._first, flows)
        self._length = widened(self._length, flows)

    def take(self, flows: IndexArray) -> Routes:
        start, entries = _entries(self._first[flows], self._length[flows])
        return Routes(start, self._link[entries], self._share[entries])

    def count_links(self, flows: IndexArray) -> int:
        return int(self._length[flows].sum())

    def crossing(self, links: BoolArray) -> IndexArray:
        found = np.zeros(len(self._first), np.bool_)
        found[self._flow[rows_crossing(self._link[: self._size, None], links)]] = True
        return np.flatnonzero(found)

    def replace(self, flows: IndexArray, routes: Routes) -> None:
        _, old = _entries(self._first[flows], self._length[flows])
        self._link[old] = NO_LINK
        self._length[flows] = 0
        self._struck += len(old)
        if self._struck > self._size / 2:
            kept = np.flatnonzero(self._length)
            self._size = self._struck = 0
            self._append(kept, self.take(kept))
        self._append(flows, routes)

    def _append(self, flows: IndexArray, routes: Routes) -> None:
        new = slice(self._size, self._size + len(routes.link))
        self._link = widened(self._link, new.stop)
        self._share = widened(self._share, new.stop)
        self._flow = widened(self._flow, new.stop)
        self._link[new] = routes.link
        self._share[new] = routes.share
        self._flow[new] = flows[routes.flow]
        self._first[flows] = new.start + routes.start[:-1]
        self._length[flows] = np.diff(routes.start)
        self._size = new.stop
