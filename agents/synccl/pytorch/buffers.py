"""An operation's tensors as the flat buffers that SynCCL works on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from synccl.arrays import Array
from synccl.pytorch.device import CopyStreams, DeviceTensor
from synccl.staging import Buffer, Chunk, fetch
from synccl.tensors import to_array

Tensors = Sequence[torch.Tensor]
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor whose elements lie in its own memory."""
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        if not hasattr(tensor, "trigger_wait"):  # as the result of a functional collective has
            raise TypeError(f"SynCCL takes plain tensors, not a {type(tensor).__name__}")
        return _plain(tensor.trigger_wait())
    if tensor.layout != torch.strided:
        raise TypeError("SynCCL takes sparse tensors only in an all_reduce that sums COO tensors")
    return tensor


def _is_flat(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


class Buffers:
    """Make it in the caller's thread, so that it knows which of a device's work to wait for.

    Call its methods inside `in_stream`, once the operations before this one have ended.
    """

    def __init__(self, tensors: Tensors, streams: CopyStreams) -> None:
        tensors = [_plain(tensor) for tensor in tensors]
        if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
            raise TypeError("the tensors of one operation must have the same type")
        self._stream = streams.of(tensors)
        self._ready = self._stream and self._stream.callers_work()
        #: Whether a lone tensor's buffer is its own memory, which can be named at any time.
        self.are_views = not self._stream and all(map(_is_flat, tensors))
        self._chunks: list[Chunk] = []
        self._copies: list[tuple[Tensors, torch.Tensor]] = []

    def in_stream(self) -> AbstractContextManager[None]:
        return self._stream.after(self._ready) if self._stream else nullcontext()

    def read(self, *tensors: torch.Tensor, factor: Any = None) -> Buffer:
        """Return the tensors' elements, end to end."""
        return self._buffer(self._flat(tensors, factor))

    def write(self, *tensors: torch.Tensor, factor: Any = None) -> Buffer:
        """As `read`, and by `finish` the tensors have what was written there."""
        flat = self._flat(tensors, factor)
        if len(tensors) > 1 or flat.data_ptr() != _plain(tensors[0]).data_ptr():
            self._copies.append((tensors, flat))
        return self._buffer(flat)

    def read_on_host(self, tensor: torch.Tensor) -> Array:
        return fetch(self.read(tensor)).array()

    def fill_on_host(self, tensor: torch.Tensor) -> Array:
        """Return an array that must be written whole."""
        self._chunks.append(chunk := fetch(self.write(tensor), read=False))
        return chunk.array()

    def finish(self) -> None:
        for chunk in self._chunks:
            chunk.store()
        if self._stream:
            self._stream.synchronize()
        for tensors, flat in self._copies:
            for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                with torch.inference_mode(tensor.is_inference()):
                    _plain(tensor).data.copy_(part.view(tensor.shape))
        if self._stream and self._copies:
            self._stream.synchronize()

    def _flat(self, tensors: Tensors, factor: Any) -> torch.Tensor:
        if self.are_views and len(tensors) == 1 and factor is None:
            return _plain(tensors[0])
        parts = [
            _plain(tensor).detach().resolve_conj().resolve_neg().contiguous().view(-1)
            for tensor in tensors
        ]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        return flat if factor is None else (flat * factor).to(flat.dtype).view(-1)

    def _buffer(self, flat: torch.Tensor) -> Buffer:
        return DeviceTensor(flat, self._stream) if self._stream else to_array(flat)
