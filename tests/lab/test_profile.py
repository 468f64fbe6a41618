"""`isn profile` on a real mixed job. test_explain.py has Gloo, and benchmarks/ has more."""

import pytest

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.workloads.catalogue import Team
from isn_lab.workloads.programs import Step
from isn_tools.profile.file import load_profile
from isn_tools.profile.profile import Pattern
from tests.lab.profiling import running
from tests.support import manual
from tests.support.processes import BIN, eventually

pytestmark = pytest.mark.lab

STEPS = [Step("compute", 0.4), Step("all_reduce", 60_000), Step("pipeline", 30_000)]


def test_a_mixed_job_is_profiled_from_its_traffic_whatever_its_name(leaf_spine, tmp_path):
    lab, fabric = leaf_spine, Fabric(load_topology("leaf-spine-8"))
    assert manual.commands("docs/profiles.md")[0] == "isn profile train > train.yaml"

    def profiled(seconds):
        text = lab.output("h1", BIN / "isn", "profile", "alltoall", f"--seconds={seconds}")
        (file := tmp_path / "train.yaml").write_text(text)
        return "bytes: unknown" not in text and load_profile(file)

    with running(lab, fabric, "alltoall", Team("", [2, 5, 0, 7], [], STEPS)) as rounds:
        assert rounds.readline()
        eventually(lambda: len(flows := lab.flows()) == 10 and all(f["usage"] for f in flows))
        profile = profiled(5) or profiled(30)  # a busy machine makes steps long and irregular
    eventually(lambda: not lab.flows() and lab.pins() == 0)
    sizes = {Pattern.RING: 4 * 60_000 * 2 * 3 / 4, Pattern.PIPELINE: 4 * 30_000 * 2}
    assert dict(profile.parts) == pytest.approx(sizes, rel=0.2)
    assert profile.hosts == 4 and profile.compute_seconds > 0.2
