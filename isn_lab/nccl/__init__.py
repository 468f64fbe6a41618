"""Workloads that drive NCCL's own InfiniBand transport, which needs no GPU.

`job` and what it imports run in the guest, where every import is slow, so they use the standard
library alone. `catalogue`, `jobs` and `live` run outside it.
"""
