"""Reading what a call was given. PyTorch's own groups take an object of options, or one value."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from synccl.reductions import Reduction
from synccl.tensors import tensor_reduction

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "AVG": "average",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
_NAMES = {getattr(dist.ReduceOp.RedOpType, name).value: name for name in _OPS}


class Combining(NamedTuple):
    reduction: Reduction | None
    #: A number or a tensor, by which this rank's input is multiplied first.
    factor: Any

    @property
    def is_plain(self) -> bool:
        return self.factor is None


def combining(opts: Any, tensor: torch.Tensor) -> Combining:
    given = getattr(opts, "reduceOp", opts)
    if given is None:
        given = dist.ReduceOp.SUM
    op = getattr(given, "op", given)
    if not (name := _NAMES.get(op.value)):
        raise ValueError(f"SynCCL has no {op}")
    factor = None
    if name == "PREMUL_SUM":
        if not tensor.is_floating_point():
            raise TypeError(f"there is no PREMUL_SUM of {tensor.dtype}")
        factor = given.__getstate__()[1]
    return Combining(tensor_reduction(_OPS[name], tensor.dtype), factor)


def root_of(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts) or 0)


def own_timeout(opts: Any) -> float | None:
    """Return the seconds that one operation was given, if any. Unset, they are negative."""
    timeout = opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def listed(tensors: Sequence[torch.Tensor] | torch.Tensor) -> Sequence[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors
