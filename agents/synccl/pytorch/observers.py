"""Showing collectives to PyTorch's profiler and dispatch modes, and hiding them from its compiler.

A backend in C++ is reached through an operator of the dispatcher, which is where those tools look.
A process group in Python is called directly. So while one of them is on, the operator is called
too, with a mode at the bottom of the stack that ends the call before it would look for a backend.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """As `torch.compiler.disable`, which would import the whole compiler into every rank."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def is_profiled() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def is_observed() -> bool:
    return bool(torch._C._len_torch_dispatch_stack()) or is_profiled()


class _Sink(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "c10d":
            return op(*args, **kwargs or {})
        work = dist.Work().boxed()
        return [None, work, (args[0], work)][len(op._schema.returns)]


def show_to_dispatcher(operator: str, group: dist.ProcessGroup, given: Sequence[Any]) -> None:
    """Call an operator of `c10d`, with no effect, on what a method of the group was given."""
    op = getattr(torch.ops.c10d, operator).default
    arguments = list(_arguments(op, group, given))
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    sink = _Sink()  # PyTorch 2.8 frees a mode too early if only its stack holds it
    _push_mode(sink)
    for mode in reversed(modes):
        _push_mode(mode)
    try:
        op(*arguments)
    finally:
        for _ in range(len(modes) + 1):
            _pop_mode()
        for mode in reversed(modes):
            _push_mode(mode)


def _arguments(op: Any, group: dist.ProcessGroup, given: Sequence[Any]) -> Iterator[Any]:
    options = given[-1] if given else None
    named = {
        "process_group": group.boxed(),
        "reduce_op": torch.classes.c10d.ReduceOp(),
        "root_rank": getattr(options, "rootRank", 0),
        "root_tensor": 0,
        "sparse_indices": None,
        "async_op": getattr(options, "asyncOp", True),
        "timeout": -1,
        "tensor": torch.empty(0, device="cpu"),
        "device_ids": [],
    }
    rest = iter(given)
    for argument in op._schema.arguments:
        yield named[argument.name] if argument.name in named else next(rest)


class Span:
    """An event of the profiler, named as Gloo's and NCCL's are, from a start to its completion."""

    def __init__(self, name: str, inputs: Sequence[torch.Tensor]) -> None:
        enter = torch._C._autograd._record_function_with_args_enter
        self._record = enter(f"synccl:{name}", *inputs)

    def end_with(self, future: Any) -> Any:
        """Return a future that is done once the event has ended."""
        return torch.ops.profiler._call_end_callbacks_on_jit_fut(self._record, future)
