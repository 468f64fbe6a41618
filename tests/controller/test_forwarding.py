from itertools import permutations

import numpy as np
import pytest

from isn_controller.southbound.openflow.rules import ARP, IPV4
from isn_controller.topology.headers import Header
from tests.support.checker import Checker
from tests.support.fabrics import clos, rough
from tests.support.tables import Bench


@pytest.mark.parametrize("seed", range(12))
def test_every_pair_can_take_all_shortest_paths_and_no_other(seed):
    fabric = rough(np.random.default_rng(seed))
    bench, checker = Bench(fabric, open_vswitch=seed % 2), Checker(fabric.topology)
    for src, dst in permutations(range(0, len(fabric.nics), 2), 2):
        paths = checker.all_paths(str(fabric.nics[src]), str(fabric.nics[dst]))
        for eth_type in (IPV4, ARP) if paths else ():
            assert bench.trace(Header(src, dst), eth_type) == sorted(paths)


def test_an_unknown_address_reaches_no_host_and_does_not_loop():
    bench = Bench(clos(pods=3, leaves=3, spines=2, cores=2, hosts_per_leaf=3))
    checker = Checker(bench.fabric.topology)
    for address in (f"10.0.{leaf}.{host}" for leaf in range(17) for host in (0, 4, 200)):
        for src in range(0, 27, 3):
            for way in bench.trace(Header(src, 0), dst_address=address):
                assert checker.far(way[-1]) in bench.switches


def test_a_leafs_table_does_not_grow_with_remote_hosts():
    bench = Bench(clos(leaves=64, spines=2, hosts_per_leaf=8), open_vswitch=False)
    routes, entries, others = 8 + 7, 4 + 2, 4  # the others are for probes, beacons and LLDP
    assert len(bench.switches["leaf20"].rules) <= 2 * (routes + entries) + others


def test_named_ports_are_found_by_description():
    fabric = clos(leaves=2, spines=1, hosts_per_leaf=1)
    bench = Bench(fabric)
    fabric.ports[:] = [
        p._replace(name=f"port{p.name}") if p.node == "leaf1" else p for p in fabric.ports
    ]
    before = dict(bench.switches["leaf1"].rules)
    bench.switches["leaf1"].rules.clear()
    bench.start_controller()
    assert bench.switches["leaf1"].rules == before
