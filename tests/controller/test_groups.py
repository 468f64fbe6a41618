"""Groups whose digests collide. tests/daemon has two of them in a real bridge."""

from itertools import permutations

import pytest

from isn_controller.flows.intents import State
from isn_controller.southbound.openflow import groups
from tests.support.fabrics import clos
from tests.support.tables import Bench


@pytest.mark.parametrize("open_vswitch", [True, False])
def test_pins_take_their_own_ports_even_if_all_digests_are_one(monkeypatch, open_vswitch):
    monkeypatch.setattr(groups, "cookie", lambda _: 0x0FFFFFFE)  # ids wrap round, too
    bench = Bench(clos(leaves=2, spines=4, hosts_per_leaf=4), open_vswitch)
    intents = [bench.intent(f"h{i}", f"h{i + 4}") for i in (1, 2, 3, 4)]
    for order in list(permutations(intents))[::5]:
        bench.start_controller()
        for intent in order:
            bench.announce(intent)
        bench.run(11)
        for intent in intents:
            assert bench.assignment(intent).state is State.CONFIRMED
            assert bench.trace(intent.header) == [bench.path(intent)]
        assert all(s.groups.keys() == s.used_groups() for s in bench.switches.values())
