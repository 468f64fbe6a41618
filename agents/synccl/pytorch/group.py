"""A SynCCL process group's life and facts. backend.py adds its operations."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from synccl.engine import Engine
from synccl.pytorch.buffers import Buffers, Tensors
from synccl.pytorch.device import CopyStreams
from synccl.pytorch.options import is_async, own_timeout
from synccl.pytorch.others import Others
from synccl.pytorch.work import DONE, Work
from synccl.tensors import on_device
from synccl.worker import all_of


class Group(dist.ProcessGroup):
    """The methods' names are PyTorch's."""

    supports_splitting = False
    supports_coalescing = True

    def __init__(self, engine: Engine, store: Any, others: Others | None) -> None:
        super().__init__(engine.rank, engine.size)
        self.engine = engine
        self.others = others
        #: Between `_start_coalescing` and `_end_coalescing`: what has been started.
        self.coalesced: list[Work] | None = None
        self._store = store
        self._streams = CopyStreams()
        self._name = ""
        self._description = ""
        #: As on Gloo, it counts an operation from when it is called.
        self._sequence = 0
        if others:
            others.register_with(self)

    def explain(self, size_bytes: int) -> str:
        """Return which algorithm a buffer of this size gets, and why."""
        return self.engine.collectives.explain(size_bytes)

    def set_timeout(self, timeout: timedelta) -> None:
        self.engine.set_timeout(timeout.total_seconds())
        if self.others:
            self.others.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        self.engine.close()
        if self.others:
            self.others.group.shutdown()

    def abort(self) -> None:
        self.engine.close(f"rank {self.rank()} aborted")
        if self.others:
            self.others.group.abort()

    def get_group_store(self) -> Any:
        return self._store

    def _start_coalescing(self, device: torch.device) -> None:
        if self.others and self.others.serve(device.type):
            self.others.group._start_coalescing(device)
        else:
            self.coalesced = []

    def _end_coalescing(self, device: torch.device) -> Any:
        if self.others and self.others.serve(device.type):
            return self.others.group._end_coalescing(device)
        works = self.coalesced or []
        self.coalesced = None
        worker = next((work.worker for work in works if work.worker), None)
        return Work(all_of([work.future for work in works]), [], worker)

    def _wait_for_pending_works(self) -> None:
        self.engine.worker.call(lambda: None)

    def _get_sequence_number_for_group(self) -> int:
        others = self.others.group._get_sequence_number_for_group() if self.others else 0
        return self._sequence + int(others)

    def _set_sequence_number_for_group(self) -> None:
        """It starts at zero on all ranks, so there is nothing to agree on."""

    # PyTorch keeps these in a group's backends, and SynCCL is none.

    def getBackendName(self) -> str:
        return "synccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _has_hooks(self) -> bool:
        return False

    def _get_backend(self, device: torch.device) -> Any:
        if self.others and self.others.serve(torch.device(device).type):
            return self.others.group._get_backend(device)
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        """Objects and barriers then go by way of the host."""
        others = self.others.group._device_types if self.others else []
        return list(dict.fromkeys([torch.device("cpu"), *others]))

    def _start(
        self, opts: Any, outputs: Tensors, buffers: Buffers, operation: Callable[[], None]
    ) -> Work:
        """Run an operation in its turn: in the worker, or with none before it in this thread."""
        timeout = own_timeout(opts)
        device = None if self.engine.collectives.model else _chosen_device(outputs)

        def run() -> None:
            with ExitStack() as stack:
                if device is not None:  # an island's library may start here
                    stack.enter_context(on_device(device))
                if timeout:
                    stack.enter_context(self.engine.own_timeout(timeout))
                stack.enter_context(buffers.in_stream())
                operation()
                buffers.finish()

        self._sequence += 1
        if is_async(opts):
            return Work(self.engine.worker.submit(run), outputs, self.engine.worker)
        self.engine.worker.call(run)
        return Work(DONE, outputs)


def _chosen_device(tensors: Tensors) -> int | None:
    accelerator = torch.accelerator.current_accelerator()
    if not (accelerator and torch.get_device_module(accelerator).is_initialized()):
        return None
    for tensor in tensors:
        if tensor.device.type == accelerator.type:
            return int(tensor.device.index)
    # Device 0 is current too in a script that has chosen none, and only moves its model.
    launched = int(os.getenv("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return int(torch.accelerator.current_device_index() or launched)
