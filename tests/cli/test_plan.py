import os
import subprocess

import pytest

from isn_controller.topology.file import dump_topology
from tests.support.checker import Checker
from tests.support.fabrics import clos, with_down
from tests.support.processes import BIN, ROOT, run, run_json

RING = ["--topology", "leaf-spine-8", "--flows", ROOT / "examples/flows.csv"]


@pytest.fixture
def files(tmp_path):
    def write(fabric, flows):
        (tmp_path / "t.yaml").write_text(dump_topology(fabric.topology))
        (tmp_path / "f.csv").write_text(flows)
        return [
            "plan",
            "--topology",
            tmp_path / "t.yaml",
            "--flows",
            tmp_path / "f.csv",
            "--headroom",
            0,
        ]

    return write


def test_a_ring_is_planned_without_collisions_and_ecmp_is_not():
    plan = run_json("isn", "plan", *RING, "--seeds", 2000)
    assert [flow["rate_bps"] for flow in plan["flows"]] == [25e6 * 0.995] * 8
    assert plan["isn"]["busiest_link"]["max"] == plan["lower_bound"] == 1
    (job,) = plan["jobs"]
    assert job["isn_seconds"]["median"] == pytest.approx(3e6 * 8 / 25e6 / 0.995)
    assert job["ecmp_seconds"] == pytest.approx({"min": 0.96, "median": 1.92, "max": 3.84})


def test_rates_are_fair_in_input_order_and_an_unreachable_flow_is_reported(files):
    fabric = with_down(clos(leaves=3, spines=2, hosts_per_leaf=3), "leaf3:4", "leaf3:5")
    rows = "job,src,dst,bytes,weight,demand\na,h1,h4,400,,\na,h2,h4,100,,\n"
    rows += "b,h3,h7,,,\nb,h5,h4,,2,10G\nc,h1,h4,,,\n"
    flows = run_json("isn", *files(fabric, rows))["flows"]
    assert (flows[2]["path"], flows[2]["rate_bps"]) == (None, 0)
    assert flows[2]["reason"] == "no live up-and-down path joins leaf1 and leaf3"
    Checker(fabric.topology).assert_max_min_fair(
        [flow["path"] or [] for flow in flows],
        [flow["rate_bps"] for flow in flows],
        [1, 0.25, 1, 2, 1],
        [1e99, 1e99, 1e99, 10e9, 1e99],
    )


def test_a_prediction_counts_only_what_can_be_enforced(files):
    fabric = clos(leaves=2, spines=4, hosts_per_leaf=4, rate="400G", uplink_rate="100G")
    command = files(fabric, "src,dst\n" + "h1,h5\n" * 4)
    assert len({tuple(flow["path"]) for flow in run_json("isn", *command)["flows"]}) == 4
    by_pair = run_json("isn", *command, "--pin-by", "pair")["flows"]
    # As the daemon decides.
    assert all("a link too full for them" in flow["reason"] for flow in by_pair)
    no_room = run_json("isn", *command, "--max-rules", 0)
    assert no_room["jobs"][0]["isn_seconds"] == pytest.approx(no_room["jobs"][0]["ecmp_seconds"])
    assert "left to ECMP" in no_room["flows"][0]["reason"]


def test_stripes_raise_four_flows_on_three_uplinks_to_three_quarters(files):
    command = files(
        clos(leaves=2, spines=3, hosts_per_leaf=4), "src,dst\nh1,h5\nh2,h6\nh3,h7\nh4,h8\n"
    )
    assert min(flow["rate_bps"] for flow in run_json("isn", *command)["flows"]) == 50e9
    flows = run_json("isn", *command, "--stripes", 4)["flows"]
    assert [flow["rate_bps"] for flow in flows] == pytest.approx([75e9] * 4)
    assert sorted(len(flow["stripes"]) for flow in flows) == [0, 0, 0, 3]


@pytest.mark.parametrize("leaves", [2, 128])
def test_the_summary_and_report_keep_names_as_text_and_stay_small(files, tmp_path, leaves):
    fabric, job = clos(leaves=leaves, spines=4, hosts_per_leaf=16), "<script>[red]x"
    rows = "".join(
        f"{job},h{i},h{(i + 15) % (16 * leaves) + 1}\n" for i in range(1, 16 * leaves + 1)
    )
    done = run(
        "isn", *files(fabric, "job,src,dst\n" + rows), "--report", tmp_path / "r.html", "--seeds", 5
    )
    assert (
        job in done.stdout
        and "Worst links under ECMP" in done.stdout
        and "start together" in done.stdout
    )
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert ">leaf1</text>" in page and "The cables are not at fault" in page
    assert page.count("<svg") == 2 and len(page) < 1_000_000


def test_a_strategy_is_used_and_its_mistakes_are_named(tmp_path):
    example = run_json("isn", "plan", *RING, "--strategy", ROOT / "examples/least_loaded.py")
    assert example["isn"]["busiest_link"]["max"] == 1
    file = tmp_path / "mine.py"
    file.write_text(
        "def first(flows, _): return [f.paths[0] for f in flows]\n"
        "def wrong(flows, _): return [('x',)] * 8\ndef broken(*_): 1 / 0"
    )
    first = run_json("isn", "plan", *RING, "--strategy", f"{file}:first")
    assert (first["isn"]["busiest_link"]["max"], first["lower_bound"]) == (4, 1)
    for name, cause in (
        ("wrong", "is not a path of h1:eth0"),
        ("broken", "mine.py:3: ZeroDivisionError"),
    ):
        done = run("isn", "plan", *RING, "--strategy", f"{file}:{name}")
        assert done.returncode == 2 and cause in done.stderr


def test_the_summary_prints_on_an_ascii_terminal():
    done = run("isn", "plan", *RING, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "as fast" in done.stdout


def test_an_empty_flow_takes_no_time_and_a_repeated_connection_one_path(files):
    fabric = clos(leaves=2, spines=4, hosts_per_leaf=2, rate="400G", uplink_rate="100G")
    rows = "src,dst,src_port,bytes\nh1,h3,7,1GB\nh1,h3,7,1GB\nh1,h3,8,0\n"
    (job,) = run_json("isn", *files(fabric, rows))["jobs"]
    assert [*job["ecmp_seconds"].values(), job["isn_seconds"]["max"]] == pytest.approx(
        [0.16] * 4, rel=0.04
    )
    paired = run_json("isn", *files(fabric, rows), "--pin-by", "pair")["flows"]
    assert paired[0]["path"] == paired[2]["path"]


def test_the_connections_of_a_pinned_pair_take_one_path(files):
    command = files(clos(leaves=2, spines=4, hosts_per_leaf=4), "src,dst\n" + "h1,h5\n" * 4)
    flows = run_json("isn", *command, "--pin-by", "pair")["flows"]
    assert len({tuple(flow["path"]) for flow in flows}) == 1


def test_a_plan_writes_no_routes_for_routers(tmp_path):
    """Static policy routes lost a pair's packets when a link beyond their next hop failed."""
    done = run("isn", "plan", *RING, "--export", "frr", cwd=tmp_path)
    assert done.returncode == 2 and "No such option" in done.stderr
    assert not list(tmp_path.iterdir())


def test_queue_pairs_links_down_and_several_jobs_are_asked_for_by_options():
    jobs = "--layout", "dp=4,hosts=h[1,5,2,6]", "--layout", "dp=4"
    options = "--qps", 8, "--compute", "1min", "--down", "leaf1:5", "leaf2:5"
    plan = run_json("isn", "plan", "--topology", "leaf-spine-8", *jobs, *options)
    assert [(job["queue_pairs"], job["compute_seconds"]) for job in plan["jobs"]] == [(8, 60)] * 2
    assert plan["caveats"][0] == "Down: 2 links."


def test_further_logs_and_further_links_are_told_apart(tmp_path):
    for own, peer in ((1, 5), (5, 1)):
        ends = f"{own // 5}[0] -> {peer // 5}[0]"
        line = f"h{own}:7:9 [0] NCCL INFO Channel 00/0 : {ends} [send] via NET/IB/0\n"
        (tmp_path / f"{own}.log").write_text(line)
    logs = "--nccl-log", tmp_path / "1.log", tmp_path / "5.log"
    down = "--down", "leaf1:5", "leaf2:5"
    plan = run_json("isn", "plan", "--topology", "leaf-spine-8", *logs, *down)
    assert len(plan["flows"]) == 2 and plan["caveats"][0] == "Down: 2 links."


def test_a_report_spares_its_inputs_and_outlasts_a_closed_pipe(files, tmp_path):
    command = files(clos(leaves=2, spines=2, hosts_per_leaf=1), "src,dst\nh1,h2\n")
    done = run("isn", *command, "--report", tmp_path / "f.csv")
    assert done.returncode == 2 and (tmp_path / "f.csv").read_text() == "src,dst\nh1,h2\n"
    reader, writer = os.pipe()
    os.close(reader)
    words = [BIN / "isn", *map(str, command), "--report", tmp_path / "r.html"]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert "Traceback" not in done.stderr and "</html>" in (tmp_path / "r.html").read_text()
