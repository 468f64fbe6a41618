import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.paths import plan_paths
from isn_controller.topology.clos import fat_tree
from tests.support.checker import Checker
from tests.support.fabrics import clos, random_flows, rough, with_down

SEEDS = st.integers(0, 10**6)


def permutation(rng, fabric):
    order = rng.permutation(len(fabric.nics)).astype(np.int32)
    return order, np.roll(order, 1)


def names(fabric, placement):
    return [fabric.path_names(path) for path in placement.paths]


@given(SEEDS, st.integers(2, 9), st.integers(1, 24), st.integers(1, 2), st.integers(0, 400))
def test_equal_flows_on_two_tiers_reach_every_leafs_bound(seed, leaves, spines, parallel, count):
    fabric = clos(leaves=leaves, spines=spines, parallel=parallel, hosts_per_leaf=5)
    src, dst = random_flows(np.random.default_rng(seed), fabric, count)
    placement = plan_paths(fabric.graph, src, dst, np.ones(count))
    crossing = [path for path in names(fabric, placement) if len(path) == 4]
    assert len(crossing) == np.count_nonzero(src // 5 != dst // 5)
    checker, worst = Checker(fabric.topology), 0
    for hop, leaf_of in ((1, lambda port: port.partition(":")[0]), (2, checker.far)):
        by_leaf = Counter(leaf_of(path[hop]) for path in crossing)
        for port, flows in Counter(path[hop] for path in crossing).items():
            assert flows <= math.ceil(by_leaf[leaf_of(port)] / (spines * parallel))
            worst = max(worst, flows)
    assert [placement.peak * 100e9, placement.lower_bound * 100e9] == pytest.approx([worst] * 2)


@given(SEEDS, st.sampled_from([4, 6, 8, 10]))
def test_permutations_on_fat_trees_share_no_link(seed, k):
    fabric = clos(**fat_tree(k))
    src, dst = permutation(np.random.default_rng(seed), fabric)
    paths = names(fabric, plan_paths(fabric.graph, src, dst, np.ones(len(src))))
    assert all(paths)
    assert max(Counter(port for path in paths for port in path).values()) == 1


@given(SEEDS, st.booleans())
def test_any_fabric_gets_live_shortest_paths_and_a_true_bound(seed, equal):
    rng = np.random.default_rng(seed)
    fabric = rough(rng)
    src, dst = random_flows(rng, fabric, 30)
    weight = np.ones(30) if equal else rng.uniform(0.1, 1, 30)
    placement, checker = plan_paths(fabric.graph, src, dst, weight), Checker(fabric.topology)
    paths = names(fabric, placement)
    for a, b, path in zip(src, dst, paths, strict=True):
        assert path in (checker.all_paths(str(fabric.nics[a]), str(fabric.nics[b])) or [[]])
    assert placement.peak == pytest.approx(checker.peak(paths, weight), rel=1e-9, abs=0)
    assert placement.lower_bound <= placement.peak * (1 + 1e-9)
    assert np.array_equal(plan_paths(fabric.graph, src, dst, weight).paths, placement.paths)


@given(SEEDS)
def test_flows_admitted_one_at_a_time_end_as_well_as_a_fresh_plan(seed):
    fabric = clos(leaves=6, spines=4, hosts_per_leaf=4)
    src, dst = permutation(np.random.default_rng(seed), fabric)
    paths = np.empty((0, 4), np.int32)
    for count in range(1, 25):
        previous = np.vstack([paths, np.full((1, 4), -1, np.int32)])
        plan = plan_paths(fabric.graph, src[:count], dst[:count], np.ones(count), previous=previous)
        paths = plan.paths
    assert Checker(fabric.topology).peak(names(fabric, plan)) == 1 / 100e9


def test_a_crowded_host_does_not_excuse_collisions_elsewhere():
    fabric = with_down(clos(leaves=8, spines=4, hosts_per_leaf=4), "leaf1:5")
    src = np.array([4, 5, 6, 7] * 5 + list(range(8, 32)), np.int32)
    dst = np.array([0] * 20 + list(range(12, 32)) + [8, 9, 10, 11], np.int32)
    paths = names(fabric, plan_paths(fabric.graph, src, dst, np.ones(len(src))))
    checker = Checker(fabric.topology)
    assert checker.peak(paths[:20]) == 7 / 100e9
    assert checker.peak(paths[20:]) == 1 / 100e9


@given(SEEDS)
def test_a_failed_link_moves_few_flows_and_no_immovable_one(seed):
    rng = np.random.default_rng(seed)
    fabric = clos(leaves=12, spines=6, hosts_per_leaf=6)
    src, dst = random_flows(rng, fabric, 200)
    before = plan_paths(fabric.graph, src, dst, np.ones(200)).paths
    broken, fixed = with_down(fabric, "leaf3:8"), rng.random(200) < 0.5
    after = plan_paths(broken.graph, src, dst, np.ones(200), previous=before, immovable=fixed).paths
    crossed = ((before >= 0) & (broken.graph.capacity_bps[before] == 0)).any(axis=1)
    moved = (before != after).any(axis=1)
    assert moved[crossed].all() and (after[:, 0] >= 0).all()
    assert moved.sum() <= 3 * crossed.sum()
    assert not (moved & fixed & ~crossed).any()


@given(SEEDS)
def test_ecmp_shares_are_those_of_an_even_split_at_each_hop(seed):
    rng = np.random.default_rng(seed)
    fabric = rough(rng)
    src, dst = random_flows(rng, fabric, 8)
    routes, checker = ecmp_routes(fabric.graph, src, dst), Checker(fabric.topology)
    for flow, (a, b) in enumerate(zip(src, dst, strict=True)):
        paths, expected = checker.all_paths(str(fabric.nics[a]), str(fabric.nics[b])), Counter()
        for path in paths:
            choices = (len({p[i] for p in paths if p[:i] == path[:i]}) for i in range(len(path)))
            expected.update(dict.fromkeys(path, 1 / math.prod(choices)))
        one = routes.take(np.array([flow]))
        found = dict(zip(fabric.path_names(one.link), one.share, strict=True))
        assert found == pytest.approx(dict(expected))
