"""What scripts that were written for Gloo or NCCL do. test_drop_in.py runs it.

PyTorch is imported once, and three ranks are forked. Rank 0 prints each check's outcome on all
ranks, as JSON.
"""

import copy
import ctypes
import json
import multiprocessing
import os
import sys
import time
import traceback
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import monitored_barrier
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

from synccl.algorithms import flat
from synccl.pytorch import device
from tests.synccl.lagging import LaggingStream

SIZE = 3
SECOND = timedelta(seconds=1)
LARGE = 1_500_000
CHECKS = []
RANK = GLOO = None


def check(function):
    CHECKS.append(function)
    return function


def losses(wrap, group, model=None, inputs=None):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 2)
    model = wrap(copy.deepcopy(model) or torch.nn.Sequential(*layers), group)
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    torch.manual_seed(1 + RANK)
    inputs = torch.randn(6, 8) if inputs is None else inputs
    found = []
    for _ in range(4):
        optimiser.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimiser.step()
        found.append(loss.item())
    assert found[-1] < 0.9 * found[0]
    return found


def ddp(model, group):
    return DistributedDataParallel(model, process_group=group)


@check
def compiled_ddp():
    def compiled(model, group):
        return torch.compile(ddp(model, group), backend="aot_eager")

    assert losses(compiled, None) == pytest.approx(losses(ddp, GLOO), rel=1e-5)


@check
def a_collective_inside_a_whole_graph():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(tensor):
        dist.all_reduce(tensor := tensor + 1)
        return tensor / dist.get_world_size(dist.group.WORLD)

    assert total(torch.tensor([float(RANK)])).item() == 2


@check
def fsdp_with_a_divide_factor():
    def sharded(factor):
        def wrap(model, group):
            mesh = dist.device_mesh.DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
            for module in (model[0], model):
                fully_shard(module, mesh=mesh).set_gradient_divide_factor(factor)
                if group:  # Gloo has no PREMUL_SUM, so FSDP must divide for it
                    module.set_force_sum_reduction_for_comms(True)
            return model

        return wrap

    found = losses(sharded(2), None)
    assert found == pytest.approx(losses(sharded(2), GLOO), rel=1e-5)
    assert found != pytest.approx(losses(sharded(3), GLOO), rel=1e-3)


@check
def premul_sum_leaves_inputs_alone():
    for factor in (0.5, torch.tensor([0.5])):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(total := torch.tensor([2.0 * RANK]), op)
        whole = torch.full((SIZE,), 2.0 * RANK)
        dist.reduce_scatter(part := torch.zeros(1), list(whole.split(1)), op)
        dist.reduce(at_root := torch.tensor([2.0 * RANK]), 0, op)
        assert total == part == 3 and whole.tolist() == [2 * RANK] * SIZE
        assert at_root == (2 * RANK if RANK else 3)


@check
def sparse_gradients():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 9))
    rows = torch.arange(1 + RANK) * 2
    right = losses(ddp, GLOO, model, rows)
    assert losses(ddp, None, model, rows) == pytest.approx(right, rel=1e-5)
    dist.all_reduce(mostly_empty := torch.tensor([0.0, RANK == 1]).to_sparse())
    assert mostly_empty.to_dense().tolist() == [0, 1]


@check
def uneven_reduce_scatter():
    parts = [torch.full((5000 * rank,), 1.0 + RANK + rank) for rank in range(SIZE)]
    dist.reduce_scatter(out := torch.zeros(5000 * RANK), parts, dist.ReduceOp.AVG)
    assert out.tolist() == [2 + RANK] * len(out) and parts[2][0] == 3 + RANK


@check
def coalescing():
    tensors = [torch.ones(3), torch.ones(2, dtype=torch.int64), torch.ones(())]
    with dist._coalescing_manager(async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert all((tensor == SIZE).all() for tensor in tensors)
    left, right, got = (RANK - 1) % SIZE, (RANK + 1) % SIZE, torch.zeros(LARGE)
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.isend(torch.full((LARGE,), float(RANK)), right)
        dist.irecv(got, left)
    assert got[-1] == left


@check
def results_of_functional_collectives_and_storage_that_is_freed():
    pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    assert pending.tolist() == [9, 9]
    dist.all_reduce(tensor := torch.ones(2))
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        dist.all_reduce(tensor)


@check
def short_forms_of_a_groups_methods_also_under_the_profiler():
    group = dist.group.WORLD
    one = [torch.tensor([1.0 + RANK]) for _ in range(6)]
    parts, gathered = ([torch.tensor([10.0 * RANK + n]) for n in range(SIZE)] for _ in range(2))
    with torch.profiler.profile():
        group.allreduce(one[0], op=dist.ReduceOp.MAX).wait()
        group.allreduce([one[1]]).wait()
        group.broadcast(one[2], root=1).wait()
        group.reduce_scatter(one[3], parts).wait()
        group.scatter(input_tensors=[] if RANK else parts, output_tensor=one[4], root=0).wait()
        group.allgather(gathered, one[5], 30 * SECOND).wait()
        group.reduce(one[5], 0).wait()
        group.barrier().wait()
    assert torch.cat(one).tolist() == [3, 6, 2, 30 + 3 * RANK, RANK, 1 + RANK if RANK else 6]
    assert torch.cat(gathered).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="one tensor"):
        dist.group.WORLD.allreduce([torch.ones(1)] * 2)


@check
def tensors_with_no_data_send_nothing():
    before = dist.group.WORLD.engine.sequence
    dist.all_reduce(torch.ones(2, device="meta"))
    with torch._subclasses.FakeTensorMode():
        dist.all_reduce(torch.ones(2))
    assert dist.group.WORLD.engine.sequence == before


@check
def sequence_numbers():
    def counted(group):
        before = group._get_sequence_number_for_group()
        dist.all_reduce(torch.ones(2), group=group)
        dist.all_reduce(torch.ones(2), group=group, async_op=True).wait()
        return group._get_sequence_number_for_group() - before

    assert counted(dist.group.WORLD) == counted(GLOO) == 2


@check
def a_wait_times_out_and_the_operation_goes_on():
    for length in (1, 2):
        if RANK:
            dist.barrier(GLOO)
        work = dist.all_reduce(tensor := torch.ones(length), async_op=True)
        if not RANK:
            began = time.monotonic()
            with pytest.raises(RuntimeError, match="timed out"):
                work.wait(SECOND / 10)
            assert time.monotonic() - began >= 0.1 and not work.is_completed()
            dist.barrier(GLOO)
        assert work.wait() and tensor[0] == SIZE


@check
def timeouts_of_a_group_and_of_a_call():
    short, other = dist.new_group(), dist.new_group()
    dist.distributed_c10d._set_pg_timeout(SECOND / 2, short)
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"ranks 1, 2 did not .* within 0\.5 s"):
            dist.all_reduce(torch.ones(2), group=short)
        with pytest.raises(RuntimeError, match=r"within 0\.4 s"):
            other.barrier(SECOND * 0.4).wait()
    dist.distributed_c10d._set_pg_timeout(40 * SECOND, GLOO)
    assert GLOO._get_backend(torch.device("cpu")).options._timeout == 40 * SECOND


@check
def a_monitored_barrier_imported_before_the_group_was_made():
    monitored_barrier(GLOO, 30 * SECOND)
    group = dist.new_group()
    group.set_timeout(SECOND / 5)
    time.sleep(0.5 * (RANK == 1))
    monitored_barrier(group, 30 * SECOND)
    group.set_timeout(30 * SECOND)
    if RANK != 2:
        with pytest.raises(RuntimeError, match="Rank 2 failed to pass"):
            monitored_barrier(group, SECOND / 2)


@check
def each_device_has_the_backend_that_was_named():
    for name, served in (("cpu:gloo,cuda:synccl", 0), ("cuda:synccl,cpu:gloo", 0), ("synccl", 3)):
        group = dist.new_group(backend=name)
        dist.all_reduce(tensor := torch.ones(2), group=group)
        dist.broadcast(tensor, 0, group)
        dist.barrier(group)
        assert tensor[0] == SIZE and group.engine.sequence == served
    group = dist.new_group(backend="cpu:synccl,cuda:gloo")
    dist.all_reduce(tensor, group=group)
    assert group.engine.sequence == 1
    assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)


@check
def the_profiler_and_dispatch_modes_see_what_they_see_of_gloo():
    def seen(group):
        one, many = torch.ones(2), [torch.ones(2) for _ in range(SIZE)]
        with torch.profiler.profile() as profile, CommDebugMode() as mode:
            dist.all_reduce(one, group=group, async_op=True).wait()
            dist.broadcast(one, 0, group)
            dist.all_gather(many, one, group)
            dist.gather(one, None if RANK else many, 0, group)
            dist.all_to_all_single(torch.ones(SIZE), torch.ones(SIZE), group=group)
            functional.all_reduce(one, "sum", group).wait()
            dist.barrier(group)
        prefix = f"{dist.get_backend(group)}:"
        events = [event.name for event in profile.events()]
        own = sorted(name.removeprefix(prefix) for name in events if name.startswith(prefix))
        return dict(mode.get_comm_counts()), own, {name for name in events if "c10d::" in name}

    found = seen(dist.group.WORLD)
    assert found == seen(GLOO) and sum(found[0].values()) == 6, found


@check
def collectives_complete_while_the_gil_is_never_released():
    sleep_holding_the_gil = ctypes.PyDLL(None).usleep
    group = dist.new_group()
    for length in (10, LARGE):
        tensors = [torch.ones(length) for _ in range(3)]
        dist.all_reduce(tensors[0], group=group)  # this connects
        dist.barrier(group)
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
        interval = sys.getswitchinterval()
        sys.setswitchinterval(100)
        try:
            polls = 0
            while not works[-1].future.done() and (polls := polls + 1) < 20_000:
                sleep_holding_the_gil(1000)
        finally:
            sys.setswitchinterval(interval)
        assert polls < 20_000
        assert [tensor[-1].item() for tensor in tensors] == [9, 3, 3]


@check
def a_callbacks_collective_keeps_its_place():
    def again(future):
        dist.all_reduce(tensor := future.value()[0])
        return tensor

    for late in range(SIZE):
        time.sleep(0.02 * (late == RANK))
        first = dist.all_reduce(torch.ones(5), async_op=True)
        repeated = first.get_future().then(again)
        second = dist.all_reduce(other := torch.ones(7), async_op=True)
        assert first.wait() and repeated.done() and repeated.value()[0] == 9
        assert second.wait() and other[0] == 3


@check
def a_callback_comes_after_what_was_started_before_its_future_was_taken():
    def average(tensor, **options):
        return dist.all_reduce(tensor, dist.ReduceOp.AVG, **options)

    for waits in (False, True):
        a, b, c = (torch.full((4,), value) for value in (1.0, 10.0, 100.0))
        time.sleep(0.1 * (RANK == 0))
        first, second = average(a, async_op=True), average(b, async_op=True)
        time.sleep(0.1 * (RANK == 0))
        then = second.wait if waits else partial(average, c)
        first.get_future().then(lambda _, then=then: then()).wait()
        assert second.wait() and (a[0], b[0], c[0]) == (1, 10, 100)


@check
def a_future_does_not_wait_for_a_later_collective():
    time.sleep(0.1 * (RANK == 1))
    works = [dist.all_reduce(torch.ones(4), dist.ReduceOp.AVG, async_op=True)]
    if RANK == 1:
        dist.recv(torch.zeros(1), 0)
    works.append(dist.all_reduce(torch.ones(4), dist.ReduceOp.AVG, async_op=True))
    if RANK == 0:
        works[0].get_future().wait()
        dist.send(torch.ones(1), 1)
    assert all(work.wait(5 * SECOND) for work in works)


@check
def a_failure_reaches_all_that_was_handed_over():
    group = dist.new_group()
    dist.all_reduce(torch.ones(2), group=group)
    works = [dist.all_reduce(torch.ones(n), group=group, async_op=True) for n in (2 + RANK, 2)]
    for work in works:
        with pytest.raises(RuntimeError, match=r"called all_reduce \(sum\) of"):
            work.wait()
        assert work.is_completed() and not work.is_success()


@check
def a_rank_with_a_device_copies_while_it_sends():
    """Rank 0's tensors stand for a device's. Its copies happen only when they are waited for."""
    group = dist.new_group()
    stream = LaggingStream()
    if RANK == 0:
        group._streams = mock.Mock(device.CopyStreams, of=lambda tensors: stream)
    torch.manual_seed(RANK)
    data = torch.randint(9, (SIZE, 100_001)).float()

    def results(group):
        found = [data.clone() for _ in range(5)] + [data[0].clone(), data.T.contiguous().T]
        dist.all_reduce(found[0], group=group)
        dist.broadcast(found[1], 1, group)
        dist.reduce(found[2], 0, group=group)
        group._allgather_base(found[3].view(-1), data[0]).wait()
        dist.all_to_all_single(found[4], data, group=group)
        group._reduce_scatter_base(found[5], data.view(-1)).wait()
        dist.all_reduce(found[6], dist.ReduceOp.MAX, group, async_op=True).wait()
        return found if RANK == 0 else found[:2] + found[3:]

    with mock.patch.multiple(flat, _CHUNK_BYTES=1, _BYTES_A_RANK=80_000):
        assert all(map(torch.equal, results(group), results(GLOO)))
        assert RANK or (stream.most_pending >= 3 and not stream.pending)


@check
def float8_on_a_device_crosses_an_island_as_it_is():
    with mock.patch.dict(os.environ, SYNCCL_ALGORITHM="islands", SYNCCL_CHUNK_KB="16"):
        group = dist.new_group()
    stream = LaggingStream()
    group._streams = mock.Mock(device.CopyStreams, of=lambda tensors: stream)
    own = torch.tensor([0.5, -1.5, 2.25]).to(torch.float8_e4m3fn)
    group._allgather_base(whole := torch.empty(3 * SIZE, dtype=own.dtype), own).wait()
    assert whole.float().tolist() == [0.5, -1.5, 2.25] * SIZE


def rank(number, port):
    global RANK, GLOO
    RANK = number
    torch.set_num_threads(1)
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("synccl", address, 60 * SECOND, SIZE, RANK)
    GLOO = dist.new_group(backend="gloo", timeout=60 * SECOND)
    for function in CHECKS:
        outcome = None
        try:
            function()
        except BaseException:
            outcome = traceback.format_exc()
        dist.all_gather_object(everyones := [None] * SIZE, outcome, GLOO)
        if RANK == 0:
            print(json.dumps([function.__name__, everyones]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["ISN_AGENT"] = os.devnull
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank, args=(number, sys.argv[1])) for number in range(SIZE)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
