"""Reading a call's options."""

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
    given = opts.reduceOp
    if not (name := _NAMES.get(given.op.value)):
        raise ValueError(f"SynCCL has no {given.op}")
    factor = None
    if name == "PREMUL_SUM":
        if not tensor.is_floating_point():
            raise TypeError(f"there is no PREMUL_SUM of {tensor.dtype}")
        factor = given.__getstate__()[1]
    return Combining(tensor_reduction(_OPS[name], tensor.dtype), factor)


def is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))


def own_timeout(opts: Any) -> float | None:
    """Return the seconds that one operation was given, if any. Unset, they are negative."""
    timeout = opts.timeout
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None
