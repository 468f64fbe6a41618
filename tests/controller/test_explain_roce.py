"""Collisions, faulty links and dead ranks under RoCE jobs, and look-alikes, on model switches.

tests/lab/test_roce.py and benchmarks/blame.py have NCCL on real ones.
"""

from collections import Counter

import numpy as np
import pytest

from isn_controller.diagnosis.roce import survey
from isn_controller.flows import ended
from isn_controller.state.admin import NotFoundError
from tests.support.fabrics import clos
from tests.support.hashing import routed
from tests.support.roce_jobs import ERROR, RunningBench

TWO_TIERS = {"leaves": 2, "spines": 4, "hosts_per_leaf": 4}
THREE_TIERS = {"pods": 2, "leaves": 2, "spines": 2, "cores": 4, "hosts_per_leaf": 2}
#: Every hop crosses between the two leaves, or the two pods.
HOSTS = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]
FABRICS = pytest.mark.parametrize(
    ("shape", "is_routed"),
    [(TWO_TIERS, True), (TWO_TIERS, False), (THREE_TIERS, True), (THREE_TIERS, False)],
    ids=["routers", "openflow", "three-tiers-routers", "three-tiers-openflow"],
)


@pytest.fixture
def make():
    made = []

    def make(shape=TWO_TIERS, is_routed=True, **settings):
        fabric = clos(**shape)
        made.append(RunningBench(routed(fabric) if is_routed else fabric, **settings))
        return made[-1]

    yield make
    for bench in made:
        bench.close()


def start_ring(bench, seconds=6, **fields):
    """No two of its connections share a link."""
    used = set()
    ring = []
    for pair in zip(HOSTS, HOSTS[1:] + HOSTS[:1], strict=True):
        ring.append(bench.connect_over(*pair, lambda path: fits(path, used), **fields))
        used.update(bench.hashed_path(ring[-1].sender.intent.header))
    bench.wait(seconds)
    return ring


def fits(path, used):
    return used.isdisjoint(path)


def share_a_link(bench, first=None, second=None):
    """Return two connections from one leaf that the hash puts on one path."""
    one = bench.connect_over("h1", "h5", **first or {})
    middle = bench.hashed_path(one.sender.intent.header)[1:-1]
    other = bench.connect_over("h2", "h6", lambda path: path[1:-1] == middle, **second or {})
    bench.wait(12)
    return one, other


def cables(bench, finding):
    return {bench.fabric.link_from[port] // 2 for port in finding.links}


def blamed(bench, answer):
    kinds = "failed_link", "degraded_link", "stalled"
    findings = [each for each in (*answer.causes, *answer.notes) if each.kind in kinds]
    return {cable for each in findings for cable in cables(bench, each)}


def die(bench, failing):
    failing.state = ERROR
    bench.wait(0.3)
    bench.end()
    bench.wait(3)


@FABRICS
def test_a_healthy_ring_is_not_the_networks_fault(make, shape, is_routed):
    bench = make(shape, is_routed)
    start_ring(bench)
    answer = bench.explained()
    assert (answer.verdict, answer.causes, answer.notes) == ("none", [], [])
    assert answer.probes and answer.measured_flows == 16
    assert not bench.concerns()


def test_a_job_that_computes_most_of_the_time_is_healthy_too(make):
    bench = make()
    start_ring(bench, 10, when=lambda now: now % 3 < 1)
    assert bench.explained().verdict == "none"


@FABRICS
@pytest.mark.parametrize("hop", [1, -2])
@pytest.mark.parametrize("fault", ["slow", "lossy", "dead"])
def test_a_faulty_link_is_told_from_the_others_of_its_path(make, shape, is_routed, hop, fault):
    bench = make(shape, is_routed)
    ring = start_ring(bench, 3)
    link = bench.links_of(ring[2].sender)[hop]
    if fault == "dead":
        bench.dead.add(link)
    else:
        (bench.speed if fault == "slow" else bench.loss)[link] = 0.5 if fault == "slow" else 0.04
    bench.wait(5)
    answer = bench.explained()
    assert blamed(bench, answer) == {link // 2}
    assert answer.verdict == ("failed_link" if fault == "dead" else "degraded_link")


@pytest.mark.parametrize("is_routed", [True, False])
def test_a_link_between_the_upper_tiers_is_named(make, is_routed):
    bench = make(THREE_TIERS, is_routed)
    link = bench.links_of(start_ring(bench, 3)[0].sender)[3]
    bench.speed[link] = 0.5
    bench.wait(5)
    assert blamed(bench, bench.explained()) == {link // 2}


def test_a_loss_that_only_makes_the_job_pause_is_found(make):
    bench = make()
    link = bench.links_of(start_ring(bench, when=lambda now: now < 6)[0].sender)[1]
    bench.loss[link] = 0.02
    bench.wait(4)
    sent = bench.controller.learning.probes.sent
    assert "only `isn explain` sends the probes" in str(bench.explained_without_probes().unseen)
    assert bench.controller.learning.probes.sent == sent
    assert blamed(bench, bench.explained()) == {link // 2}
    assert blamed(bench, bench.explained_without_probes()) == {link // 2}
    bench.wait(61)
    assert not blamed(bench, bench.explained_without_probes())


def test_a_collision_is_explained_alike_with_probes_and_without(make):
    bench = make()
    share_a_link(bench)
    quiet, probed = bench.explained_without_probes(), bench.explained()
    assert quiet.verdict == probed.verdict == "collision"
    assert quiet.causes[0].links == probed.causes[0].links


@pytest.mark.parametrize("is_crossed", [True, False])
@pytest.mark.parametrize("driver", ["mlx5_core", "ice"])  # the second hides its packet counts
def test_rising_errors_name_a_link_of_the_job_though_no_probe_is_lost(make, is_crossed, driver):
    bench = make()
    bench.nic_driver = driver
    connection = bench.connect_over("h1", "h5")
    bench.wait(6)
    link = bench.links_of(connection.sender)[1] if is_crossed else bench.fabric.link_from["leaf1:4"]
    counts = np.array([[40.0], [0], [0], [0]])
    bench.controller.network.errors.count(np.array([link]), counts, 8, bench.now + 60, bench.now)
    assert blamed(bench, bench.explained()) == ({link // 2} if is_crossed else set())


@pytest.mark.parametrize("is_beside_a_failure", [True, False])
def test_a_queue_where_queue_pairs_crowd_beside_a_failure_is_no_slow_link(
    make, is_beside_a_failure
):
    bench = make()
    link = bench.links_of(share_a_link(bench)[0].sender)[1]
    bench.speed[link] = 0.7
    if is_beside_a_failure:
        uplinks = {bench.fabric.link_from[f"leaf1:{port}"] for port in (5, 6)} - {link}
        bench.controller.network.health.port(uplinks.pop(), False, bench.now)
    bench.wait(15)
    assert (link // 2 in blamed(bench, bench.explained())) != is_beside_a_failure


def test_a_queue_that_unmeasured_senders_explain_is_no_slow_link(make):
    bench = make()
    _, other = share_a_link(bench, {}, {"job": "other"})
    for end in other.ends:
        end.sampled.sent = end.sampled.received = None
    bench.wait(12)
    assert not blamed(bench, bench.explained())


def test_a_dead_link_is_named_after_the_job_and_its_agents_have_gone(make):
    bench = make()
    ring = start_ring(bench)
    bench.dead.add(link := bench.links_of(ring[0].sender)[2])
    bench.wait(25)
    die(bench, ring[0].sender)
    for nic in bench.agents:
        bench.lose_agent(nic)
    bench.wait(120)
    answer = bench.explained()
    assert answer.verdict == "failed_link" and answer.summary.startswith("The job ended 2 min ago")
    assert blamed(bench, answer) == {link // 2}
    assert f"h1:eth0/{ring[0].sender.intent.qp_number}" in answer.causes[0].queue_pairs
    assert [each.kind for each in bench.concerns()] == ["stalled", "queue_pairs_failed"]


@pytest.mark.parametrize("way", ["sender", "receiver"])
def test_with_no_probes_the_paths_give_a_set_on_the_way_that_lost_packets(make, way):
    bench = make()
    one = bench.connect_over("h1", "h5")
    while bench.links_of(one.sender)[1] == bench.links_of(one.receiver)[2] ^ 1:
        bench.end()
        one = bench.connect_over("h1", "h5")
    bench.wait(5)
    bench.silent = set(bench.switches)
    bench.dead.add(bench.links_of(getattr(one, way))[1])
    bench.wait(3)
    die(bench, one.sender)
    for nic in bench.agents:
        bench.lose_agent(nic)
    (cause,) = bench.explained().causes
    assert cause.links == bench.fabric.path_names(bench.links_of(getattr(one, way)))
    assert "The paths leave 4 links" in cause.text
    assert ("ACKs were lost" in cause.text) == (way == "receiver")


def test_queue_pairs_that_go_on_clear_their_links(make):
    bench = make()
    one = bench.connect_over("h1", "h5")
    path = bench.links_of(one.sender)
    bench.connect_over("h1", "h6", lambda other: other[1] != path[1], job="b")
    bench.connect_over("h2", "h5", lambda other: other[1] != path[1], job="c")
    bench.wait(5)
    bench.silent = set(bench.switches)
    bench.dead.add(path[2])
    bench.wait(4)
    assert blamed(bench, bench.explained()) <= {path[1] // 2, path[2] // 2}
    assert path[2] // 2 in blamed(bench, bench.explained())


def test_a_hosts_own_cable_is_named(make):
    bench = make()
    link = bench.links_of(start_ring(bench)[0].sender)[0]
    bench.dead |= {link, link ^ 1}
    bench.wait(5)
    assert blamed(bench, bench.explained()) == {link // 2}


@pytest.mark.parametrize("with_its_agent", [False, True])
def test_the_peers_of_a_dead_rank_blame_its_host_and_no_link(make, with_its_agent):
    bench = make()
    ring = start_ring(bench)
    if with_its_agent:
        bench.lose_agent(bench.fabric.nic("h5"))
        ring[0].receiver.ended_at = ring[1].sender.ended_at = bench.now
    else:
        bench.end(ring[0].receiver, ring[1].sender)
    bench.wait(20)
    die(bench, ring[0].sender)
    answer = bench.explained()
    assert (answer.verdict, answer.causes[0].hosts) == ("failed_host", ["h5"])
    assert not blamed(bench, answer)


def test_a_host_that_loses_only_its_agent_is_no_dead_rank(make):
    bench = make()
    start_ring(bench)
    bench.lose_agent(bench.fabric.nic("h5"))
    bench.wait(20)
    answer = bench.explained()
    assert (answer.flows, answer.causes) == (14, [])


def test_queue_pairs_that_fail_with_no_time_to_retry_blame_no_link_outright(make):
    bench = make()
    one = bench.connect_over("h1", "h5")
    other = bench.connect_over("h1", "h5", lambda path: path == bench.links_of(one.sender))
    bench.wait(5)
    for each in (one, other):
        each.sender.sent += 10
        each.sender.state = ERROR
    bench.end()
    bench.wait(3)
    for nic in bench.agents:
        bench.lose_agent(nic)
    answer = bench.explained()
    assert answer.verdict == "stalled" and "An error in the program" in answer.causes[0].text


def test_a_late_sample_does_not_clear_the_link_that_died_before_it(make):
    bench = make()
    one = bench.connect_over("h1", "h5")
    path = bench.links_of(one.sender)
    other = bench.connect_over("h2", "h6", lambda other: other[1:-1] == path[1:-1], job="b")
    bench.wait(5)
    other.receiver.sampling = 80, (bench.rounds - 1) % 80
    bench.wait(1)
    bench.silent = set(bench.switches)
    bench.dead.add(path[1])
    bench.wait(12)
    assert path[1] // 2 in blamed(bench, bench.explained())


def test_a_link_that_was_drained_long_ago_is_not_blamed_for_a_new_stall(make):
    bench = make()
    bench.controller.set_drained({(drained := bench.fabric.link_from["leaf1:8"]) // 2})
    bench.routers.follow([drained // 2], [])
    bench.wait(60)
    one = bench.connect_over("h1", "h5")
    bench.lose_agent(bench.fabric.nic("h5"))
    bench.wait(8)
    bench.dead.add(link := bench.links_of(one.sender)[1])
    bench.wait(5)
    one.sender.state = ERROR
    bench.wait(3)
    assert cables(bench, bench.explained().causes[0]) == {link // 2}


@pytest.mark.parametrize(("trouble", "amount"), [("policed", 0.1), ("answer_seconds", 0.1)])
def test_a_router_that_rations_or_delays_its_answers_has_no_faulty_links(make, trouble, amount):
    bench = make()
    start_ring(bench)
    bench.speed = dict.fromkeys(bench.fabric.graph.nic_link.tolist(), 0.5)
    getattr(bench, trouble)["spine2"] = amount
    bench.wait(5)
    assert not blamed(bench, bench.explained())


def test_a_job_that_waits_or_ends_with_nothing_in_flight_blames_nobody(make):
    bench = make()
    start_ring(bench, 16, when=lambda now: now < 5)
    answer = bench.explained()
    assert answer.verdict == "unknown" and "all that it sent has arrived" in answer.summary
    bench.end()
    bench.wait(3)
    answer = bench.explained()
    assert (answer.verdict, answer.causes, bench.concerns()) == ("ended", [], [])


def test_a_new_run_does_not_inherit_the_failures_of_its_namesake(make):
    bench = make()
    ring = start_ring(bench)
    bench.dead.add(bench.links_of(ring[0].sender)[1])
    bench.wait(4)
    die(bench, ring[0].sender)
    bench.dead.clear()
    bench.wait(5)
    start_ring(bench)
    answer = bench.explained()
    assert (answer.verdict, answer.flows, answer.notes) == ("none", 16, [])


def test_ended_jobs_are_forgotten_in_time_or_to_make_room(make, monkeypatch):
    monkeypatch.setattr(ended, "MOST_KEPT", 20)
    monkeypatch.setattr(ended, "KEPT_SECONDS", 30)
    bench = make()
    for job in ("first", "second"):
        start_ring(bench, 11, job=job)
        bench.end()
    bench.wait(3)
    with pytest.raises(NotFoundError):
        bench.explained("first")
    assert bench.explained("second").verdict == "ended"
    bench.wait(30)
    with pytest.raises(NotFoundError):
        bench.explained("second")
    assert not bench.controller.agents.ended.samples


def test_a_router_that_never_answers_or_loses_answers_everywhere_is_no_faulty_link(make):
    bench = make()
    start_ring(bench)
    bench.silent = {"spine2", "leaf1"}
    assert not blamed(bench, bench.explained())
    bench.silent = set()
    bench.loss = dict.fromkeys(bench.fabric.graph.uplinks.tolist(), 0.03)
    assert not blamed(bench, bench.explained())


@pytest.mark.parametrize("settings", [{}, {"observe": True, "probe": True}])
def test_a_collision_is_named_with_its_link_and_queue_pairs(make, settings):
    bench = make(**settings)
    one, other = share_a_link(bench, {"why_no_offer": "no controller"}, {"job": "other"})
    answer = bench.explained()
    (cause,) = answer.causes
    assert answer.verdict == "collision" and cause.cost == pytest.approx(0.5, abs=0.05)
    assert cause.links == bench.fabric.path_names(bench.links_of(one.sender)[1:-1])
    numbers = [each.sender.intent.qp_number for each in (one, other)]
    assert cause.queue_pairs == [f"h1:eth0/{numbers[0]}", f"h2:eth0/{numbers[1]}"]
    assert cause.jobs == ["other"] and "are idle" in cause.text
    assert not blamed(bench, answer)
    concerns = {each.kind: each for each in bench.concerns()}
    assert concerns["collision"].subject == cause.links[0]
    assert concerns["not_steered"].text.endswith("1 busy queue pair not steered: no controller")


@pytest.mark.parametrize("period", [1, 2, 7])
def test_queue_pairs_that_take_turns_on_a_link_do_not_collide(make, period):
    bench = make()
    share_a_link(
        bench,
        {"when": lambda now: now % period < period / 2},
        {"when": lambda now: now % period >= period / 2, "job": "other"},
    )
    answer = bench.explained()
    assert not answer.causes and not answer.notes and not bench.concerns()


def test_a_collision_shows_though_the_job_mostly_computes(make):
    bench = make()
    share_a_link(bench, *[{"when": lambda now: now % 3 < 1}] * 2)
    (cause,) = bench.explained().causes
    assert cause.kind == "collision" and cause.cost == pytest.approx(1 / 6, abs=0.05)


def test_credits_and_one_nics_own_queue_pairs_are_no_collision(make):
    bench = make()
    path = bench.links_of(bench.connect_over("h1", "h5").sender)
    bench.connect_over("h1", "h5", lambda other: other == path)
    while bench.links_of(bench.connect_over("h6", "h2").receiver)[1] != path[1]:
        bench.end(*bench.connections[-1].ends)
    bench.wait(8)
    assert not bench.explained().causes


def test_full_uplinks_are_a_bottleneck_and_no_collision(make):
    bench = make({"leaves": 2, "spines": 1, "hosts_per_leaf": 4})
    share_a_link(bench)
    assert bench.explained().verdict == "bottleneck"


def test_a_link_that_the_routers_have_left_is_not_called_idle(make):
    bench = make()
    ring = start_ring(bench)
    link = bench.links_of(ring[0].sender)[1]
    beyond = bench.fabric.port_names[bench.links_of(ring[0].sender)[2]]
    bench.routers.follow([link // 2], [])
    bench.wait(15)
    answer = bench.explained()
    assert answer.verdict == "failed_link"
    assert blamed(bench, answer) == {link // 2, bench.fabric.link_from[beyond] // 2}
    assert cables(bench, answer.causes[0]) == blamed(bench, answer)  # neither is named alone


def test_a_link_that_leads_only_to_a_dead_one_is_not_called_idle(make):
    bench = make(is_routed=False)
    start_ring(bench, can_pin=False)
    bench.set_link("leaf2:5", False)
    bench.wait(12)
    answer = bench.explained()
    assert answer.verdict == "failed_link" and len(answer.causes) > 1
    assert not any("leaf1:5" in cause.text for cause in answer.causes)


def test_an_observer_sends_no_probe_without_leave(make):
    bench = make(observe=True)
    one, _ = share_a_link(bench)
    answer = bench.explained()
    assert answer.verdict == "unknown" and "--probe" in " ".join(answer.unseen)
    bench.dead.add(bench.links_of(one.sender)[1])
    bench.wait(12)
    answer = bench.explained()
    assert answer.verdict == "stalled" and not blamed(bench, answer)
    assert not bench.probed


def test_pinned_queue_pairs_links_are_probed_with_other_headers(make):
    bench = make(is_routed=False)
    connections = share_a_link(bench)
    assert bench.pins  # the bench checks each probe against them
    for each in connections:
        bench.speed = {(link := bench.links_of(each.sender)[1]): 0.5}
        bench.wait(6)
        assert blamed(bench, bench.explained()) == {link // 2}


def test_probes_stay_within_a_rate_that_routers_answer(make):
    bench = make({"leaves": 8, "spines": 8, "hosts_per_leaf": 4})
    for host in range(32):
        bench.connect_over(f"h{host + 1}", f"h{(host + 4) % 32 + 1}")
    bench.wait(4)
    bench.probed.clear()
    began = bench.now
    answer = bench.explained()
    assert bench.now - began < 14
    assert max(Counter(int(at) for at, _ in bench.probed).values()) < 600
    ends = ((int(at), bench.hashed_path(key.header)[key.ttl - 1] ^ 1) for at, key in bench.probed)
    assert max(Counter((at, bench.fabric.ports[link].node) for at, link in ends).values()) < 100
    assert "the likeliest first" in " ".join(answer.unseen)


@pytest.mark.parametrize("is_slow", [False, True])
def test_pause_frames_are_the_cause_only_of_a_slow_job(make, is_slow):
    bench = make()
    nic = bench.fabric.nic("h1")
    bench.pauses[nic] = 5000
    if is_slow:  # a paused NIC leaves no queue in the network for probes to meet
        bench.speed[int(bench.fabric.graph.nic_link[nic])] = 0.4
    start_ring(bench, 14)
    answer = bench.explained()
    assert answer.verdict == ("congestion" if is_slow else "none")
    (finding,) = answer.causes if is_slow else answer.notes
    assert "5,000 pause frames received a second at h1:eth0" in finding.text
    assert "Pause counters: none came from h2:eth0" in " ".join(answer.unseen)


@pytest.mark.parametrize("gap", [None, "too many links", "a silent router"])
def test_a_job_that_pauses_is_cleared_only_if_all_its_links_were_tested(make, monkeypatch, gap):
    bench = make()
    start_ring(bench, 14, when=lambda now: now % 3 < 0.35)
    if gap == "too many links":
        monkeypatch.setattr(survey, "MOST_LINKS", 4)
    elif gap:
        bench.silent = {"spine2"}
    assert bench.explained().verdict == ("unknown" if gap else "none")


def test_a_job_whose_agents_have_all_gone_is_not_said_to_have_ended(make):
    bench = make()
    start_ring(bench)
    for nic in bench.agents:
        bench.lose_agent(nic)
    bench.wait(20)
    answer = bench.explained()
    assert answer.verdict == "unknown" and "may still be running" in answer.summary
    assert "ended" not in answer.summary


def test_a_job_has_ended_before_its_agents_next_reports(make):
    bench = make()
    start_ring(bench)
    bench.end()
    bench.step()
    assert bench.explained_without_probes().verdict == "ended"


def test_pause_frames_do_not_explain_a_job_that_sends_nothing(make):
    bench = make()
    bench.pauses[bench.fabric.nic("h1")] = 5000
    start_ring(bench, 60, when=lambda now: now < 6)
    answer = bench.explained()
    assert "it has sent nothing" in answer.summary and answer.notes[0].kind == "congestion"
