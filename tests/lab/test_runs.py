"""`isn-lab run`. The targets for speed are in benchmarks/; here the figures must add up."""

import json
import os
import re

import pytest

from tests.lab.flows import TRAFFIC, fabric
from tests.support import manual
from tests.support.processes import ROOT, run, run_json

pytestmark = pytest.mark.lab


def runs(options):
    document = run_json("isn-lab", "run", "--seeds", 1, *options.split())
    assert document["measurement"] == "emulated" and document["versions"]["openvswitch"]
    return {each["mode"]: each for each in document["runs"]}


def test_the_demo_prints_its_table_and_writes_a_self_contained_report(tmp_path):
    done = run("isn-lab", "demo", "--seeds", 1, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    modes = re.findall(r"^ *(\w+) +\d+\.\d\d ", done.stdout, re.MULTILINE)
    assert modes == ["ecmp", "ecmp16", "isn", "ideal"] and "[2/4] isn, seed 0" in done.stderr
    page = (tmp_path / "isn-demo.html").read_text()
    assert page.count("<svg") == 3 and page.count("<line ") == 3 * 32
    assert not re.search(r"https?:|<script|<link|src=", page)


def test_planned_paths_balance_links_that_the_hash_does_not():
    found = runs("--modes ecmp,cc,isn --seconds 1")
    assert found["isn"]["jain_index"] > 0.99 and found["isn"]["confirm_seconds"]
    assert found["ecmp"]["jain_index"] < 0.9
    assert found["cc"]["jain_index"] == pytest.approx(found["ecmp"]["jain_index"], abs=0.03)
    on_the_wire = found["isn"]["link_load"]["h1:eth0"]
    assert found["isn"]["line_rate_share"] == pytest.approx(on_the_wire * 0.97, rel=0.05)


def test_pacing_ends_the_drops_of_an_incast():
    found = runs("--workload incast --modes lb,isn --seconds 2")
    assert found["lb"]["drops"] > 30 and found["isn"]["drops"] < found["lb"]["drops"] / 3


def test_weights_hold_on_the_wire_and_a_pause_frees_the_link(tmp_path):
    options = (
        f"--topology {fabric(tmp_path, 'four-hosts')} --workload two-jobs --modes isn --seconds 3"
    )
    shares = runs(options)["isn"]["shares_bps"]
    assert shares["heavy"] / shares["light"] == pytest.approx(3, rel=0.2)
    assert shares["light_alone"] > 2.5 * shares["light"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rail-4x2", "--workload alltoall"),
        ("two-uplinks", "--workload phases --tcp bbr"),
        ("two-cores", "--workload allreduce"),
    ],
)
def test_other_fabrics_and_workloads_give_right_results_on_even_links(tmp_path, name, options):
    found = runs(f"--topology {fabric(tmp_path, name)} {options} --modes isn --seconds 1")["isn"]
    assert found["jain_index"] > 0.9


@pytest.fixture
def small(tmp_path):
    return ["run", "--topology", fabric(tmp_path, "two-hosts"), "--seeds", 1]


def test_links_too_fast_for_the_cpu_bring_a_warning(small):
    options = ["--modes", "lb", "--link-rate", "10Gbps", "--seconds", "0.1", "--mtu", "9000"]
    (warning,) = run_json("isn-lab", *small, *options)["warnings"]
    assert "the CPU, not the links" in warning


def test_a_users_own_command_is_measured(small):
    done = run("isn-lab", *small, "--modes", "ecmp", "--json", "--", *TRAFFIC, "gather", 2_000_000)
    assert "2000000 bytes from 1 ranks" in done.stderr
    (measured,) = json.loads(done.stdout)["runs"]
    assert measured["busbw_bps"] * measured["seconds"] / 8 == pytest.approx(2e6, rel=0.05)


@pytest.mark.parametrize("line", manual.commands("docs/lab.md", "isn-lab run"))
def test_the_manuals_runs_work_when_cut_short(line, small, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    own, dashes, command = line.partition(" -- ")
    short = f"--topology {small[2]} --modes isn --seeds 1 --seconds 0.3 --json"
    script = manual.script([f"{own} {short}{dashes}{command}"])
    done = run("/usr/bin/env", *script, cwd=tmp_path, env=os.environ | manual.ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["runs"][0]["busbw_bps"] > 0


def test_a_failing_command_fails_the_run(small):
    script = 'test "$ISN_LAB_HOST" != h2 && exec sleep 600'
    done = run("isn-lab", *small, "--modes", "ecmp", "--", "sh", "-c", script)
    assert done.returncode == 1 and "`sh` failed on h2 with exit status 1" in done.stderr


def test_a_striped_ring_loads_its_uplinks_evenly(tmp_path):
    found = runs(f"--topology {fabric(tmp_path, 'two-uplinks')} --modes isn --seconds 2")
    assert found["isn"]["busiest_over_mean"] < 1.08  # whole flows, 2 and 1, would give 1.33


def test_a_researchers_strategy_decides_the_paths(tmp_path):
    strategy, topology = tmp_path / "first.py", fabric(tmp_path, "four-hosts")
    strategy.write_text("def choose(flows, capacity_bps): return [f.paths[0] for f in flows]")
    found = runs(f"--topology {topology} --modes lb --seconds 0.3 --strategy {strategy}")
    assert found["lb"]["link_load"]["leaf1:3"] > 0.5 and found["lb"]["link_load"]["leaf1:4"] < 0.01
