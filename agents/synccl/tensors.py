"""Between PyTorch's tensors and NumPy's arrays, without a copy on the host."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from synccl.arrays import BFLOAT16, Array, DType, is_numpys_own, named_type, type_name
from synccl.reductions import Reduction, reduction
from synccl.timings import in_own_thread

FUNCTIONS = {
    "sum": torch.add,
    "average": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def torch_type(dtype: DType) -> Any:
    return getattr(torch, type_name(dtype))


@cache
def numpy_type(dtype: Any) -> DType | None:
    name = str(dtype).removeprefix("torch.")
    is_known = name == "bfloat16" or (name in np.sctypeDict and is_numpys_own(np.dtype(name)))
    return named_type(name) if is_known else None


@cache
def host_type(dtype: Any) -> DType:
    """Types that NumPy lacks are moved as integers of the same size."""
    found = numpy_type(dtype)
    return np.dtype(f"u{dtype.itemsize}") if found is None else found


class _Memory:
    """Keeps a storage alive for an array. `Tensor.numpy` would forbid resizing it for ever, and
    FSDP frees memory that way."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
        }


def to_array(tensor: torch.Tensor) -> Array:
    """Return a contiguous host tensor's memory, flat."""
    if not tensor.numel():
        return np.empty(0, host_type(tensor.dtype))
    if not tensor.data_ptr():
        raise ValueError("the tensor's storage has been freed")
    return np.asarray(_Memory(tensor)).view(host_type(tensor.dtype))


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch keeps this memory for reuse, once the copies from and to it are done."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


@contextmanager
def on_device(index: int) -> Iterator[None]:
    """SynCCL's own threads stay there. They began on device 0, and to go back to it would give
    every rank a context on it."""
    previous = None if in_own_thread() else torch.accelerator.current_device_index()
    torch.accelerator.set_device_index(index)
    try:
        yield
    finally:
        if previous is not None:
            torch.accelerator.set_device_index(previous)


@contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """As `with stream`, which only one thread at a time may use."""
    with on_device(stream.device.index):
        previous = torch.accelerator.current_stream(stream.device)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)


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
    if (same := numpy_type(dtype)) is None:
        raise TypeError(f"SynCCL moves {dtype}, and cannot reduce it")
    plain = reduction(op, same)
    if dtype not in (torch.float16, torch.bfloat16):
        return plain
    return Reduction(op, lambda a, b, out: FUNCTIONS[op](_wrap(a), _wrap(b), out=_wrap(out)))
