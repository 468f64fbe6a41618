"""SynCCL as a process group of torch.distributed. The methods' names are PyTorch's."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from synccl.arguments import check_root, row_ranges
from synccl.engine import Engine
from synccl.net.wire import Kind
from synccl.pytorch.work import Staging, Work
from synccl.reductions import Reduction
from synccl.tensors import tensor_reduction
from synccl.worker import chain

Tensors = Sequence[torch.Tensor]

_OPS = {"SUM": "sum", "PRODUCT": "product", "MIN": "min", "MAX": "max", "AVG": "average"}
_OPS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_DONE: "Future[None]" = Future()
_DONE.set_result(None)


def _reduction(options: Any, tensor: torch.Tensor) -> Reduction:
    given = getattr(options, "reduceOp", options) or dist.ReduceOp.SUM
    if (name := getattr(given, "op", given).name) not in _OPS:
        raise ValueError(f"SynCCL has no ReduceOp.{name}")
    return tensor_reduction(_OPS[name], tensor.dtype)


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.rank, engine.size)
        self._engine, self._name, self._description = engine, "", ""

    def explain(self, size_bytes: int) -> str:
        """Return which algorithm a buffer of this size gets, and why."""
        return self._engine.explain(size_bytes)

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None) -> Any:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        how = _reduction(opts, tensors[0])
        work = self._start(
            opts, tensors, [], lambda s: self._engine.all_reduce(s.write(*tensors), how)
        )
        if tensors[0].shape == (1,) and getattr(opts, "asyncOp", False):
            # DDP's `join` counts the ranks so, and then reads the result from C++, which cannot
            # reach a Work written in Python.
            return torch._C._distributed_c10d._create_work_from_future(work.get_future())
        return work

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        how, root = _reduction(opts, tensors[0]), check_root(opts.rootRank, self.size())
        return self._start(
            opts, tensors, [], lambda s: self._engine.reduce(s.write(*tensors), how, root)
        )

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        root = check_root(getattr(opts, "rootRank", 0), self.size())
        return self._start(
            opts, tensors, [], lambda s: self._engine.broadcast(s.write(*tensors), root)
        )

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        self._check_one_a_rank(outputs[0])
        if any(out.numel() != inputs[0].numel() for out in outputs[0]):
            return self.alltoall(outputs[0], [inputs[0]] * self.size(), opts)
        return self._all_gather(outputs[0], inputs[0], opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = None) -> Work:
        self._check_blocks(output, own)
        return self._all_gather([output], own, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        self._check_one_a_rank(inputs[0], outputs[0])
        return self._reduce_scatter(outputs[0], inputs[0], opts)

    def reduce_scatter_single(
        self, out: torch.Tensor, whole: torch.Tensor, opts: Any = None
    ) -> Work:
        self._check_blocks(whole, out)
        return self._reduce_scatter(out, [whole], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._each(self.all_gather_single, outputs, inputs, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._each(self.reduce_scatter_single, outputs, inputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._check_one_a_rank(outputs)
        self._check_one_a_rank(inputs)
        return self._exchange(
            Kind.ALL_TO_ALL, dict(enumerate(outputs)), dict(enumerate(inputs)), opts
        )

    def all_to_all_single(
        self,
        output: torch.Tensor,
        source: torch.Tensor,
        output_rows: Sequence[int],
        source_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        sent = row_ranges(source.shape, self.size(), source_rows or None)
        received = row_ranges(output.shape, self.size(), output_rows or None)

        def run(staging: Staging) -> None:
            outgoing, incoming = (
                {rank: flat[part] for rank, part in enumerate(parts)}
                for flat, parts in ((staging.read(source), sent), (staging.write(output), received))
            )
            self._engine.exchange(Kind.ALL_TO_ALL, outgoing, incoming)

        return self._start(opts, [output], [source], run, on_host=True)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        root, parts = self._at_root(outputs, inputs[0], opts)
        return self._exchange(Kind.GATHER, parts, {root: inputs[0]}, opts, root)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        root, parts = self._at_root(inputs, outputs[0], opts)
        return self._exchange(Kind.SCATTER, {root: outputs[0]}, parts, opts, root)

    def barrier(self, opts: Any = None) -> Work:
        return self._start(opts, [], [], lambda _: self._engine.barrier())

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return Work(self._engine.post(True, Staging(tensors).read(*tensors), peer, tag), tensors)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        staging = Staging(tensors)
        future = self._engine.post(False, staging.write(*tensors), peer, tag)
        return Work(chain(future, staging.finish), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        self._engine.close()

    def abort(self) -> None:
        self._engine.close(f"rank {self.rank()} aborted")

    allreduce_coalesced = allreduce
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    alltoall_base = all_to_all_single

    # PyTorch keeps these in a group's backends, and this group has none.

    def getBackendName(self) -> str:
        return "synccl"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _start(
        self,
        opts: Any,
        outputs: Tensors,
        inputs: Tensors,
        operation: Callable[[Staging], None],
        on_host: bool = False,
    ) -> Work:
        staging = Staging([*outputs, *inputs], None if on_host else self._engine.hierarchy.island)

        def run() -> None:
            operation(staging)
            staging.finish()

        if getattr(opts, "asyncOp", True):
            return Work(self._engine.worker.submit(run), outputs)
        self._engine.worker.call(run)
        return Work(_DONE, outputs)

    def _each(
        self, start: Callable[..., Work], outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work:
        works = [start(*pair, opts) for pair in zip(outputs, inputs, strict=True)]
        return Work(self._engine.worker.submit(lambda: [work.wait() for work in works]), outputs)

    def _all_gather(self, outputs: Tensors, own: torch.Tensor, opts: Any) -> Work:
        return self._start(
            opts, outputs, [own], lambda s: self._engine.all_gather(s.write(*outputs), s.read(own))
        )

    def _reduce_scatter(self, out: torch.Tensor, inputs: Tensors, opts: Any) -> Work:
        how = _reduction(opts, out)

        def run(staging: Staging) -> None:
            self._engine.reduce_scatter(staging.write(out), staging.read(*inputs), how)

        return self._start(opts, [out], inputs, run)

    def _exchange(
        self,
        kind: Kind,
        outputs: dict[int, torch.Tensor],
        inputs: dict[int, torch.Tensor],
        opts: Any,
        root: int = 0,
    ) -> Work:
        def run(staging: Staging) -> None:
            outgoing = {rank: staging.read(tensor) for rank, tensor in inputs.items()}
            incoming = {rank: staging.write(tensor) for rank, tensor in outputs.items()}
            self._engine.exchange(kind, outgoing, incoming, root)

        return self._start(opts, [*outputs.values()], [*inputs.values()], run, on_host=True)

    def _at_root(
        self, lists: Sequence[Tensors], own: torch.Tensor, opts: Any
    ) -> tuple[int, dict[int, torch.Tensor]]:
        """Return the root, and there its tensors by rank."""
        if (root := check_root(opts.rootRank, self.size())) != self.rank():
            return root, {}
        self._check_one_a_rank(lists[0], own)
        return root, dict(enumerate(lists[0]))

    def _check_one_a_rank(self, tensors: Tensors, like: torch.Tensor | None = None) -> None:
        if len(tensors) != self.size():
            raise ValueError(
                f"expected a tensor for each of {self.size()} ranks, not {len(tensors)}"
            )
        if like is not None and any(tensor.numel() != like.numel() for tensor in tensors):
            raise ValueError(f"every rank's tensor must have {like.numel()} elements")

    def _check_blocks(self, whole: torch.Tensor, block: torch.Tensor) -> None:
        if whole.numel() != self.size() * block.numel():
            raise ValueError(
                f"{whole.numel()} elements are not {self.size()} times {block.numel()}"
            )
