"""`isn` and `isn-host`, as pip installs them. benchmarks/install.py tries every other way."""

import os
import subprocess
import sys
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
WHERE = "import isn.v1.flow_pb2, isn_agent, isn_common, synccl, synccl_autoload as a; print(a)"


def output(*command, cwd="/"):
    """The libraries are left out, since tests/agent/rdma/test_loading.py compiles them."""
    environment = ENVIRONMENT | {"CC": "no-such-compiler"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The host's is built from its sdist, far from the repository."""
    folder = tmp_path_factory.mktemp("wheels")
    build = [sys.executable, "-m", "hatchling", "build", "-d", folder, "-t"]
    output(*build, "wheel", cwd=ROOT)
    output(*build, "sdist", cwd=ROOT / "agents")
    output("tar", "-xf", next(folder.glob("*.tar.gz")), "-C", folder)
    output(*build, "wheel", cwd=next(folder.glob("*/pyproject.toml")).parent)
    return {wheel.name.partition("-")[0]: wheel for wheel in folder.glob("*.whl")}


def read(wheel, name):
    [folder] = (path for path in zipfile.Path(wheel).iterdir() if path.name.endswith("dist-info"))
    return (folder / name).read_bytes()


def test_isn_has_all_that_the_host_side_has_and_shares_no_file_with_it(wheels):
    full, host = wheels["isn"], wheels["isn_host"]
    full_files, host_files = (set(zipfile.ZipFile(wheel).namelist()) for wheel in (full, host))
    assert not full_files & host_files
    assert {f"isn_bundled/{name}" for name in host_files if "dist-info" not in name} == {
        name for name in full_files if name.startswith("isn_bundled/")
    } - {"isn_bundled/__init__.py"}

    full_points, host_points = (set(read(w, "entry_points.txt").splitlines()) for w in (full, host))
    assert {line.split()[0] for line in full_points ^ host_points} == {b"isn", b"isn-lab"}

    full_needs, host_needs = (
        set(message_from_bytes(read(wheel, "METADATA")).get_all("Requires-Dist"))
        for wheel in (full, host)
    )
    assert host_needs <= full_needs
    assert not any("<" in need for need in host_needs)
    assert not any(need.startswith("isn") for need in full_needs), "no index has our names"


def test_either_works_beside_the_other_and_after_it_is_removed(wheels, tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin/python"
    [site] = tmp_path.glob("lib/*/site-packages")
    (borrowed := tmp_path / "borrowed").mkdir()
    for path in Path(pytest.__file__).parents[1].iterdir():
        if not path.name.startswith("isn"):
            (borrowed / path.name).symlink_to(path)
    (site / "borrowed.pth").write_text(str(borrowed))
    install = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    uninstall = [python, "-m", "pip", "uninstall", "--yes"]

    output(*install, *wheels.values())
    assert f"{site}/isn_bundled/synccl_autoload" in output(python, "-c", WHERE)
    output(*uninstall, "isn-host")
    assert f"{site}/isn_bundled/synccl_autoload" in output(python, "-c", WHERE)
    assert "is valid" in output(tmp_path / "bin/isn", "topology", "check", "leaf-spine-8")

    output(*install, wheels["isn_host"])
    assert output(tmp_path / "bin/isn-agent", "--version").startswith("isn-agent ")
    output(*uninstall, "isn")
    assert f"{site}/synccl_autoload" in output(python, "-c", WHERE)
    assert not list(site.glob("isn_bundled*"))
