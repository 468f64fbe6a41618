"""A stand-in for a device's stream, on host memory. It does each copy as late as a device may."""

from collections import deque
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch


class LaggingStream:
    def __init__(self):
        self.pending = deque()
        self.most_pending = 0
        self._done = 0

    def callers_work(self):
        return None

    def after(self, event):
        return nullcontext()

    def pinned(self, like):
        return torch.full(like.shape, -1, dtype=like.dtype)

    def copy(self, target, source):
        self.pending.append((target, source))
        self.most_pending = max(self.most_pending, len(self.pending))
        return SimpleNamespace(synchronize=partial(self._reach, self._done + len(self.pending)))

    def synchronize(self):
        self._reach(self._done + len(self.pending))

    def _reach(self, count):
        while self._done < count:
            target, source = self.pending.popleft()
            target.copy_(source)
            self._done += 1
