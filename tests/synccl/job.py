"""A rank of the mixed job in test_pytorch.py. It names SynCCL only as a backend, until `unequal`.

Rank 0 prints each check's outcome on all ranks, as JSON. benchmarks/device.py runs it on a GPU, and
gives the rank's device as the argument.
"""

import copy
import json
import os
import random
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("synccl", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = sys.argv[1] if sys.argv[1:] else "cpu"
GLOO = dist.new_group(backend="gloo", timeout=timedelta(seconds=60))
torch.manual_seed(0)
INPUTS, TARGETS = torch.randn(24 * SIZE + 2, 30), torch.randn(24 * SIZE + 2, 3)
LAYERS = [torch.nn.Linear(30, 501), torch.nn.Tanh(), torch.nn.Linear(501, 3)]
BATCHES = torch.arange(24 * SIZE).split(6 * SIZE)
INPUTS, TARGETS = INPUTS.to(DEVICE), TARGETS.to(DEVICE)
#: PyTorch 2.13 renamed these.
ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def new_model():
    return copy.deepcopy(torch.nn.Sequential(*LAYERS)).to(DEVICE)


def loss(model, rows):
    return torch.nn.functional.mse_loss(model(INPUTS[rows]), TARGETS[rows])


def train(model, batches, optimiser=None):
    optimiser = optimiser or torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for rows in batches:
        optimiser.zero_grad()
        loss(model, rows).backward()
        optimiser.step()
    return list(model.parameters())


def own(batches):
    return [batch[RANK::SIZE] for batch in batches]


def check(weights, batches=BATCHES):
    for found, right, first in zip(
        weights, train(new_model(), batches), new_model().parameters(), strict=True
    ):
        error, learnt = ((weights - right).abs().max() for weights in (found, first))
        assert error < 1e-6 and error < learnt / 1000, (error, learnt)
        # Devices of different kinds round the optimiser's step differently.
        dist.all_gather_object(copies := [None] * SIZE, (DEVICE, found.detach().cpu()), GLOO)
        assert all(torch.equal(each, found.cpu()) for device, each in copies if device == DEVICE)


def islands():
    return dist.group.WORLD.explain(1 << 20)


def ddp():
    model = new_model()
    model[0].bias.data += RANK  # DDP starts from rank 0's
    check(train(DistributedDataParallel(model, bucket_cap_mb=0.01), own(BATCHES)))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model, mesh = new_model(), dist.device_mesh.init_device_mesh(DEVICE, (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    check([weights.full_tensor() for weights in train(model, own(BATCHES))])


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(new_model())
    optimiser = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.02, momentum=0.9)
    check(train(model, own(BATCHES), optimiser))


def unequal():
    """Ranks draw batches ahead by different amounts, and the last batch is too short for all."""
    from synccl.pytorch import BalancedSampler, weighted_hook

    sampler = BalancedSampler(INPUTS, 4 * SIZE, shuffle=False, interval=2, limit=6)
    model = DistributedDataParallel(new_model(), bucket_cap_mb=0.01)
    model.register_comm_hook(sampler, weighted_hook)

    def batches():
        drawn = []
        for rows in sampler:
            drawn.append(rows)
            while len(drawn) > RANK % 2:
                time.sleep(0.03 * len(drawn[0]) * (RANK == 3))
                yield drawn.pop(0)
        yield from drawn

    check(train(model, batches()), torch.arange(len(INPUTS)).split(4 * SIZE))
    assert sampler.batch_sizes[3] <= 2 and max(sampler.batch_sizes) <= 6, sampler.batch_sizes


def skipping():
    """The loop skips batches before the parts change, and before a last batch that is one short."""
    from synccl.pytorch import BalancedSampler, weighted_hook

    samples = 24 * SIZE - 1
    sampler = BalancedSampler(range(samples), 3 * SIZE, shuffle=False, interval=2)
    model = DistributedDataParallel(new_model(), bucket_cap_mb=0.01)
    model.register_comm_hook(sampler, weighted_hook)

    def batches():
        for number, rows in enumerate(sampler):
            if number not in (0, 5):
                time.sleep(0.03 * len(rows) * (RANK == 3))
                yield rows

    whole = torch.arange(samples).split(3 * SIZE)
    check(train(model, batches()), [*whole[1:5], *whole[6:]])
    assert sampler.batch_sizes[3] < 3, sampler.batch_sizes
    assert copy.deepcopy(sampler).batch_sizes == sampler.batch_sizes


def extreme_averages():
    from synccl.pytorch import BalancedSampler, weighted_hook

    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        limits = torch.finfo(dtype)
        values = [limits.max, -0.61 * limits.max, limits.smallest_normal * limits.eps]
        right = torch.tensor(values, dtype=dtype, device=DEVICE)
        dist.all_reduce(found := right.clone(), dist.ReduceOp.AVG)
        REDUCE_SCATTER(part := torch.zeros_like(right), right.repeat(SIZE), dist.ReduceOp.AVG)
        for each in (found, part):
            assert torch.allclose(each.double(), right.double(), 2 * limits.eps, 0), each

    gradient = torch.tensor([[65_504, 2**-24]], dtype=torch.float16, device=DEVICE)
    model = DistributedDataParallel(torch.nn.Linear(2, 1, False, DEVICE, torch.float16))
    sampler = BalancedSampler(range(SIZE), SIZE)
    model.register_comm_hook(sampler, weighted_hook)
    for _ in sampler:
        model(gradient).sum().backward()
    assert torch.equal(model.module.weight.grad, gradient), model.module.weight.grad


def resuming():
    """One rank looks at a batch first; then all go on from the middle of a pass."""
    from synccl.pytorch import BalancedSampler, weighted_hook

    sampler = BalancedSampler(INPUTS, 6 * SIZE, drop_last=True, seed=5)
    model = DistributedDataParallel(new_model())
    model.register_comm_hook(sampler, weighted_hook)
    sampler.set_epoch(1, start=2)
    if RANK == 0:
        next(iter(sampler))
    order = torch.randperm(len(INPUTS), generator=torch.Generator().manual_seed(6))
    check(train(model, sampler), order.split(6 * SIZE)[2:4])


def recorded():
    """The wait for DDP's buckets begins once the backward pass has queued the last of them."""
    import synccl

    model = DistributedDataParallel(new_model(), bucket_cap_mb=0.001)
    with tempfile.TemporaryDirectory() as folder:
        check(train(model, synccl.Recorder(folder).steps(own(BATCHES))))
        synccl.timings.current = None
        lines = Path(folder, f"rank-{RANK}.jsonl").read_text().splitlines()
    header, *_, step = map(json.loads, lines)
    assert header["size"] == SIZE and len(lines) == 1 + len(BATCHES)
    _, sizes, _, queued, _, ended = zip(*step["operations"], strict=True)
    assert len(sizes) > 1 and sum(sizes) == sum(each.nbytes for each in model.parameters())
    awaited, began, over = zip(*step["waits"], strict=True)
    assert set(awaited) == set(queued)
    assert min(began) >= max(queued) and max(over) >= max(ended)


def asking_for_a_finished_future_is_no_wait():
    from synccl import timings

    work = dist.all_reduce(torch.ones(1, device=DEVICE), async_op=True)
    work.wait()
    with mock.patch.object(timings, "current", recording := timings.Timings(lambda: None)):
        assert work.get_future().wait()[0] == SIZE
    assert recording.take() == []


def uneven_inputs():
    model = DistributedDataParallel(new_model())
    with model.join(divide_by_initial_world_size=False):
        weights = train(model, [BATCHES[0]] * (2 if RANK else 1))
    check(weights, [BATCHES[0]] * 2)


def operations():
    """Seeded cases, each run on both backends."""
    rng = random.Random(0)
    types = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8]
    ops = [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]
    for case in range(12):
        length, root, op = rng.choice([0, 1, 7, 5003]), rng.randrange(SIZE), rng.choice(ops)
        generator = torch.Generator().manual_seed(100 * case + RANK)
        data = torch.randint(-3, 4, (SIZE, length), generator=generator).to(types[case % 6])
        found = run_all(data.to(DEVICE), root, op, None, strided=case % 4 < 2, waited=case % 3 == 0)
        for name, right in run_all(data, root, op, GLOO, strided=False, waited=True).items():
            assert torch.equal(found[name].cpu(), right), (name, case)


def run_all(data, root, op, group, strided, waited):
    def fresh(like):
        return torch.stack([like, like], -1)[..., 0] if strided else like.clone()

    def rows(whole):
        return list(whole) if root == RANK else None

    names = ["all_reduce", "reduce", "broadcast", "listed", "all_to_all", "gather"]
    out = {name: fresh(data) for name in names} | {"all_gather": fresh(data.flatten())}
    out |= {name: fresh(data[0]) for name in ("reduce_scatter", "scatter")}
    how = {"group": group, "async_op": not waited}
    works = [
        dist.all_reduce(out["all_reduce"], op, **how),
        dist.reduce(out["reduce"], root, op, **how),
        dist.broadcast(out["broadcast"], root, **how),
        dist.all_gather(list(out["listed"]), fresh(data[1]), **how),
        ALL_GATHER(out["all_gather"], fresh(data[1]), **how),
        REDUCE_SCATTER(out["reduce_scatter"], fresh(data.flatten()), op, **how),
        dist.all_to_all_single(out["all_to_all"], fresh(data), **how),
        dist.gather(fresh(data[1]), rows(out["gather"]), root, **how),
        dist.scatter(out["scatter"], rows(fresh(data)), root, **how),
    ]
    for work in filter(None, works):
        work.wait()
    return {name: each for name, each in out.items() if name != "reduce" or root == RANK}


def uneven_and_point_to_point():
    sent = torch.cat([torch.full((RANK + other,), 10.0 * RANK + other) for other in range(SIZE)])
    right = torch.cat([torch.full((RANK + other,), 10.0 * other + RANK) for other in range(SIZE)])
    counts = [RANK + other for other in range(SIZE)]
    found = torch.zeros_like(right, device=DEVICE)
    dist.all_to_all_single(found, sent.to(DEVICE), counts, counts)
    assert torch.equal(found.cpu(), right)
    left, incoming = (RANK - 1) % SIZE, torch.zeros(2_000_000, device=DEVICE)
    outgoing = dist.P2POp(dist.isend, incoming + RANK, (RANK + 1) % SIZE)
    for work in dist.batch_isend_irecv([outgoing, dist.P2POp(dist.irecv, incoming, left)]):
        work.wait()
    assert incoming.min() == incoming.max() == left
    dist.send(torch.tensor(RANK), (RANK + 1) % SIZE, tag=5)
    assert dist.recv(number := torch.tensor(-1), tag=5) == left == number


def queued_work():
    """A GPU runs behind its host: the input is still to be written when the call is made."""
    for waited, stream in product((True, False), (torch.Stream(DEVICE), nullcontext())):
        with stream if DEVICE != "cpu" else nullcontext():
            total = torch.zeros(300_000, device=DEVICE)
            if DEVICE == "cuda":
                torch.cuda._sleep(100_000_000)
            if work := dist.all_reduce(total.add_(RANK + 1), async_op=not waited):
                work.wait()
            assert total.min() == total.max() == SIZE * (SIZE + 1) / 2


def sub_groups_and_a_backend_by_name():
    made = []

    def create(store, rank, size, timeout):
        made.append(size)
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend("acme", create, devices=["cpu"])
    named = {"SYNCCL_ISLAND": "acme" if RANK < 3 else "none", "SYNCCL_ALGORITHM": "islands"}
    with mock.patch.dict(os.environ, named):
        part = dist.new_group([1, 2, 3])
    if RANK:
        total = torch.full((9001,), float(RANK), device=DEVICE)
        dist.all_reduce(total, dist.ReduceOp.AVG, part)
        assert total.min() == total.max() == 2 and made == [2] * (RANK < 3)


def an_error_reaches_backward():
    model = DistributedDataParallel(new_model(), process_group=(group := dist.new_group()))
    try:
        dist.barrier(group) if RANK == 1 else loss(model, [0]).backward()
    except RuntimeError as error:
        assert "rank 1 called barrier" in str(error) or "rank 1 was in barrier" in str(error), error
    else:
        raise AssertionError("no error")


for function in (
    islands,
    operations,
    uneven_and_point_to_point,
    queued_work,
    ddp,
    fsdp,
    zero,
    unequal,
    extreme_averages,
    skipping,
    resuming,
    recorded,
    asking_for_a_finished_future_is_no_wait,
    uneven_inputs,
    sub_groups_and_a_backend_by_name,
    an_error_reaches_backward,
):
    try:
        outcome = function()
    except Exception:
        outcome = traceback.format_exc()
    dist.all_gather_object(everyones := [None] * SIZE, outcome)
    if RANK == 0:
        print(json.dumps([function.__name__, everyones]), flush=True)
dist.destroy_process_group()
