"""The all-reduce of a sparse tensor, such as the gradient of a sparse embedding."""

import math

import numpy as np
import torch

from synccl.algorithms.flat import Call
from synccl.engine import Engine
from synccl.net.wire import Kind
from synccl.tensors import to_array

_MAX_DIMENSIONS = 16


def sum_sparse(engine: Engine, tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum, on the host. Every rank adds all ranks' entries, in the same order."""
    own = tensor.detach().cpu().coalesce()
    if own.dim() > _MAX_DIMENSIONS:
        raise ValueError(f"a sparse tensor may have {_MAX_DIMENSIONS} dimensions, not {own.dim()}")
    facts = np.full(2 + _MAX_DIMENSIONS, -1)
    facts[: 2 + own.dim()] = own._nnz(), own.sparse_dim(), *own.shape
    table = np.empty((engine.size, len(facts)), facts.dtype)
    engine.run(Call(Kind.ALL_GATHER, table.reshape(-1), facts))
    if odd := [rank for rank, row in enumerate(table) if (row[1:] != table[0, 1:]).any()]:
        raise ValueError(f"the sparse tensors of rank 0 and rank {odd[0]} have different shapes")

    counts = table[:, 0].tolist()
    indices = _gathered(engine, own.indices().T, counts).T
    values = _gathered(engine, own.values(), counts)
    on_host = {"device": "cpu", "check_invariants": True}
    return torch.sparse_coo_tensor(indices, values, own.shape, **on_host).coalesce()


def _gathered(engine: Engine, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    """Return all ranks' rows, of which each has so many."""
    whole = rows.new_empty((sum(counts), *rows.shape[1:]))
    parts = whole.view(-1).split([count * math.prod(rows.shape[1:]) for count in counts])
    outgoing = dict.fromkeys(range(engine.size), to_array(rows.contiguous()))
    engine.exchange(Kind.ALL_TO_ALL, outgoing, dict(enumerate(map(to_array, parts))))
    return whole
