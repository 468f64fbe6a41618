"""The manual's commands and examples. Those that need packets are in tests/lab/test_manual.py."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
import typer

from isn_controller.topology.file import load_topology
from tests.support import manual
from tests.support.bridges import Bridges
from tests.support.processes import ROOT, free_port, run, run_json
from tests.support.programs import PROGRAMS
from tests.support.ranks import MPI_ENVIRONMENT

DOCS = [f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md"))]
PAGES = ["README.md", "CHANGELOG.md", *DOCS]


def parse(program, words):
    """Raise unless the program has this subcommand, and it takes these options."""
    command = typer.main.get_command(PROGRAMS[program])
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context(program, list(words))


@pytest.mark.parametrize("page", PAGES)
def test_every_command_has_the_options_that_a_page_gives_it_and_every_link_leads_somewhere(page):
    for line in manual.commands(page):
        words = shlex.split(re.sub(r" >.*| &$", "", line.removeprefix("sudo ")))
        while words and words[0] in PROGRAMS:
            parse(words[0], words[1:])
            words = words[words.index("--") + 1 :] if "--" in words else []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in DOCS if f"]({page}" not in readme] == []


def test_the_first_plan_prints_what_its_page_shows():
    (command,) = manual.commands("docs/plan.md", "examples/flows.csv")
    assert any(line.startswith(command) for line in manual.commands("README.md"))
    printed = " ".join(run(*command.split(), cwd=ROOT).stdout.split())
    assert " ".join(manual.blocks("docs/plan.md", "text")[0].split()) in printed


def test_the_formats_examples_are_read(tmp_path):
    for number, text in enumerate(manual.blocks("docs/formats.md", "yaml")):
        (file := tmp_path / f"{number}.yaml").write_text(text)
        assert load_topology(str(file)).links
    (flows := tmp_path / "flows.csv").write_text(manual.blocks("docs/formats.md", "csv")[0])
    plan = run_json("isn", "plan", "--topology", "leaf-spine-8", "--flows", flows)
    assert [flow["job"] for flow in plan["flows"]] == ["train", "backup"]


def test_the_advice_on_placing_a_job_can_be_followed(tmp_path):
    shutil.copy(ROOT / "topologies/leaf-spine-8.yaml", tmp_path / "fabric.yaml")
    (tmp_path / "job.yaml").write_text(manual.blocks("docs/profiles.md", "yaml")[0])
    (tmp_path / "jobs.txt").write_text(manual.blocks("docs/placement.md", "text")[0])
    environment = os.environ | manual.ENVIRONMENT | {"SLURM_JOB_NODELIST": "h[1,5,2]"}
    script = manual.script(manual.commands("docs/placement.md"))
    done = run("/usr/bin/env", *script, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "hostfile").read_text() == "h1 slots=1\nh2 slots=1\nh5 slots=1\n"


@pytest.mark.slow
def test_two_launchers_train_one_model_as_the_guide_says(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    port = str(free_port())
    lines = [line.replace("29500", port) for line in manual.commands("docs/vendors.md")]
    environment = os.environ | manual.ENVIRONMENT | MPI_ENVIRONMENT
    environment["OMPI_MCA_rmaps_base_oversubscribe"] = "1"  # two CPUs may be one core
    options = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL}
    done = run("/usr/bin/env", *manual.script(lines), **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "MAPE" in done.stdout and "4 ranks" in done.stdout


@pytest.mark.root
def test_an_operator_and_a_user_can_follow_their_pages(tmp_path_factory, tmp_path):
    for folder in ("deploy", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    (tmp_path / "snmp.yaml").touch(0o600)
    (tmp_path / "snmp.yaml").write_text(manual.blocks("docs/bgp.md", "yaml")[0])
    shutil.copy(ROOT / "topologies/leaf-spine-8.yaml", tmp_path / "fabric.yaml")
    (tmp_path / "train.py").write_text("print('trained')")
    lines = ["ip link set lo up", "ip address add 10.9.0.1 dev lo", "mount -t tmpfs tmpfs /run"]
    lines += manual.commands("docs/security.md") + manual.commands("docs/openflow.md")
    lines += manual.commands("docs/jobs.md", "--nnodes") + manual.commands("docs/jobs.md", "serve")
    lines += ["unset ISN_TLS", *manual.commands("docs/monitoring.md")]
    for step in ("isn controller", "isn-agent"):  # tests/lab/test_bgp.py has routers for the rest
        lines += manual.commands("docs/bgp.md", step)
    apart = ["--net", "--pid", "--mount-proc", "--kill-child"]
    with Bridges(tmp_path_factory.mktemp("ovs"), "leaf-spine-8") as bridges:
        bridges.add({"br0": 99})
        bridges.vsctl("init")
        environment = os.environ | manual.ENVIRONMENT | {"NODES": "1", "RANK": "0"}
        environment["OVS_RUNDIR"] = str(bridges.folder)
        done = run("/usr/bin/unshare", *apart, *manual.script(lines), cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "leads fabric" in done.stdout and done.stdout.count("trained") == 3
    assert "no controller" not in done.stderr and (tmp_path / "tls/viewer.p12").exists()
