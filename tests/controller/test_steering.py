import random
from collections import Counter
from dataclasses import replace

import pytest

from isn_controller.flows.agents import Report
from isn_controller.flows.intents import Mechanism, State, flow_label
from isn_controller.steering import probes, search
from isn_controller.topology.clos import fat_tree
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol
from tests.support.fabrics import clos
from tests.support.hashing import HashingBench, crc16, good_hash, routed

TWO_TIERS = {"leaves": 2, "spines": 4, "hosts_per_leaf": 4}
CRC16 = {"polynomial": "0x1021"}


@pytest.fixture(params=["openflow", "routed"])
def build(request):
    def build(shape=TWO_TIERS, hash=good_hash):
        fabric = clos(**shape)
        return HashingBench(routed(fabric) if request.param == "routed" else fabric, hash)

    build.routed = request.param == "routed"
    return build


def crossing(bench, **fields):
    half = len(bench.fabric.nics) // 2
    return [
        bench.intent(f"h{i}", f"h{i + half}", can_reconnect=True, **fields)
        for i in range(1, half + 1)
    ]


def assert_steered(bench, intents):
    for intent in intents:
        assert bench.assignment(intent)[1:4] == (Mechanism.STEER, State.CONFIRMED, "")
        assert bench.follows_plan(intent)
    assert bench.pins == 0


def assert_not_steered(bench, intent, routed, cause):
    _, mechanism, state, reason, *_ = bench.assignment(intent)
    assert cause in reason
    pinned, hashed = (Mechanism.PIN, State.CONFIRMED), (Mechanism.ECMP, State.FALLEN_BACK)
    assert (mechanism, state) == (hashed if routed else pinned)
    assert bench.on_the_wire(intent) == [intent.header]
    assert routed or bench.trace(intent.header) == [bench.path(intent)]


@pytest.mark.parametrize(
    "shape", [TWO_TIERS, fat_tree(4), TWO_TIERS | {"spines": 2, "parallel": 2}]
)
def test_the_hash_takes_each_flow_and_its_acks_down_the_planned_path(build, shape):
    bench = build(shape)
    bench.announce(*(intents := crossing(bench)))
    assert_steered(bench, intents)
    links = Counter(port for intent in intents for port in bench.path(intent))
    assert max(links.values()) == 1
    for intent in intents:
        (header,) = bench.on_the_wire(intent)
        back = tuple(link ^ 1 for link in reversed(bench.hashed_path(header)))
        assert bench.hashed_path(header.reversed()) == back


def test_stripes_get_a_port_each_and_need_no_room_for_rules(build):
    bench = build(TWO_TIERS | {"spines": 3, "max_rules": 0})
    bench.announce(*(intents := crossing(bench, stripe_ports=(1001, 1002, 1003))))
    assert_steered(bench, intents)
    assert sorted(len(bench.on_the_wire(intent)) for intent in intents) == [1, 1, 1, 3]


def test_what_was_learnt_is_not_asked_again(build):
    bench = build()
    bench.announce(*(intents := crossing(bench)))
    bench.controller.report("agent", Report(keep=set()), bench.now)
    bench.settle()
    bench.probed.clear()
    bench.announce(*intents)
    assert_steered(bench, intents)
    assert bench.probed == []


def test_a_taken_port_is_replaced_on_the_same_path(build):
    bench = build()
    bench.announce(intent := crossing(bench)[0])
    path, taken = bench.path(intent), set()
    for _ in range(5):
        taken.add(bench.on_the_wire(intent)[0].src_port)
        bench.announce(replace(intent, taken_ports=frozenset(taken)))
        assert_steered(bench, [intent])
        assert bench.path(intent) == path
    assert len(taken) == 5


def test_queue_pairs_that_differ_in_nothing_get_ports_and_labels_of_their_own(build):
    bench = build()
    fields = {"protocol": Protocol.UDP, "can_reconnect": True}
    bench.announce(
        *(intents := [bench.intent("h1", "h5", 0, id=f"{i}", **fields) for i in range(8)])
    )
    assert_steered(bench, intents)
    assert len({bench.on_the_wire(intent)[0] for intent in intents}) == 8
    assert set(Counter(bench.path(intent)[1] for intent in intents).values()) == {2}


def test_a_flow_label_gives_its_port_by_the_rule_of_roce():
    for port in range(0xC000, 0x10000):
        label = flow_label(port)
        assert 0 < label < 1 << 20 and 0xC000 | (label & 0x3FFF) ^ label >> 14 == port


def test_a_hash_that_is_not_repeatable_is_found_out(build):
    chance = random.Random(0)
    bench = build(hash=lambda switch, packet: chance.getrandbits(16))
    bench.announce(*(intents := crossing(bench)))
    for intent in intents:
        assert_not_steered(bench, intent, build.routed, "the hash of leaf1 is not repeatable")


def test_a_hash_of_the_addresses_alone_is_found_out(build):
    bench = build(hash=lambda switch, packet: good_hash("", packet[:4]) // 4 * 4)
    bench.announce(*(intents := crossing(bench)))
    lucky, *others = sorted(intents, key=lambda intent: bench.assignment(intent).reason)
    assert bench.follows_plan(lucky)
    for intent in others:
        assert_not_steered(bench, intent, build.routed, "leaf1 ignores the source port")


def test_on_polarised_tiers_a_flow_is_pinned_or_else_keeps_the_first_hop_of_its_plan(build):
    bench = build(fat_tree(4), lambda switch, packet: good_hash("", packet))
    bench.announce(*(intents := crossing(bench)))
    refused = [intent for intent in intents if bench.assignment(intent).reason]
    assert bool(refused) != build.routed
    for intent in intents:
        if intent in refused:
            assert_not_steered(bench, intent, False, "is polarised")
        else:
            assert bench.follows_plan(intent)
    assert max(Counter(bench.path(intent)[1] for intent in intents).values()) == 1


def test_unanswered_probes_end_soon_and_are_tried_again_ever_later(build):
    bench = build()
    bench.silent = set(bench.switches)
    bench.announce(intent := crossing(bench)[0])
    assert_not_steered(bench, intent, build.routed, "failed: no answer came")
    assert len(bench.probed) <= 32 and bench.now < 1.5
    bench.silent = set()
    bench.settle(11)
    assert bench.assignment(intent).mechanism is (
        Mechanism.STEER if build.routed else Mechanism.PIN
    )


def test_routers_without_addresses_are_not_probed():
    fabric = routed(clos(**TWO_TIERS))
    links = tuple(link._replace(ips=None) for link in fabric.topology.links)
    bench = HashingBench(Fabric(replace(fabric.topology, links=links)))
    bench.announce(intent := crossing(bench)[0])
    assert_not_steered(bench, intent, True, "to probe leaf1, give the link at leaf1:")
    assert bench.probed == []


@pytest.mark.parametrize("declared", [None, CRC16])
def test_a_change_of_hash_is_learnt_again(build, declared):
    bench = build(TWO_TIERS | {"hash": declared}, crc16)
    bench.announce(*(intents := crossing(bench)))
    bench.hash = good_hash
    assert not all(map(bench.follows_plan, intents))
    for dpid in bench.driver.switches:
        bench.connect(bench.driver.switches[dpid].name)
    for _ in range(3):
        bench.settle(1)
    assert_steered(bench, intents)


def test_a_flow_keeps_a_port_that_still_fits():
    bench = HashingBench(clos(**TWO_TIERS))
    bench.announce(*(intents := crossing(bench)))
    before = list(map(bench.on_the_wire, intents))
    bench.connect("leaf1")
    bench.settle()
    assert list(map(bench.on_the_wire, intents)) == before


def test_a_declared_crc_is_checked_once_and_then_computed(build):
    shape = {"leaves": 2, "spines": 32, "hosts_per_leaf": 32}
    probed = {}
    for name, declared in (("right", CRC16), ("wrong", CRC16 | {"seed": 1}), ("none", None)):
        bench = build(shape | {"hash": declared}, crc16)
        for intent in (intents := crossing(bench, protocol=Protocol.UDP)):
            bench.announce(intent)
        assert_steered(bench, intents)
        probed[name] = len(bench.probed)
    assert 24 <= probed["right"] < probed["none"] == probed["wrong"]


def test_a_crc_that_is_right_for_the_first_pair_by_chance_is_not_believed(build):
    swapped = CRC16 | {"fields": ["dst_ip", "src_ip", "protocol", "src_port", "dst_port"]}
    for first in range(1, 5):
        bench = build(TWO_TIERS | {"spines": 2, "hash": swapped}, crc16)
        fields = {"protocol": Protocol.UDP, "can_reconnect": True}
        intents = [bench.intent(f"h{first}", "h5", 0, id=f"{i}", **fields) for i in range(40)]
        intents += [bench.intent(f"h{i}", f"h{j}", **fields) for i in (1, 2, 3) for j in (6, 7, 8)]
        bench.announce(*intents[:40])
        for intent in intents[40:]:
            bench.announce(intent)
        assert_steered(bench, intents)


def test_flows_wait_for_a_switch_that_is_slow_to_connect():
    bench = HashingBench(clos(**TWO_TIERS))
    bench.driver.disconnected(101)
    bench.announce(*(intents := crossing(bench)))
    bench.settle(5)
    assert bench.probed == [] and bench.assignment(intents[0]).state is State.PLANNED
    bench.connect("spine1")
    bench.settle()
    assert_steered(bench, intents)


def test_the_probes_of_a_withdrawn_job_are_not_sent(build):
    bench = build({"leaves": 2, "spines": 16, "hosts_per_leaf": 32})
    bench.controller.report("agent", Report(intents=crossing(bench)), bench.now)
    bench.step()
    sent = len(bench.probed)
    bench.controller.report("agent", Report(keep=set()), bench.now)
    bench.settle()
    assert len(bench.probed) == sent > 0


@pytest.mark.parametrize("wide", [("h1", "h5", 0, 80), ("h1", "h5", 0, 0), ("h5", "h1", 0, 0)])
def test_a_pin_for_all_ports_would_overrule_steering_so_the_flow_is_pinned(wide):
    bench = HashingBench(clos(**TWO_TIERS))
    bench.announce(intent := crossing(bench)[0])
    other = bench.intent(*wide[:3])
    bench.announce(replace(other, header=other.header._replace(dst_port=wide[3])))
    assert_not_steered(bench, intent, False, "another intent covers all source ports")


def test_probes_are_bounded_in_number_and_rate(build):
    # No port takes the flows that are planned onto the last of a spine's cores.
    bench = build(
        fat_tree(8), lambda switch, p: good_hash(switch, p) % (3 if "spine" in switch else 4)
    )
    bench.announce(*(intents := crossing(bench)))
    mechanisms = {bench.assignment(intent).mechanism for intent in intents}
    assert mechanisms == ({Mechanism.STEER} if build.routed else {Mechanism.STEER, Mechanism.PIN})
    by_pair = Counter(frozenset(question.header[:2]) for _, question in bench.probed)
    assert max(by_pair.values()) <= search.MAX_PROBES
    tenths = Counter((int(now * 10), question.switch) for now, question in bench.probed)
    assert max(tenths.values()) <= probes.SWITCH_BURST + probes.SWITCH_RATE / 10
    assert (
        probes.TOTAL_BURST < len(bench.probed) <= probes.TOTAL_BURST + probes.TOTAL_RATE * bench.now
    )


def test_random_comings_and_goings_leave_every_flow_on_its_path(build):
    rng, bench, held = random.Random(1), build(TWO_TIERS | {"spines": 3}), {}
    for turn in range(150):
        src, dst = rng.sample([f"h{i}" for i in range(1, 9)], 2)
        intent = bench.intent(src, dst, can_reconnect=rng.random() < 0.8, stripe_ports=(7, 8))
        report = Report(intents=[intent])
        held[intent.id] = intent
        if len(held) > 10:
            report.withdrawn = [held.pop(next(iter(held))).id]
            report.intents = [intent] if intent.id in held else []
        bench.controller.report("agent", report, bench.now)
        for _ in range(rng.randrange(3)):
            bench.step()
            bench.renew(0.005)
        if turn % 10 == 9:
            bench.settle()
            for intent in held.values():
                assert bench.assignment(intent).state is not State.PLANNED
                assert not intent.can_reconnect or bench.follows_plan(intent)
    bench.controller.report("agent", Report(keep=set()), bench.now)
    bench.settle(5)
    bench.probed.clear()
    bench.settle(5)
    assert bench.pins == 0 and bench.probed == []


def test_a_flow_that_finds_its_link_dead_is_steered_round_it_at_once():
    bench = HashingBench(routed(clos(**TWO_TIERS)))
    bench.announce(intent := crossing(bench)[0])
    dead = bench.path(intent)[1]
    bench.routers.follow([bench.fabric.port_names.index(dead) // 2], [])
    for _ in range(4):  # routers are asked again once a second, and the back-off is 10 s
        bench.renew(1)
        bench.settle()
    assert_steered(bench, [intent])
    assert dead not in bench.path(intent)
