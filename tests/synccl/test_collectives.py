"""Every operation against NumPy, by every algorithm. Islands are real Gloo groups."""

from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from synccl import BFLOAT16, Communicator
from synccl.algorithms import flat
from synccl.arrays import named_type, narrow, widen
from tests.support.processes import eventually, free_port
from tests.support.ranks import each, group, ranks
from tests.support.ranks import settings as variables

UFUNCS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
UFUNCS |= {"average": np.add, "xor": np.bitwise_xor}
TYPES = ["float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]
GROUPS = [
    ("-", "auto"),
    ("--", "auto"),
    ("aab-b", "auto"),
    *(("-" * size, name) for size in (2, 3, 4, 5) for name in ("ring", "doubling")),
    *((islands, "islands") for islands in ("aa", "--", "aab", "abab", "ababb", "aa-bb", "aaaa-")),
]


@pytest.fixture(scope="module", params=GROUPS, ids=" ".join)
def comms(request):
    islands, algorithm = request.param
    options = {"chunk_kb": 24} if algorithm == "islands" else {}
    with group(islands, algorithm=algorithm, connections=1 + len(islands) % 2, **options) as made:
        yield made
        used = made[0].statistics().algorithms
    assert algorithm == "auto" or used[algorithm]


def same(found, right):
    return (found.shape, found.dtype) == (right.shape, right.dtype) and np.array_equal(
        widen(np.ascontiguousarray(found)), widen(np.ascontiguousarray(right))
    )


def copy(array, strided):
    return np.repeat(array[..., None], 2, -1)[..., 0] if strided else array.copy()


@settings(max_examples=12)
@given(
    st.sampled_from([0, 1, 3, 1000, 7001]),
    st.sampled_from([*map(np.dtype, [*TYPES, "complex64"]), BFLOAT16]),
    st.sampled_from(list(UFUNCS)),
    st.booleans(),
    st.integers(0, 4),
)
def test_operations_match_numpy(comms, length, dtype, op, strided, root):
    size, root = len(comms), root % len(comms)
    if dtype.kind in {"average": "biu", "xor": "fcV", "min": "c", "max": "c"}.get(op, ""):
        op = "sum"
    low = 0 if dtype.kind in "bu" else -3  # products of five of these are exact in every type
    data = narrow(np.random.default_rng(length).integers(low, 4, (size, size, length)), dtype)
    total = reduce(UFUNCS[op], widen(data))
    total = narrow(total / np.full(1, size, np.float64) if op == "average" else total, dtype)

    def program(comm):
        own, is_root = data[comm.rank], comm.rank == root
        given = copy(own, strided)
        right = [
            same(comm.all_gather(given), data),
            same(comm.reduce_scatter(given, op), total[comm.rank, None]),
            same(comm.all_to_all(given), data[:, comm.rank]),
            same(comm.gather(given, root), data) if is_root else not comm.gather(given, root),
            same(comm.scatter(given, root, out=own[0].copy()), data[root, comm.rank]),
            same(given, own),
            (comm.reduce(given, root, op) is given) == is_root,
            same(given, total if is_root else own),
            same(comm.broadcast(copy(own, strided), root), data[root]),
            comm.all_reduce(given := copy(own, strided), op) is given and same(given, total),
        ]
        comm.barrier()
        return right

    assert each(program, comms) == [[True] * 10] * size


@settings(max_examples=3)
@given(st.lists(st.sampled_from([0, 1, 5, 3000]), min_size=25, max_size=25), st.booleans())
def test_an_uneven_all_to_all(comms, counts, told):
    size = len(comms)
    rows = np.reshape(counts, (5, 5))[:size, :size]

    def part(sender, receiver):
        return np.arange(rows[sender, receiver] * 2).reshape(-1, 2) * 100 + 10 * sender + receiver

    def program(comm):
        outgoing = np.concatenate([part(comm.rank, other) for other in range(size)])
        expected = rows[:, comm.rank] if told else None
        return comm.all_to_all(outgoing, send_counts=rows[comm.rank], receive_counts=expected)

    for rank, found in enumerate(each(program, comms)):
        assert same(found, np.concatenate([part(other, rank) for other in range(size)]))


@pytest.mark.parametrize("dtype", [np.dtype("float32"), BFLOAT16], ids=["float32", "bfloat16"])
def test_rounded_results_are_bit_identical_on_all_ranks(comms, dtype):
    data = narrow(np.random.default_rng(0).standard_normal((len(comms), 100_003)), dtype)
    results = each(lambda comm: comm.all_reduce(data[comm.rank].copy(), "average"), comms)
    assert len({result.tobytes() for result in results}) == 1
    error = np.abs(widen(results[0]) - widen(data).mean(axis=0)).max()
    assert error < (0.03 if dtype == BFLOAT16 else 1e-6)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_an_average_neither_overflows_nor_underflows(comms, name):
    size, dtype, limits = len(comms), named_type(name), torch.finfo(getattr(torch, name))
    large, least = limits.max, limits.smallest_normal * limits.eps
    columns = [[value] * size for value in (large, -large, 0.61 * large, least, -least, 1, np.inf)]
    columns.append([0.9 * large if rank else -0.2 * large for rank in range(size)])
    columns.append([large if rank else -np.inf for rank in range(size)])
    columns.append([least if rank else np.nan for rank in range(size)])
    real = np.dtype("float32") if name == "complex64" else dtype
    data = narrow(np.tile(np.transpose(columns), size), real)
    right = widen(data).astype(np.longdouble).mean(axis=0)

    def program(comm):
        own = data[comm.rank].view(dtype)
        part = comm.reduce_scatter(own.copy(), "average")
        at_root = comm.reduce(kept := own.copy(), size - 1, "average")
        assert at_root is not None or kept.tobytes() == own.tobytes()
        return comm.all_reduce(own.copy(), "average"), part, at_root

    wholes, parts, at_roots = zip(*each(program, comms), strict=True)
    assert len({whole.tobytes() for whole in wholes}) == 1
    for found in (wholes[0], np.concatenate(parts), at_roots[-1]):
        found = widen(found.view(real)).astype(np.longdouble)
        assert np.allclose(found, right, rtol=2 * limits.eps, atol=0, equal_nan=True), found


def test_one_ranks_large_values_are_enough_to_guard_an_average():
    def program(comm):
        return comm.all_reduce(np.float16([[100, 40_000], [65_504, 40_000]][comm.rank]), "average")

    def lopsided(comm):
        return comm.all_reduce(np.float16([-65_504 if comm.rank else -96]), "average").item()

    assert [each.tolist() for each in ranks(2, program)] == [[32_800, 40_000]] * 2
    assert ranks(2, lopsided) == [-32_800] * 2


def test_all_gather_and_reduce_scatter_work_in_place(comms):
    data = np.random.default_rng(0).integers(0, 9, (len(comms), len(comms), 9001))

    def program(comm):
        whole = data[comm.rank].copy()
        comm.reduce_scatter(whole, out=whole[comm.rank, None])
        return comm.all_gather(whole[comm.rank], out=whole)

    assert all(same(found, data.sum(axis=0)) for found in each(program, comms))


def test_bfloat16_rounds_as_pytorch_does():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF8000]).view(np.float32)  # the latter are ties
    right = torch.from_numpy(values).bfloat16().float().numpy()
    with np.errstate(invalid="ignore"):
        assert np.array_equal(widen(narrow(values, BFLOAT16)), right, equal_nan=True)


def test_buffers_larger_than_the_sockets_hold():
    data = np.random.default_rng(0).integers(0, 99, (3, 6_000_001), np.int32)
    results = ranks(3, lambda comm: comm.all_reduce(data[comm.rank].copy()), connections=2)
    assert all(same(result, data.sum(axis=0, dtype=np.int32)) for result in results)


@pytest.mark.parametrize("root", [0, 1])
def test_a_ring_in_chunks_of_unequal_lengths(monkeypatch, root):
    monkeypatch.setattr(flat, "_CHUNK_BYTES", 1)
    monkeypatch.setattr(flat, "_BYTES_A_RANK", 1000)
    data = np.random.default_rng(0).integers(0, 99, (3, 3, 1001))
    total = data.sum(axis=0)

    def program(comm):
        own = data[comm.rank]
        reduced = comm.reduce(own.copy(), root)
        assert same(reduced, total) if comm.rank == root else reduced is None
        assert same(comm.broadcast(own.copy(), root), data[root])
        assert same(comm.all_gather(own), data)
        assert same(comm.reduce_scatter(own), total[comm.rank, None])
        return same(comm.all_reduce(own.copy()), total)

    assert ranks(3, program, algorithm="ring") == [True] * 3


def test_nobody_leaves_a_barrier_before_all_have_come():
    come = []

    def program(comm):
        eventually(lambda: len(come) == comm.rank)
        come.append(comm.rank)
        comm.barrier()
        return len(come)

    assert ranks(5, program) == [5] * 5


def test_started_operations_keep_their_order_and_do_not_hold_the_caller():
    started = []

    def program(comm):
        eventually(lambda: len(started) == comm.rank)  # rank 1 starts only after rank 0 returned
        array = np.full(50_000, comm.rank + 1.0)
        handles = [comm.start(comm.all_reduce, array), comm.start(comm.all_gather, array)]
        assert comm.rank or not handles[0].done()
        started.append(handles)
        comm.all_reduce(array, "product")
        return handles[1].result()[:, -1].tolist(), array[0]

    assert ranks(2, program) == [([3, 3], 9)] * 2


def test_sub_groups_keep_their_islands():
    def program(comm):
        if not (part := comm.split(None if comm.rank == 1 else comm.rank // 4, -comm.rank)):
            return None
        with part:
            members = part.all_gather(np.array(comm.rank)).tolist()
            return part.rank, members, "island gloo:a: ranks 1, 2" in part.explain(8)

    whole = [3, 2, 0]
    assert ranks("aaabb", program, algorithm="islands") == [
        (2, whole, True),
        None,
        (1, whole, True),
        (0, whole, True),
        (0, [4], False),
    ]


def test_bad_arguments_are_refused_and_leave_the_group_usable():
    def program(comm):
        frozen = np.broadcast_to(1.0, 4)
        for error, cause, call in [
            (TypeError, "NumPy array of numbers", lambda: comm.all_reduce([1, 2])),
            (TypeError, "no average of int64", lambda: comm.all_reduce(np.arange(2), "average")),
            (ValueError, "unknown op 'mean'", lambda: comm.all_reduce(np.ones(2), "mean")),
            (ValueError, "read-only", lambda: comm.all_reduce(frozen)),
            (ValueError, "does not split into 2", lambda: comm.reduce_scatter(np.zeros(3))),
            (ValueError, "do not divide", lambda: comm.all_to_all(frozen, send_counts=[1, 2])),
            (ValueError, "overlap", lambda: comm.all_to_all(both := np.zeros(4), out=both)),
            (ValueError, "root 2 is not", lambda: comm.broadcast(np.zeros(3), 2)),
            (ValueError, "not another of these", lambda: comm.send(frozen, comm.rank)),
        ]:
            with pytest.raises(error, match=cause):
                call()
        return comm.all_reduce(np.ones(1)).item()

    assert ranks(2, program) == [2, 2]


@pytest.mark.parametrize("islands", ["--", "---"])
def test_ranks_agree_on_the_sign_of_a_nan(islands):
    def program(comm):
        return comm.all_reduce(np.array([-np.nan if comm.rank else np.nan])).tobytes()

    assert len(set(ranks(islands, program, algorithm="doubling"))) == 1


def test_ranks_that_all_have_c_agree_on_it_without_a_broadcast():
    meeting = f"127.0.0.1:{free_port()}"

    def program(rank):
        with Communicator(rank, 2, meeting) as comm:
            assert comm._engine.group.computes_alike
            return comm.all_reduce(np.full(67, -np.nan if rank else np.nan)).tobytes()

    with variables(algorithm="doubling"):
        assert len(set(each(program, [0, 1]))) == 1
