"""Learning hashes on model routers. tests/lab/test_routed.py has real ones."""

import random
from collections import Counter

import numpy as np
import pytest

from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.flows.intents import State
from isn_controller.state.restoring import restore
from isn_controller.steering.hashes import Kind
from isn_controller.steering.hops import ProbeKey
from isn_controller.steering.linear import LinearFit, NotLinearError
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol
from tests.support.fabrics import clos
from tests.support.hashing import good_hash, routed
from tests.support.silicon import SiliconBench, count_alone, crc16, crc32, crc_by_tier, unnumbered

TWO_TIERS = {"leaves": 4, "spines": 16, "hosts_per_leaf": 16}
THREE_TIERS = {"pods": 2, "leaves": 2, "spines": 8, "cores": 64, "hosts_per_leaf": 8}
SMALL = {"leaves": 2, "spines": 4, "hosts_per_leaf": 4}


def make(shape=TWO_TIERS, hash=crc16, studied=True, **options):
    bench = SiliconBench(unnumbered(clos(**shape)), hash, **options)
    if studied:
        bench.attach_agents()
        bench.rest(3)
    return bench


def steer_ring(bench, seed=0, **fields):
    nics = len(bench.fabric.nics)
    intents = bench.ring(random.Random(seed).sample(range(nics), nics), f"job{seed}", **fields)
    bench.step()
    bench.run_until(lambda: State.PLANNED not in bench.view().state, 30)
    return intents, bench.wire_paths(intents)


def kinds(bench, start="leaf"):
    switches = bench.fabric.topology.switches
    hashes = bench.controller.learning.hashes.items()
    return {own.kind for switch, own in hashes if switches[switch].name.startswith(start)}


def key(port, src=0):
    return ProbeKey(0, src, Header(src, 9, Protocol.UDP, port, ROCE_PORT), 2)


@pytest.mark.parametrize("choices", [2, 8, 64])
@pytest.mark.parametrize("reduce", ["modulo", "threshold"])
def test_a_fit_predicts_every_port_of_a_pair_that_it_has_one_answer_for(choices, reduce):
    chance = random.Random(choices)
    order = chance.sample(range(100, 100 + choices), choices)

    def link_of(port, src):
        value = crc32("leaf", bytes([src]) + port.to_bytes(2, "big"))
        return order[value % choices if reduce == "modulo" else value * choices >> 32]

    fit = LinearFit()
    for port in chance.sample(range(0xC000, 0x10000), 12 * choices + 50):
        fit.observe(key(port), link_of(port, 0))
    assert fit.is_trusted and fit.predict(key(0xC123, 7)) is None
    fit.observe(key(0xC000, 7), link_of(0xC000, 7))
    ports = np.arange(0xC000, 0x10000, 7)
    links = np.array([link_of(port, 7) for port in ports.tolist()])
    assert [fit.predict(key(port, 7)) for port in ports.tolist()] == links.tolist()
    assert fit.sift(key(0, 7), order[1], ports, True).hits.tolist() == list(
        ports[links == order[1]]
    )


@pytest.mark.parametrize("choices", [2, 3, 4, 48, 63, 64])
def test_no_fit_is_trusted_for_a_hash_that_is_not_linear(choices):
    hashes = [good_hash] if choices & choices - 1 == 0 else [good_hash, crc16, crc32]
    for seed in range(20):
        for hash in hashes:
            fit = LinearFit()
            with pytest.raises(NotLinearError):
                for port in random.Random(seed).sample(range(0xC000, 0x10000), 400):
                    fit.observe(key(port), hash(str(seed), port.to_bytes(2, "big")) % choices)
                    assert not fit.is_trusted


@pytest.mark.parametrize(
    ("shape", "hash"),
    [
        (TWO_TIERS, crc16),
        (TWO_TIERS, good_hash),
        (THREE_TIERS, crc_by_tier),
        (THREE_TIERS, good_hash),
    ],
)
@pytest.mark.parametrize("studied", [False, True])
def test_a_ring_gets_links_of_its_own_whatever_the_hash(shape, hash, studied):
    bench = make(shape, hash, studied)
    intents, paths = steer_ring(bench)
    assert len(paths) == len(intents)
    assert count_alone(paths) >= len(intents) - 2 * (hash is good_hash and shape is THREE_TIERS)
    assert bench.busiest_second() < 100
    assert kinds(bench) == {Kind.NOT_LINEAR if hash is good_hash else Kind.LINEAR} or not studied
    loads = np.bincount(
        [link for path in paths for link in path], minlength=len(bench.fabric.ports)
    )
    assert np.allclose(bench.controller.table.loads.placed, loads)


def test_tcp_flows_and_their_acks_are_steered_by_a_fit():
    bench = make(SMALL)
    intents, paths = steer_ring(bench, protocol=Protocol.TCP, port=80)
    assert count_alone(paths) == len(intents)
    for intent, path in zip(intents, paths, strict=True):
        (header,) = bench.on_the_wire(intent)
        assert bench.hashed_path(header.reversed()) == tuple(link ^ 1 for link in reversed(path))


def test_one_crc_in_both_tiers_leaves_one_core_for_each_spine_and_flows_take_it():
    bench = make(THREE_TIERS, crc16)
    intents, paths = steer_ring(bench)
    assert len(paths) == len(intents)
    assert max(Counter(path[1] for path in paths).values()) == 1
    before = bench.wire_paths(intents)
    bench.announce(bench.intent("h1", "h2"))
    assert bench.wire_paths(intents) == before


@pytest.mark.parametrize("shape", [SMALL, TWO_TIERS, THREE_TIERS])
@pytest.mark.parametrize("size", [1, 16])
def test_a_pair_of_nics_on_a_learnt_fabric_takes_four_probes_a_hop_at_most(shape, size):
    bench = make(shape, crc_by_tier)
    bench.probed.clear()
    made = bench.take_offers(bench.ask("h2", bench.fabric.nic_names[-2], size))
    assert all(each.turn for each in made) and bench.knows_paths(made)
    assert 0 < max(Counter(key.switch for _, key in bench.probed).values()) <= 4


def test_queue_pairs_get_the_best_path_found_before_their_ranks_stop_waiting():
    bench = make(TWO_TIERS, good_hash)
    names = bench.fabric.nic_names
    nics = random.Random(0).sample(names, len(names))
    requests = [bench.ask(*pair) for pair in zip(nics, nics[1:] + nics[:1], strict=True)]
    assert bench.run_until(lambda: len(bench.offers) == len(requests), 1) < 1
    made = [each for request in requests for each in bench.take_offers(request)]
    assert bench.knows_paths(made) and count_alone(list(map(bench.real_path, made))) >= 0.8 * len(
        made
    )


def test_a_fit_outlasts_a_restart_and_is_tested_again():
    bench = make()
    cold = len(bench.probed)
    stored = bench.stored()
    assert sum(key.startswith("fits/") for key in stored) == 4
    bench.start_controller(stored)
    assert Kind.LINEAR not in kinds(bench)
    bench.probed.clear()
    bench.attach_agents()
    bench.rest(3)
    assert kinds(bench) == {Kind.LINEAR} and len(bench.probed) < cold


def test_a_stored_fit_of_a_router_that_has_changed_is_replaced():
    bench = make()
    stored = bench.stored()
    bench.hash = crc32
    bench.start_controller(stored)
    intents, paths = steer_ring(bench)
    assert count_alone(paths) == len(intents)
    bench.attach_agents()
    bench.rest(3)
    assert kinds(bench) == {Kind.LINEAR}


@pytest.mark.parametrize("studied", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_stored_fit_in_which_two_links_have_changed_places_is_not_relied_on(seed, studied):
    bench = make({"leaves": 2, "spines": 64, "hosts_per_leaf": 2}, seed=seed)
    stored = bench.stored()
    order = bench.order
    bench.order = lambda *group: [*order(*group)[1::-1], *order(*group)[2:]]
    bench.start_controller(stored)
    if studied:
        bench.attach_agents()
        bench.rest(3)
    for pair in ("h1", "h3"), ("h2", "h4"), ("h3", "h1"), ("h4", "h2"):
        assert bench.knows_paths(bench.take_offers(bench.ask(*pair, 16)))


@pytest.mark.parametrize("port", [ROCE_PORT, 80])
@pytest.mark.parametrize(("shape", "changed"), [(TWO_TIERS, "leaf"), (THREE_TIERS, "spine")])
def test_flows_on_found_paths_are_checked_and_steered_again(shape, changed, port):
    bench = make(shape, good_hash)
    intents = bench.ring(random.Random(1).sample(range(32), 16), port=port)
    bench.rest(15)
    bench.hash = lambda name, packet: good_hash(name + "x" * name.startswith(changed), packet)
    bench.rest(15)
    assert len(bench.wire_paths(intents)) == len(intents)


def test_a_new_controller_counts_the_probes_that_the_old_one_has_just_sent():
    bench = make(SMALL | {"hosts_per_leaf": 64}, good_hash, studied=False)
    bench.ring(random.Random(0).sample(range(128), 128))
    bench.rest(0.4)
    old = bench.controller.learning
    bench.new_controller(bench.stored())
    bench.controller.learning.take_over(old, bench.now)
    bench.rest(2)
    assert bench.controller.learning.probes.sent and 90 < bench.busiest_second() < 100


def test_spines_are_studied_again_after_a_failure():
    bench = make(THREE_TIERS, crc_by_tier, studied=False)
    bench.silent = {name for name in bench.switches if name.startswith("core")}
    bench.attach_agents()
    bench.rest(10)
    assert len(bench.controller.studies.failures) == 16
    bench.silent = set()
    bench.rest(65)
    assert kinds(bench, "spine") == {Kind.LINEAR} and not bench.controller.studies.failures


def test_a_leaf_is_studied_when_its_uplinks_return():
    bench = make(SMALL, studied=False)
    health = bench.controller.network.health
    links = [bench.fabric.link_from[f"leaf1:{port}"] for port in (6, 7, 8)]
    for is_up in (False, True):
        for link in links:
            health.port(link, is_up, bench.now)
        bench.step()
        bench.attach_agents()
        bench.rest(4)
    assert bench.controller.learning.hashes[0].kind is Kind.LINEAR


def test_a_lost_probe_does_not_make_a_hash_of_the_number_look_like_spraying():
    bench = make(SMALL, studied=False)
    bench.hashes_number = True
    answer = bench.answer
    is_lost = iter([False, True])
    bench.answer = lambda probe: (probe.key.qp_number and next(is_lost, False)) or answer(probe)
    bench.attach_agents()
    bench.rest(5)
    assert kinds(bench) == {Kind.QUEUE_PAIR_NUMBER}


@pytest.mark.parametrize(
    "damage", [{"relations": ["zz"]}, {"relations": ["3" + "0" * 8]}, {"links": 1}]
)
def test_a_damaged_fit_is_left_out(damage):
    bench = make(SMALL)
    stored = bench.stored()
    stored["fits/leaf1"][0] |= damage
    bench.new_controller()
    assert list(restore(bench.controller, stored, bench.now).damaged) == ["fits/leaf1"]


def test_a_fit_that_is_wrong_for_new_pairs_is_caught_before_a_flow_relies_on_it():
    """The first NIC of each leaf, from which it is studied, meets a CRC. No other does."""
    bench = make(hash=lambda s, packet: (crc16 if packet[3] == 1 else good_hash)(s, packet))
    assert kinds(bench) == {Kind.LINEAR}
    intents = bench.ring(random.Random(0).sample(range(64), 64))
    bench.run_until(lambda: len(bench.wire_paths(intents)) == len(intents), 20)
    assert count_alone(bench.wire_paths(intents)) == len(intents)


@pytest.mark.parametrize("is_told", [False, True])
def test_a_group_that_loses_a_member_is_steered_without_a_fit_until_it_returns(is_told):
    bench = make(TWO_TIERS | {"hosts_per_leaf": 12})
    intents, paths = steer_ring(bench)
    link = next(path[1] for path in paths if len(path) > 2)
    for dead in ([link // 2], []):
        bench.routers.follow(dead, [])
        if is_told:
            bench.controller.network.health.port(link, not dead, bench.now)
        bench.rest(15)
        paths = bench.wire_paths(intents)
        assert count_alone(paths) == len(intents)
    assert kinds(bench) == {Kind.LINEAR}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Kind.QUEUE_PAIR_NUMBER, "the hash of leaf1 takes in the queue pair's number"),
        (Kind.NOT_REPEATABLE, "as when packets are sprayed"),
    ],
)
@pytest.mark.parametrize("studied", [False, True])
def test_a_fabric_that_no_port_can_steer_is_left_alone_and_named(kind, cause, studied):
    chance = random.Random(0)
    sprays = kind is Kind.NOT_REPEATABLE
    bench = make(SMALL, (lambda *_: chance.getrandbits(16)) if sprays else crc16, studied=False)
    bench.hashes_number = not sprays
    if studied:
        bench.attach_agents()
    bench.rest(3)
    requests = [bench.ask("h1", "h5")]
    bench.rest(1)
    requests.append(bench.ask("h2", "h6"))
    bench.rest(1)
    offers = [bench.offers_for(request)[0] for request in requests]
    assert [offer.port for offer in offers] == [0, 0] and cause in offers[1].reason
    assert bench.controller.learning.hashes[0].kind is kind
    bench.probed.clear()
    bench.rest(30)
    assert not bench.probed


def test_tcp_is_still_steered_where_roce_is_hashed_by_its_number():
    bench = make(SMALL, studied=False)
    bench.hashes_number = True
    bench.attach_agents()
    bench.rest(3)
    intents, paths = steer_ring(bench, protocol=Protocol.TCP, port=80)
    assert count_alone(paths) == len(intents)


def test_probes_slow_down_to_what_a_policer_lets_through():
    bench = make(SMALL | {"hosts_per_leaf": 64}, good_hash, studied=False, policer=20)
    intents, paths = steer_ring(bench)
    assert len(paths) == len(intents)
    late = [at for times in bench.expired_at.values() for at in times if at > 3]
    assert 10 < len(late) / 4 / (max(late) - 3) < 30


def test_a_silent_router_is_named_and_slows_no_other():
    bench = make(SMALL, studied=False)
    bench.silent = set(bench.switches)
    bench.attach_agents()
    bench.rest(3)
    assert bench.controller.studies.failures[0] == "8 of 8 probes of leaf1 failed: no answer came"
    bench.silent = {"spine1"}
    bench.rest(65)
    assert kinds(bench) == {Kind.LINEAR}
    assert not bench.controller.learning.probes.budget.policed


@pytest.mark.parametrize("settings", [{"observe": True}, {}])
def test_nothing_is_studied_without_leave_or_while_isn_is_disabled(settings):
    bench = make(SMALL, studied=False)
    bench.start_controller(**settings)
    if not settings:
        bench.controller.set_disabled([""])
    bench.attach_agents()
    bench.rest(3)
    assert not bench.probed


PARALLEL = {"leaves": 2, "spines": 2, "parallel": 2, "hosts_per_leaf": 4}


@pytest.mark.parametrize("how", ["addresses", "port names"])
def test_parallel_links_are_told_apart_by_their_addresses_or_names(how):
    bench = SiliconBench(
        (routed if how == "addresses" else unnumbered)(clos(**PARALLEL)), good_hash
    )
    bench.names_ports = how == "port names"
    intents, paths = steer_ring(bench, 1)
    assert count_alone(paths) == len(intents)


@pytest.mark.parametrize("hash", [crc16, good_hash])
def test_what_was_learnt_before_bgp_took_a_link_back_steers_no_later_job(hash):
    bench = make(SMALL, hash, studied=False)
    pairs = [(f"h{i}", f"h{i + 4}") for i in range(1, 5)]
    bench.routers.follow([bench.fabric.link_from["leaf1:8"] // 2], [])  # its port is up
    bench.attach_agents()
    for pair in pairs[:3]:
        bench.connect_pair(*pair, job="first")
    bench.withdraw_all()
    bench.rest(5)
    bench.routers.follow([], [])
    bench.rest(5)
    made = [bench.connect_pair(*pair, job="second")[0] for pair in pairs[:3]]
    assert bench.knows_paths(made) and bench.most_on_a_link(made) == 1


def test_parallel_links_that_look_alike_are_said_to_and_queue_pairs_still_reach_their_routers():
    bench = make(PARALLEL, good_hash)
    made = [bench.connect_pair(f"h{i}", f"h{i + 4}")[0] for i in range(1, 5)]
    spines = Counter(bench.fabric.graph.head[bench.real_path(each)[1]] for each in made)
    assert sorted(spines.values()) == [2, 2]
    diagnosed = Pairs(bench.controller, bench.view(), 10, bench.now).of_job("job")
    assert diagnosed and not any(pair.path for pair in diagnosed)
    bench.announce(flow := bench.intent("h1", "h5", can_reconnect=True))
    for each in (*made, flow):
        _, _, state, reason, *_ = bench.assignment(each)
        assert state is State.FALLEN_BACK and "answers from one address for its 2 links" in reason
