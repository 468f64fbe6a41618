from itertools import pairwise

import pytest

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.choices import Ring
from isn_lab.workloads.catalogue import rails
from isn_lab.workloads.programs import Step, Task, WrongResultError


def hops(name, ring, hosts_together):
    (nics,) = rails(Fabric(load_topology(name)), ring)
    return sum(a // hosts_together != b // hosts_together for a, b in pairwise([*nics, nics[0]]))


def test_rings_cross_at_every_hop_or_as_seldom_as_can_be():
    assert hops("leaf-spine-8", Ring.CROSSING, 4) == 8
    assert hops("leaf-spine-8", Ring.LEAF, 4) == 2
    assert hops("fat-tree-4", Ring.CROSSING, 4) == 16


class DeafRank:
    rank, size = 0, 2

    def __getattr__(self, operation):
        return lambda *arguments, **options: None


@pytest.mark.parametrize("operation", ["all_reduce", "all_to_all", "gather"])
def test_a_wrong_result_is_caught(operation):
    with pytest.raises(WrongResultError):
        Task(DeafRank(), Step(operation, 64)).perform()
