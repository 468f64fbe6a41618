"""What `isn plan` compares ISN with, and what it says of that."""

from dataclasses import replace

import pytest

from isn_controller.allocator.paths import plan_paths
from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol
from isn_tools.plan.comparison import compare
from isn_tools.plan.findings import findings, flow_rows
from isn_tools.plan.headline import headline
from isn_tools.plan.layout_flows import read_layouts
from isn_tools.plan.solution import Options
from isn_tools.plan.traffic import Demand, Traffic
from isn_tools.plan.what_if import with_down
from tests.support.fabrics import clos

FABRIC = clos(leaves=2, spines=4, hosts_per_leaf=4, rate="100G")
CROSSING = "dp=8:1GB,hosts=h[1,5,2,6,3,7,4,8]"
#: Of 1 GB on a link of its own.
ALONE = 0.08


def plan(traffic, fabric=FABRIC, queue_pairs=1, by_pair=False, seeds=200):
    if isinstance(traffic, str):
        traffic = read_layouts(traffic.split("|"), fabric)
    turns = compare(
        fabric, traffic, Options(0.005, 1e9, 1, by_pair, queue_pairs), plan_paths, seeds
    )
    found = findings(turns)
    return found | headline(found, False) | {"flows": flow_rows(turns)}


def median(job, key):
    return job[f"{key}_seconds"]["median"]


def test_more_queue_pairs_bring_ecmp_nearer_and_roce_is_not_paced():
    (job,) = plan(CROSSING)["jobs"]
    assert median(job, "isn") == median(job, "ideal") == pytest.approx(ALONE)
    assert median(job, "ecmp") == pytest.approx(2 * ALONE)
    # The fullest of eight links, when 16 or 64 queue pairs fall on each four of them.
    assert median(job, "ecmp4") in (pytest.approx(6 / 4 * ALONE), pytest.approx(7 / 4 * ALONE))
    assert median(job, "ecmp16") == pytest.approx(21 / 16 * ALONE, rel=0.05)
    (own,) = plan(CROSSING, queue_pairs=16)["jobs"]
    assert own["ecmp_seconds"] == own["ecmp16_seconds"] and own["queue_pairs"] == 16
    assert median(own, "ecmp") == pytest.approx(median(job, "ecmp16"), rel=0.05)


def test_each_queue_pair_is_steered_so_several_fill_links_that_one_cannot():
    fabric = Fabric(with_down(FABRIC.topology, ["spine4"]))
    assert median(plan(CROSSING, fabric)["jobs"][0], "isn") == pytest.approx(2 * ALONE)
    found = plan(CROSSING, fabric, queue_pairs=3)
    assert median(found["jobs"][0], "isn") == pytest.approx(4 / 3 * ALONE)
    assert found["caveats"] == ["Down: 2 links."]
    for flow in found["flows"]:
        assert sum(stripe["share"] for stripe in flow["stripes"]) in (0, pytest.approx(1))


def test_on_routers_queue_pairs_are_steered_but_nothing_is_pinned():
    switches = tuple(switch._replace(dpid=None) for switch in FABRIC.topology.switches)
    routers = Fabric(replace(FABRIC.topology, switches=switches))
    assert median(plan(CROSSING, routers)["jobs"][0], "isn") == pytest.approx(ALONE)
    found = plan(CROSSING, routers, by_pair=True)
    assert found["counts"]["left_to_ecmp"] == 8 and "gain nothing" in found["headline"][0]


def test_patterns_take_turns_and_a_step_gains_less_than_its_traffic():
    found = plan("dp=4:1GB,pp=2:3GB,hosts=h[1,2,3,4,5,6,7,8],compute=1.6s")
    (job,) = found["jobs"]
    assert {each["name"]: median(each, "isn") for each in job["patterns"]} == pytest.approx(
        {"dp": ALONE, "pp": 3 * ALONE}
    )
    assert median(job, "ecmp") == pytest.approx(7 * ALONE)
    assert "1.75× as fast as under ECMP with 1 queue pair. A step is 1.12×" in found["headline"][0]


def test_assumed_sizes_are_said_first_with_the_range_that_they_leave():
    found = plan("dp=4,pp=2")
    assert found["caveats"] == ["Sizes are assumed for 16 of 16 flows."]
    assert "its patterns gain 1.00× to 2.00×" in found["headline"][0]


def test_cures_that_need_no_isn_are_named():
    assert "ranks in the order of their leaves" in plan(CROSSING)["headline"][0]
    assert plan("dp=8:1GB")["headline"] == [
        "layout: ISN would gain nothing over ECMP with 1 queue pair."
    ]
    assert "Over 16 queue pairs a connection it gains 1.3" in plan("pp=2:1GB,dp=4:1")["headline"][0]
    roomy = clos(leaves=2, spines=6, hosts_per_leaf=4)
    assert "Without ISN, 16 queue pairs" in plan("pp=2:1GB,dp=4:1", roomy)["headline"][0]


@pytest.mark.parametrize("job", ["train", "backup"])
def test_a_long_transfer_inside_a_leaf_hides_no_gain(job):
    fabric = clos(leaves=2, spines=4, hosts_per_leaf=6, rate="100G")
    flows = [Demand(nic, nic + 6, "train", "ring", 1e9) for nic in range(4)]
    found = plan(Traffic([*flows, Demand(4, 5, job, "copy", 1e12)]), fabric, seeds=25)
    said = "flows that leave theirs gain 1.99×" if job == "train" else "train: with ISN its"
    assert said in found["headline"][0] and "1.99×" in found["headline"][0]


def test_unreachable_flows_are_said_first():
    found = plan(CROSSING, Fabric(with_down(FABRIC.topology, ["H1:eth0, leaf2:5"])))
    assert found["caveats"][0].startswith("Unreachable: 2 of 8 flows")
    assert "it would not run, with 2 flows unreachable" in found["headline"][0]
    assert found["caveats"][1] == "Down: 2 links."
    with pytest.raises(InputError, match="no 'leaf1:99'"):
        with_down(FABRIC.topology, ["leaf1:99"])


def test_two_jobs_share_a_link_until_the_shorter_ends():
    fabric = clos(leaves=2, spines=1, hosts_per_leaf=2, rate="100G")
    jobs = plan("pp=2:1GB,hosts=h[1,3]|dp=2:3GB,hosts=h[2,4]", fabric, seeds=3)["jobs"]
    assert [median(job, "isn") for job in jobs] == pytest.approx([2 * ALONE, 4 * ALONE])


def test_pins_by_pair_change_no_baseline():
    steered, pinned = (plan("dp=4:1GB,pp=2:1GB", by_pair=each)["jobs"][0] for each in (False, True))
    assert steered["ecmp_seconds"] == pinned["ecmp_seconds"]
    assert median(steered, "isn") <= median(pinned, "isn")


def test_a_cure_that_beats_isn_is_named_though_isn_gains_nothing():
    thin = clos(leaves=2, spines=4, hosts_per_leaf=1, rate="400G", uplink_rate="100G")
    (line,) = plan("dp=2:1GB", thin)["headline"]
    assert "gain nothing" in line and "Without ISN, 16 queue pairs a connection would be 2." in line


def test_a_paced_flow_takes_nothing_from_roce():
    roce = Demand(1, 4, "roce", "", 1e9, protocol=Protocol.UDP, dst_port=4791)
    found = plan(Traffic([Demand(0, 4, "tcp", "", 1e9, weight=9), roce]))
    assert [flow["rate_bps"] for flow in found["flows"]] == pytest.approx([49.75e9] * 2)


def test_a_size_that_is_taken_from_other_flows_is_said_to_be_assumed():
    flows = [Demand(0, 1, "job", "c", 1e12), Demand(2, 4, "job", "c"), Demand(3, 5, "job", "c")]
    assert plan(Traffic(flows))["caveats"] == ["Sizes are assumed for 2 of 3 flows."]
