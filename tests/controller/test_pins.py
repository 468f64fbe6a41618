from dataclasses import replace

import pytest

from isn_controller.flows.agents import Report
from isn_controller.flows.enforcement import RETRY_SECONDS
from isn_controller.flows.intents import State
from isn_controller.topology.clos import fat_tree
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol
from tests.support.checker import Checker
from tests.support.fabrics import clos, with_down
from tests.support.tables import Bench


@pytest.fixture(params=[True, False], ids=["ovs", "standard"])
def bench(request):
    return Bench(clos(leaves=2, spines=4, hosts_per_leaf=4), request.param)


def crossing(bench, **fields):
    return [bench.intent(f"h{i}", f"h{i + 4}", **fields) for i in range(1, 5)]


def test_packets_and_their_acks_follow_the_plan(bench):
    for intent in (intents := crossing(bench)):
        bench.announce(intent)
    assert len({bench.path(intent)[1] for intent in intents}) == 4
    peer = Checker(bench.fabric.topology).peer
    for intent in intents:
        assert bench.assignment(intent).state is State.CONFIRMED
        assert bench.trace(intent.header) == [bench.path(intent)]
        assert bench.trace(intent.header.reversed()) == [
            [peer[p] for p in bench.path(intent)[::-1]]
        ]
        assert len(bench.trace(intent.header._replace(src_port=7))) == 4


def test_pins_go_in_downstream_first_and_count_only_once_confirmed():
    bench = Bench(clos(**fat_tree(4)))
    intent = bench.intent("h1", "h16", protocol=Protocol.UDP)
    bench.controller.report("agent", Report(intents=[intent]), bench.now)
    written = []
    for _ in range(2):
        written += bench.step()
        assert bench.assignment(intent).state is State.PLANNED
    assert bench.step() == []
    assert bench.assignment(intent).state is State.CONFIRMED
    assert written == [port.partition(":")[0] for port in bench.path(intent)[2:0:-1]]


def test_a_pinned_flow_falls_back_to_ecmp_when_its_port_dies(bench):
    bench.announce(intent := bench.intent("h1", "h5"))
    ways = bench.trace(intent.header, dead=[bench.path(intent)[1]])
    assert len(ways) == 3 and all(way[-1] == "leaf2:1" for way in ways)


@pytest.mark.parametrize("how", ["withdrawn", "snapshot", "lease"])
def test_pins_and_their_groups_go_with_the_job(bench, how):
    def tables():
        return [(dict(switch.rules), set(switch.groups)) for switch in bench.switches.values()]

    before = tables()
    bench.announce(*(intents := crossing(bench)))
    assert bench.pins == 8
    reports = {
        "withdrawn": Report(withdrawn=[i.id for i in intents]),
        "snapshot": Report(keep=set()),
    }
    bench.controller.report("agent", reports.get(how, Report()), bench.now)
    bench.settle(3.1 if how == "lease" else 0)
    assert tables() == before


def test_repeating_intents_or_changing_activity_writes_nothing(bench):
    bench.announce(*(intents := crossing(bench)))
    assignments = [bench.assignment(intent) for intent in intents]
    writes = [switch.writes for switch in bench.switches.values()]
    bench.announce(*intents)
    assert [bench.assignment(intent) for intent in intents] == assignments
    bench.activity(intents[0], idle=True)
    assert [switch.writes for switch in bench.switches.values()] == writes


def test_flows_that_no_match_tells_apart_share_one_pin(bench):
    a, b = (bench.intent("h1", "h5", 0, id=name, protocol=Protocol.UDP) for name in "ab")
    bench.announce(a, b)
    assert bench.path(a) == bench.path(b) and bench.pins == 1
    bench.controller.report("agent", Report(withdrawn=["a"]), bench.now)
    bench.settle()
    assert bench.trace(b.header._replace(src_port=4242)) == [bench.path(b)]


def test_a_full_table_leaves_the_flow_on_ecmp_until_there_is_room(bench):
    bench.switches["leaf1"].pin_limit = 3
    bench.announce(*(intents := crossing(bench)))
    (left,) = [i for i in intents if bench.assignment(i).state is State.FALLEN_BACK]
    assert bench.assignment(left).reason == "leaf1 refused the rule: table full"
    assert len(bench.trace(left.header)) == 4 and bench.pins == 6
    bench.switches["leaf1"].pin_limit = None
    bench.now += RETRY_SECONDS
    bench.announce()
    assert len({bench.trace(intent.header)[0][1] for intent in intents}) == 4
    assert bench.assignment(left).state is State.CONFIRMED


def test_a_new_controller_keeps_base_rules_and_ends_unclaimed_pins_after_a_lease(bench):
    bench.announce(*crossing(bench))
    writes = [switch.writes for switch in bench.switches.values()]
    bench.start_controller()
    bench.settle(2.9)
    assert [switch.writes for switch in bench.switches.values()] == writes
    bench.settle(0.2)
    assert bench.pins == 0 and len(bench.trace(bench.intent("h1", "h5").header)) == 4


def test_a_switch_that_returns_empty_gets_its_pins_back(bench):
    bench.announce(intent := bench.intent("h1", "h5"))
    bench.switches["leaf1"].rules.clear()
    bench.switches["leaf1"].groups.clear()
    bench.connect("leaf1")
    bench.settle()
    assert bench.trace(intent.header) == [bench.path(intent)]


def test_flows_that_cannot_be_placed_say_why_and_disturb_no_other():
    topology = with_down(clos(leaves=4, spines=2, hosts_per_leaf=1), "leaf4:2", "leaf4:3").topology
    switches = tuple(s._replace(dpid=None) if s.name == "leaf3" else s for s in topology.switches)
    bench = Bench(Fabric(replace(topology, switches=switches)))
    reasons = {
        bench.intent("h1", "h3"): "",
        bench.intent("h1", "h4"): "no live up-and-down path joins leaf1 and leaf4",
        bench.intent("h3", "h1"): "leaf3 chooses the path, and has no dpid",
        bench.intent("h2", "h1", can_pin=False): "its intent does not allow pinning",
    }
    bench.announce(*reasons)
    assert {intent: bench.assignment(intent).reason for intent in reasons} == reasons
    assert [round(bench.rate(intent) / 1e9) for intent in reasons] == [100, 0, 50, 50]


def test_each_phase_of_a_job_is_balanced_on_its_own(bench):
    first = crossing(bench, port=1, phase=1)[:2]
    second = crossing(bench, port=2, phase=2)
    for intent in (*first, *second):
        bench.announce(intent)
    assert len({bench.path(intent)[1] for intent in first}) == 2
    assert len({bench.path(intent)[1] for intent in second}) == 4


def test_a_striped_flow_pins_each_of_its_ports_and_gives_them_back():
    bench = Bench(clos(leaves=2, spines=3, hosts_per_leaf=4), headroom=0)
    bench.announce(*(intents := crossing(bench, stripe_ports=(2001, 2002, 2003))))
    (split,) = [intent for intent in intents if len(bench.assignment(intent).stripes) > 1]
    assignment = bench.assignment(split)
    assert assignment.state is State.CONFIRMED
    assert [stripe.src_port for stripe in assignment.stripes] == [1000, 2001, 2002]
    for stripe in assignment.stripes:
        taken = bench.trace(split.header._replace(src_port=stripe.src_port))
        assert taken == [bench.fabric.path_names(stripe.path)]
    assert [bench.rate(intent) for intent in intents] == pytest.approx([75e9] * 4)
    gone = next(intent for intent in intents if intent != split)
    bench.controller.report("agent", Report(withdrawn=[gone.id]), bench.now)
    bench.settle()
    assert len(bench.assignment(split).stripes) == 1 and bench.pins == 6


def test_a_stripes_port_can_pass_to_a_flow_of_its_own():
    bench = Bench(clos(leaves=2, spines=3, hosts_per_leaf=4))
    bench.announce(*(intents := crossing(bench, stripe_ports=(2001, 2002))))
    claims = crossing(bench, port=2001)
    bench.announce(*claims)
    for intent in (*intents, *claims):
        assert bench.trace(intent.header) == [bench.path(intent)]


def test_a_rule_budget_is_kept_and_a_heavier_flow_takes_a_lighter_ones_place():
    bench = Bench(clos(leaves=2, spines=4, hosts_per_leaf=4, max_rules=2))
    for switch in bench.switches.values():
        switch.pin_limit = 2
    light, middle, heavy = (bench.intent(f"h{i}", f"h{i + 4}", weight=i) for i in (1, 2, 3))
    bench.announce(light, middle)
    path = bench.path(middle)
    bench.announce(heavy)
    assert "has room for 2 rules" in bench.assignment(light).reason
    assert bench.path(middle) == path and bench.trace(heavy.header) == [bench.path(heavy)]


def test_an_immovable_flow_keeps_its_path():
    bench = Bench(clos(leaves=3, spines=2, hosts_per_leaf=2))
    pairs = [("h1", "h3"), ("h4", "h5"), ("h2", "h6"), ("h3", "h1"), ("h5", "h4"), ("h6", "h2")]
    paths = {}
    for pair in pairs:
        bench.announce(intent := bench.intent(*pair, immovable=True))
        paths[intent] = bench.path(intent)
    assert {intent: bench.path(intent) for intent in paths} == paths
    assert Checker(bench.fabric.topology).peak(list(paths.values())) == 2 / 100e9
    bench.announce(*(replace(intent, immovable=False) for intent in paths))
    assert (
        Checker(bench.fabric.topology).peak([bench.path(intent) for intent in paths]) == 1 / 100e9
    )


def test_flows_that_share_a_header_keep_their_pins_until_the_last_has_gone(bench):
    bench.announce(*(intents := [bench.intent("h1", "h5", 0, id=str(n)) for n in range(500)]))
    path, pins = bench.path(intents[-1]), bench.pins
    bench.controller.report("agent", Report(keep={"499"}), bench.now)
    bench.settle()
    assert (bench.path(intents[-1]), bench.pins) == (path, pins) and pins
    bench.controller.report("agent", Report(keep=set()), bench.now)
    bench.settle()
    assert bench.pins == 0
