"""Data-parallel training on devices of unequal speed.

All ranks walk the same global batches, and each takes a part that matches its speed. Weighting each
rank's mean gradient by its part gives the gradient of the whole batch, however it was divided.

A loader draws batches ahead of the training loop, so the sampler queues each step's weight for the
hook, and a new division starts at a step that no rank has drawn yet. Steps that the loop skips are
dropped from the queue when the model's inputs show it.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from itertools import pairwise
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from synccl.pytorch.inputs import Inputs
from synccl.pytorch.shares import divide, is_better


class BalancedSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` that gives each rank a part of every global batch. See `weighted_hook`."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        accumulate: int = 1,
        limit: int | None = None,
        interval: int = 5,
        group: Any = None,
    ) -> None:
        """All ranks of `group` must call this, with the same arguments but `limit`.

        `batch_size` counts all ranks' samples, and `limit` is the most that fit this device.
        `accumulate` is the number of batches in a step. Speeds are compared every `interval`
        steps; with 0 the parts stay even.
        """
        self._group, self._rank = group, dist.get_rank(group)
        self._length, self._batch_size, self._accumulate = len(dataset), batch_size, accumulate
        self._shuffle, self._seed, self._interval, self._epoch = shuffle, seed, interval, 0
        whole = drop_last or accumulate > 1
        facts = [self._length, batch_size, shuffle, seed, whole, accumulate, interval]
        table = self._share([*facts, batch_size if limit is None else limit])
        if odd := [rank for rank, row in enumerate(table) if row[:-1] != table[0][:-1]]:
            raise ValueError(f"rank {odd[0]} has another dataset length or arguments than rank 0")
        self._limits = [int(row[-1]) for row in table]
        if accumulate < 1 or interval < 0 or min(self._limits) < 1:
            raise ValueError("accumulate and limit must be positive, and interval not negative")
        if not len(table) <= batch_size <= sum(self._limits):
            raise ValueError(
                f"batch_size counts all ranks' samples: it must be from {len(table)} (a sample a "
                f"rank) to the sum of their limits, not {batch_size}"
            )
        steps = self._length / (batch_size * accumulate)
        self._steps = math.floor(steps) if whole else math.ceil(steps)
        if not self._steps:
            raise ValueError(
                f"{self._length} samples make no whole step of {batch_size * accumulate}"
            )
        #: The speeds that batches are divided by, and those to come, from a numbered step on.
        self._speeds: Sequence[float] = [1.0] * len(table)
        self._coming: deque[tuple[int, Sequence[float]]] = deque()
        #: This rank's samples in each step that is drawn and not yet trained.
        self._queued: deque[int] = deque()
        self._inputs = Inputs()
        self._has_short_batch = not whole and self._length % batch_size > 0
        #: Where a batch may be short: the future of all ranks' samples in the step under way.
        self._total: Any = None
        self._drawn = self._trained = self._trained_before_pass = self._start = 0
        #: At the last comparisons of this pass: how many steps were drawn and not yet trained.
        self._leads: deque[int] = deque(maxlen=4)
        self._began: float | None = None
        self._own_speeds: list[float] = []

    @property
    def batch_sizes(self) -> list[int]:
        """Each rank's part of a whole batch, as last decided."""
        speeds = self._coming[-1][1] if self._coming else self._speeds
        return divide(self._batch_size, speeds, self._limits)

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the next pass's order, and the step of it to resume from.

        Without this, a pass takes the next epoch if the one before was trained on.
        """
        if not 0 <= start <= self._steps:
            raise ValueError(f"start must be a step from 0 to {self._steps}, not {start}")
        self._epoch, self._start, self._trained_before_pass = epoch, start, self._trained

    def __len__(self) -> int:
        return self._steps * self._accumulate

    def __iter__(self) -> Iterator[list[int]]:
        if self._trained > self._trained_before_pass:
            self._epoch, self._start, self._trained_before_pass = self._epoch + 1, 0, self._trained
        order = torch.arange(self._length, device="cpu")
        if self._shuffle:
            generator = torch.Generator().manual_seed(self._seed + self._epoch)
            order = torch.randperm(self._length, generator=generator, device="cpu")
        while self._coming:  # after a `break`, only some ranks may have reached these
            self._speeds = self._coming.popleft()[1]
        self._inputs.watch(self)
        self._queued.clear()
        self._leads.clear()
        self._drawn, self._began = self._trained, None
        for number in range(self._start * self._accumulate, len(self)):
            batch = order[number * self._batch_size : (number + 1) * self._batch_size]
            if number % self._accumulate == 0:
                counts = self._draw_step(len(batch))
            first = sum(counts[: self._rank])
            # A rank with no part of a short last batch still takes a turn, with weight 0.
            yield (batch[first : first + counts[self._rank]].tolist() or batch[:1].tolist())

    def _draw_step(self, samples: int) -> list[int]:
        while self._coming and self._coming[0][0] <= self._drawn:
            self._speeds = self._coming.popleft()[1]
        counts = divide(samples, self._speeds, self._limits)
        self._queued.append(counts[self._rank])
        self._drawn += 1
        return counts

    def _begin_step(self, device: torch.device) -> None:
        if not self._queued:
            raise RuntimeError(
                "more steps than batches: give this sampler to the DataLoader as batch_sampler, "
                "and with `accumulate` run all but a step's last batch under no_sync"
            )
        for _ in range(self._inputs.skipped(max(samples, 1) for samples in self._queued)):
            self._queued.popleft()
        if self._has_short_batch:
            # A rank's part of the short batch may be as large as its part of a skipped one.
            own = torch.tensor([self._queued[0]], device=device)
            self._total = dist.all_reduce(own, group=self._group, async_op=True).get_future()

    def _computed(self, began: float | None, ended: float) -> None:
        """Count a step's computing. It began when the step before had its gradients."""
        samples = self._queued.popleft()
        self._total = None  # a model is pickled with its hook's state, and a future cannot be
        self._trained += 1
        if not self._interval:
            return
        if began is not None and samples:
            self._own_speeds.append(samples / (ended - began))
        if self._trained % self._interval == 0:
            self._leads.append(len(self._queued))
            if sum(b - a >= self._interval for a, b in pairwise(self._leads)) == 3:
                raise RuntimeError("more batches than steps: tell the sampler `accumulate`")
            own, self._own_speeds = median(self._own_speeds or [0.0]), []
            speeds, drawn = zip(*self._share([own, self._drawn]), strict=True)
            if all(speeds):
                sizes = divide(self._batch_size, speeds, self._limits)
                if is_better(sizes, self.batch_sizes, speeds):
                    self._coming.append((int(max(drawn)), speeds))

    def _share(self, numbers: Sequence[float]) -> list[list[float]]:
        """Return all ranks' numbers."""
        on_host = "cpu" in dist.get_backend_config(self._group)
        device = "cpu" if on_host else torch.accelerator.current_accelerator()
        size = dist.get_world_size(self._group)
        table = torch.zeros(size, len(numbers), dtype=torch.float64, device=device)
        table[self._rank] = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(table, group=self._group)
        return list(table.tolist())


def weighted_hook(
    sampler: BalancedSampler, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP's hook for a `BalancedSampler`: `model.register_comm_hook(sampler, weighted_hook)`.

    The loss must be a mean over the rank's samples.
    """
    gradients, last = bucket.buffer(), bucket.is_last()
    if bucket.index() == 0:
        sampler._begin_step(gradients.device)
    total = sampler._total
    # In float16, a small gradient times its weight would be zero.
    weighted = gradients.float() if gradients.dtype == torch.float16 else gradients
    weighted.mul_(sampler._queued[0] / sampler._batch_size)
    if last and gradients.device.type != "cpu":
        torch.accelerator.current_stream(gradients.device).synchronize()
    began, ended = sampler._began, time.perf_counter()
    summed = dist.all_reduce(weighted, group=sampler._group, async_op=True).get_future()
    if last:
        sampler._computed(began, ended)

    def done(future: Any) -> Any:
        future.wait()
        if total is not None:
            samples = total.wait()[0].to(torch.promote_types(weighted.dtype, torch.float32))
            weighted.div_(samples / sampler._batch_size)
        if last:
            sampler._began = time.perf_counter()
        return gradients if weighted is gradients else gradients.copy_(weighted)

    return summed.then(done)
