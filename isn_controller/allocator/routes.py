"""Which links each flow uses, and for what share of its traffic."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.graph import NO_LINK, FloatArray, IntArray
from isn_controller.allocator.jit import leaf_kernel, unsigned


@leaf_kernel
def _pack(paths: IntArray, start: NDArray[np.int64], link: IntArray) -> None:
    size = 0
    for f in range(len(paths)):
        for hop in range(paths.shape[1]):
            link[unsigned(size)] = paths[f, hop]
            size += paths[f, hop] != NO_LINK
        start[f + 1] = size


class Routes(NamedTuple):
    """Flow `f` puts `share[i]` of its traffic on `link[i]`, for `start[f] <= i < start[f + 1]`.

    One form serves a single path, stripes, and the expected spread of a flow left to ECMP.
    """

    start: NDArray[np.int64]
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
    def flow(self) -> NDArray[np.int64]:
        """By entry: the flow that it belongs to."""
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))

    def load(self, amount: FloatArray, links: int) -> FloatArray:
        """Return the total on each link, given each flow's amount."""
        by_entry = np.repeat(amount, np.diff(self.start)) * self.share
        return np.bincount(self.link, by_entry, links).astype(np.float64, copy=False)

    def take(self, flows: NDArray[np.integer]) -> "Routes":
        """Return the routes of these flows, in this order."""
        length = np.diff(self.start)[flows]
        start = np.append(0, np.cumsum(length))
        entries = np.arange(start[-1]) + np.repeat(self.start[flows] - start[:-1], length)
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
