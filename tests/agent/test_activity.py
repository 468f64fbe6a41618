import pytest

from isn_agent.flows.activity import Watch
from isn_agent.flows.progress import Progress

TICK = 0.02


class Socket:
    def __init__(self):
        self.watch, self.now, self.sent, self.blocked_us = Watch(0.0), 0.0, 0, 0

    def run(self, seconds, rate_bps=0, backlog=False, blocked=False, waiting=False):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.sent += round(rate_bps / 8 * TICK)
            self.blocked_us += blocked * round(TICK * 1e6)
            sample = Progress(
                unsent_bytes=100_000 * backlog,
                receiver_limited_us=self.blocked_us,
                sent_bytes=self.sent,
            )
            self.watch.observe(self.now, sample, waiting)
        return self.watch.activity


def test_a_slow_flow_with_data_waiting_has_no_demand():
    assert Socket().run(2, 300e3, backlog=True) == (False, 0)


def test_a_short_gap_is_held_and_a_long_one_is_idle():
    sock = Socket()
    sock.run(1, 10e6, backlog=True)
    assert not sock.run(0.04).idle
    assert sock.run(0.06).idle
    assert sock.run(1, 50e3).idle, "chatter does not wake a flow"
    assert not sock.run(0.02, 10e6).idle


def test_waiting_for_other_ranks_is_not_taken_for_a_limit_of_the_application():
    sock = Socket()
    sock.run(1, 3e6, backlog=True, waiting=True)
    assert sock.run(0.24, waiting=True) == (False, 0)
    sock.watch.wake(sock.now)
    assert sock.run(0.04, 3e6, backlog=True, waiting=True) == (False, 0)


def test_a_finished_flow_is_idle_as_soon_as_its_data_has_left():
    sock = Socket()
    sock.watch.finish()
    assert not sock.run(0.2, 10e6, backlog=True).idle
    assert sock.run(0.02, 10e6).idle
    assert sock.run(0.02).idle


@pytest.mark.parametrize("limit", [{}, {"backlog": True, "blocked": True}], ids=["app", "receiver"])
def test_a_flow_that_limits_itself_reports_its_need_until_it_wants_more(limit):
    sock = Socket()
    assert sock.run(1, 5e6, **limit).app_limited_bps == pytest.approx(5e6 * 1.15, rel=0.1)
    assert sock.run(0.2, 6e6, backlog=True) == (False, 0)


def test_a_rank_that_waits_inside_an_operation_keeps_its_rate_longer():
    watch, still = Watch(0.0), Progress()
    assert not watch.observe(0.2, still, waiting=True).idle
    assert not watch.observe(0.24, still).idle, "nor does it lose it on leaving the operation"
    assert watch.observe(0.3, still, waiting=True).idle
