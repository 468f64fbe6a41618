"""Two functions of torch.distributed that serve only the backends which they know by name.

They are extended once a SynCCL group exists, and behave as before for every other group. Their
code is replaced, not their names, because a script may have imported those names already.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


@cache
def extend_pytorch(ours: type) -> None:
    _replace(distributed_c10d.monitored_barrier, partial(_monitored_barrier, ours))
    _replace(distributed_c10d._set_pg_timeout, partial(_set_pg_timeout, ours))


def _monitored_barrier(
    ours: type,
    original: Callable[..., None],
    group: Any = None,
    timeout: timedelta | float | None = None,
    wait_all_ranks: bool = False,
) -> None:
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, ours):
        original(group, timeout, wait_all_ranks)
        return
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    chosen.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[attr-defined]


def _set_pg_timeout(
    ours: type, original: Callable[..., None], timeout: timedelta, group: Any = None
) -> None:
    chosen = dist.group.WORLD if group is None else group
    if isinstance(chosen, ours):
        chosen.set_timeout(timeout)  # type: ignore[attr-defined]
    else:
        original(timeout, group)


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def _replace(function: Any, replacement: Callable[..., Any]) -> None:
    """Have a function call `replacement`, with a copy of itself as the first argument."""
    function = inspect.unwrap(function)
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)
    function.__code__ = _forward.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_to": partial(replacement, original)}
