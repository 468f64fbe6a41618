"""Ranks as threads, over real sockets on loopback, with no agent."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synccl import CommunicationError, Communicator
from tests.support.processes import eventually, free_port, started


@pytest.fixture(scope="module", autouse=True)
def no_agent(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISN_AGENT", str(tmp_path_factory.mktemp("none") / "absent.sock"))
        yield


def ranks(size, program, timeout=20, **options):
    """Return each rank's result, or its CommunicationError."""
    rendezvous = f"127.0.0.1:{free_port()}"

    def main(rank):
        try:
            with Communicator(rank, size, rendezvous, timeout=timeout, **options) as comm:
                return program(comm)
        except CommunicationError as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(main, range(size)))


@settings(max_examples=40)
@given(
    st.integers(1, 5),
    st.sampled_from([0, 1, 3, 1000, 40_001]),
    st.sampled_from(["float32", "float64", "int64", "int16", "complex64"]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_operations_match_numpy(size, length, dtype, connections, strided):
    data = np.random.default_rng(length).integers(-99, 99, (size, size, length, 2)).astype(dtype)
    data = data[..., 0] if strided else data[..., 0].copy()
    original = data.copy()

    def program(comm):
        mine = data[comm.rank]
        moved = comm.all_to_all(mine), comm.gather(mine, root=size - 1)
        comm.barrier()
        assert comm.all_reduce(mine) is mine
        return moved

    for rank, (exchanged, gathered) in enumerate(ranks(size, program, connections=connections)):
        assert np.array_equal(exchanged, original[:, rank])
        assert np.array_equal(gathered, original) if rank == size - 1 else gathered is None
        assert np.array_equal(data[rank], original.sum(axis=0))


def test_large_sums_are_bit_identical_on_all_ranks():
    data = np.random.default_rng(0).standard_normal((3, 6_000_001)).astype(np.float32)
    results = ranks(3, lambda comm: comm.all_reduce(data[comm.rank].copy()), connections=2)
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()
    assert np.allclose(results[0], data.sum(axis=0), atol=1e-5)


def test_a_rank_may_run_ahead_and_leave():
    def program(comm):
        return [comm.gather(np.full(5000, turn + comm.rank)) for turn in range(20)]

    gathered = ranks(3, program, connections=4)[0]
    assert [result[:, -1].tolist() for result in gathered] == [[t, t + 1, t + 2] for t in range(20)]


def test_nobody_leaves_a_barrier_before_all_have_come():
    come = []

    def program(comm):
        eventually(lambda: len(come) == comm.rank)
        come.append(comm.rank)
        comm.barrier()
        return len(come)

    assert ranks(5, program) == [5] * 5


def test_ranks_that_disagree_are_named():
    errors = ranks(2, lambda comm: comm.all_reduce(np.zeros(100 + comm.rank, np.float32)))
    assert all(isinstance(error, CommunicationError) for error in errors)
    assert any("called all_reduce (sum) of 10" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("how", "cause"), [("crash", "went away"), ("hang", "was silent for 0.5 s")]
)
def test_a_lost_peer_is_named(how, cause):
    failed = threading.Event()

    def program(comm):
        comm.gather(np.zeros(10))
        if comm.rank == 0:
            try:
                return comm.gather(np.zeros(10))
            finally:
                failed.set()
        if how == "hang":
            failed.wait(10)
        raise CommunicationError("planted")

    assert f"rank 1 {cause}" in str(ranks(2, program, timeout=0.5)[0])


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(CommunicationError, match=r"ranks \[1, 2\] did not arrive"):
        Communicator(0, 3, f"127.0.0.1:{free_port()}", timeout=0.2)


def test_a_stray_connection_is_not_taken_for_a_rank():
    ports = [free_port(), free_port()]

    def program(comm):
        comm.barrier()
        with socket.create_connection(("127.0.0.1", ports[0])) as stray:
            stray.sendall(bytes(200))
            return comm.all_reduce(np.ones(50_000)).tolist()

    assert ranks(2, program, ports=ports) == [[2.0] * 50_000] * 2


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    def program(comm):
        with pytest.raises(TypeError, match="NumPy array of numbers"):
            comm.all_reduce([1, 2])
        with pytest.raises(ValueError, match="does not split into 2"):
            comm.all_to_all(np.zeros(3))
        with pytest.raises(ValueError, match="overlap"):
            comm.all_to_all(same := np.zeros(4), out=same)
        return comm.all_reduce(np.ones(1)).item()

    assert ranks(2, program) == [2, 2]


@pytest.mark.parametrize("ending", ["", "with comm: sys.exit()"])
def test_a_rank_that_is_done_may_exit_while_others_work(ending):
    rendezvous = f"127.0.0.1:{free_port()}"
    script = f"import numpy, synccl, sys\ncomm = synccl.Communicator(1, 3, '{rendezvous}')\n"
    script += f"comm.gather(numpy.ones(5))\n{ending}"
    with started("python", "-c", script) as early, ThreadPoolExecutor() as pool:

        def gather(rank):
            with Communicator(rank, 3, rendezvous, timeout=20) as comm:
                assert early.wait(20) == 0
                time.sleep(rank / 10)
                return comm.gather(np.ones(5))

        assert next(pool.map(gather, (0, 2))).sum() == 15
