"""What every call of a process group's operation goes through, before the operation itself."""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from synccl.pytorch.observers import Span, is_observed, is_profiled, show_to_dispatcher, uncompiled
from synccl.pytorch.work import Work
from synccl.worker import chain

F = TypeVar("F", bound=Callable[..., Any])


def operation(operator: str, event: str, inputs_at: int = 0) -> Callable[[F], F]:
    """Name a method's operator in `c10d`, its event in a profile, and the place of its inputs."""

    def decorate(method: F) -> F:
        @wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if group.others and group.others.serve(_device_type([*args, *kwargs.values()])):
                return getattr(group.others.group, method.__name__)(*args, **kwargs)
            if is_observed():
                show_to_dispatcher(operator, group, [*args, *kwargs.values()])
            span = is_profiled() and Span(event, list(_tensors(args[inputs_at : inputs_at + 1])))
            work = method(group, *args, **kwargs)
            if span and isinstance(work, Work):
                _end_with(span, work)
            if group.coalesced is not None:
                group.coalesced.append(work)
            return work

        return cast(F, uncompiled(call))

    return decorate


def _tensors(nested: Any) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for each in nested:
            yield from _tensors(each)


def _device_type(arguments: list[Any]) -> str:
    """A barrier has no tensor, and its options may name a device."""
    holder = next(_tensors(arguments), arguments[0] if arguments else None)
    device = getattr(holder, "device", None)
    return str(device.type) if device else "cpu"


def _end_with(span: Span, work: Work) -> None:
    """The profiler takes an event that ends in its own thread for the parent of what follows."""
    completed = torch.futures.Future()
    span.end_with(completed)

    def end() -> None:
        thread = threading.Thread(target=completed.set_result, args=(None,))
        thread.start()
        thread.join()

    work.future = chain(work.future, end)
