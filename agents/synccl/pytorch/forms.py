"""The short forms of a process group's methods, such as `reduce(tensor, 0)`, as the long ones.

A long form has its tensors in lists, and ends with an object of options.
"""

from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d as c10d


class _Form(NamedTuple):
    options: Any
    #: For each leading argument, how deep in lists it holds tensors.
    depths: tuple[int, ...]
    #: What a short form may give after those.
    short: tuple[str, ...] = ()


_FORMS = {
    "allreduce": _Form(c10d.AllreduceOptions, (1,), ("op", "timeout")),
    "allreduce_coalesced": _Form(c10d.AllreduceCoalescedOptions, (1,)),
    "reduce": _Form(c10d.ReduceOptions, (1,), ("root", "op", "timeout")),
    "broadcast": _Form(c10d.BroadcastOptions, (1,), ("root", "timeout")),
    "allgather": _Form(c10d.AllgatherOptions, (2, 1), ("timeout",)),
    "_allgather_base": _Form(c10d.AllgatherOptions, (0, 0)),
    "allgather_coalesced": _Form(c10d.AllgatherOptions, (2, 1)),
    "allgather_into_tensor_coalesced": _Form(c10d.AllgatherOptions, (1, 1)),
    "reduce_scatter": _Form(c10d.ReduceScatterOptions, (1, 2), ("op", "timeout")),
    "_reduce_scatter_base": _Form(c10d.ReduceScatterOptions, (0, 0)),
    "reduce_scatter_tensor_coalesced": _Form(c10d.ReduceScatterOptions, (1, 1)),
    "alltoall": _Form(c10d.AllToAllOptions, (1, 1)),
    "alltoall_base": _Form(c10d.AllToAllOptions, (0, 0, 0, 0), ("timeout",)),
    "gather": _Form(c10d.GatherOptions, (2, 1), ("root", "timeout")),
    "scatter": _Form(c10d.ScatterOptions, (1, 2), ("root", "timeout")),
    "barrier": _Form(c10d.BarrierOptions, (), ("timeout",)),
}
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def long_form(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    form = _FORMS.get(method)
    if not kwargs and (not form or (args and isinstance(args[-1], form.options))):
        return args
    named = dict(kwargs)
    options = named.pop("opts", None)
    short = {name: named.pop(name) for name in _FIELDS if name in named}
    given = [*args, *(named[name] for name in sorted(named, key=_place))]
    if not form:
        return tuple(given)

    leading, rest = given[: len(form.depths)], given[len(form.depths) :]
    if rest and isinstance(rest[0], form.options):
        options = rest.pop(0)
    if len(leading) < len(form.depths) or len(rest) > len(form.short):
        raise TypeError(f"{method}() does not take these arguments")
    if options is None:
        options = form.options()
    for name, value in (dict(zip(form.short, rest, strict=False)) | short).items():
        if value is not None:
            setattr(options, _FIELDS[name], value)
    return (*map(_nested, leading, form.depths), options)


def _place(keyword: str) -> tuple[bool, ...]:
    """Tensors come before sizes and ranks, outputs before inputs, and a tag last."""
    is_number = "split" in keyword or "Rank" in keyword
    return keyword == "tag", is_number, not keyword.startswith("output")


def _nested(given: Any, depth: int) -> Any:
    inner = given
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
        depth -= 1
    for _ in range(depth if isinstance(inner, torch.Tensor) else 0):
        given = [given]
    return given
