"""The manual's commands that need a fabric.

The tutorial runs in test_roce.py and the BGP guide in test_bgp.py, on the labs that those have.
test_accept.py and test_runs.py run more commands.
"""

import os

import pytest

from tests.lab import planting
from tests.lab.flows import announced
from tests.support import manual

pytestmark = pytest.mark.lab


def test_a_researcher_can_work_in_a_live_lab(leaf_spine):
    up, *rest = manual.commands("docs/lab.md", "ping")
    assert up == "isn-lab up --topology leaf-spine-8 --dir /tmp/lab"  # as the fixture has done
    output = manual.in_lab(leaf_spine, rest)
    assert "1 received" in output and "cookie=0x1534" in output


def test_an_operator_can_check_the_cabling_and_ask_about_a_job(leaf_spine, tmp_path):
    lab, lines = planting.recovered(leaf_spine), manual.commands("docs/diagnosis.md")
    lines += manual.commands("docs/cabling.md", "--cabling")
    lines += manual.commands("docs/cabling.md", "as-cabled")
    with announced(lab, [32_000], job="train"):
        done = lab.run(
            "h1", *manual.script(lines), cwd=tmp_path, env=os.environ | manual.ENVIRONMENT
        )
    assert done.returncode == 0, done.stderr
    assert "\ntrain: " in done.stdout and "LLDP confirms 16 of 16" in done.stdout
    assert len((tmp_path / "as-cabled.yaml").read_text().split("endpoints")) == 17
