"""Each queue pair's part of its NIC's packets, rounded so that it seldom changes."""

import math
from collections import defaultdict
from collections.abc import Iterable

from isn_agent.rdma.queue_pair import IDLE_SHARE, QueuePair

_NEW_WEIGHT = 0.25
#: A share is a power of two, and stays until it is wrong by this factor.
_CHANGE = 1.7


def update_shares(busy: Iterable[QueuePair]) -> list[QueuePair]:
    """Return those whose share has changed.

    One whose rate is unknown counts as its NIC's average. A NIC that mostly receives is measured by
    that, or the few credits that it sends would count as a full load.
    """
    changed = []
    by_nic = defaultdict(list)
    for pair in busy:
        by_nic[pair.facts.src].append(pair)
        if pair.sent and (pps := pair.sent.counted_pps) is not None:
            pair.load = pps if pair.load is None else pair.load + _NEW_WEIGHT * (pps - pair.load)
    for pairs in by_nic.values():
        known = [pair.load for pair in pairs if pair.load is not None]
        average = sum(known) / len(known) if known else 1.0
        loads = [average if pair.load is None else pair.load for pair in pairs]
        received = sum(pair.received.counted_pps or 0 for pair in pairs if pair.received)
        total = max(sum(loads), received) or 1.0
        for pair, load in zip(pairs, loads, strict=True):
            share = max(load / total, IDLE_SHARE)
            if not 1 / _CHANGE < share / pair.intent["nic_share"] < _CHANGE:
                pair.describe({"nic_share": max(2.0 ** round(math.log2(share)), IDLE_SHARE)})
                changed.append(pair)
    return changed
