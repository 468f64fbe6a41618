"""The weight on each link, kept up to date as aggregates come, move and go."""

import numpy as np

from isn_controller.allocator.allocate import Background, path_load
from isn_controller.allocator.ecmp import Spread
from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IndexArray
from isn_controller.flows.columns import AggregateRows
from isn_controller.flows.intents import DST, SRC

#: After a larger change, what ECMP does is worked out again when it is next wanted.
_MOST_FOLLOWED = 4096


class LinkLoads:
    def __init__(self, graph: Graph, aggregates: AggregateRows) -> None:
        self._graph = graph
        self._aggregates = aggregates
        self.placed = np.zeros(len(graph.head))
        #: What ECMP does on `_graph`: with all aggregates (True), or those without a path (False).
        self._spread: dict[bool, FloatArray] = {}

    def count(self, rows: IndexArray, sign: int) -> None:
        """Put these aggregates on their links, or with -1 take them off."""
        rows = rows[self._aggregates.weight[rows] > 0]
        if len(rows) > _MOST_FOLLOWED:
            self._spread.clear()
        if len(rows):
            self.placed += sign * self._on_paths(rows)
            for everything, load in self._spread.items():
                load += sign * self._by_ecmp(rows, everything)

    def without(self, rows: IndexArray, graph: Graph, all_hashed: bool) -> Background:
        """Return the load of all other aggregates; what it would be if hashed, only on request."""
        if graph is not self._graph:
            self._graph = graph
            self._spread.clear()
        others = {True: np.zeros(len(graph.head))}
        for everything in {False, all_hashed}:
            if everything not in self._spread:
                counted = np.flatnonzero(self._aggregates.weight)
                self._spread[everything] = self._by_ecmp(counted, everything)
            others[everything] = np.maximum(
                self._spread[everything] - self._by_ecmp(rows, everything), 0
            )
        placed = np.maximum(self.placed - self._on_paths(rows), 0)
        return Background(placed + others[False], others[False], others[True])

    def _on_paths(self, rows: IndexArray) -> FloatArray:
        aggregates = self._aggregates
        return path_load(self._graph, aggregates.home.take(rows, axis=0), aggregates.weight[rows])

    def _by_ecmp(self, rows: IndexArray, everything: bool) -> FloatArray:
        aggregates = self._aggregates
        if not everything:
            rows = rows[(aggregates.home[rows, 0] == NO_LINK) & (aggregates.weight[rows] > 0)]
        if not len(rows):
            return np.zeros(len(self.placed))
        spread = Spread(self._graph, aggregates.header[rows, SRC], aggregates.header[rows, DST])
        return spread.load(aggregates.weight[rows])
