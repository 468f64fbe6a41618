import pytest

from isn_controller.allocator.pacing import MIN_PACING_BPS
from isn_controller.flows.hold_down import SETTLE_SECONDS
from tests.support.fabrics import clos
from tests.support.tables import Bench


@pytest.fixture
def bench():
    return Bench(clos(leaves=2, spines=4, hosts_per_leaf=4), headroom=0)


def state(bench, *intents):
    return [(round(bench.rate(i) / 1e9, 1), bench.assignment(i).paced) for i in intents]


def test_a_flow_that_contends_with_nobody_is_not_paced(bench):
    bench.announce(a := bench.intent("h1", "h5"), b := bench.intent("h2", "h6"))
    assert state(bench, a, b) == [(100, False), (100, False)]


def test_weights_divide_a_link_and_an_idle_flow_gives_its_share_back(bench):
    bench.announce(a := bench.intent("h1", "h5", job="a", weight=3), b := bench.intent("h2", "h5"))
    assert state(bench, a, b) == [(75, True), (25, True)]
    bench.activity(a, idle=True)
    assert state(bench, a, b) == [(0, False), (100, False)]
    bench.activity(a, idle=False)
    assert state(bench, a, b) == [(75, True), (25, True)]


def test_the_flows_of_a_collective_finish_together(bench):
    a, b = bench.intent("h1", "h5", size_bytes=4e9), bench.intent("h2", "h5", size_bytes=1e9)
    bench.announce(a, b)
    assert 4e9 / bench.rate(a) == pytest.approx(1e9 / bench.rate(b))


def test_a_declared_demand_is_enforced_and_an_observed_one_is_not(bench):
    a, b, c = (bench.intent(f"h{i}", "h5", demand_bps=10e9 * (i == 1)) for i in (1, 2, 3))
    bench.announce(a, b, c)
    bench.activity(b, app_limited_bps=20e9)
    assert state(bench, a, b, c) == [(10, True), (20, False), (70, True)]


def test_acks_get_room_without_holding_their_flow_back(bench):
    incast = [bench.intent(f"h{i}", "h5", ack_ratio=0.02) for i in (1, 2)]
    bench.announce(*incast, out := bench.intent("h5", "h6", ack_ratio=0.02))
    assert state(bench, *incast, out) == [(49, True), (49, True), (98, False)]


def test_a_flow_that_cannot_be_paced_still_counts(bench):
    bench.announce(a := bench.intent("h1", "h5", can_pace=False), b := bench.intent("h2", "h5"))
    assert state(bench, a, b) == [(50, False), (50, True)]


def test_no_flow_is_paced_near_zero(bench):
    bench.announce(a := bench.intent("h1", "h5", weight=1e-6), bench.intent("h2", "h5", weight=1e6))
    assert bench.rate(a) == MIN_PACING_BPS


def test_a_job_that_changes_pattern_is_paced_once_it_settles_or_meets_another(bench):
    bench.announce(bench.intent("h7", "h8", phase=1))
    bench.announce(*(new := [bench.intent(f"h{i}", "h5", phase=2) for i in (1, 2)]))
    assert state(bench, *new) == [(50, False), (50, False)]
    bench.announce(other := bench.intent("h3", "h5", job="other", weight=2))
    assert state(bench, *new) == [(25, True), (25, True)]
    bench.activity(other, idle=True)
    assert state(bench, *new) == [(50, False), (50, False)]
    bench.settle(SETTLE_SECONDS)
    assert state(bench, *new) == [(50, True), (50, True)]


def test_equal_parts_of_a_senders_own_nic_need_no_pacing(bench):
    bench.announce(a := bench.intent("h1", "h5"), b := bench.intent("h1", "h6"))
    assert state(bench, a, b) == [(50, False), (50, False)]
    bench.announce(b := bench.intent("h1", "h6", weight=3))
    assert state(bench, a, b) == [(25, True), (75, True)]


def test_an_all_to_all_is_not_paced_while_some_of_its_flows_end_early(bench):
    bench.announce(
        *(flows := [bench.intent(f"h{a}", f"h{b}") for a in "1234" for b in "1234" if a != b])
    )
    bench.activity(flows[0], idle=True)
    bench.activity(flows[4], app_limited_bps=5e9)
    assert not any(bench.assignment(flow).paced for flow in flows)


class StandingBench(Bench):
    """A standing flow from h1, and a paced one from h2, share the link to h5."""

    def __init__(self):
        super().__init__(
            clos(leaves=2, spines=4, hosts_per_leaf=4), headroom=0, reconcile_seconds=4
        )
        self.standing = self.intent("h1", "h5", job="old", can_pace=False)
        self.controller.stand("old", [self.standing])
        self.announce(paced := self.intent("h2", "h5"))
        self.paced, self.sent = paced, 0

    def send(self, seconds, from_h1, matched):
        """Return what the paced flow gets after that."""
        leaf1, leaf2 = self.switches["leaf1"], self.switches["leaf2"]
        for _ in range(4 * seconds):
            self.sent += from_h1 * 10**9
            leaf1.counters, leaf2.counters = {1: (0, self.sent)}, {1: (int(self.now * 2e8), 0)}
            if matched:
                leaf1.pin_bytes = dict.fromkeys(leaf1.pins, self.sent)
            self.run(0.25)
        return state(self, self.paced)[0]


def test_a_standing_flow_is_left_room_only_while_its_own_traffic_is_seen():
    bench = StandingBench()
    assert state(bench, bench.paced) == [(100, False)]
    assert bench.send(3, from_h1=True, matched=True) == (50, True)
    assert bench.send(3, from_h1=False, matched=False) == (50, True)  # between two steps
    assert bench.send(9, from_h1=False, matched=False) == (100, False)
    assert bench.send(9, from_h1=True, matched=False) == (100, False)  # another job has the host
    assert bench.send(6, from_h1=True, matched=True) == (50, True)
    bench.announce(bench.intent("h1", "h3", job="next"))
    assert bench.send(3, from_h1=True, matched=True) == (100, False)


def test_weights_follow_bytes_within_each_collective():
    bench = Bench(clos(leaves=2, spines=4, hosts_per_leaf=4))
    given = [("a", 1, 100), ("a", 1, 25), ("b", 3, 7), ("b", 2, 0)]
    bench.announce(
        *(
            bench.intent("h1", "h5", 1000 + n, job=job, weight=weight, size_bytes=size)
            for n, (job, weight, size) in enumerate(given)
        )
    )
    assert bench.view()["scaled_weight"].tolist() == [1, 0.25, 3, 2]
