"""Switches with rules of others, in the shapes that real bridges would take too long for."""

from ipaddress import IPv4Address, IPv4Network, collapse_addresses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isn_controller.southbound.openflow.addresses import exact_prefixes
from isn_controller.southbound.openflow.rules import ANY_PORT, ARP, CONTROLLER, IPV4, ForeignRule
from isn_controller.topology.clos import fat_tree
from isn_controller.topology.headers import Header
from tests.support.fabrics import clos
from tests.support.tables import Bench

NORMAL = ForeignRule(0, 0, frozenset([ANY_PORT]))
OUTSIDE = {"dst": int(IPv4Address("192.0.2.0")), "dst_mask": 0xFFFFFF00}


@given(st.sets(st.integers(0x0A0000F0, 0x0A000110)))
def test_exact_prefixes_are_the_fewest(addresses):
    expected = collapse_addresses(map(IPv4Address, addresses))
    assert list(map(IPv4Network, exact_prefixes(addresses))) == list(expected)


@pytest.mark.parametrize(
    ("rule", "when_first", "when_later"),
    [
        (NORMAL, True, True),
        (NORMAL._replace(priority=32768), True, True),
        (NORMAL._replace(eth_type=ARP), True, True),
        (ForeignRule(0, 0, frozenset([CONTROLLER])), True, False),
        (ForeignRule(0, 9, frozenset([2]), in_port=1, narrow=True), True, False),
        (ForeignRule(0, 0, frozenset()), False, False),
        (ForeignRule(0, 0, frozenset([77])), False, False),
        (ForeignRule(7, 0, frozenset([ANY_PORT])), False, False),
        (NORMAL._replace(eth_type=0x86DD), False, False),
        (NORMAL._replace(eth_type=IPV4, narrow=True, **OUTSIDE), False, False),
        (NORMAL._replace(eth_type=IPV4, protocol=17, dst_port=67, narrow=True), False, False),
    ],
)
def test_which_rules_keep_isn_out_and_which_drive_it_out(rule, when_first, when_later):
    bench = Bench(clos(leaves=2, spines=2, hosts_per_leaf=2), reconcile_seconds=1)
    (leaf := bench.switches["leaf1"]).foreign_rules.append(rule)
    bench.run(3)
    assert bool(leaf.rules) != when_later
    leaf.rules.clear()
    bench.start_controller()
    assert bool(leaf.rules) != when_first


@pytest.mark.parametrize(
    ("shape", "alone"),
    [
        ({"leaves": 3, "spines": 2, "hosts_per_leaf": 1, "parallel": 2}, ["leaf1"]),
        ({"leaves": 3, "spines": 2, "hosts_per_leaf": 1}, ["leaf1", "spine1"]),
        (fat_tree(4), ["leaf1", "spine3", "core1"]),
    ],
)
def test_no_route_leads_to_a_switch_whose_floods_could_come_back(shape, alone):
    bench = Bench(clos(**shape), reconcile_seconds=1)
    for name in alone:
        bench.switches[name].foreign_rules.append(NORMAL)
    bench.run(3)

    def check():
        nics = range(len(bench.fabric.nics))
        served = [nic for nic in nics if not bench.fabric.addresses[nic].startswith("10.0.1.")]
        for src in served:
            for dst in set(nics) - {src}:
                for way in bench.trace(Header(src, dst)):
                    assert bench.far[way[-1]].partition(":")[0] not in alone
                    assert (bench.far[way[-1]] == bench.fabric.nic_names[dst]) == (dst in served)

    check()
    connect, stored = bench.connect, bench.stored()
    bench.connect = lambda name: name in alone or connect(name)
    bench.start_controller(stored)
    check()
