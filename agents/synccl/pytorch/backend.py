"""SynCCL's operations as a process group of torch.distributed. The methods' names are PyTorch's."""

import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from synccl.algorithms.flat import Call
from synccl.arguments import check_root, row_ranges
from synccl.net.wire import Kind
from synccl.pytorch.buffers import Buffers, Tensors
from synccl.pytorch.calls import operation
from synccl.pytorch.group import Group
from synccl.pytorch.monitored import monitored_barrier
from synccl.pytorch.observers import uncompiled
from synccl.pytorch.options import Combining, combining, is_async, own_timeout
from synccl.pytorch.sparse import sum_sparse
from synccl.pytorch.work import Work
from synccl.staging import copy
from synccl.worker import all_of, chain

_NOT_COMBINING = Combining(None, None)


class ProcessGroup(Group):
    @operation("allreduce_", "all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        _check_one(tensors)
        if tensors[0].is_sparse:
            return self._sparse_all_reduce(tensors[0], opts)
        work = self._in_place(Kind.ALL_REDUCE, tensors, opts, combining(opts, tensors[0]))
        if tensors[0].shape == (1,) and _is_counting_joined_ranks():
            return torch._C._distributed_c10d._create_work_from_future(work.get_future())
        return work

    @operation("allreduce_coalesced_", "all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        by_type: dict[Any, list[torch.Tensor]] = {}
        for tensor in tensors:
            by_type.setdefault(tensor.dtype, []).append(tensor)
        hows = [combining(opts, alike[0]) for alike in by_type.values()]
        works = [
            self._in_place(Kind.ALL_REDUCE, alike, opts, how)
            for alike, how in zip(by_type.values(), hows, strict=True)
        ]
        return _together(works, tensors)

    @operation("reduce_", "reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        _check_one(tensors)
        root = check_root(opts.rootRank, self.size())
        return self._in_place(Kind.REDUCE, tensors, opts, combining(opts, tensors[0]), root)

    @operation("broadcast_", "broadcast")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        _check_one(tensors)
        root = check_root(opts.rootRank, self.size())
        return self._in_place(Kind.BROADCAST, tensors, opts, _NOT_COMBINING, root)

    @operation("allgather_", "all_gather", 1)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        _check_one(inputs)
        parts, own = outputs[0], inputs[0]
        self._check_one_a_rank(parts)
        if any(part.numel() != own.numel() for part in parts):
            everyone = dict.fromkeys(range(self.size()), own)
            return self._exchange(Kind.ALL_TO_ALL, dict(enumerate(parts)), everyone, opts)
        return self._in_blocks(Kind.ALL_GATHER, parts, [own], opts)

    @operation("_allgather_base_", "all_gather", 1)
    def _allgather_base(self, output: torch.Tensor, own: torch.Tensor, opts: Any) -> Work:
        return self._all_gather_single(output, own, opts)

    @operation("allgather_into_tensor_coalesced_", "all_gather", 1)
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return _each(self._all_gather_single, outputs, inputs, opts)

    @operation("allgather_coalesced_", "all_gather", 1)
    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        self._check_one_a_rank(outputs)
        lengths = [tensor.numel() for tensor in inputs]
        if any([tensor.numel() for tensor in ranks_own] != lengths for ranks_own in outputs):
            raise ValueError(f"every rank's tensors must have {lengths} elements")
        everyones = [tensor for ranks_own in outputs for tensor in ranks_own]
        return self._in_blocks(Kind.ALL_GATHER, everyones, inputs, opts)

    @operation("reduce_scatter_", "reduce_scatter", 1)
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        _check_one(outputs)
        out, parts = outputs[0], inputs[0]
        self._check_one_a_rank(parts)
        if parts[self.rank()].numel() != out.numel():
            raise ValueError(f"this rank's part must have {out.numel()} elements, as its output")
        how = combining(opts, out)
        if all(part.numel() == out.numel() for part in parts):
            return self._in_blocks(Kind.REDUCE_SCATTER, [out], parts, opts, how)
        return self._uneven_reduce_scatter(out, parts, opts, how)

    @operation("_reduce_scatter_base_", "reduce_scatter", 1)
    def _reduce_scatter_base(self, out: torch.Tensor, whole: torch.Tensor, opts: Any) -> Work:
        return self._reduce_scatter_single(out, whole, opts)

    @operation("reduce_scatter_tensor_coalesced_", "reduce_scatter", 1)
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return _each(self._reduce_scatter_single, outputs, inputs, opts)

    @operation("alltoall_", "all_to_all", 1)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        self._check_one_a_rank(outputs)
        self._check_one_a_rank(inputs)
        return self._exchange(
            Kind.ALL_TO_ALL, dict(enumerate(outputs)), dict(enumerate(inputs)), opts
        )

    @operation("alltoall_base_", "all_to_all", 1)
    def alltoall_base(
        self,
        output: torch.Tensor,
        source: torch.Tensor,
        output_rows: Sequence[int],
        source_rows: Sequence[int],
        opts: Any,
    ) -> Work:
        sent = row_ranges(source.shape, self.size(), source_rows or None)
        received = row_ranges(output.shape, self.size(), output_rows or None)
        buffers = Buffers([output, source], self._streams)

        def run() -> None:
            whole_out, whole_in = buffers.read_on_host(source), buffers.fill_on_host(output)
            outgoing = {rank: whole_out[part] for rank, part in enumerate(sent)}
            incoming = {rank: whole_in[part] for rank, part in enumerate(received)}
            self.engine.exchange(Kind.ALL_TO_ALL, outgoing, incoming)

        return self._start(opts, [output], buffers, run)

    @operation("gather_", "gather", 1)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        root, parts = self._at_root(outputs, inputs[0], opts)
        return self._exchange(Kind.GATHER, parts, {root: inputs[0]}, opts, root)

    @operation("scatter_", "scatter", 1)
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        root, parts = self._at_root(inputs, outputs[0], opts)
        return self._exchange(Kind.SCATTER, {root: outputs[0]}, parts, opts, root)

    @operation("barrier", "barrier")
    def barrier(self, opts: Any) -> Work:
        return self._start(opts, [], Buffers([], self._streams), self.engine.barrier)

    @uncompiled
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self.engine.settings.timeout if timeout is None else timeout.total_seconds()
        monitored_barrier(self.engine, seconds, wait_all_ranks)

    @operation("send", "send")
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        buffers = Buffers(tensors, self._streams)
        with buffers.in_stream():
            array = buffers.read_on_host(*tensors)
        return Work(self.engine.post(True, array, peer, tag), tensors)

    @operation("recv_", "recv")
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._receive(tensors, peer, tag)

    @operation("recv_any_source_", "recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, None, tag)

    # Their names from PyTorch 2.13 on.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    def _in_place(
        self, kind: Kind, tensors: Tensors, opts: Any, how: Combining, root: int | None = None
    ) -> Work:
        buffers = Buffers(tensors, self._streams)
        only_read = kind is Kind.REDUCE and root != self.rank()

        def call() -> Call:
            flat = (buffers.read if only_read else buffers.write)(*tensors, factor=how.factor)
            return Call(kind, flat, flat, how.reduction, root)

        return self._collective(opts, tensors, buffers, call, len(tensors) == 1 and how.is_plain)

    def _in_blocks(
        self,
        kind: Kind,
        outputs: Tensors,
        inputs: Tensors,
        opts: Any,
        how: Combining = _NOT_COMBINING,
    ) -> Work:
        buffers = Buffers([*outputs, *inputs], self._streams)

        def call() -> Call:
            source = buffers.read(*inputs, factor=how.factor)
            return Call(kind, buffers.write(*outputs), source, how.reduction)

        as_given = len(outputs) == len(inputs) == 1 and how.is_plain
        return self._collective(opts, outputs, buffers, call, as_given)

    def _collective(
        self,
        opts: Any,
        outputs: Tensors,
        buffers: Buffers,
        call: Callable[[], Call],
        as_given: bool,
    ) -> Work:
        """One that works on the caller's own memory need not wait for Python's worker."""
        engine = self.engine
        direct = as_given and buffers.are_views and (is_async(opts) or not engine.worker.idle)
        if direct and not own_timeout(opts) and (future := engine.start_ahead(call())):
            self._sequence += 1
            if not is_async(opts):
                future.result()
            return Work(future, outputs, engine.worker)
        return self._start(opts, outputs, buffers, lambda: engine.run(call()))

    def _all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any) -> Work:
        self._check_blocks(output, own)
        return self._in_blocks(Kind.ALL_GATHER, [output], [own], opts)

    def _reduce_scatter_single(self, out: torch.Tensor, whole: torch.Tensor, opts: Any) -> Work:
        self._check_blocks(whole, out)
        return self._in_blocks(Kind.REDUCE_SCATTER, [out], [whole], opts, combining(opts, out))

    def _uneven_reduce_scatter(
        self, out: torch.Tensor, parts: Tensors, opts: Any, how: Combining
    ) -> Work:
        """A reduce to each rank in turn, which sends as much as a ring would."""
        buffers = Buffers([out, *parts], self._streams)

        def run() -> None:
            for root, part in enumerate(parts):
                flat = buffers.read(part, factor=how.factor)
                if root == self.rank():
                    own, flat = flat, buffers.write(out)
                    copy(own, flat)
                self.engine.run(Call(Kind.REDUCE, flat, flat, how.reduction, root))

        return self._start(opts, [out], buffers, run)

    def _sparse_all_reduce(self, tensor: torch.Tensor, opts: Any) -> Work:
        how = combining(opts, tensor)
        if not how.is_plain or not how.reduction or how.reduction.op != "sum":
            raise ValueError("SynCCL can only sum sparse tensors")
        buffers = Buffers([tensor._values()], self._streams)

        def run() -> None:
            total = sum_sparse(self.engine, tensor)
            with torch.no_grad():
                tensor.copy_(total.to(tensor.device))

        return self._start(opts, [tensor], buffers, run)

    def _exchange(
        self,
        kind: Kind,
        outputs: dict[int, torch.Tensor],
        inputs: dict[int, torch.Tensor],
        opts: Any,
        root: int = 0,
    ) -> Work:
        buffers = Buffers([*outputs.values(), *inputs.values()], self._streams)

        def run() -> None:
            outgoing = {rank: buffers.read_on_host(tensor) for rank, tensor in inputs.items()}
            incoming = {rank: buffers.fill_on_host(tensor) for rank, tensor in outputs.items()}
            self.engine.exchange(kind, outgoing, incoming, root)

        return self._start(opts, [*outputs.values()], buffers, run)

    def _receive(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        buffers = Buffers(tensors, self._streams)
        with buffers.in_stream():
            array = buffers.fill_on_host(*tensors)

        def finish() -> None:
            with buffers.in_stream():
                buffers.finish()

        return Work(chain(self.engine.post(False, array, peer, tag), finish), tensors)

    def _at_root(
        self, lists: Sequence[Tensors], own: torch.Tensor, opts: Any
    ) -> tuple[int, dict[int, torch.Tensor]]:
        """Return the root, and there its tensors by rank."""
        if (root := check_root(opts.rootRank, self.size())) != self.rank():
            return root, {}
        self._check_one_a_rank(lists[0])
        if any(tensor.numel() != own.numel() for tensor in lists[0]):
            raise ValueError(f"every rank's tensor must have {own.numel()} elements")
        return root, dict(enumerate(lists[0]))

    def _check_one_a_rank(self, tensors: Sequence[object]) -> None:
        if len(tensors) != self.size():
            raise ValueError(
                f"expected a tensor for each of {self.size()} ranks, not {len(tensors)}"
            )

    def _check_blocks(self, whole: torch.Tensor, block: torch.Tensor) -> None:
        if whole.numel() != self.size() * block.numel():
            raise ValueError(
                f"{whole.numel()} elements are not {self.size()} times {block.numel()}"
            )


def _check_one(tensors: Tensors) -> None:
    if len(tensors) != 1:
        raise ValueError(f"a rank gives one tensor here, not {len(tensors)}")


def _each(start: Callable[..., Work], outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
    return _together([start(*pair, opts) for pair in zip(outputs, inputs, strict=True)], outputs)


def _together(works: list[Work], outputs: Tensors) -> Work:
    futures = [work.future for work in works]
    whole = futures[0] if len(futures) == 1 else all_of(futures)
    return Work(whole, outputs, works[-1].worker if works else None)


def _is_counting_joined_ranks() -> bool:
    """DDP's `join` hands that all-reduce to C++, which does not keep a Work of Python's alive."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "notify_join_context":
        frame = frame.f_back
    return frame is not None
