"""A fabric as arrays.

Links are directed, and link `l ^ 1` runs opposite to link `l`. Traffic climbs from its source to
the lowest tier that can see its destination and then descends, which makes loops impossible. So
only uplinks are indexed: a path is two climbs that meet, and no table of paths is ever built.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]
#: Numbers of rows, as `np.flatnonzero` gives them.
IndexArray = NDArray[np.int64]

MAX_TIERS = 4
NO_SWITCH = -1
NO_LINK = -1
#: Values of a switch's room for rules, other than a number of them.
UNLIMITED, UNPROGRAMMED = 2**31 - 1, -1


def labels(keys: Iterable[object]) -> IntArray:
    """Number the keys from 0, in order of first appearance."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


class Graph(NamedTuple):
    """A tuple, so that compiled kernels can take it whole."""

    #: By link: its rate, or 0 while it is down.
    capacity_bps: FloatArray
    #: By link: the switch that it arrives at, or NO_SWITCH at a NIC.
    head: IntArray
    #: By link: the cut that it belongs to, or -1 for NIC links and unused ones. A cut is all the
    #: links out of, or all the links into, one leaf or pod: its traffic has no other way.
    cut: IntArray
    #: By NIC: the link that leaves it, or NO_LINK.
    nic_link: IntArray
    #: By switch: 1 for a leaf, and 0 with no host within MAX_TIERS hops.
    tier: IntArray
    #: Switch `s` has `uplinks[uplink_start[s]:uplink_start[s + 1]]`, down ones included. In a
    #: regular Clos the n-th uplinks of any two switches in a tier lead to the same plane.
    uplink_start: IntArray
    uplinks: IntArray
    #: By tier and switch: a label shared by switches that are joined without going above the tier.
    pod: IntArray

    @property
    def tiers(self) -> int:
        return len(self.pod) - 1

    @property
    def tail(self) -> IntArray:
        """By link: the switch that it leaves, or NO_SWITCH at a NIC."""
        return opposite(self.head)


def opposite(by_link: NDArray[Any]) -> NDArray[Any]:
    """Return for each link the value of the one that runs the other way."""
    return by_link.reshape(-1, 2)[:, ::-1].ravel()


def build_graph(
    tail: IntArray, rate_bps: FloatArray, down: BoolArray, nic_link: IntArray, stated_tier: IntArray
) -> Graph:
    """Return the graph of these links. A switch's tier is inferred where `stated_tier` is 0."""
    head = opposite(tail)
    tier = _tiers(tail, head, stated_tier)
    switches = len(tier)
    between = (tail != NO_SWITCH) & (head != NO_SWITCH)
    up = np.flatnonzero(between & (tier[tail] > 0) & (tier[head] == tier[tail] + 1))
    lower, upper = tail[up], head[up]
    tiers = max(1, int(tier.max(initial=0)))

    plane = np.where(np.bincount(lower, minlength=switches) > 0, switches, np.arange(switches))
    for level in range(tiers - 1, 0, -1):
        at = tier[lower] == level
        np.minimum.at(plane, lower[at], plane[upper[at]])

    pod = np.tile(np.arange(switches, dtype=np.int32), (tiers + 1, 1))
    for level in range(2, tiers + 1):
        within = tier[upper] <= level
        pod[level] = _components(pod[level - 1], lower[within], upper[within])

    cut = np.full(len(tail), -1, np.int32)
    side = tier[lower].astype(np.int64) * switches + pod[tier[lower], lower]
    cut[up] = 2 * np.unique(side, return_inverse=True)[1]
    cut[up ^ 1] = cut[up] + 1

    return Graph(
        capacity_bps=np.where(down, 0.0, rate_bps),
        head=head,
        cut=cut,
        nic_link=nic_link,
        tier=tier,
        uplink_start=np.searchsorted(np.sort(lower), np.arange(switches + 1)).astype(np.int32),
        uplinks=up[np.lexsort((-rate_bps[up], upper, plane[upper], lower))].astype(np.int32),
        pod=pod,
    )


def _tiers(tail: IntArray, head: IntArray, stated: IntArray) -> IntArray:
    """Return each switch's distance from the nearest host, unless its tier is stated."""
    tier = np.append(stated, 0).astype(np.int32)  # the last entry stands for the NICs
    level = 0
    while level < MAX_TIERS:
        reached = head[(tail == NO_SWITCH) if level == 0 else (tier[tail] == level)]
        level += 1
        tier[reached[(reached != NO_SWITCH) & (tier[reached] == 0)]] = level
    return tier[:-1]


def _components(label: IntArray, a: IntArray, b: IntArray) -> IntArray:
    label = label.copy()
    while (label[a] != label[b]).any():
        least = np.minimum(label[a], label[b])
        np.minimum.at(label, a, least)
        np.minimum.at(label, b, least)
        label = label[label]
    return label
