"""One rank of the training experiment: real DDP and real gradients, around timed waits.

Two cores cannot host two islands' compute, so a layer sleeps for as long as its samples would take.
Every gradient is the mean of the batch's sample numbers, which checks sampler, hook and all-reduce.
"""

import os
import time
from datetime import timedelta
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from isn_lab.training.job import LAYERS, WARM_UP_STEPS, Group, Lesson
from isn_lab.workloads.orders import Orders
from isn_lab.workloads.programs import WrongResultError
from synccl.pytorch import BalancedSampler, weighted_hook

_FORWARD_SHARE, _EXCHANGES = 1 / 3, 5


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, samples: Any, weights: Any, seconds: float) -> Any:
        context.facts = samples.mean(), weights.shape, seconds
        return samples.clone()

    @staticmethod
    def backward(context: Any, upstream: Any) -> Any:
        mean, shape, seconds = context.facts
        time.sleep(seconds)
        return upstream, mean.expand(shape), None


class Model(torch.nn.Module):
    def __init__(self, gradient_bytes: int) -> None:
        super().__init__()
        shape = gradient_bytes // 4 // LAYERS
        self.layers = torch.nn.ParameterList(torch.zeros(shape) for _ in range(LAYERS))

    def forward(self, samples: Any, seconds: float) -> Any:
        time.sleep(seconds * _FORWARD_SHARE)
        for weights in self.layers:
            samples = _Layer.apply(samples, weights, seconds * (1 - _FORWARD_SHARE) / LAYERS)
        return samples.sum()


def _exchange_seconds(gradient_bytes: int) -> float:
    """Return what an all-reduce of all gradients takes, with nothing beside it."""
    gradients, times = torch.zeros(gradient_bytes // 4), []
    for _ in range(1 + _EXCHANGES):  # during the first, ISN finds the paths
        began = time.monotonic()
        dist.all_reduce(gradients)
        times.append(time.monotonic() - began)
    return median(times[1:])


def _train(model: Any, lesson: Lesson, lab: Orders) -> None:
    steps, batch = WARM_UP_STEPS + lesson.steps, lesson.batch_size
    interval = WARM_UP_STEPS // 2 if lesson.balanced else 0
    sampler = BalancedSampler(range(steps * batch), batch, shuffle=False, interval=interval)
    layer_mb = model.layers[0].nbytes / 2**20
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=layer_mb, init_sync=False, gradient_as_bucket_view=True
    )
    ddp.register_comm_hook(sampler, weighted_hook)
    for step, numbers in enumerate(sampler):
        if step == WARM_UP_STEPS:
            lab.report(began := time.monotonic())
        model.zero_grad()
        ddp(torch.tensor(numbers, dtype=torch.float32), len(numbers) / lesson.speed).backward()
        found = torch.stack([weights.grad[-1] for weights in model.layers])
        if not torch.allclose(found, torch.tensor(step * batch + (batch - 1) / 2)):
            raise WrongResultError(f"rank {dist.get_rank()} has a wrong gradient in step {step}")
    lab.report({"seconds": time.monotonic() - began, "batch_sizes": sampler.batch_sizes})


def main() -> None:
    lab = Orders()
    while order := lab.next():
        if isinstance(order, Group):
            os.environ.update(order.environment)
            place = {"rank": order.rank, "world_size": order.size}
            dist.init_process_group("synccl", order.url, timedelta(seconds=120), **place)
            gradient_bytes = order.gradient_bytes
            lab.report(_exchange_seconds(gradient_bytes))
        elif isinstance(order, Lesson):
            _train(Model(gradient_bytes), order, lab)
        else:
            dist.destroy_process_group()
            lab.report("left")


if __name__ == "__main__":
    main()
