"""Registers the `synccl` backend when PyTorch is imported, through its `torch.backends` plugins.

That happens in every program that imports PyTorch. So SynCCL itself loads only when it is used,
registering changes no default, and nothing here may raise.
"""

import logging
from datetime import timedelta
from typing import Any


class _Plugins(dict[str, Any]):
    def keys(self) -> Any:
        """PyTorch gives a group like "cpu:gloo" no default backend if this names any plugin."""
        return [name for name in self if name != "SYNCCL"]


def register() -> None:
    try:
        import torch.distributed as dist

        if dist.is_available() and "synccl" not in dist.Backend.backend_list:
            # Depending on its version, PyTorch makes a backend the default for devices that are
            # named here. So none is, and they are entered afterwards.
            dist.Backend.register_backend("synccl", _create, devices=[])
            dist.Backend.backend_capability["synccl"] = ["cpu", "cuda", "xpu"]
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:  # PyTorch would turn it into a failure of `import torch`
        # Not a warning, which a program may have made an error.
        logging.getLogger(__name__).warning("ISN: this PyTorch gets no synccl backend: %r", error)


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from synccl.pytorch.creation import create_group

    return create_group(store, rank, size, timeout)
