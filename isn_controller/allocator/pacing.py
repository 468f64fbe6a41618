"""ISN-CC: each flow's rate on the wire, and whether its host should enforce it."""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, IntArray
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes

#: TCP takes seconds to recover from a cap near zero, so no flow is held below this.
MIN_PACING_BPS = 250e3


class Pacing(NamedTuple):
    rate_bps: FloatArray
    paced: BoolArray
    #: The flow shares a full link with another job.
    between_jobs: BoolArray
    #: The flow contends, and is unpaced only because it has an equal part of its sender's NIC.
    left_to_nic: BoolArray


def flow_weights(weight: FloatArray, size_bytes: FloatArray, collective: IntArray) -> FloatArray:
    """Scale weights by bytes, so that a collective's flows finish together. Size 0 is unknown."""
    largest = np.zeros(collective.max(initial=0) + 1)
    np.maximum.at(largest, collective, size_bytes)
    part = np.divide(size_bytes, largest[collective], np.ones(len(weight)), where=size_bytes > 0)
    return weight * np.maximum(part, 1e-9)


def plan_rates(
    routes: Routes,
    capacity_bps: FloatArray,
    weight: FloatArray,
    demand_bps: FloatArray,
    ack_ratio: FloatArray,
    job: IntArray,
    headroom: float,
) -> Pacing:
    """Return fair rates that leave room for the headroom and for ACKs on the reverse links.

    ACKs are set aside from a first pass instead of being counted as traffic: a full link would
    otherwise hold back every flow whose few ACKs cross it.

    Pacing a flow that contends with nobody only costs throughput. So a flow is paced if it shares
    a full link and gets less than it would alone; but not if its NIC's flows have equal parts of
    that NIC, which the host's own queue gives them with no lag.
    """
    links = len(capacity_bps)
    usable = capacity_bps * (1 - headroom)
    rate = fair_rates(routes, usable, weight, demand_bps).rate_bps
    if ack_ratio.any():
        acks = routes.load(rate * ack_ratio, links).reshape(-1, 2)[:, ::-1].ravel()
        usable = np.maximum(usable - acks, usable / 2)
        rate = fair_rates(routes, usable, weight, demand_bps).rate_bps

    flow = routes.flow
    users = np.bincount(routes.link, weight[flow] > 0, links)
    contested = (users > 1) & (routes.load(rate, links) >= usable * (1 - 1e-6))
    alone = np.full(len(weight), np.inf)
    np.minimum.at(alone, flow, usable[routes.link] / routes.share)
    contends = np.bincount(flow, contested[routes.link], len(weight)) > 0
    paced = contends & (weight > 0) & (rate < alone * 0.99)

    sending = np.flatnonzero(paced)
    nic = routes.link[routes.start[sending]]
    uneven = np.abs(rate[sending] * users[nic] / usable[nic] - 1) > 0.02
    left_to_nic = np.zeros_like(paced)
    left_to_nic[sending] = np.bincount(nic, uneven, links)[nic] == 0
    paced &= ~left_to_nic

    competing = np.flatnonzero(contested[routes.link] & (weight[flow] > 0))
    link, owner = routes.link[competing], job[flow[competing]]
    some_owner, mixed = np.zeros(links, np.int32), np.zeros(links, np.bool_)
    some_owner[link] = owner
    mixed[link[some_owner[link] != owner]] = True
    between_jobs = np.bincount(flow, mixed[routes.link], len(weight)) > 0
    return Pacing(
        np.where(paced, np.maximum(rate, MIN_PACING_BPS), rate), paced, between_jobs, left_to_nic
    )
