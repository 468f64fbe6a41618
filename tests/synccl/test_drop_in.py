"""SynCCL in Gloo's place: PyTorch's own suite, and the checks of drop_in.py."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.processes import ROOT, free_port, run

pytestmark = pytest.mark.slow
CHECKS = re.findall(r"@check\ndef (\w+)", Path(__file__).with_name("drop_in.py").read_text())


def printed(module, *arguments):
    done = run("python", "-m", f"tests.synccl.{module}", *arguments, cwd=ROOT, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return map(json.loads, done.stdout.splitlines())


@pytest.fixture(scope="module")
def outcomes():
    return dict(printed("drop_in", free_port()))


@pytest.mark.parametrize("check", CHECKS)
def test_scripts_work_unchanged(outcomes, check):
    assert outcomes[check] == [None] * 3, next(filter(None, outcomes[check]))


def test_pytorchs_own_suite_passes():
    (outcomes,) = printed("suite", "synccl")
    assert {name: text for name, text in outcomes.items() if text != "passed"} == {}
    assert len(outcomes) > 100


def test_importing_synccl_registers_it_where_pytorch_loads_no_plugins():
    script = "import synccl, torch.distributed as dist; print(dist.Backend.SYNCCL)"
    done = run("python", "-c", script, env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert done.stdout == "synccl\n", done.stderr
