"""What a flow table that is nearly full takes in."""

import pytest

from isn_controller.errors import InputError
from isn_controller.flows import agents
from isn_controller.flows.intents import STANDING, Intent
from isn_controller.topology.headers import Header
from tests.support.assembled import make_controller
from tests.support.fabrics import clos


def intents(job, ports):
    return [Intent(f"{job}{port}", job, "ring", Header(0, 1, src_port=port)) for port in ports]


def test_accepted_standing_intents_are_admitted_though_an_agent_took_their_room(monkeypatch):
    monkeypatch.setattr(agents, "MAX_FLOWS", 4)
    controller = make_controller(clos(leaves=2, spines=2, hosts_per_leaf=1))
    holders = controller.agents
    standing = intents("standing", [1, 2, 3])
    holders.check_room({"standing": standing})

    # While the order is being stored, an agent fills the table.
    controller.report("agent", agents.Report(intents=intents("agent", range(11, 16))), 0.0)
    holders.step(0.0)
    assert controller.table.count == 4

    controller.stand("standing", standing)
    holders.step(0.0)
    assert holders.rows[STANDING + "standing"].keys() == {intent.id for intent in standing}
    assert holders.refused == {"agent": {"agent15": "the controller may hold 4 flows, and it does"}}
    with pytest.raises(InputError, match="may hold 4 flows"):
        holders.check_room({"later": intents("later", [21])})
