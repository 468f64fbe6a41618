"""What every call of a process group's operation goes through, before the operation itself."""

import threading
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch._subclasses import FakeTensor

from synccl.pytorch.forms import long_form
from synccl.pytorch.observers import Span, is_observed, is_profiled, show_to_dispatcher, uncompiled
from synccl.pytorch.work import DONE, Work
from synccl.worker import chain

F = TypeVar("F", bound=Callable[..., Any])


def operation(operator: str, event: str, inputs_at: int = 0) -> Callable[[F], F]:
    """Name a method's operator in `c10d`, its event in a profile, and the place of its inputs."""

    def decorate(method: F) -> F:
        @wraps(method)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            args = long_form(method.__name__, args, kwargs)
            first = next(_tensors(args), None)
            if group.others and group.others.serve(_device_type(first, args[-1])):
                return getattr(group.others.group, method.__name__)(*args)
            span = None
            if is_observed():
                show_to_dispatcher(operator, group, args)
                if is_profiled():
                    span = Span(event, list(_tensors(args[inputs_at])))
            if first is not None and (first.is_meta or isinstance(first, FakeTensor)):
                return Work(DONE, list(_tensors(args[0])))  # they have a shape, and no data
            work = method(group, *args)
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


def _device_type(tensor: torch.Tensor | None, options: Any) -> str:
    """A barrier has no tensor, and its options may name a device."""
    device = getattr(options if tensor is None else tensor, "device", None)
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
