"""How a run's measurements are judged."""

import pytest

from isn_lab.results.run import is_cpu_bound


@pytest.mark.parametrize(
    ("vswitchd_cpu", "machine_cpu", "busiest_load", "bound"),
    [
        (0.84, 0.74, 0.37, True),
        (0.0, 0.99, 0.85, True),
        (0.72, 0.4, 0.1, True),
        (0.84, 0.74, 0.97, False),
        (1.0, 1.0, 0.97, False),
        (0.3, 0.3, 0.1, False),
    ],
)
def test_the_cpu_is_the_limit_when_it_is_busy_and_the_links_are_not(
    vswitchd_cpu, machine_cpu, busiest_load, bound
):
    assert is_cpu_bound(vswitchd_cpu, machine_cpu, busiest_load) is bound
