"""Registers the `synccl` backend when PyTorch is imported, through its `torch.backends` plugins.

That happens in every program that imports PyTorch, so SynCCL itself loads only when it is used.
"""

from datetime import timedelta
from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        # These have default backends already, so naming them changes no default.
        dist.Backend.register_backend("synccl", _create, devices=["cpu", "cuda", "xpu"])


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from synccl.pytorch.backend import ProcessGroup
    from synccl.pytorch.meeting import meet

    return ProcessGroup(meet(store, rank, size, timeout.total_seconds()))
