import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isn_controller.allocator.paths import plan_paths
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from tests.support.checker import Checker
from tests.support.fabrics import clos, random_flows, rough


@given(st.integers(0, 10**6), st.integers(1, 120))
def test_rates_are_feasible_and_max_min_fair(seed, count):
    rng = np.random.default_rng(seed)
    fabric = rough(rng)
    src, dst = random_flows(rng, fabric, count)
    weight = rng.choice([1, 1, 3, 0.01, 0.7], count)
    demand = np.where(rng.random(count) < 0.3, rng.uniform(1e9, 60e9, count), np.inf)
    paths = plan_paths(fabric.graph, src, dst, weight).paths
    rates = fair_rates(Routes.of_paths(paths), fabric.graph.capacity_bps, weight, demand).rate_bps
    named = [fabric.path_names(path) for path in paths]
    Checker(fabric.topology).assert_max_min_fair(named, rates, weight, demand)


@pytest.mark.parametrize("rates", [[60e9, 60e9], [40e9, 60e9], [40e9, 40e9]])
def test_the_checker_refuses_too_much_unfair_and_too_little(rates):
    checker = Checker(clos(leaves=1, spines=1, hosts_per_leaf=3).topology)
    paths = [["h1:eth0", "leaf1:3"], ["h2:eth0", "leaf1:3"]]
    checker.assert_max_min_fair(paths, [50e9, 50e9], [1, 1])
    with pytest.raises(AssertionError):
        checker.assert_max_min_fair(paths, rates, [1, 1])
