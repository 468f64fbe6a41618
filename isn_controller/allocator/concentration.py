"""Leaving to ECMP the pins that would do harm.

A pin that cannot name a source port takes all of a NIC pair's connections, such as RoCE's queue
pairs, onto one link. The hash would have spread them. So such a pin stands only if its links are no
fuller than its NICs, or than the hash would make them at best. In the second case they must also
have little of the traffic that was left to the hash, which may fall more unevenly than all would.
"""

import numpy as np

from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.routes import Routes

WHY_NOT_CONCENTRATED = (
    "one pin would herd all of the pair's connections onto a link too full for them"
)
_TOLERANCE, _HASHED_SHARE = 1.03, 0.1


class ConcentrationGuard:
    def __init__(self, graph: Graph, src: IntArray, dst: IntArray, weight: FloatArray) -> None:
        self._graph, self._weight = graph, weight
        spread = ecmp_routes(graph, src, dst)
        levels = self._levels(spread, weight)[spread.link] * _TOLERANCE
        self._hashed_level, self._nic_level = np.zeros(len(src)), np.zeros(len(src))
        np.maximum.at(self._hashed_level, spread.flow, levels)
        np.maximum.at(self._nic_level, spread.flow, levels * (graph.cut[spread.link] < 0))

    def culprits(
        self, routes: Routes, paths: IntArray, among: BoolArray, sparing: bool
    ) -> IntArray:
        """Return the pins on links that are too full: all, or `sparing` the lightest on each."""
        pinned = paths[:, 0] != NO_LINK
        rows = np.flatnonzero(among & pinned)
        rows = rows[np.argsort(self._weight[rows], kind="stable")]
        levels, hashed = (
            np.append(self._levels(routes, weight), 0.0)[paths[rows]]
            for weight in (self._weight, self._weight * (among & ~pinned))
        )
        at_risk = (levels > self._nic_level[rows, None]) & (hashed > _HASHED_SHARE * levels)
        over = (at_risk | (levels > self._hashed_level[rows, None])).any(axis=1)
        rows, levels = rows[over], levels[over]
        if sparing and len(rows):
            worst = paths[rows, levels.argmax(axis=1)]
            rows = rows[np.unique(worst, return_index=True)[1]]
        return np.asarray(rows, np.int32)

    def _levels(self, routes: Routes, weight: FloatArray) -> FloatArray:
        capacity_bps = self._graph.capacity_bps
        return routes.load(weight, len(capacity_bps)) / np.maximum(capacity_bps, 1.0)
