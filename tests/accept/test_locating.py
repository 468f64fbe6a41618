"""Covering and locating, on simulated fabrics. tests/lab/test_accept.py does it with packets."""

import random

import numpy as np
import pytest

from isn_controller.routing.forwarding import Forwarding
from isn_tools.accept.covering import Cover, loads
from isn_tools.accept.fault_isolation import Symptom, cables_of
from isn_tools.accept.locating import survey
from isn_tools.accept.traffic import Reading
from tests.support import fabrics
from tests.support.hashing import routed

SHAPES = {
    "two leaves": {"leaves": 2, "spines": 4, "hosts_per_leaf": 4},
    "oversubscribed": {"leaves": 3, "spines": 2, "hosts_per_leaf": 6},
    "fast uplinks": {"leaves": 4, "spines": 2, "hosts_per_leaf": 8, "uplink_rate": "400G"},
    "slow uplinks": {"leaves": 3, "spines": 8, "hosts_per_leaf": 2, "uplink_rate": "25G"},
    "parallel": {"leaves": 2, "spines": 2, "hosts_per_leaf": 4, "parallel": 2},
    "rails": {"leaves": 4, "spines": 2, "hosts_per_leaf": 3, "rails": 2},
    "two pods": {"pods": 2, "leaves": 2, "spines": 2, "cores": 4, "hosts_per_leaf": 2},
    "fat tree": {"pods": 4, "leaves": 2, "spines": 2, "cores": 4, "hosts_per_leaf": 2},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def clos(shape):
    return fabrics.clos(**shape)


def cover_of(fabric):
    return Cover(fabric, fabric.graph.capacity_bps.tolist())


def surveyed(fabric, carries):
    """Return the blames and the rounds, where some links carry only a part of their rates."""
    rounds = []

    def send(ways):
        rounds.append(total := loads(ways))
        rates = fabric.graph.capacity_bps
        full = {link for link, part in carries.items() if total[link] > part * rates[link]}
        slow = Symptom("bandwidth", "slow")
        return [Reading(path, slow if full.intersection(path) else None) for path, _ in ways]

    return survey(cover_of(fabric), send).isolation.blames(), len(rounds)


def filled_by_sound_rounds(fabric):
    """Check that routing allows each path and that no link is overloaded."""
    filled = set()
    cover, forwarding, rates = cover_of(fabric), Forwarding(fabric), fabric.graph.capacity_bps
    nic_of = {link: nic for nic, link in enumerate(fabric.graph.nic_link)}
    for ways in cover.rounds(cover.reach):
        for path, _ in ways:
            src, dst = nic_of[path[0]], nic_of[path[-1] ^ 1]
            assert forwarding.is_path(path, dst)
            assert fabric.nics[src].node != fabric.nics[dst].node
        total = loads(ways)
        assert all(load <= rates[link] and link ^ 1 not in total for link, load in total.items())
        filled |= {link for link, load in total.items() if load == rates[link]}
    return filled


@every_shape
def test_rounds_fill_every_link(shape):
    fabric = routed(clos(shape))
    assert filled_by_sound_rounds(fabric) == set(range(len(fabric.ports)))


def test_rough_fabrics_get_sound_rounds_and_their_faults_are_found():
    rng = np.random.default_rng(0)
    for _ in range(60):
        filled_by_sound_rounds(routed(fabric := fabrics.rough(rng)))
        link = rng.choice(list(cover_of(fabric).reach))
        (blame,), _ = surveyed(fabric, {link: 0})
        assert link in blame.links


@every_shape
@pytest.mark.parametrize("part", [0, 0.8])
def test_any_one_link_is_found(shape, part):
    fabric = clos(shape)
    for link in range(0, len(fabric.ports), 3):
        (blame,), _ = surveyed(fabric, {link: part})
        assert link in blame.links and cables_of(blame.links) == {link // 2}


def test_a_cable_that_fails_both_ways_is_one_fault_with_no_direction():
    (blame,), _ = surveyed(clos(SHAPES["fat tree"]), {40: 0, 41: 0})
    assert blame.links == {40, 41}


def test_several_faults_at_once_are_all_found():
    fabric, rng = clos({"leaves": 8, "spines": 8, "hosts_per_leaf": 8}), random.Random(0)
    for _ in range(20):
        bad = rng.sample(range(len(fabric.ports)), 5)
        blames, _ = surveyed(fabric, dict.fromkeys(bad, 0.5))
        assert {cables_of(b.links) for b in blames} == {frozenset([link // 2]) for link in bad}


def test_routers_cannot_turn_traffic_back_so_two_links_in_a_row_are_both_named():
    fabric = routed(clos(SHAPES["two leaves"]))
    (blame,), rounds = surveyed(fabric, {fabric.port_names.index("leaf1:6"): 0})
    assert rounds <= 10  # other paths across both are tried, and not three times each
    assert {fabric.port_names[link] for link in blame.links} == {"leaf1:6", "spine2:2"}


def test_a_failure_that_does_not_repeat_blames_nothing_and_is_counted():
    symptoms = [Symptom("bandwidth", "slow")]

    def send(ways):
        return [Reading(path, symptoms.pop() if symptoms else None) for path, _ in ways]

    found = survey(cover_of(clos(SHAPES["two leaves"])), send)
    assert found.isolation.blames() == [] and found.isolation.passing_failures == 1
    assert not any(reading.symptom for reading in found.readings.values())


@pytest.mark.parametrize("ports", [4, 8, 12])
def test_rounds_stay_within_the_port_count(ports):
    half = ports // 2
    shape = {"pods": ports, "leaves": half, "spines": half, "cores": half**2}
    assert surveyed(clos(shape | {"hosts_per_leaf": half}), {})[1] <= ports
