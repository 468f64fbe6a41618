"""Between PyTorch's tensors and NumPy's arrays, without a copy on the host."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch

from synccl.arrays import BFLOAT16, Array, DType, named_type, type_name
from synccl.reductions import Reduction, reduction

FUNCTIONS = {
    "sum": torch.add,
    "average": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
#: Types that NumPy lacks are moved as integers of the same size.
_CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def torch_type(dtype: DType) -> Any:
    return getattr(torch, type_name(dtype))


@cache
def numpy_type(dtype: Any) -> DType | None:
    name = str(dtype).removeprefix("torch.")
    return named_type(name) if name == "bfloat16" or name in np.sctypeDict else None


def to_array(tensor: torch.Tensor) -> Array:
    """Return a host tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        array: Array = tensor.view(torch.int16).numpy().view(BFLOAT16)
    elif numpy_type(tensor.dtype) is None:
        array = tensor.view(_CARRIERS[tensor.itemsize]).numpy()
    else:
        array = tensor.numpy()
    return array


def to_tensor(array: Array) -> torch.Tensor:
    if not array.flags.writeable:  # PyTorch has no such tensors, and warns
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _wrap(array)
    return _wrap(array)


def _wrap(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@cache
def tensor_reduction(op: str, dtype: Any) -> Reduction:
    """Return the reduction, with PyTorch's kernels for 16-bit floats, where NumPy's are slow."""
    if (host_type := numpy_type(dtype)) is None:
        raise TypeError(f"SynCCL moves {dtype}, and cannot reduce it")
    plain = reduction(op, host_type)
    if dtype not in (torch.float16, torch.bfloat16):
        return plain
    return Reduction(op, lambda a, b, out: FUNCTIONS[op](_wrap(a), _wrap(b), out=_wrap(out)))
