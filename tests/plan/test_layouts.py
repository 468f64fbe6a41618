from collections import Counter
from dataclasses import replace

import pytest

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_tools.place import advice
from isn_tools.place.layouts import LayoutJob
from isn_tools.place.pool import Pool
from isn_tools.place.request import Request
from isn_tools.plan.layout import parse_layout
from isn_tools.plan.layout_flows import read_layouts
from tests.support.fabrics import clos

#: Four hosts of two GPUs.
FABRIC = clos(leaves=4, spines=2, hosts_per_leaf=2, rails=2)


def pairs(*layouts, kind=None, fabric=FABRIC, pxn=False):
    flows = read_layouts(list(layouts), fabric, pxn).flows
    names = fabric.nic_names
    return sorted(f"{names[f.src]}>{names[f.dst]}" for f in flows if kind in (None, f.collective))


def on_both_rails(*hops):
    return sorted(f"h{a}:eth{rail}>h{b}:eth{rail}" for a, b in hops for rail in "01")


def test_each_kind_joins_the_ranks_that_megatron_gives_it():
    assert pairs("tp=2, dp=2, pp=2", kind="dp") == on_both_rails("12", "21", "34", "43")
    assert pairs("TP=2 DP=2 PP=2", kind="pp") == on_both_rails("13", "31", "24", "42")
    assert pairs("tp=2,cp=2,dp=2", kind="cp") == on_both_rails("12", "21", "34", "43")
    assert pairs("tp=2,cp=2,dp=2", kind="dp") == on_both_rails("12", "23", "34", "41")


def test_a_ring_leaves_a_host_by_each_of_its_ranks_there():
    assert pairs("dp=8") == on_both_rails("12", "23", "34", "41")
    flows = read_layouts(["dp=8:7GB,ep=4:3MB"], FABRIC).flows
    assert Counter(flow.size_bytes for flow in flows) == {3.5e9: 8, 1e6: 16}


def test_pxn_keeps_an_all_to_all_on_its_rails_with_the_same_bytes():
    assert pairs("dp=4,ep=4", kind="ep", pxn=True) == on_both_rails("12", "21")
    flows = read_layouts(["dp=4,ep=4:3MB"], FABRIC, pxn=True).flows
    assert [flow.size_bytes for flow in flows if flow.collective == "ep"] == [2e6] * 4


def test_several_layouts_are_jobs_on_hosts_of_their_own():
    traffic = read_layouts(["dp=4", "dp=4, hosts=h[3,1], name=b, compute=500ms"], FABRIC)
    assert traffic.hosts == {"b": ["h3", "h1"], "layout-1": ["h2", "h4"]}
    assert Counter(flow.job for flow in traffic.flows) == {"layout-1": 4, "b": 4}
    assert traffic.compute_seconds == {"b": 0.5}


def test_a_gpu_with_two_ports_sends_half_by_each():
    hosts = tuple(replace(host, inventory={"gpus": 1}) for host in FABRIC.topology.hosts)
    fabric = Fabric(replace(FABRIC.topology, hosts=hosts))
    assert pairs("dp=2", fabric=fabric) == on_both_rails("12", "21")
    assert {flow.size_bytes for flow in read_layouts(["dp=2:2GB"], fabric).flows} == {1e9}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["dp=9"], "needs 9 ranks"),
        (["dp=6", "dp=4"], "room for 2 beside the other jobs"),
        (["dp=4,ep=3"], "must divide"),
        (["dp=0"], "cannot use"),
        ([""], "cannot use"),
        (["dp=2,dp=4"], "dp twice"),
        (["dp=2"], "one host"),
        (["dp=4,hosts=h1,h9"], "unknown host 'h9'"),
        (["dp=4,hosts=h[1-2]", "dp=4,hosts=h[2-3]"], "h2 is in another job"),
        (["dp=4,name=a", "dp=4,name=a"], "two jobs have the name a"),
    ],
)
def test_a_bad_layout_gets_its_cause(texts, message):
    with pytest.raises(InputError, match=message):
        read_layouts(texts, FABRIC)


def test_a_layout_is_placed_with_its_heavy_rings_inside_leaves():
    pool = Pool(clos(leaves=2, spines=1, hosts_per_leaf=4, uplink_rate="10G", rate="100G"))
    job = LayoutJob(pool, parse_layout("dp=4:10GB,pp=2:1MB"), pxn=False)
    (best,), model = advice.order(pool, [0, 4, 1, 5, 2, 6, 3, 7], Request(8), job, [])
    assert len({host // 4 for host in best.hosts[:4]}) == 1
    assert best.prediction.step_seconds == pytest.approx(80e9 / 0.96 / 100e9, rel=0.01)
    assert model.predict([0, 4, 1, 5, 2, 6, 3, 7]).step_seconds > 10
