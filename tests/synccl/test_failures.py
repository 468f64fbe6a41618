"""Every rank must learn who is at fault, and none may hang."""

import os
import pickle
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from synccl import CommunicationError, Communicator
from synccl.islands.pytorch import GlooIsland
from tests.support.processes import BIN, eventually, free_port, run, started
from tests.support.ranks import MPI_ENVIRONMENT, each, group, ranks, settings

ODD_CALLS = {
    "all_reduce (sum) of 101 × float32": lambda comm: comm.all_reduce(np.zeros(101, "f")),
    "all_reduce (sum) of 900000 × float32": lambda comm: comm.all_reduce(np.zeros(900_000, "f")),
    "all_reduce (sum) of 100 × int32": lambda comm: comm.all_reduce(np.zeros(100, "i")),
    "all_reduce (max) of 100 × float32": lambda comm: comm.all_reduce(np.zeros(100, "f"), "max"),
    "broadcast of 100 × float32 with root 2": lambda comm: comm.broadcast(np.zeros(100, "f"), 2),
    "barrier": lambda comm: comm.barrier(),
}


@pytest.mark.parametrize("algorithm", ["auto", "islands"])
@pytest.mark.parametrize("odd", ODD_CALLS)
def test_a_rank_that_disagrees_is_named_on_all_ranks(odd, algorithm):
    def program(comm):
        return ODD_CALLS[odd](comm) if comm.rank == 2 else comm.all_reduce(np.zeros(100, "f"))

    islands = "aabb" if algorithm == "islands" else "----"
    for error in map(str, ranks(islands, program, algorithm=algorithm, chunk_kb=64)):
        assert f"rank 2 called {odd}" in error or f"rank 2 was in {odd}" in error


def test_ranks_that_would_all_only_send_find_out_too():
    errors = ranks(3, lambda comm: comm.broadcast(np.zeros(3), comm.rank))
    assert all("called broadcast of 3 × float64 with root" in str(error) for error in errors)


def test_counts_that_do_not_match_are_named():
    def program(comm):
        return comm.all_to_all(np.zeros(4), send_counts=[2, 2], receive_counts=[2 + comm.rank, 2])

    assert "rank 0 sent 2 elements where 3 were due" in str(ranks(2, program)[1])


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_is_busy_elsewhere_is_named_within_the_timeout(absent):
    with group("----", timeout=1, algorithm="ring") as comms:
        others = comms[:absent] + comms[absent + 1 :]
        for error in each(lambda comm: comm.all_reduce(np.zeros(100_000)), others):
            assert f"rank {absent} did not call it within 1 s" in str(error)
        with pytest.raises(CommunicationError, match=f"rank {absent} did not call it"):
            comms[absent].barrier()


@pytest.mark.parametrize(
    ("victim", "how", "timeout", "cause"),
    [
        (2, signal.SIGKILL, 600, "rank 2 went away"),
        (0, signal.SIGKILL, 600, "rank 0 went away"),
        (2, signal.SIGINT, 600, "rank 2 has left the group"),
        (2, signal.SIGSTOP, 2, "rank 2 did not answer within 2 s"),
        (0, signal.SIGSTOP, 2, "rank 0 did not answer within 2 s"),
    ],
)
@pytest.mark.slow
def test_a_dead_process_is_named_on_all_ranks(victim, how, timeout, cause):
    meeting = f"127.0.0.1:{free_port()}"
    script = "import signal, synccl, time\n"
    script += "signal.signal(signal.SIGINT, signal.default_int_handler)\nprint(flush=True)\n"
    script += f"comm = synccl.Communicator({victim}, 4, '{meeting}')\n"
    script += "print(flush=True); time.sleep(60)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with settings(algorithm="ring"), started("python", "-c", script, **pipes) as process:
        process.stdout.readline()
        others = [rank for rank in range(4) if rank != victim]
        comms = each(lambda rank: Communicator(rank, 4, meeting, timeout=timeout), others)
        process.stdout.readline()
        process.send_signal(how)
        if how == signal.SIGSTOP:
            os.waitpid(process.pid, os.WUNTRACED)
        for error in each(lambda comm: comm.all_reduce(np.zeros(100_000)), comms):
            assert cause in str(error)


@pytest.mark.parametrize(
    ("hangs", "cause"),
    [(True, "did not return within 2 s"), (False, "failed (OSError: planted), while rank 1 was")],
)
def test_a_library_that_fails_or_hangs_does_not_hang_the_job(monkeypatch, hangs, cause):
    released, real = threading.Event(), GlooIsland.all_gather

    def all_gather(island, out, buffer):
        if island.members.rank == 1 and (not hangs or released.wait(20)):
            raise OSError("planted")
        real(island, out, buffer)

    monkeypatch.setattr(GlooIsland, "all_gather", all_gather)
    options = {"timeout": 2, "algorithm": "islands", "chunk_kb": 64}

    def job(comm):
        comm.all_reduce(np.zeros(9))
        time.sleep(1)  # rank 2 gets here, and its own timeout must not be the first to end
        comm.barrier()

    errors = ranks("aa-", job, **options)
    released.set()
    assert all(cause in str(error) for error in errors[:2]), errors
    assert cause in str(errors[2]) or "ranks 0, 1 did not call it" in str(errors[2])


LEAVING = """
import sys, threading, numpy, synccl
from synccl.islands.pytorch import GlooIsland

def fail(island, outgoing, incoming):
    island._backend.recv([incoming], island.left, 0).wait()  # rank 0 now waits inside Gloo
    raise OSError("planted")

comm = synccl.Communicator(int(sys.argv[1]), 2, sys.argv[2], island="gloo")
if comm.rank:
    GlooIsland.pass_round = fail
try:
    comm.all_reduce(numpy.ones(100_000))
except synccl.CommunicationError as error:
    print(error)
if sys.argv[3] == "later":
    input() if comm.rank else [t.join() for t in threading.enumerate() if "island" in t.name]
"""


@pytest.mark.parametrize("when", ["together", "later"])
@pytest.mark.slow
def test_a_failure_ends_the_calls_inside_gloo_and_the_ranks_exit_well(when):
    rest = f"127.0.0.1:{free_port()}", when
    with (
        settings(algorithm="islands", chunk_kb=4096),
        started("python", "-c", LEAVING, 1, *rest, stdin=subprocess.PIPE) as other,
    ):
        done = run("python", "-c", LEAVING, 0, *rest, timeout=60)
        other.communicate("\n", 60)
    assert done.returncode == other.returncode == 0 and "planted" in done.stdout, done.stderr


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(CommunicationError, match="ranks 1, 2 did not arrive"):
        Communicator(0, 3, f"127.0.0.1:{free_port()}", timeout=0.2)


@pytest.mark.parametrize("ending", ["", "with comm: sys.exit()"])
def test_a_rank_that_is_done_may_exit_while_others_work(ending):
    meeting = f"127.0.0.1:{free_port()}"
    script = f"import numpy, synccl, sys\ncomm = synccl.Communicator(1, 3, '{meeting}')\n"
    script += f"comm.send(numpy.ones(5), 2)\n{ending}"

    def program(rank):
        with Communicator(rank, 3, meeting, timeout=20) as comm:
            assert early.wait(60) == 0
            if rank == 0:
                return comm.receive(np.zeros(5), 2)
            comm.receive(array := np.zeros(5), 1)
            return comm.send(array, 0) or array.sum()

    with settings(), started("python", "-c", script) as early:
        assert each(program, [0, 2]) == [2, 5]


class Planted:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_strays_join_neither_the_rendezvous_nor_the_data(tmp_path):
    port, listening = free_port(), free_port()
    meeting, junk = f"127.0.0.1:{port}", [pickle.dumps(Planted(tmp_path / "x")), bytes(200), b"[\n"]

    def stray(to):
        for data in junk:
            with socket.create_connection(("127.0.0.1", to)) as sock:
                sock.sendall(data)
        return True

    def reaches():
        with suppress(ConnectionRefusedError):
            return stray(port)

    def program(rank):
        with Communicator(rank, 2, meeting, job="a", ports=[listening][rank:], timeout=20) as comm:
            stray(listening)
            return comm.all_reduce(np.ones(50_000)).sum()

    with settings(secret="s3cret"), ThreadPoolExecutor() as pool:
        first = pool.submit(program, 0)
        eventually(reaches)
        with pytest.raises(CommunicationError, match="job 'a' meets there"):
            Communicator(1, 2, meeting, job="b")
        with settings(secret="guess"), pytest.raises(CommunicationError, match="SYNCCL_SECRET"):
            Communicator(1, 2, meeting, job="a")
        assert program(1) == first.result() == 100_000
    assert not (tmp_path / "x").exists()


def test_a_failure_reaches_operations_that_were_started():
    def program(comm):
        if comm.rank:
            time.sleep(0.1)
            raise CommunicationError("planted")
        handles = [comm.start(comm.barrier), comm.start(comm.barrier)]
        return [str(handle.exception(20)) for handle in handles]

    assert all("rank 1 failed: CommunicationError('planted')" in e for e in ranks(2, program)[0])


def test_a_sub_group_names_ranks_by_their_numbers_in_the_job():
    def program(comm):
        with comm.split(comm.rank // 2) as part:
            return comm.rank == 3 or part.barrier()

    assert str(ranks(4, program)[2]) == "rank 3 has left the group, while rank 2 was in barrier"


def under_mpirun(script):
    join = f"join --first-rank 0 --world-size 2 --rendezvous 127.0.0.1:{free_port()} --".split()
    mpirun = ["mpirun", "--oversubscribe", "-n", 2, BIN / "synccl", *join, BIN / "python"]
    variables = MPI_ENVIRONMENT | {"SYNCCL_ALGORITHM": "islands", "SYNCCL_CHUNK_KB": "4096"}
    return run("/usr/bin/env", *mpirun, "-c", script, env=os.environ | variables, timeout=60)


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("comm.barrier()", "rank 1 did not call it"),
        ("with contextlib.suppress(synccl.CommunicationError): comm.barrier()", "Alarm clock"),
        ("comm.start(comm.barrier)", "Alarm clock"),
    ],
)
@pytest.mark.slow
def test_mpirun_ends_though_a_rank_is_stuck(ending, said):
    script = "import contextlib, synccl, time\ncomm = synccl.Communicator(timeout=3)\n"
    done = under_mpirun(f"{script}if comm.rank: time.sleep(600)\n{ending}")
    assert done.returncode and said in done.stderr


RECOVERING = """
import numpy, synccl
from synccl.islands.mpi import MpiIsland

def fail(island, outgoing, incoming):
    island._comm.Probe(island.left)  # rank 0's requests are under way
    raise OSError("planted")

comm, real = synccl.Communicator(timeout=20), MpiIsland.pass_round
if comm.rank:
    MpiIsland.pass_round = fail
try:
    comm.all_reduce(numpy.ones(100_000))
except synccl.CommunicationError as error:
    assert "planted" in str(error), error
else:
    raise AssertionError("no error")
MpiIsland.pass_round = real
with synccl.Communicator(timeout=20) as comm:
    assert set(comm.all_reduce(numpy.full(100_000, 3.0))) == {6}
"""


def test_a_job_that_recovers_from_a_failure_inside_mpi_ends_well():
    done = under_mpirun(RECOVERING)
    assert done.returncode == 0, done.stderr
