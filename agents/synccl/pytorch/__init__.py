"""SynCCL for PyTorch: the `synccl` backend, and batches for devices of unequal speed."""

from synccl.pytorch.balance import BalancedSampler, weighted_hook

__all__ = ["BalancedSampler", "weighted_hook"]
