"""Leaving to ECMP the pins that would do harm.

A pin that cannot name a source port takes all of a NIC pair's connections, such as RoCE's queue
pairs, onto one link. The hash would have spread them. So such a pin stands only if its links are no
fuller than its NICs, or than the hash would make them at best. In the second case they must also
have little of the traffic that was left to the hash, which may fall more unevenly than all would.
"""

import numpy as np

from isn_controller.allocator.ecmp import Spread
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray

WHY_NOT_CONCENTRATED = "one pin would put all of the pair's connections on a link too full for them"
_TOLERANCE = 1.03
_HASHED_SHARE = 0.1


class ConcentrationGuard:
    def __init__(
        self, graph: Graph, spread: Spread, weight: FloatArray, background: FloatArray
    ) -> None:
        """`background` is what other flows would put on each link, if all were hashed."""
        self._per_bps = 1 / np.maximum(graph.capacity_bps, 1.0)
        self._weight = weight
        levels = (spread.load(weight) + background) * self._per_bps * _TOLERANCE
        self._hashed_level, self._nic_level = spread.highest(levels)

    def culprits(
        self, load: FloatArray, hashed: FloatArray, paths: IntArray, among: BoolArray, sparing: bool
    ) -> IntArray:
        """Return the pins on links that are too full: all, or `sparing` the lightest on each.

        `hashed` is the part of the load that comes from pairs which are left to the hash.
        """
        rows = np.flatnonzero(among & (paths[:, 0] != NO_LINK))
        rows = rows[np.argsort(self._weight[rows], kind="stable")]
        levels = np.append(load * self._per_bps, 0.0)[paths[rows]]
        hashed_levels = np.append(hashed * self._per_bps, 0.0)[paths[rows]]
        at_risk = (levels > self._nic_level[rows, None]) & (hashed_levels > _HASHED_SHARE * levels)
        over = (at_risk | (levels > self._hashed_level[rows, None])).any(axis=1)
        rows = rows[over]
        if sparing and len(rows):
            worst = paths[rows, levels[over].argmax(axis=1)]
            rows = rows[np.unique(worst, return_index=True)[1]]
        return np.asarray(rows, np.int32)
