"""A job on some hosts, as flows between their NICs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, IntArray
from isn_tools.place.pool import Pool
from isn_tools.profile.profile import Pattern

#: An all-to-all with more flows than this is modelled by evenly spaced shifts of its hosts.
_MOST_FLOWS, _LEAST_SHIFTS = 4096, 8


class Flows(NamedTuple):
    src: IntArray
    dst: IntArray
    #: The part of a host's bytes that it carries.
    part: FloatArray
    #: How many real connections it stands for. Links are shared by connection.
    weight: FloatArray

    def where(self, chosen: BoolArray) -> "Flows":
        return Flows(self.src[chosen], self.dst[chosen], self.part[chosen], self.weight[chosen])


class Running(NamedTuple):
    name: str
    hosts: Sequence[int]
    flows: Flows


NO_FLOWS = Flows(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0), np.zeros(0))


def joined(flows: Sequence[Flows]) -> Flows:
    return Flows(*map(np.concatenate, zip(NO_FLOWS, *flows, strict=True)))


def flows_of(pool: Pool, ranked: Sequence[int], pattern: Pattern, most: int = _MOST_FLOWS) -> Flows:
    """Each pair of hosts sends an equal part on each rail."""
    hosts, weight = np.array(ranked), 1.0
    if (count := len(hosts)) < 2:
        return NO_FLOWS
    rails = int(pool.rails[hosts].max())
    if pattern is Pattern.RING:
        src, dst, part = hosts, np.roll(hosts, -1), 1.0
    elif pattern is Pattern.PIPELINE:
        src, dst, part = np.append(hosts[:-1], hosts[1:]), np.append(hosts[1:], hosts[:-1]), 0.5
    elif pattern is Pattern.INCAST:
        src, dst, part = hosts[1:], np.full(count - 1, hosts[0]), 1.0
    else:
        hosts = hosts[np.argsort(pool.place[hosts])]
        number = min(count - 1, max(most // (count * rails), _LEAST_SHIFTS))
        shifts = 1 + ((np.arange(number) + 0.5) * (count - 1) / number).astype(int)
        src, dst = (
            np.tile(hosts, number),
            hosts[(shifts[:, None] + np.arange(count)).ravel() % count],
        )
        part, weight = 1 / number, (count - 1) / number
    ones = np.ones(len(src) * rails)
    # Where a rail is dead at either end, both move to one that they share.
    shared = (pool.on_rail[src] & pool.on_rail[dst])[:, :rails]
    stays = shared | ~shared.any(axis=1, keepdims=True)
    rail = np.where(stays, np.arange(rails), shared.argmax(axis=1)[:, None])
    senders, receivers = (pool.nics[end[:, None], rail].ravel() for end in (src, dst))
    return Flows(senders, receivers, ones * part / rails, ones * weight)


def offered_bps(pool: Pool, flows: Flows) -> FloatArray:
    """Return what flows would send if only their NICs limited them."""
    rates = (
        pool.nic_bps[end] / np.bincount(end, flows.part)[end] for end in (flows.src, flows.dst)
    )
    offered: FloatArray = flows.part * np.minimum(*rates)
    return offered
