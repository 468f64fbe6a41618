"""The files in deploy/."""

import os
import subprocess

import pytest
import yaml

from isn_agent.rdma.preload import LIBRARY
from tests.support.clients import Operator, certificate
from tests.support.processes import BIN, ORDINARY_USER, ROOT, daemon, run


def test_slurms_task_prolog_preloads_the_shim_where_there_is_one(tmp_path):
    def exported(**variables):
        done = run(ROOT / "deploy/slurm/task-prolog", env=variables)
        assert done.returncode == 0
        return done.stdout

    shim = str(LIBRARY)
    assert exported(ISN_SHIM=shim) == f"export LD_PRELOAD={shim}\n"
    assert (
        exported(ISN_SHIM=shim, LD_PRELOAD="libm.so.6") == f"export LD_PRELOAD={shim}:libm.so.6\n"
    )
    assert exported(ISN_SHIM=shim, LD_PRELOAD=shim) == ""
    assert exported(ISN_SHIM="none") == exported(ISN_SHIM=f"{tmp_path}/absent.so") == ""


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("secured", [False, True])
def test_slurms_epilog_needs_a_certificate_and_never_fails_a_job(tmp_path, secured):
    options = ["--tls", certificate(tmp_path, "controller", "127.0.0.1")] if secured else []
    tls = certificate(tmp_path, "operator", "slurm") if secured else ""
    (tmp_path / "flows.csv").write_text("src,dst\nh1:eth0,h2:eth0\n")

    def epilog():
        """Slurm gives it no PATH, and goes by its status alone."""
        variables = {"SLURM_JOB_ID": "42", "ISN_SLURM_ENV": f"{tmp_path}/env"}
        assert run(*ORDINARY_USER, ROOT / "deploy/slurm/epilog", env=variables).returncode == 0

    with daemon("rail-4x2", *options) as process:
        variables = {"ISN_CONTROLLER": process.address, "ISN_TLS": str(tls)}
        settings = [f"PATH={BIN}:$PATH", *map("=".join, variables.items())]
        (tmp_path / "env").write_text("\n".join(settings))
        run("isn", "submit", "--flows", tmp_path / "flows.csv", "--job", "42", env=variables)
        operator = Operator(process.address, tls)
        assert len(operator.flows()) == 1
        epilog()
        assert len(operator.flows()) == (0 if secured else 1)
    (tmp_path / "env").unlink()
    epilog()


def test_kubernetes_gives_a_job_the_folder_in_which_the_agent_puts_the_shim():
    def pod(name):
        spec = yaml.safe_load((ROOT / "deploy/kubernetes" / name).read_text())["spec"]["template"][
            "spec"
        ]
        [container] = spec["containers"]
        on_host = {volume["name"]: volume["hostPath"]["path"] for volume in spec["volumes"]}
        return container, {m["mountPath"]: on_host[m["name"]] for m in container["volumeMounts"]}

    agent, agents_mounts = pod("agent.yaml")
    job, jobs_mounts = pod("job.yaml")
    folder, name = os.path.split(job["env"][0]["value"])
    assert name == LIBRARY.name
    assert jobs_mounts[folder] == agents_mounts[agent["args"][1]]


def test_systemd_accepts_the_units(tmp_path):
    for unit in (ROOT / "deploy/systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/isn/bin", str(BIN)))
    command = ["systemd-analyze", "verify", *map(os.fspath, tmp_path.glob("*.service"))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "isn-" not in done.stderr, done.stderr
