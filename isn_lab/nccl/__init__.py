"""Workloads that drive NCCL's own InfiniBand transport, which needs no GPU.

`job`, `rank`, `transport` and `patterns` run in the guest, where every import is slow, so they use
the standard library alone. The other modules run outside it.
"""
