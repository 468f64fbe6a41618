import math
import random

import pytest

from isn_agent.rdma.ports import source_port
from isn_agent.rdma.psn import PacketCounter

WRAP = 1 << 24
LINE_RATE = 400e9 / 8 / 4178


def counter(*samples):
    made = PacketCounter(100e6)
    for now, psn in samples:
        made.observe(psn, now)
    return made


def test_a_rate_is_right_or_unknown_however_samples_are_spaced():
    chance = random.Random(1)
    known = 0
    for _ in range(200):
        pps = chance.choice([1e3, 1e6, LINE_RATE, 95e6])
        made = counter()
        now = 0.0
        for _ in range(50):
            now += chance.choice([0.05, 0.1, 0.15, 0.2, 1.3, 1.5, 7]) * chance.uniform(0.95, 1.05)
            made.observe(int(WRAP - 5 + pps * now), now)
            assert made.pps is None or made.pps == pytest.approx(pps, rel=0.03)
            known += made.pps is not None
    assert known > 3000


def test_a_long_gap_shows_only_whether_it_moved():
    assert counter((0, 5), (9, 5)).pps == 0
    moved = counter((0, 5), (9, 900))
    assert (moved.pps, moved.moved_at) == (None, 9)
    assert counter((0, 5), (9, 900), (9.1, 900)).pps is None


def test_packets_that_are_sent_again_count_once():
    made = counter((0, WRAP - 100), (0.1, 100), (0.2, WRAP - 50), (0.3, 50), (0.4, 300))
    assert (made.pps, made.rewinds) == (pytest.approx(400 / 0.4), 1)


def test_retrying_in_vain_is_not_progress():
    retries = [(0.1 * step, 500 - 64 * (step % 2)) for step in range(2, 40)]
    made = counter((0, 0), (0.1, 500), *retries)
    made.observe(436, 60, slack=math.inf)
    assert (made.pps, made.moved_at, made.rewinds) == (0, 0.1, 19)


def test_a_reading_that_took_long_gives_no_rate():
    made = counter((0, 0))
    made.observe(1000, 0.1, slack=0.05)
    made.observe(2000, 0.16)
    assert made.pps is None


def test_ports_are_those_of_linux():
    assert source_port(7, 17, 18) == 49159
    assert source_port(0x4001, 17, 18) == 49152
    assert source_port(0, 17, 18) == 49152 + 17 * 18
    assert source_port(0, 0x800, 0x400) == 49152 + 2


def test_pauses_are_the_tenths_in_which_it_is_known_to_have_stood_still():
    made = counter((0.05, 0), (0.15, 9), (0.25, 9), (0.45, 9), (0.55, 20))
    assert made.pauses(0.55) == 0b01110
    assert made.pauses(0.75) == 0b0111000
    made.observe(20, 0.85)
    assert made.pauses(0.95) == 0b011101111
    assert made.pauses(7.5) == 0
