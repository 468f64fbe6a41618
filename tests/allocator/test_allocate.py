from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isn_controller.allocator.allocate import Flows, allocate
from isn_controller.allocator.ecmp import ecmp_routes, hashed_paths
from isn_controller.allocator.paths import plan_paths
from isn_controller.topology.clos import fat_tree
from tests.support.checker import Checker
from tests.support.fabrics import clos, random_flows, rough, with_down
from tests.support.optimality import peaks


def run(fabric, src, dst, weight=None, stripes=1, room=None, acks=False):
    count = len(src)
    no, zeros = np.zeros(count, np.bool_), np.zeros(count, np.int32)
    weight = np.ones(count) if weight is None else np.array(weight, float)
    ends = np.array(src, np.int32), np.array(dst, np.int32)
    flows = Flows(
        *ends, weight, ~no, no, zeros + np.array(stripes, np.int32), no | acks, no, zeros, zeros
    )
    return allocate(
        fabric.graph,
        flows,
        fabric.rule_room if room is None else np.full_like(fabric.rule_room, room),
    )


@pytest.mark.parametrize(("flows", "uplinks"), [(4, 3), (5, 3), (7, 4), (3, 2), (6, 3), (2, 4)])
def test_as_few_flows_are_split_as_balance_takes(flows, uplinks):
    fabric = clos(leaves=2, spines=uplinks, hosts_per_leaf=flows)
    plan = run(fabric, range(flows), range(flows, 2 * flows), stripes=4)
    assert len(plan.splits) == flows % uplinks * (flows > uplinks)
    assert plan.peak * 100e9 == pytest.approx(max(1, flows / uplinks), rel=0.01)


def test_only_flows_that_allow_it_are_split_and_none_where_nics_are_the_limit():
    fabric = clos(leaves=2, spines=3, hosts_per_leaf=4)
    whole = run(fabric, range(4), range(4, 8))
    sharing = [f for f in range(4) if (whole.paths[:, 1] == whole.paths[f, 1]).sum() == 2]
    assert not whole.splits
    allowed = [3 if f == sharing[1] else 1 for f in range(4)]
    assert list(run(fabric, range(4), range(4, 8), stripes=allowed).splits) == sharing[1:]
    roomy = clos(leaves=2, spines=3, hosts_per_leaf=4, uplink_rate="200G")
    assert not run(roomy, range(4), range(4, 8), stripes=4).splits


@given(st.integers(0, 10**6), st.integers(2, 6))
def test_stripes_are_real_paths_and_never_raise_the_peak(seed, most):
    rng = np.random.default_rng(seed)
    fabric = rough(rng)
    (src, dst), checker = random_flows(rng, fabric, 14), Checker(fabric.topology)
    plan = run(fabric, src, dst, stripes=most)
    assert plan.peak <= run(fabric, src, dst).peak * (1 + 1e-9)
    for flow, split in plan.splits.items():
        paths = [fabric.path_names(path) for path, _ in split]
        assert 1 < len(set(map(tuple, paths))) == len(paths) <= most
        assert sum(share for _, share in split) == pytest.approx(1)
        possible = checker.all_paths(str(fabric.nics[src[flow]]), str(fabric.nics[dst[flow]]))
        assert all(path in possible for path in paths)


def test_a_small_table_goes_to_the_heaviest_flows_and_the_rest_count_as_load():
    fabric = clos(leaves=2, spines=2, hosts_per_leaf=4)
    plan = run(fabric, range(4), range(4, 8), weight=[1, 5, 2, 4], room=2)
    assert plan.hashed.tolist() == [True, False, True, False]
    assert plan.peak * 100e9 == pytest.approx(5 + (1 + 2) / 2)


@given(st.integers(0, 10**6), st.integers(0, 6), st.booleans())
def test_no_switch_gets_more_rules_than_it_has_room_for(seed, room, acks):
    rng = np.random.default_rng(seed)
    fabric = rough(rng)
    (src, dst), checker, rules = random_flows(rng, fabric, 25), Checker(fabric.topology), Counter()
    plan = run(fabric, src, dst, rng.uniform(0.1, 1, 25), stripes=3, room=room, acks=acks)
    for flow, whole in enumerate(plan.paths):
        for links, _ in plan.splits.get(flow, [(whole, 1)] * int(whole[0] >= 0)):
            path = fabric.path_names(links)
            for way in [path] + [[checker.peer[port] for port in reversed(path)]] * acks:
                possible = checker.all_paths(way[0], checker.peer[way[-1]])
                for hop, port in enumerate(way):
                    choices = {other[hop] for other in possible if other[:hop] == way[:hop]}
                    rules[port.partition(":")[0]] += len(choices) > 1
    assert max(rules.values(), default=0) <= room


def test_small_hard_cases_match_the_exact_optimum():
    cases = [peaks(seed, equal=True, solver_seconds=np.inf) for seed in range(30)]
    assert [case["ISN"] for case in cases] == pytest.approx(
        [case["optimum"] for case in cases], rel=1e-4
    )
    assert any(case["least loaded"] > case["optimum"] * 1.01 for case in cases)


def test_simulated_hashing_averages_to_the_expected_shares():
    fabric = with_down(clos(**fat_tree(4)), "spine1:3", "spine8:4")
    src, dst = np.array([0], np.int32), np.array([15], np.int32)
    expected, paths = (
        ecmp_routes(fabric.graph, src, dst),
        hashed_paths(fabric.graph, src, dst, 4000),
    )
    counts = np.bincount(paths.ravel(), minlength=len(fabric.ports))
    assert counts.sum() == counts[expected.link].sum()
    assert counts[expected.link] / 4000 == pytest.approx(expected.share, abs=0.03)


def test_a_detour_ends_when_the_failure_does():
    healthy = clos(pods=2, leaves=2, spines=3, cores=3, hosts_per_leaf=1)
    graph = healthy.graph
    meshed = graph.head.copy()  # the cores must join a pod's spines for there to be a detour
    for link in graph.uplinks[graph.tier[graph.tail[graph.uplinks]] == 2]:
        meshed[link] = healthy.switch_index["core1"]
    graph = graph._replace(head=meshed)
    broken = with_down(healthy, "leaf1:2", "leaf2:3", "leaf2:4").graph._replace(head=meshed)
    flow = np.array([0], np.int32), np.array([1], np.int32), np.ones(1)
    detour = plan_paths(broken, *flow).paths
    assert (detour >= 0).sum() == 6
    assert np.array_equal(plan_paths(broken, *flow, previous=detour).paths, detour)
    assert (plan_paths(graph, *flow, previous=detour).paths >= 0).sum() == 4
