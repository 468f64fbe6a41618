"""Faults under real traffic. How long they take is in benchmarks/faults.py."""

import re
import time

import pytest

from tests.lab.faults import AllReduce, port_hashed_onto, probing, set_link
from tests.lab.flows import TRAFFIC, announced, uplinks_in_use
from tests.support.bridges import STRAY_ADDRESS, stray_pin
from tests.support.processes import eventually

pytestmark = pytest.mark.lab


@pytest.fixture
def lab(leaf_spine):
    return leaf_spine


def out_of_service(lab):
    return [link["endpoints"][0] for link in lab.links() if link["state"] != "up"]


def settled(lab):
    flows = lab.flows()
    return len(flows) == 8 and all(f["state"] == "confirmed" for f in flows) and flows


def test_an_all_reduce_and_a_probe_outlast_a_cut_uplink_which_is_used_again_after(lab):
    port, spine1 = port_hashed_onto(lab, 5), {"leaf1:5", "leaf2:5"}
    with AllReduce(lab) as job:
        job.rounds(1)
        with probing(lab, port) as heard:
            set_link(lab, "leaf1:5", "down")
            try:
                eventually(lambda: sum(bool(f["stripes"]) for f in settled(lab) or ()) == 2)
                job.rounds(1)
                repaired_at = time.monotonic()
                assert len(used := uplinks_in_use(lab)) == 6 and not used & spine1
            finally:
                mended_at = set_link(lab, "leaf1:5", "up")
        assert all(any(repaired_at < at < mended_at for at in end.times) for end in heard)
        eventually(lambda: len({flow["path"][1] for flow in settled(lab) or ()}) == 8)
        job.rounds(1)
        assert len(uplinks_in_use(lab)) == 8


def test_a_killed_and_restarted_controller_loses_no_packet_and_rewrites_no_rule(lab):
    def paths():
        return {flow["id"]: flow["path"] for flow in lab.flows() if flow["state"] == "confirmed"}

    eventually(lambda: not lab.flows() and not out_of_service(lab))
    pinned = announced(lab, range(30_500, 30_506), protocol="udp", dst_port=0)
    with pinned, probing(lab, 30_500) as heard:
        before, killed_at = (paths(), lab.pins()), lab.kill_controller()
        stray = stray_pin(lab.ofctl("leaf1", "dump-flows", "--no-stats"))
        lab.ofctl("leaf1", "add-flow", stray)
        lab.start_controller()
        eventually(lambda: len(paths()) == 6)
        # Once the stray has gone, so has every other pin that nobody claimed.
        eventually(lambda: STRAY_ADDRESS not in lab.ofctl("leaf1", "dump-flows"))
        assert (paths(), lab.pins()) == before
        elapsed, rules = time.monotonic() - killed_at, "".join(lab.dump_all("dump-flows").values())
        assert min(map(float, re.findall(r"duration=([\d.]+)s", rules))) > elapsed
    assert [end.lost for end in heard] == [0, 0]


def test_traffic_that_nobody_announced_is_taken_off_the_rates(lab):
    def rate():
        return lab.flows()[0]["rate_bps"] / lab.links()[0]["rate_bps"]

    with announced(lab, [31_000]):
        assert rate() > 0.95
        with lab.spawn("h7", *TRAFFIC, "blast", "10.0.2.4", 0.4 * lab.links()[0]["rate_bps"]):
            eventually(lambda: 0.55 < rate() < 0.7)
