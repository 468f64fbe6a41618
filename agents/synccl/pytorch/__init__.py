"""SynCCL for PyTorch: the `synccl` backend, and batches for devices of unequal speed."""

from synccl.pytorch.balance import BalancedSampler, weighted_hook
from synccl_autoload import register

__all__ = ["BalancedSampler", "weighted_hook"]

register()
