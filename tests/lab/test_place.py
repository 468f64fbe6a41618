"""`isn place` beside a live controller. benchmarks/place.py runs its advice, and times it."""

import pytest

from tests.lab import placed
from tests.lab.flows import announced

pytestmark = pytest.mark.lab


def test_the_hosts_of_a_job_that_the_controller_sees_are_not_advised(leaf_spine):
    with announced(leaf_spine, [32_100]):
        advice = placed.advice(leaf_spine, "--gpus", 6)
    assert advice["nodelist"] == "h[2-7]"
