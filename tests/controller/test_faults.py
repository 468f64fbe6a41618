"""Failures, against model switches. tests/daemon and tests/lab use real ones."""

import random

import pytest

from isn_controller.errors import InputError
from isn_controller.flows.agents import Report
from isn_controller.flows.intents import ALL_JOBS, State
from isn_controller.routing.health import Cause
from isn_controller.state import records
from isn_controller.state.restoring import obey
from isn_controller.topology.headers import Header
from tests.controller.chaos import EVENTS, Chaos
from tests.support.fabrics import clos
from tests.support.tables import Bench

TWO_TIERS = {"leaves": 2, "spines": 4, "hosts_per_leaf": 4}
THREE_TIERS = {"pods": 2, "leaves": 2, "spines": 2, "cores": 4, "hosts_per_leaf": 1}


@pytest.mark.parametrize(
    ("shape", "open_vswitch"),
    [({"leaves": 3, "spines": 3, "hosts_per_leaf": 2}, False), (THREE_TIERS, True)],
)
@pytest.mark.slow
def test_5000_events_on_each_fabric_leave_no_loop_hole_overload_or_leak(shape, open_vswitch):
    chaos = Chaos(clos(**shape), 1, open_vswitch)
    fresh = {name: dict(switch.rules) for name, switch in chaos.switches.items()}
    for count in range(1, 5001):
        chaos.happen()
        if not count % 200:
            chaos.calm_down()
            chaos.check_settled()
    assert chaos.happened.keys() == EVENTS.keys()
    while chaos.down | chaos.mute:
        chaos.mend()
    obey(chaos.controller, {})
    chaos.calm_down()
    chaos.settle(60)
    assert {name: switch.rules for name, switch in chaos.switches.items()} == fresh


@pytest.fixture
def bench():
    bench = Bench(clos(**TWO_TIERS))
    bench.flows = [bench.intent(f"h{i}", f"h{i + 4}") for i in (1, 2, 3)]
    bench.announce(*bench.flows)
    return bench


def paths(bench):
    return [bench.path(flow) for flow in bench.flows]


def out(bench):
    names, found = bench.fabric.port_names, bench.controller.network.health.out
    return {names[2 * cable]: cause for cable, cause in found.items()}


def ports_in_use(bench):
    nics = range(len(bench.fabric.nics))
    headers = [Header(a, b) for a in nics for b in nics if a != b]
    headers += [h for flow in bench.flows for h in (flow.header, flow.header.reversed())]
    return {port for header in headers for way in bench.trace(header) for port in way}


def test_a_cut_beyond_the_spine_moves_only_its_flow_and_nothing_climbs_towards_it(bench):
    before = paths(bench)
    bench.set_link(before[0][2], up=False)
    bench.settle()
    assert paths(bench)[1:] == before[1:] and len({path[1] for path in paths(bench)}) == 3
    assert not ports_in_use(bench) & {*before[0][1:3]}


def test_a_link_that_flaps_is_held_out_for_longer_each_time(bench):
    holds = []
    for _ in range(4):
        for up in (False, True):
            bench.set_link("leaf1:5", up)
            bench.settle()
        began = bench.now
        while out(bench):
            bench.run(0.25)
        holds.append(bench.now - began)
    assert holds == [0.5, 1, 2, 4]


def test_a_silent_link_is_found_and_comes_back(bench):
    port = paths(bench)[0][1]
    bench.mute = {port, bench.far[port]}
    bench.run(2)
    assert out(bench) == {port: Cause.SILENT} and port not in ports_in_use(bench)
    bench.mute = set()
    bench.run(2)
    assert not out(bench) and port in ports_in_use(bench)


@pytest.mark.parametrize(("loss", "cause"), [(0.01, None), (0.4, Cause.LOSSY)])
def test_a_link_that_loses_many_packets_is_avoided(bench, loss, cause):
    rng = random.Random(0)
    bench.carries = lambda port: port != "leaf1:5" or rng.random() > loss
    bench.run(15)
    assert out(bench).get("leaf1:5") is cause


def test_the_last_link_serves_though_it_is_drained(bench):
    obey(bench.controller, {records.DRAINED: ["spine1", "leaf1:6", "spine3"]})
    bench.settle()
    assert {path[1] for path in paths(bench)} == {"leaf1:8"}
    with pytest.raises(InputError, match="no path between leaf1 and leaf2"):
        bench.controller.network.check_drain("spine4")
    bench.set_link("leaf1:8", up=False)
    bench.settle()
    assert {way[-1] for way in bench.trace(bench.flows[0].header)} == {"leaf2:1"}


def test_unmanaged_traffic_is_taken_off_what_is_handed_out(bench):
    def carry(seconds, nic_bps, extra_bps):
        for _ in range(4 * seconds):
            for port, bps in loads(nic_bps, extra_bps).items():
                name, _, number = (port if port[0] != "h" else bench.far[port]).partition(":")
                sent, received = (counters := bench.switches[name].counters).get(
                    int(number), (0, 0)
                )
                more = int(bps / 32)
                counters[int(number)] = (
                    (sent, received + more) if port[0] == "h" else (sent + more, received)
                )
            bench.run(0.25)

    def loads(nic_bps, extra_bps):
        path = paths(bench)[0]
        own = dict.fromkeys(path, nic_bps) | {path[-1]: nic_bps + extra_bps, "h6:eth0": extra_bps}
        return {port: bps for port, bps in own.items() if port not in unread}

    unread = set()
    bench.controller.report("agent", Report(withdrawn=[f.id for f in bench.flows[1:]]), bench.now)
    del bench.flows[1:]
    carry(8, 99e9, 0)
    assert bench.rate(bench.flows[0]) > 99e9
    carry(8, 60e9, 40e9)
    assert bench.rate(bench.flows[0]) == pytest.approx(62e9, rel=0.03)
    carry(3, 60e9, 0)
    assert bench.rate(bench.flows[0]) > 99e9
    bench.switches["leaf1"].counters.clear()
    unread.update(paths(bench)[0][:2])
    carry(20, 99e9, 0)
    assert bench.rate(bench.flows[0]) > 99e9


def test_disabling_takes_away_one_jobs_pins_and_rates_or_all(bench):
    other = bench.intent("h4", "h5", job="other")
    bench.announce(other)
    assert bench.assignment(other).paced and bench.pins == 8
    for jobs, pins in ((["other"], 6), ([ALL_JOBS], 0)):
        bench.controller.set_disabled(jobs)
        bench.settle()
        assignment = bench.assignment(other)
        assert (bench.pins, assignment.paced, assignment.state) == (pins, False, State.FALLEN_BACK)
    bench.controller.set_disabled([])
    bench.settle()
    assert bench.assignment(other).paced and bench.pins == 8


def test_a_controller_filled_from_records_moves_and_writes_nothing(bench):
    bench.set_link("leaf1:8", up=False)
    bench.flows.append(bench.intent("h4", "h8", stripe_ports=(1, 2, 3)))
    bench.announce(bench.flows[-1])

    def state():
        stripes = [bench.assignment(flow).stripes for flow in bench.flows]
        return stripes, [switch.writes for switch in bench.switches.values()]

    before = state()
    assert len(before[0][-1]) == 3
    bench.start_controller(bench.stored())
    bench.run(12)
    assert state() == before


@pytest.fixture
def pods():
    bench = Bench(clos(**THREE_TIERS))
    bench.announce(*(flows := [bench.intent("h1", "h3", port) for port in (1, 2, 3)]))
    bench.flows = flows
    return bench


def test_a_broken_paths_pins_go_though_its_new_path_waits_for_a_switch(pods):
    path = pods.path(flow := pods.flows[0])
    for spine in {"spine1", "spine2"} - {path[2].partition(":")[0]}:
        pods.driver.disconnected(pods.dpid[spine])
    pods.set_link(path[4], up=False)
    pods.settle()
    assert pods.assignment(flow).state is State.PLANNED
    assert {pods.far[way[-1]] for way in pods.trace(flow.header)} == {"h3:eth0"}


def test_a_disabled_job_does_not_make_a_restart_rewrite_the_pins_of_others(pods):
    writes = [switch.writes for switch in pods.switches.values()]
    pods.start_controller(pods.stored() | {records.DISABLED: ["other"]})
    pods.run(5)
    assert [switch.writes for switch in pods.switches.values()] == writes


def test_an_observer_blames_no_link_for_beacons_that_it_does_not_send(bench):
    bench.start_controller(observe=True)
    bench.run(5)
    assert not out(bench)
