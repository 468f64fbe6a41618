"""Which hosts are advised. benchmarks/place.py has more cases, a stream of jobs and the lab."""

import random
from dataclasses import replace

import pytest

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_tools.place.advice import order, place
from isn_tools.place.aims import Aim
from isn_tools.place.pool import Pool
from isn_tools.place.prediction import PAYLOAD_SHARE, Model
from isn_tools.place.request import Request
from isn_tools.place.running import job_on
from isn_tools.profile.profile import Part, Pattern, Profile
from tests.support.fabrics import clos, with_down
from tests.support.placing import over_exhaustive, small_case, stocked

#: What a 100 Gbit/s NIC sends in a second.
BYTES = 100e9 / 8 * PAYLOAD_SHARE


def profile(pattern=Pattern.RING, compute=1.0, **fields):
    return Profile((Part(pattern, BYTES),), compute, **fields)


def pool_of(inventory=lambda _: {}, **shape):
    return Pool(stocked(clos(**{"leaves": 3, "spines": 1, "hosts_per_leaf": 4} | shape), inventory))


def advised(pool, request, job=None, running=(), aim=Aim.BALANCE):
    options = place(pool, request, job or profile(), running, aim).options
    return [[host + 1 for host in option.hosts] for option in options]


@pytest.mark.parametrize("seed", range(5))
def test_small_cases_come_within_5_percent_of_exhaustive_search(seed):
    pool, gpus, job, running = case = small_case(random.Random(seed), most_hosts=3)
    best = place(pool, Request(gpus), job, running).options[0]
    assert over_exhaustive(*case).max() <= 1.05
    assert sum(best.gpus) == gpus and len(set(best.hosts)) == len(best.hosts)
    assert not any(set(best.hosts) & set(other.hosts) for other in running)


@pytest.mark.parametrize(
    ("pattern", "hosts", "seconds"),
    [
        (Pattern.RING, [0, 1, 4, 5], 1),
        (Pattern.RING, [0, 4, 1, 5], 2),
        (Pattern.PIPELINE, [0, 1], 0.5),
        (Pattern.PIPELINE, [0, 4, 1, 5], 1.5),
        (Pattern.ALL_TO_ALL, [0, 1, 4, 5], 4 / 3),
        (Pattern.INCAST, [0, 1, 2, 4], 3),
    ],
)
def test_predictions_are_those_of_arithmetic(pattern, hosts, seconds):
    found = Model(pool_of(), profile(pattern), []).predict(hosts)
    assert (found.compute_seconds, found.network_seconds) == pytest.approx((1, seconds))


def test_rails_share_the_bytes_and_a_host_with_a_dead_nic_is_avoided():
    fabric = clos(leaves=2, spines=2, hosts_per_leaf=3, rails=2)
    assert Model(Pool(fabric), profile(), []).predict([0, 1]).network_seconds == pytest.approx(0.5)
    links = [ln._replace(down=str(ln.a) == "h1:eth1") for ln in fabric.topology.links]
    fabric = Fabric(replace(fabric.topology, links=tuple(links)))
    assert advised(Pool(fabric), Request(4))[0] == [2, 3]


def test_a_large_all_to_all_is_sampled_to_within_a_few_percent():
    pool = pool_of(leaves=16, spines=2, hosts_per_leaf=8)
    found = Model(pool, profile(Pattern.ALL_TO_ALL), []).predict(range(128))
    assert found.network_seconds == pytest.approx(8 * 120 / 127 / 2, rel=0.03)


def test_leaves_whose_uplinks_are_in_use_or_down_are_avoided():
    pool = pool_of(leaves=4)
    running = [job_on(pool, "old", [0, 4], Pattern.RING)]
    assert advised(pool, Request(6), running=running)[0][0] >= 9
    beside = Model(pool, profile(), running).predict([1, 5])
    assert beside.network_seconds == pytest.approx(2) and beside.slowed == {"old": pytest.approx(1)}
    cut = Pool(with_down(clos(leaves=3, spines=2, hosts_per_leaf=4), "leaf1:5"))
    assert min(advised(cut, Request(8), profile(Pattern.ALL_TO_ALL))[0]) == 5


def test_an_all_to_all_is_spread_for_its_own_sake_only_on_request():
    pool, job = pool_of(leaves=8, hosts_per_leaf=3), profile(Pattern.ALL_TO_ALL, 2)
    for aim, leaves in ((Aim.BALANCE, 2), (Aim.TIME, 6)):
        assert (
            len({(host - 1) // 3 for host in advised(pool, Request(6), job, aim=aim)[0]}) == leaves
        )


def test_a_hole_is_filled_before_a_whole_leaf_is_broken():
    pool = pool_of()
    assert advised(pool, Request(2), running=[job_on(pool, "old", [4, 5], None)])[0] == [7, 8]


def test_the_trade_between_time_and_energy_is_shown_and_can_be_preferred():
    pool = pool_of(
        lambda i: {"speed": 1, "power": "700W"} if i < 4 else {"speed": 0.5, "power": 200}
    )
    fast, frugal = place(pool, Request(4), profile(), []).options
    assert (fast.prediction.step_seconds, fast.joules) == pytest.approx((2, 5600))
    assert (frugal.prediction.step_seconds, frugal.joules) == pytest.approx((3, 2400))
    assert min(advised(pool, Request(4), aim=Aim.ENERGY)[0]) > 4


def mixed(host):
    vendor, memory = ("NVIDIA", "80GB") if host % 3 else ("amd", "192GB")
    return {"gpus": 8, "vendor": vendor, "memory": memory}


def test_vendors_are_mixed_only_if_no_one_has_enough():
    pool = pool_of(mixed)
    assert {host % 3 for host in advised(pool, Request(32))[0]} in ({1}, {0, 2})
    assert len(advised(pool, Request(80))[0]) == 10
    assert advised(pool, Request(32, memory_bytes=100e9))[0] == [1, 4, 7, 10]


def test_a_request_that_cannot_fit_says_what_is_short():
    pool = pool_of(mixed)
    with pytest.raises(InputError) as caught:
        place(pool, Request(40, ("AMD",)), profile(), [job_on(pool, "old", [0, 1], None)])
    assert str(caught.value) == (
        "16 accelerators short: the job needs 40 and can have 24. "
        "test has 96, less 64 of another vendor than AMD, 8 in use"
    )
    with pytest.raises(InputError, match="96 with under 256 GB of memory"):
        place(pool, Request(1, memory_bytes=256e9), profile(), [])
    with pytest.raises(InputError, match="did you mean nvidia"):
        place(pool, Request(1, ("nvida",)), profile(), [])


def test_granted_hosts_are_only_ordered():
    pool, granted = pool_of(lambda _: {"gpus": 8}), [0, 4, 8, 1, 5, 9]
    itself = [job_on(pool, "me", granted, Pattern.RING)]
    (option,) = order(pool, granted, Request(45), profile(), itself).options
    assert option.hosts == (0, 1, 4, 5, 8, 9) and option.gpus == [8, 8, 8, 7, 7, 7]
    assert option.prediction.network_seconds == pytest.approx(1)


def test_memory_is_enough_only_if_it_is_as_much_or_the_same_number():
    pool = pool_of(lambda _: {"memory": "94GB"})
    assert advised(pool, Request(1, memory_bytes=94 * 2**30))
    with pytest.raises(InputError, match="under 100 GB"):
        advised(pool, Request(1, memory_bytes=100e9))


@pytest.mark.parametrize("gpus", [1, 9])
def test_no_accelerator_is_left_unused_where_a_small_host_would_do(gpus):
    pool = pool_of(lambda host: {"gpus": 1 if host % 4 == 3 else 8})
    assert place(pool, Request(gpus), profile(), []).options[0].unused == 0


def test_hosts_beyond_a_dead_uplink_are_counted_as_short():
    pool = Pool(with_down(clos(leaves=2, spines=1, hosts_per_leaf=4), "leaf1:5"))
    with pytest.raises(InputError, match=r"2 accelerators short.*4 with no path to the rest"):
        advised(pool, Request(6))


def test_on_separate_rails_a_host_with_a_dead_nic_uses_its_other():
    topology = clos(leaves=2, spines=1, hosts_per_leaf=3, rails=2).topology
    links = [
        ln._replace(down=str(ln.a) == "h1:eth0") for ln in topology.links if ln.a.node[0] == "h"
    ]
    (option,) = place(
        Pool(Fabric(replace(topology, links=links))), Request(6), profile(), []
    ).options
    assert option.prediction.network_seconds == pytest.approx(1)
