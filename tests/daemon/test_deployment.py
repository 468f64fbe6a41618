"""The files in deploy/."""

import os
import subprocess

import pytest

from tests.support.clients import Operator, certificate
from tests.support.processes import BIN, ORDINARY_USER, ROOT, daemon, run


@pytest.mark.slow
def test_slurms_scripts_pin_a_ring_for_a_job_that_asks_and_never_fail_one(tmp_path):
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")

    def slurm(script, **variables):
        """Slurm gives them no PATH, and goes by their status alone."""
        job = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "h[1-2]", **variables}
        own = {"SLURM_CONF": f"{tmp_path}/slurm.conf", "ISN_SLURM_ENV": f"{tmp_path}/env"}
        assert run(ROOT / "deploy/slurm" / script, env=job | own).returncode == 0

    with daemon("rail-4x2") as process:
        settings = f"PATH={BIN}:$PATH\nISN_CONTROLLER={process.address}\nISN_NICS='eth0 eth1'"
        (tmp_path / "env").write_text(settings)
        operator = Operator(process.address)
        slurm("prolog", SLURM_JOB_ID="41")
        slurm("prolog", SLURM_JOB_COMMENT="isn-ring")
        assert sorted((flow["job"], flow["src"], flow["dst"]) for flow in operator.flows()) == [
            ("42", f"h{a}:eth{rail}", f"h{3 - a}:eth{rail}") for a in (1, 2) for rail in (0, 1)
        ]
        slurm("epilog")
        assert operator.flows() == []
    slurm("prolog", SLURM_JOB_COMMENT="isn-ring")
    (tmp_path / "env").unlink()
    slurm("epilog")


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("secured", [False, True])
def test_slurms_own_user_needs_a_certificate_and_never_fails_a_job(tmp_path, secured):
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    options = ["--tls", certificate(tmp_path, "controller", "127.0.0.1")] if secured else []
    tls = certificate(tmp_path, "operator", "slurm") if secured else ""
    variables = {
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NODELIST": "h[1-2]",
        "SLURM_JOB_COMMENT": "isn-ring",
        "SLURM_CONF": f"{tmp_path}/slurm.conf",
        "ISN_SLURM_ENV": f"{tmp_path}/env",
    }
    with daemon("rail-4x2", *options) as process:
        settings = f"PATH={BIN}:$PATH\nISN_CONTROLLER={process.address}\nISN_TLS={tls}"
        (tmp_path / "env").write_text(settings)
        assert run(*ORDINARY_USER, ROOT / "deploy/slurm/prolog", env=variables).returncode == 0
        assert len(Operator(process.address, tls).flows()) == (2 if secured else 0)


def test_systemd_accepts_the_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/isn/bin", str(BIN)))
    command = ["systemd-analyze", "verify", *map(os.fspath, tmp_path.glob("*.service"))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "isn-" not in done.stderr, done.stderr
