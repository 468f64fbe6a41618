"""The cost model, and the division of chunks and batches."""

from datetime import timedelta
from itertools import product
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from synccl.algorithms.shards import by_block, by_range
from synccl.arrays import BFLOAT16, flatten
from synccl.cost import CostModel, Line, Pipeline
from synccl.engine import Engine
from synccl.pytorch.creation import create_group
from synccl.pytorch.shares import divide
from synccl.settings import Settings
from synccl.tensors import numpy_type
from tests.support.ranks import ranks, settings

MB = 1 << 20


def model(inside_bytes_per_second, overlap=1.0):
    islands = Pipeline(Line(1e-4, 1 / inside_bytes_per_second), Line(1e-4, 1 / 4e9), overlap)
    return CostModel("auto", 0, Line(1e-4, 1 / 3e8), Line(3e-4, 1 / 1e9), islands)


def test_the_choice_follows_size_and_speed():
    fast, slow = model(2e10), model(1e9)
    assert [fast.choose(size).algorithm for size in (8, 64 * MB)] == ["doubling", "islands"]
    assert slow.choose(64 * MB).algorithm == "ring"
    assert fast.choose(64 * MB, suits_islands=False).algorithm == "ring"
    assert fast.explain(64 * MB).startswith("67,108,864 bytes: islands in chunks of 4,194,304")


def test_chunks_are_small_only_where_stages_overlap():
    patient = CostModel("islands", islands=Pipeline(Line(1e-5, 1e-7), Line(1e-5, 1e-7), 1.0))
    serial = CostModel("islands", islands=patient.islands._replace(overlap=0.0))
    assert (patient.choose(MB).chunk_bytes, serial.choose(MB).chunk_bytes) == (16 << 10, MB)


def test_all_ranks_fit_the_same_model():
    (text,) = set(ranks("aab-", lambda comm: comm.explain(1000)))
    assert all(part in text for part in ("doubling  ", "ring  ", "% overlapped", "a: ranks 0, 1"))


@pytest.mark.parametrize(
    ("variable", "value"),
    [("algorithm", "tree"), ("connections", 65), ("chunk_kb", "1M"), ("ring", "leaf")],
)
def test_a_bad_setting_is_named(variable, value):
    with settings(**{variable: value}), pytest.raises(ValueError, match=variable.upper()):
        Settings("job", 1)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(1, 40), st.booleans())
def test_holders_agree_on_pieces_and_share_the_load(labels, length, in_blocks):
    islands = tuple(tuple(r for r, x in enumerate(labels) if x == y) for y in set(labels))
    views = [
        by_block(islands, rank, length) if in_blocks else by_range(islands, rank, length, None)
        for rank in range(len(labels))
    ]
    total = length * (len(labels) if in_blocks else 1)
    held = [
        {(p.start, p.part.stop - p.part.start, p.owner, p.holders) for p in view.pieces}
        for view in views
    ]
    pieces = set.union(*held)
    assert sorted(x for start, count, *_ in pieces for x in range(start, start + count)) == [
        *range(total)
    ]
    assert all(piece in held[rank] for piece in pieces for rank in piece[3])
    assert all(views[m].shard_length == -(-total // len(own)) for own in islands for m in own)


@given(
    st.integers(3, 14),
    st.lists(st.floats(0.1, 10), min_size=3, max_size=3),
    st.lists(st.integers(5, 14), min_size=3, max_size=3),
)
def test_no_division_of_a_batch_finishes_sooner(samples, speeds, limits):
    def seconds(counts):
        return max(count / speed for count, speed in zip(counts, speeds, strict=True))

    allowed = [c for c in product(*(range(1, x + 1) for x in limits)) if sum(c) == samples]
    counts = tuple(divide(samples, speeds, limits))
    assert counts in allowed and seconds(counts) == pytest.approx(min(map(seconds, allowed)))


def test_types_that_ml_dtypes_adds_are_moved_as_bytes_and_never_reduced():
    numpy_type.cache_clear()
    assert "float8_e5m2" in np.sctypeDict and numpy_type(torch.float8_e5m2) is None
    with pytest.raises(TypeError, match="float8_e5m2"):
        flatten(np.ones(4, ml_dtypes.float8_e5m2))
    assert flatten(np.ones(4, ml_dtypes.bfloat16)).dtype == BFLOAT16


def test_an_accelerators_library_starts_only_once_the_script_has_chosen_its_device():
    with settings(island="nccl"), patch.object(Engine, "prepare") as prepare:
        create_group(dist.HashStore(), 0, 1, timedelta(seconds=10)).shutdown()
    prepare.assert_not_called()
