"""The `synccl` command."""

import os
import re

import numpy as np
import pytest

from synccl.cli.bench import Bench, Collective
from synccl.cli.launching import joined
from tests.support.processes import ROOT, free_port, run
from tests.support.ranks import MPI_ENVIRONMENT, each, group

#: An outside package's adapter, on shared files; and ways to get it wrong.
ADAPTERS = """
import itertools, os, pathlib, time
import numpy as np
import synccl
from synccl.arrays import narrow, widen

class Files(synccl.Island):
    def __init__(self, members):
        super().__init__(members)
        self.prefix = pathlib.Path(__file__).parent / members.share(os.urandom(8))[0].hex()
        self.turns = itertools.count()

    def everyones(self, buffer):
        name = f"{self.prefix}-{next(self.turns)}-"
        buffer.tofile(f"{name}{self.members.rank}.part")
        os.rename(f"{name}{self.members.rank}.part", f"{name}{self.members.rank}")
        while not all(os.path.exists(f"{name}{rank}") for rank in range(self.members.size)):
            time.sleep(0.001)
        return np.stack([np.fromfile(f"{name}{r}", buffer.dtype) for r in range(self.members.size)])

    def reduce_scatter(self, out, buffer, op):
        total = getattr(np, op.removesuffix("uct"))(widen(self.everyones(buffer)), axis=0)
        out[:] = narrow(np.split(total, self.members.size)[self.members.rank], out.dtype)

    def all_gather(self, out, buffer):
        out[:] = self.everyones(buffer).ravel()

    def broadcast(self, buffer, root):
        buffer[:] = self.everyones(buffer)[root]

class Sloppy(Files):
    def reduce_scatter(self, out, buffer, op):
        super().reduce_scatter(out, buffer, "max" if op == "min" else op)

    def broadcast(self, buffer, root):
        super().broadcast(buffer, 0)
"""


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "acme.py").write_text(ADAPTERS)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    entries = "[synccl.islands]\nfiles = acme:Files\nsloppy = acme:Sloppy\n"
    (info / "entry_points.txt").write_text(entries)
    return os.environ | MPI_ENVIRONMENT | {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("library", ["gloo", "mpi", "files"])
@pytest.mark.slow
def test_adapters_conform(library, environment):
    done = run("synccl", "conformance", library, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok  ") == 10 and f"{library} conforms, on 3 ranks" in done.stdout


def test_a_broken_adapter_fails_just_the_checks_that_it_should(environment):
    done = run("synccl", "conformance", "sloppy", "--ranks", 2, env=environment)
    failed = re.findall(r"FAILED (.*?): rank \d", done.stdout)
    assert done.returncode == 1 and failed == ["reduce_scatter, min", "broadcast"]


def test_the_benchmark_prints_the_columns_of_nccl_tests():
    done = run("synccl", "bench", "-b", "1K", "-e", "1M", "-f", 32, "-d", "half", "--ranks", 3)
    rows = [line.split() for line in done.stdout.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 2), "float16", "sum", "-1"] for size in (1 << 10, 32 << 10, 1 << 20)
    ]
    assert done.returncode == 0 and {(len(row), row[8], row[12]) for row in rows} == {
        (13, "0", "0")
    }


@pytest.mark.parametrize("collective", Collective)
def test_the_benchmark_checks_results_and_counts_bus_bandwidth(collective, monkeypatch):
    def rows(comm):
        return next(Bench(comm, collective, np.dtype("f"), "average", 1, 0).rows([12_000]))

    factor = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1}.get(collective.value, 2 / 3)
    with group("---", algorithm="ring") as comms:
        row = each(rows, comms)[0]
        seconds, algbw, busbw, wrong = row.out_of_place
        assert (algbw * seconds, busbw / algbw, wrong) == pytest.approx((12_000, factor, 0))
        assert not row.in_place or row.in_place.wrong == 0
        monkeypatch.setattr(Bench, "_call", lambda self, source, out: lambda: out.fill(-1))
        assert each(rows, comms)[0].out_of_place.wrong >= 3000


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench -e 1T", "is not a size"),
        ("bench -d int8 -o avg", "no average of int8"),
        ("join --first-rank 4 --world-size 4 --rendezvous a:1 true", "would be rank 4"),
        ("join --first-rank 0 --world-size 4 --rendezvous a true", "not an address"),
        ("join --first-rank 0 --world-size 4 --rendezvous a:1 absent", "cannot run absent"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    done = run("synccl", *arguments.split())
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_launchers_ranks_are_numbered_on_from_the_first():
    launcher = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "SLURM_PROCID": "0"}
    found = joined(launcher, 8, 16, "a:7")
    assert [found[name] for name in ("RANK", "LOCAL_RANK", "ISN_JOB")] == ["11", "1", "a:7"]


def test_the_example_sums_across_ranks():
    shared = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def rank(number):
        environment = os.environ | shared | {"RANK": str(number), "ISN_AGENT": os.devnull}
        return run("python", ROOT / "examples/all_reduce.py", env=environment)

    assert each(rank, range(3))[0].stdout.startswith("sum 3 from 3 ranks")
