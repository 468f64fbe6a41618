"""Many agents at once. How long they wait is in benchmarks/load.py."""

import asyncio

import pytest

from isn_common.descriptors import allow_more_descriptors
from tests.support.clients import Operator
from tests.support.crowd import announce_at_once, echoing, fabric, permutations
from tests.support.processes import eventually


@pytest.mark.slow
def test_1024_agents_are_all_confirmed_and_no_switch_is_neglected():
    allow_more_descriptors()
    shape = "leaves: 8, spines: 2, hosts_per_leaf: 128"
    with fabric(shape, "--lease", 30) as (_, process), echoing(process) as echoes:
        asyncio.run(announce_at_once(process.address, permutations(1024, 2)))
        before = len(echoes)
        eventually(lambda: len(echoes) > before)
        flows = Operator(process.address).flows()
        assert [flow["state"] for flow in flows] == ["confirmed"] * 2048
        assert "disconnected" not in process.said()
