"""Weighted max-min fair rates."""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import NO_LINK, FloatArray, IntArray
from isn_controller.allocator.jit import kernel, leaf_kernel, unsigned
from isn_controller.allocator.routes import Routes


class FairRates(NamedTuple):
    rate_bps: FloatArray
    #: By flow: the full link that holds it back, or NO_LINK if its demand does.
    bottleneck: IntArray


def fair_rates(
    routes: Routes, capacity_bps: FloatArray, weight: FloatArray, demand_bps: FloatArray
) -> FairRates:
    """Return each flow's rate. A flow with no weight or no links gets 0.

    A link that only one flow uses is folded into that flow's demand, so a conflict-free plan takes
    one pass. The other links fill in rounds, each of which freezes every link whose flows are held
    back nowhere else.
    """
    rates = FairRates(np.zeros(len(weight)), np.full(len(weight), NO_LINK, np.int32))
    users, rising = np.zeros(len(capacity_bps), np.uint8), np.empty(len(weight), np.int32)
    count = _cap_by_own_links(routes, capacity_bps, weight, demand_bps, users, rising, rates)
    if count:
        _fill(routes, capacity_bps, weight, users, rising[:count], rates)
    return rates


@leaf_kernel
def _cap_by_own_links(
    routes: Routes,
    capacity_bps: FloatArray,
    weight: FloatArray,
    demand_bps: FloatArray,
    users: np.ndarray,
    rising: IntArray,
    rates: FairRates,
) -> int:
    """Set each rate to the most that its unshared links allow, and list the flows that share."""
    start, links, share = routes
    for f in range(len(weight)):
        if weight[f] > 0:
            for i in range(unsigned(start[f]), unsigned(start[f + 1])):
                users[unsigned(links[i])] = min(users[unsigned(links[i])] + 1, 2)
    count = 0
    for f in range(len(weight)):
        if weight[f] > 0 and start[f] < start[f + 1]:
            rate, limit, shares = demand_bps[f], NO_LINK, False
            for i in range(unsigned(start[f]), unsigned(start[f + 1])):
                link = unsigned(links[i])
                if users[link] > 1:
                    shares = True
                elif capacity_bps[link] < rate * share[i]:
                    rate, limit = capacity_bps[link] / share[i], links[i]
            rates.rate_bps[f], rates.bottleneck[f], rising[count] = rate, limit, f
            count += shares
    return count


@kernel
def _fill(
    routes: Routes,
    capacity_bps: FloatArray,
    weight: FloatArray,
    users: np.ndarray,
    rising: IntArray,
    rates: FairRates,
) -> None:
    start, links, share = routes
    rate, bottleneck = rates
    # By link: capacity left, rising weight, fair rate per weight, and its flows' least such rate.
    state = np.zeros((len(capacity_bps), 4))
    open_links = np.zeros(len(capacity_bps), np.int32)
    opened = 0
    for link in range(len(users)):
        if users[link] > 1:
            state[link, 0], open_links[opened] = capacity_bps[link], link
            opened += 1
    level = np.zeros(len(weight))
    count = len(rising)
    while count:
        for f in rising[:count]:
            for i in range(start[f], start[f + 1]):
                if users[links[i]] > 1:
                    state[links[i], 1] += weight[f] * share[i]
        kept = 0
        for link in open_links[:opened]:
            if state[link, 1] > 0:
                state[link, 2] = state[link, 3] = max(state[link, 0], 0.0) / state[link, 1]
                state[link, 1], open_links[kept] = 0.0, link
                kept += 1
        opened = kept
        for f in rising[:count]:
            least = rate[f] / weight[f]
            for link in links[start[f] : start[f + 1]]:
                if users[link] > 1:
                    least = min(least, state[link, 2])
            level[f] = least
            for link in links[start[f] : start[f + 1]]:
                if users[link] > 1:
                    state[link, 3] = min(state[link, 3], least)
        kept = 0
        for f in rising[:count]:
            frozen = level[f] >= rate[f] / weight[f]
            for link in links[start[f] : start[f + 1]]:
                if (
                    not frozen
                    and users[link] > 1
                    and state[link, 3] * (1 + 1e-12) >= state[link, 2]
                ):
                    frozen, rate[f], bottleneck[f] = True, level[f] * weight[f], link
            if frozen:
                for i in range(start[f], start[f + 1]):
                    if users[links[i]] > 1:
                        state[links[i], 0] -= rate[f] * share[i]
            else:
                rising[kept] = f
                kept += 1
        count = kept
