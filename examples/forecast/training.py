"""Data-parallel training, which ends with the same weights on any number of ranks."""

import time
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from model import Features, Network
from series import Indices, Series

from synccl.pytorch import BalancedSampler, weighted_hook

BATCH = 256
LEARNING_RATE = 3e-3
WARM_UP_STEPS = 20


class Checkpoint(NamedTuple):
    step: int
    seconds: float
    network: Network


def fit(series: Series, features: Features, training: Indices, steps: int) -> list[Checkpoint]:
    """Train on every rank. Rank 0 gets copies of the network, to score off the clock."""
    random = np.random.default_rng(0)
    samples = random.choice(training, steps * BATCH)
    # Origins at all times of day, not only midnight, multiply the few days to learn from.
    origins = samples - random.integers(series.per_day, size=len(samples))

    torch.manual_seed(0)
    network = Network(features.inputs(samples[:1], origins[:1]).shape[1])
    model = torch.nn.parallel.DistributedDataParallel(network)
    sampler = BalancedSampler(samples, BATCH, shuffle=False)
    model.register_comm_hook(sampler, weighted_hook)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1) * (1 - step / steps)
    )

    checkpoints, due = [], 1
    dist.barrier()
    began = time.perf_counter()
    for step, indices in enumerate(sampler, 1):
        batch = samples[indices], origins[indices]
        outputs = model(features.inputs(*batch))
        torch.nn.functional.smooth_l1_loss(outputs, features.targets(*batch), beta=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if dist.get_rank() == 0 and step in (due, steps):
            checkpoints.append(Checkpoint(step, time.perf_counter() - began, deepcopy(network)))
            due += max(step // 10, 1)
    return checkpoints
