"""Leaving to ECMP the pins that would do harm.

A pin that cannot name a source port takes all of a NIC pair's connections, such as RoCE's queue
pairs, onto one link. The hash would have spread them. So such a pin stands only if its links are no
fuller than its NICs, or than the hash would make them at best.
"""

import numpy as np

from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.routes import Routes

WHY_NOT_HERDED = "one pin would herd all of the pair's connections onto a link too full for them"
_TOLERANCE = 1.03


class Herding:
    def __init__(self, graph: Graph, src: IntArray, dst: IntArray, weight: FloatArray) -> None:
        self._graph, self._weight = graph, weight
        spread = ecmp_routes(graph, src, dst)
        self._bearable = np.zeros(len(src))
        np.maximum.at(self._bearable, spread.flow, self._levels(spread)[spread.link] * _TOLERANCE)

    def culprits(
        self, routes: Routes, paths: IntArray, among: BoolArray, sparing: bool
    ) -> IntArray:
        """Return the pins on links that are too full: all, or `sparing` the lightest on each."""
        rows = np.flatnonzero(among & (paths[:, 0] != NO_LINK))
        rows = rows[np.argsort(self._weight[rows], kind="stable")]
        levels = np.append(self._levels(routes), 0.0)[paths[rows]]
        over = levels.max(axis=1, initial=0) > self._bearable[rows]
        rows, levels = rows[over], levels[over]
        if sparing and len(rows):
            worst = paths[rows, levels.argmax(axis=1)]
            rows = rows[np.unique(worst, return_index=True)[1]]
        return np.asarray(rows, np.int32)

    def _levels(self, routes: Routes) -> FloatArray:
        capacity_bps = self._graph.capacity_bps
        return routes.load(self._weight, len(capacity_bps)) / np.maximum(capacity_bps, 1.0)
