"""The virtual machine that holds the hosts' Soft-RoCE NICs.

`init`, `commands` and `marks` run inside it, where every import is slow, so they use the standard
library alone. The other modules run outside.
"""
