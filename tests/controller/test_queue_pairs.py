"""RoCE queue pairs on model switches. tests/lab/test_roce.py has real ones."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from isn_controller.flows.agents import Report
from isn_controller.flows.intents import Mechanism, State
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from tests.support.hashing import good_hash, routed
from tests.support.queue_pairs import ACCEPT, RoceBench

#: Every hop crosses between the two leaves.
HOSTS = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]
RING = list(zip(HOSTS, HOSTS[1:] + HOSTS[:1], strict=True))


def on_routers(topology="leaf-spine-8", **options):
    return RoceBench(routed(Fabric(load_topology(topology))), **options)


def on_openflow(topology="leaf-spine-8", **options):
    return RoceBench(Fabric(load_topology(topology)), **options)


def connect(bench, pairs, size=1, **fields):
    return [each for pair in pairs for each in bench.connect_pair(*pair, size, **fields)]


def colliding_ring(bench, **fields):
    while True:
        ring = [bench.queue_pair(*pair, nic_share=1.0, **fields) for pair in RING]
        if bench.most_on_a_link(ring) > 2:
            return ring


def cut(bench, port):
    """The routers go round it, and tell nobody."""
    bench.routers.follow([bench.fabric.link_from[port] // 2], [])


@pytest.mark.parametrize("make", [on_routers, on_openflow])
def test_a_ring_that_connects_one_hop_at_a_time_shares_no_link_and_takes_no_rule(make):
    bench = make()
    ring = connect(bench, RING)
    bench.send(ring)
    bench.run(3)
    assert bench.most_on_a_link(ring) == 1
    assert bench.knows_paths(ring)
    told = {(each.mechanism, each.state, each.paced) for each in map(bench.assignment, ring)}
    assert told == {(Mechanism.STEER, State.CONFIRMED, False)}
    assert bench.pins == 0


@pytest.mark.parametrize("seed", range(4))
def test_a_ring_stays_apart_though_early_ranks_go_on_to_other_patterns(seed):
    bench, chance = on_routers(seed=seed), random.Random(seed)
    ring, others, waiting = [], [], chance.sample(RING, len(RING))
    made = set()
    while waiting:
        ring += connect(bench, [waiting.pop()])
        ready = [host for host in HOSTS if not any(host in pair for pair in waiting)]
        pairs = sorted({(a, b) for a in ready for b in ready if a != b} - made)
        made.update(pairs)
        others += connect(bench, pairs)
    assert bench.most_on_a_link(ring) == 1
    assert bench.most_on_a_link(others) <= 5  # of 16 on 4 links; a NIC has 7


def test_a_connections_queue_pairs_are_spread_evenly():
    bench = on_routers()
    own = bench.connect_pair("h1", "h5", 8)
    assert sorted(Counter(bench.real_path(each)[1] for each in own).values()) == [2, 2, 2, 2]
    assert len({each.header for each in own}) == 8


def test_two_jobs_that_share_leaves_avoid_each_other():
    bench = on_routers()
    first = connect(bench, [("h1", "h5"), ("h2", "h6")], job="first")
    second = connect(bench, [("h3", "h7"), ("h4", "h8")], job="second")
    assert bench.most_on_a_link(first + second) == 1


def test_a_burst_is_planned_as_one(tmp_path):
    (file := tmp_path / "fabric.yaml").write_text(
        "version: 1\nclos: {leaves: 8, spines: 4, hosts_per_leaf: 4, rate: 1Gbps}"
    )
    bench = on_routers(str(file))
    hosts = [f"h{number}" for number in random.Random(3).sample(range(1, 33), 32)]
    requests = [bench.ask(src, dst) for src, dst in zip(hosts, hosts[1:] + hosts[:1], strict=True)]
    ring = [each for request in requests for each in bench.take_offers(request)]
    assert bench.most_on_a_link(ring) == 1


def test_offers_that_nobody_takes_leave_nothing_behind():
    bench = on_routers()
    first = bench.ask("h1", "h5")
    bench.settle()
    bench.run(8)
    bench.ordinals.clear()
    again = bench.ask("h1", "h5")
    bench.settle()
    offers = [bench.offers_for(request)[0] for request in (first, again)]
    paths = [bench.real_path(bench.queue_pair("h1", "h5", each.port)) for each in offers]
    assert (offers[0].turn, paths[0]) == (offers[1].turn, paths[1])
    bench.run(3)
    probes = len(bench.probed)
    bench.run(3)
    assert len(bench.probed) == probes


def test_receivers_are_told_to_stop_asking():
    bench = on_routers()
    connect(bench, [("h5", "h1"), ("h6", "h1")])
    request = bench.ask("h1", "h7", site=ACCEPT)
    bench.settle()
    assert [(each.port, each.receives) for each in bench.offers_for(request)] == [(0, True)]


def test_no_port_is_offered_where_none_could_help():
    bench = on_routers()
    bench.controller.set_disabled(["off"])
    bench.silent = {"spine1", "spine2", "spine3", "spine4"}
    requests = bench.ask("h1", "h2"), bench.ask("h1", "h5", job="off"), bench.ask("h2", "h6")
    bench.settle()
    offers = [bench.offers_for(request)[0] for request in requests]
    assert [each.port for each in offers] == [0, 0, 0]
    assert offers[0].reason == ""
    assert "disabled" in offers[1].reason
    assert "no answer came" in offers[2].reason


@pytest.mark.parametrize("topology", ["leaf-spine-8", "fat-tree-4"])
def test_an_observer_steers_nothing_and_finds_the_real_paths(topology):
    bench = on_routers(topology)
    bench.start_controller(observe=True, probe=True)
    request = bench.ask("h1", "h5")
    ring = colliding_ring(bench)
    bench.announce(*ring)
    assert bench.offers_for(request)[0].port == 0
    assert bench.knows_paths(ring)
    assert {bench.assignment(each).state for each in ring} == {State.CONFIRMED}


def test_an_observer_sends_no_probe_without_leave():
    bench = on_routers()
    bench.start_controller(observe=True)
    bench.announce(queue_pair := bench.queue_pair("h1", "h5"))
    bench.run(12)
    assert not bench.probed
    assert "--probe" in bench.assignment(queue_pair).reason
    assert not bench.assignment(queue_pair).stripes[0].path


def test_a_path_is_not_claimed_where_packets_are_sprayed():
    bench, chance = on_routers(), random.Random(0)
    bench.hash = lambda switch, packet: chance.getrandbits(32)
    bench.announce(*(ring := [bench.queue_pair(*pair) for pair in RING]))
    bench.run(5)
    assert all("not repeatable" in bench.assignment(each).reason for each in ring)


def test_paths_are_found_again_when_routers_choose_differently():
    bench = on_routers()
    ring = connect(bench, RING)
    before = list(map(bench.real_path, ring))
    bench.hash = lambda switch, packet: good_hash(switch + "again", packet)
    bench.run(4)
    assert bench.knows_paths(ring)
    for each, path in zip(ring, before, strict=True):
        is_steered = bench.assignment(each).mechanism is Mechanism.STEER
        assert is_steered == (bench.real_path(each) == path)


def test_on_routers_a_running_queue_pair_is_left_where_it_is():
    bench = on_routers()
    bench.announce(*(ring := colliding_ring(bench, why_no_offer="the agent started late")))
    assert bench.knows_paths(ring)
    told = bench.assignment(ring[0])
    assert (told.mechanism, told.reason) == (Mechanism.ECMP, "not steered: the agent started late")
    bench.controller.set_drained({bench.real_path(ring[0])[1] // 2})
    bench.run(2)
    assert bench.knows_paths(ring)
    assert "cannot be moved" in bench.assignment(ring[0]).reason


def test_a_host_that_can_move_them_is_given_ports_after_a_cut():
    bench = on_routers()
    ring = connect(bench, RING[:6], can_reconnect=True)
    bench.send(ring)
    ring = [replace(each, nic_share=1.0) for each in ring]
    cut(bench, bench.fabric.port_names[bench.real_path(ring[0])[1]])
    assert bench.most_on_a_link(ring) > 1
    for _ in range(40):
        bench.run(0.25)
        for place, each in enumerate(ring):
            told = bench.assignment(each)
            if told.state is State.CONFIRMED and told.stripes[0].src_port != each.header.src_port:
                header = each.header._replace(src_port=told.stripes[0].src_port)
                ring[place] = replace(each, header=header)
                bench.announce(ring[place])
    assert bench.most_on_a_link(ring) == 1
    assert bench.knows_paths(ring)


def test_on_openflow_only_the_busy_ones_that_collide_are_pinned():
    bench = on_openflow()
    ring = colliding_ring(bench)
    bench.announce(*(replace(each, nic_share=0.001) for each in ring))
    assert bench.pins == 0
    bench.send(ring)
    bench.run(3)
    assert bench.most_on_a_link(ring) == 1
    assert bench.knows_paths(ring)
    moved = [each for each in ring if bench.real_path(each) != bench.hashed_path(each.header)]
    assert bench.pins == len(moved) < len(ring)
    bench.controller.report("agent", Report(keep=set()), bench.now)
    bench.settle()
    assert bench.pins == 0


def test_on_openflow_they_are_kept_apart_through_a_cut():
    bench = on_openflow()
    bench.send(ring := connect(bench, RING[:6]))
    port = bench.fabric.port_names[bench.real_path(ring[0])[1]]
    cut(bench, port)
    bench.set_link(port, False)
    bench.run(3)
    assert bench.most_on_a_link(ring) == 1
    assert bench.knows_paths(ring)
    assert {bench.assignment(each).state for each in ring} == {State.CONFIRMED}


def test_a_restart_moves_none_and_pins_no_more():
    bench = on_openflow()
    bench.announce(*(ring := colliding_ring(bench)))
    paths, pins = list(map(bench.real_path, ring)), bench.pins
    bench.start_controller(bench.stored())
    bench.controller.agent_connected("agent", [], bench.now)
    bench.announce(*ring)
    bench.run(8)
    assert (list(map(bench.real_path, ring)), bench.pins) == (paths, pins)
    assert bench.knows_paths(ring)


def test_a_paced_flow_leaves_a_busy_queue_pair_its_share():
    bench = on_openflow()
    bench.announce(queue_pair := bench.queue_pair("h1", "h5", nic_share=1.0))
    bench.announce(tcp := bench.intent("h2", "h5", job="other"))
    bench.run(3)
    shared_bps = bench.rate(tcp)
    assert bench.assignment(tcp).paced and not bench.assignment(queue_pair).paced
    bench.activity(queue_pair, idle=True)
    assert bench.rate(tcp) == pytest.approx(2 * shared_bps, rel=0.01)


class Churn(RoceBench):
    """Queue pairs come, go, wake and pause, while links fail and probes are lost."""

    def __init__(self, fabric, seed):
        self.live, self.lost_share = {}, 0.0
        super().__init__(fabric, seed=seed)
        self.has_rules = bool(self.driver.switches)
        self.uplinks = [fabric.port_names[link] for link in fabric.graph.uplinks]

    def answer(self, probe):
        if self.random.random() >= self.lost_share:
            super().answer(probe)

    def happen(self):
        events = {self.connect_some: 6, self.end_some: 2, self.change_share: 4, self.change_link: 1}
        events |= {self.disable: 0.5, self.restart: 0.3, self.lose_probes: 0.5}
        self.random.choices(list(events), list(events.values()))[0]()
        for _ in range(self.random.randrange(4)):
            self.renew(0.03)
            self.step()

    def put(self, *intents):
        self.live |= {each.id: each for each in intents}
        self.controller.report("agent", Report(intents=list(intents)), self.now)

    def connect_some(self):
        ends = self.random.sample(self.fabric.nic_names, 2)
        request = self.ask(*ends, self.random.choice([1, 3]))
        for _ in range(self.random.randrange(12)):
            self.renew(0.01)
            self.step()
        for place in range(self.random.randint(0, request.size)):
            offer = self.offers.get(("agent", request.id, place))
            self.put(
                self.queue_pair(*ends, *offer[2:3], turn=offer.turn)
                if offer
                else self.queue_pair(*ends)
            )

    def some(self):
        return self.random.sample(sorted(self.live), min(len(self.live), 3))

    def end_some(self):
        for key in self.some():
            self.controller.report("agent", Report(withdrawn=[self.live.pop(key).id]), self.now)

    def change_share(self):
        shares = [0.001, 0.3, 1.0]
        self.put(
            *(replace(self.live[k], nic_share=self.random.choice(shares)) for k in self.some())
        )

    def change_link(self):
        for port in sorted(self.down):
            self.set_link(port, True)
        down = self.random.sample(self.uplinks, self.random.randrange(2))
        self.routers.follow([self.fabric.link_from[port] // 2 for port in down], [])
        for port in down:
            self.set_link(port, False)

    def disable(self):
        self.controller.set_disabled(self.random.choice([[], [], ["job"]]))

    def restart(self):
        self.new_controller(self.stored())
        for switch in self.driver.switches.values():
            self.connect(switch.name)
        self.controller.agent_connected("agent", [], self.now)
        self.controller.report("agent", Report(keep=set(self.live)), self.now)
        self.put(*self.live.values())

    def lose_probes(self):
        self.lost_share = self.random.choice([0, 0.2])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [routed, lambda fabric: fabric], ids=["routers", "openflow"])
def test_after_any_events_every_path_that_is_shown_is_the_real_one(kind, seed):
    bench = Churn(kind(Fabric(load_topology("leaf-spine-8"))), seed)
    for _ in range(2):
        for _ in range(40):
            bench.happen()
        bench.lost_share = 0
        bench.controller.set_disabled([])
        for seconds in (1, 1, 70, *[1] * 12, 70, *[1] * 4):  # holds and suspicions end
            bench.renew(seconds)
            bench.settle()
        assert bench.knows_paths(bench.live.values())
        assert {bench.assignment(each).state for each in bench.live.values()} <= {State.CONFIRMED}
        assert bench.controller.table.aggregates.live.sum() == len(bench.live)
        assert bench.pins == sum(bench.controller.count_pins())


def test_a_switch_that_is_away_does_not_stop_the_tracing_of_other_queue_pairs():
    bench = on_openflow()
    bench.run(11)
    bench.driver.disconnected(bench.dpid["leaf1"])
    ports = range(50_000, 50_300)
    bench.announce(*(stuck := [bench.queue_pair("h1", "h5", port) for port in ports]))
    bench.announce(other := bench.queue_pair("h6", "h2"))
    bench.run(20)
    assert bench.knows_paths([other])
    assert "not forwarding" in bench.assignment(stuck[0]).reason
