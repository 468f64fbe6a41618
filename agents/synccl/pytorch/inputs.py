"""Telling which of the drawn batches a model is training on, by the shapes of its inputs.

A sampler cannot tell a batch that was skipped from one that a loader holds for later. But a batch's
weight depends only on its size, and the size shows in what the model is given.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves


class Inputs:
    def __init__(self) -> None:
        self._watching = False
        #: Of the last forward pass: by tensor and axis, the length.
        self._lengths: dict[tuple[int, int], int] = {}
        #: The axes whose length has been the batch's size at every step so far.
        self._batch_axes: set[tuple[int, int]] | None = None

    def watch(self, hook_state: object) -> None:
        """Watch the models whose communication hook has this state.

        PyTorch does not give a hook its model, so they are searched for.
        """
        if self._watching:
            return
        for model in gc.get_objects():
            if not issubclass(type(model), DistributedDataParallel):
                continue
            if any(state is hook_state for _, state in getattr(model, "_comm_hooks", ())):
                model.register_forward_pre_hook(self._record, with_kwargs=True)
                self._watching = True

    def skipped(self, sizes: Iterable[int]) -> int:
        """Return how many of the batches of these sizes came before the one in the model."""
        axes = self._lengths.keys() if self._batch_axes is None else self._batch_axes
        for count, size in enumerate(sizes):
            if matching := {axis for axis in axes if self._lengths.get(axis) == size}:
                self._batch_axes = matching
                return count
        if self._lengths:
            self._batch_axes = set()  # these inputs do not show the size
        return 0

    def _record(self, _: object, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            self._lengths = {
                (number, axis): length
                for number, tensor in enumerate(tensors)
                if not tensor.is_nested
                for axis, length in enumerate(tensor.shape[:2])
            }
