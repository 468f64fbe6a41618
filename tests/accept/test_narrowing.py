"""Telling a spine's two cables apart by probes. benchmarks/bgp.py does it on real routers."""

from types import SimpleNamespace

import pytest

from isn.v1.acceptance_pb2 import HopProbes
from isn_tools.accept.covering import Way
from isn_tools.accept.criteria import BANDWIDTH, LOSS
from isn_tools.accept.fault_isolation import Blame, FaultIsolation, Symptom
from isn_tools.accept.locating import narrowed
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=1, hosts_per_leaf=1)
PORTS = "h1:eth0", "leaf1:2", "spine1:2", "leaf2:1"


@pytest.mark.parametrize("check", [BANDWIDTH, LOSS])
@pytest.mark.parametrize(
    ("signs", "named"),
    [
        ((9, 10), ["leaf1:2"]),
        ((0, 10), ["spine1:2"]),
        ((2, 10), ["leaf1:2", "spine1:2"]),
        ((0, 0), ["leaf1:2", "spine1:2"]),
    ],
)
def test_the_first_link_whose_router_shows_the_fault_is_named_and_else_both(check, signs, named):
    path = tuple(FABRIC.link_from[port] for port in PORTS)
    isolation = FaultIsolation()
    isolation.add([Way(path, 1.0)], [symptom := Symptom(check, "")])
    field = "queued_seconds" if check == BANDWIDTH else "lost"
    hops = [
        HopProbes(port=port, sent=500, **{field: sign})
        for port, sign in zip(PORTS[1:3], signs, strict=True)
    ]
    traffic = SimpleNamespace(probe_hops=lambda *_: hops)
    blame = narrowed(Blame(symptom, frozenset(path[1:3])), isolation, traffic, FABRIC)
    assert sorted(FABRIC.path_names(blame.links)) == named
