"""Queue pairs that share a header, change their kind, have no port, or meet a pin or a cut."""

from dataclasses import replace

import pytest

from isn_controller.flows.agents import Report
from isn_controller.flows.intents import Mechanism, State
from tests.controller.test_queue_pairs import (
    RING,
    colliding_ring,
    connect,
    cut,
    on_openflow,
    on_routers,
)
from tests.support.hashing import good_hash


def with_any_port(intent, **fields):
    return replace(intent, header=intent.header._replace(src_port=0), **fields)


def shows_no_wrong_path(bench, queue_pair):
    told = bench.assignment(queue_pair)
    return told.state is not State.CONFIRMED or bench.knows_paths([queue_pair])


def test_a_busy_one_counts_though_an_idle_one_has_its_header():
    bench = on_openflow()
    ring = colliding_ring(bench)
    bench.announce(*(replace(each, id=f"idle {each.id}", nic_share=0.001) for each in ring))
    bench.announce(*ring)
    bench.run(3)
    assert bench.most_on_a_link(ring) == 1


def test_a_flow_that_becomes_a_queue_pair_is_traced():
    bench = on_routers()
    queue_pair = bench.queue_pair("h1", "h5")
    bench.announce(replace(queue_pair, qp_number=0))
    bench.announce(queue_pair)
    assert bench.knows_paths([queue_pair])


def test_a_queue_pair_that_becomes_a_plain_flow_is_pinned():
    bench = on_openflow()
    bench.announce(queue_pair := bench.queue_pair("h1", "h5"))
    bench.announce(plain := replace(queue_pair, qp_number=0))
    assert bench.assignment(plain).mechanism is Mechanism.PIN


def test_one_that_joins_a_plain_flows_header_is_traced_when_that_has_gone():
    bench = on_routers()
    queue_pair = bench.queue_pair("h1", "h5")
    bench.announce(replace(queue_pair, id="plain", qp_number=0))
    bench.announce(queue_pair)
    bench.controller.report("agent", Report(withdrawn=["plain"]), bench.now)
    bench.settle()
    assert bench.knows_paths([queue_pair])


def test_idle_ones_with_no_known_port_take_no_pin():
    bench = on_openflow()
    bench.announce(*(with_any_port(bench.queue_pair(*pair)) for pair in RING))
    assert bench.pins == 0
    bench.announce(busy := with_any_port(bench.queue_pair("h1", "h5", nic_share=1.0)))
    assert bench.assignment(busy).mechanism is Mechanism.PIN


@pytest.mark.parametrize("pin_first", [False, True])
def test_no_path_is_confirmed_that_a_pin_for_the_whole_pair_overrules(pin_first):
    bench = on_openflow()
    own = [bench.queue_pair("h1", "h5") for _ in range(8)]
    whole = with_any_port(own[0], id="whole", qp_number=0, nic_share=1.0)
    for intents in ([whole], own) if pin_first else (own, [whole]):
        bench.announce(*intents)
    bench.run(2)
    assert bench.pins
    assert all(shows_no_wrong_path(bench, each) for each in own)
    bench.controller.report("agent", Report(withdrawn=["whole"]), bench.now)
    bench.run(12)
    assert bench.knows_paths(own)
    assert {bench.assignment(each).state for each in own} == {State.CONFIRMED}


def test_a_search_that_a_cut_interrupts_still_ends_with_a_port():
    bench = on_routers()
    request = bench.ask("h1", "h5", 4)
    bench.silent = {"spine1", "spine2", "spine3", "spine4"}
    for _ in range(4):
        bench.renew(0.01)
        bench.step()
    bench.silent = set()
    link = int(bench.fabric.graph.uplinks[0])
    cut(bench, bench.fabric.port_names[link])
    bench.controller.set_drained({link // 2})
    bench.settle()
    assert sum(bool(each.port) for each in bench.offers_for(request)) >= 3


def test_an_observer_shows_one_that_could_be_moved_where_it_is():
    bench = on_routers()
    bench.start_controller(observe=True, probe=True)
    bench.announce(*(ring := colliding_ring(bench, can_reconnect=True)))
    bench.run(2)
    assert bench.knows_paths(ring)


def test_no_port_is_offered_that_a_pin_for_the_whole_pair_would_overrule():
    bench = on_openflow()
    bench.announce(with_any_port(bench.queue_pair("h1", "h5"), qp_number=0, nic_share=1.0))
    request = bench.ask("h1", "h5")
    bench.settle()
    (offer,) = bench.offers_for(request)
    assert offer.port == 0
    assert "all source ports" in offer.reason


def test_a_path_that_could_not_be_traced_again_is_confirmed_only_with_a_pin():
    bench = on_openflow()
    bench.send(ring := connect(bench, RING))
    bench.silent = {"spine1", "spine2", "spine3", "spine4"}
    bench.hash = lambda switch, packet: good_hash(switch + "again", packet)
    for name in ("leaf1", "leaf2"):
        bench.controller.learning.forget(bench.fabric.switch_index[name], bench.now)
    bench.run(3)
    assert all(shows_no_wrong_path(bench, each) for each in ring)


def test_a_search_for_an_offer_is_not_taken_for_that_of_a_flow():
    bench = on_routers()
    request = bench.ask("h1", "h5")
    bench.settle()
    flow = bench.queue_pair("h1", "h5", 1, qp_number=0, nic_share=1.0, can_reconnect=True)
    bench.announce(flow)
    assert bench.assignment(flow).state is State.CONFIRMED
    assert bench.assignment(flow).stripes[0].src_port != bench.offers_for(request)[0].port
    assert bench.follows_plan(flow)


def test_a_burst_is_handed_to_steering_over_several_steps(monkeypatch):
    monkeypatch.setattr("isn_controller.flows.offers._SEARCHES_PER_STEP", 2)
    bench = on_routers()
    request = bench.ask("h1", "h5", 8)
    bench.renew(0.05)
    bench.step()
    assert len(bench.controller._enforcement.steering._searches) == 2
    bench.settle()
    assert all(each.port for each in bench.offers_for(request))


def test_many_turns_at_once_are_planned_over_several_steps():
    bench = on_routers()
    requests = [bench.ask("h1", "h2") for _ in range(200)]
    bench.step()
    assert len(bench.offers) == 64
    bench.settle()
    assert len(bench.offers) == len(requests)
