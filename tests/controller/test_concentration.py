"""Pins that cover all of a pair's source ports."""

from collections import Counter

import numpy as np
import pytest

from isn_controller.flows.intents import Mechanism
from isn_controller.topology.headers import Protocol
from tests.support.fabrics import clos, random_flows, rough
from tests.support.tables import Bench


def pairs(bench, count, rows=1):
    half = len(bench.fabric.nics) // 2
    return [
        bench.intent(f"h{i}", f"h{i + half}", 0, id=f"{i}.{row}", protocol=Protocol.UDP)
        for i in range(1, count + 1)
        for row in range(rows)
    ]


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("shape", "count", "pinned"),
    [
        ({"spines": 4}, 4, 4),
        ({"spines": 4}, 1, 1),
        ({"spines": 2}, 4, 4),
        ({"spines": 3}, 4, 0),
        ({"spines": 15, "hosts_per_leaf": 16}, 16, 15),
        ({"spines": 4, "uplink_rate": "25Gbps"}, 1, 0),
        ({"spines": 4, "uplink_rate": "25Gbps"}, 4, 4),
    ],
)
def test_a_pair_is_pinned_only_where_its_link_can_carry_it(shape, count, pinned, rows):
    bench = Bench(clos(**{"leaves": 2, "hosts_per_leaf": 4} | shape))
    bench.announce(*(intents := pairs(bench, count, rows)))
    assignments = [bench.assignment(intent) for intent in intents]
    assert sum(a.mechanism is Mechanism.PIN for a in assignments) == pinned * rows
    assert all(a.mechanism is Mechanism.PIN or "link too full" in a.reason for a in assignments)


def busiest(bench, headers):
    """Return the fullest link, where each switch divides what it hashes evenly."""
    fabric, load = bench.fabric, Counter()
    for header in headers:
        ways = bench.trace(header._replace(src_port=50_000))
        for way in ways:
            fans = [len({w[i] for w in ways if w[:i] == way[:i]}) for i in range(len(way))]
            load.update(dict.fromkeys(way, 1 / np.prod(fans)))
    rates = dict(zip(map(str, fabric.ports), fabric.graph.capacity_bps, strict=True))
    return max(total / rates[port] for port, total in load.items())


@pytest.mark.parametrize("seed", range(25))
def test_no_pinned_pair_is_worse_off_than_under_a_perfect_hash(seed):
    rng = np.random.default_rng(seed)
    bench = Bench(fabric := rough(rng))
    names = list(map(str, fabric.nics))
    ends = set(zip(*random_flows(rng, fabric, len(names)), strict=True))
    intents = [bench.intent(names[a], names[b], 0, protocol=Protocol.UDP) for a, b in sorted(ends)]
    headers = [intent.header for intent in intents]
    hashed = busiest(bench, headers)
    bench.announce(*intents)
    assert busiest(bench, headers) <= hashed * 1.031
