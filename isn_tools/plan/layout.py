"""A training layout, such as `dp=16,pp=4,ep=8:64MB`, and which of its ranks send to which.

Ranks are numbered as Megatron-LM does: tensor-parallel neighbours first, then context-parallel,
then data-parallel, then pipeline stages. Expert groups are runs of data-parallel ranks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IndexArray
from isn_controller.errors import InputError, check_name
from isn_controller.topology.units import parse_duration, parse_size
from isn_tools.plan.traffic import MAX_FLOWS

KINDS = ("tp", "cp", "ep", "pp", "dp")
_MOST_CHARACTERS = 100_000
#: Each key begins a part. A list of hosts may have commas of its own.
_BEFORE_KEY = re.compile(r"[,; ]+(?=\w+ ?=)")
_DEGREE = re.compile(r"([1-9]\d{0,6})(?: ?: ?(.+))?")


@dataclass
class Layout:
    degree: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 1))
    #: By kind, where it is stated: the bytes that a rank sends in a step.
    sent_bytes: dict[str, float] = field(default_factory=dict)
    name: str = ""
    #: A Slurm node list, or `random`.
    hosts: str = ""
    compute_seconds: float = 0.0

    @property
    def ranks(self) -> int:
        degree = self.degree
        return degree["tp"] * degree["cp"] * degree["dp"] * degree["pp"]


class Connections(NamedTuple):
    """Between ranks on different hosts."""

    src: IndexArray
    dst: IndexArray
    #: The part of a rank's bytes that each carries.
    share: FloatArray


def parse_layout(text: str) -> Layout:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"--layout has over {_MOST_CHARACTERS:,} characters, which is the limit")
    layout = Layout()
    seen = set()
    for part in _BEFORE_KEY.split(" ".join(text.split()).strip(" ,;")):
        key, _, value = (word.strip() for word in part.partition("="))
        key = key.lower()
        if key in seen:
            raise InputError(f"--layout gives {key} twice; for another job, give --layout again")
        seen.add(key)
        if key in KINDS and (match := _DEGREE.fullmatch(value)):
            layout.degree[key] = int(match[1])
            if match[2]:
                layout.sent_bytes[key] = parse_size(match[2])
        elif key == "name":
            check_name("--layout's name", value)
            layout.name = value
        elif key == "hosts" and value:
            layout.hosts = value
        elif key == "compute":
            layout.compute_seconds = parse_duration(value, bare=True)
        else:
            raise InputError(
                f"--layout: cannot use {part!r:.80}; write it like dp=16,pp=4,ep=8:64MB. "
                f"Its keys are {', '.join(KINDS)}, name, hosts and compute"
            )
    dp = layout.degree["dp"]
    ep = layout.degree["ep"]
    if dp % ep:
        raise InputError(f"--layout: ep ({ep}) must divide dp ({dp}), whose ranks it groups")
    if layout.ranks * ep > 2 * MAX_FLOWS:
        raise InputError(f"--layout: that makes more than {MAX_FLOWS:,} flows, which is the limit")
    return layout


def connections(layout: Layout, host: IndexArray, pxn: bool) -> Iterator[tuple[str, Connections]]:
    """Yield those of each kind that has any. `host` is by rank, and does not fall.

    With `pxn`, an all-to-all leaves by the GPU that has the receiver's place in its own host.
    """
    tp, cp, ep, pp, dp = (layout.degree[kind] for kind in KINDS)
    rank = np.arange(layout.ranks).reshape(pp, dp, cp, tp)
    by_kind = {
        "tp": _rings(rank.reshape(-1, tp), host),
        "cp": _rings(rank.transpose(0, 1, 3, 2).reshape(-1, cp), host),
        "ep": _all_to_alls(rank.transpose(0, 2, 3, 1).reshape(-1, ep)),
        "pp": _pipelines(rank),
        "dp": _rings(rank.transpose(0, 3, 1, 2).reshape(pp * tp, -1), host),
    }
    for kind, (src, dst, share) in by_kind.items():
        away = host[src] != host[dst]
        if away.any():
            found = Connections(src[away], dst[away], share[away])
            yield kind, _on_rails(found, host) if pxn and kind == "ep" else found


def _rings(groups: IndexArray, host: IndexArray) -> Connections:
    """NCCL's channels leave a host by each of the ring's ranks there, and keep to their rails."""
    host_of = host.tolist()
    src: list[int] = []
    dst: list[int] = []
    share: list[float] = []
    for group in groups.tolist() if groups.shape[1] > 1 else ():
        by_host = [list(own) for _, own in groupby(group, host_of.__getitem__)]
        for senders, receivers in zip(by_host, by_host[1:] + by_host[:1], strict=True):
            count = min(len(senders), len(receivers))
            src += senders[:count]
            dst += receivers[:count]
            share += [1 / count] * count
    return Connections(np.array(src, np.int64), np.array(dst, np.int64), np.array(share))


def _all_to_alls(groups: IndexArray) -> Connections:
    size = groups.shape[1]
    senders, receivers = np.nonzero(~np.eye(size, dtype=np.bool_))
    src = groups[:, senders].ravel()
    return Connections(src, groups[:, receivers].ravel(), np.full(len(src), 1 / max(size - 1, 1)))


def _pipelines(rank: IndexArray) -> Connections:
    src = np.append(rank[:-1], rank[1:])
    return Connections(src, np.append(rank[1:], rank[:-1]), np.ones(len(src)))


def _on_rails(found: Connections, host: IndexArray) -> Connections:
    """A host's ranks then share one connection to each receiver."""
    first = host.searchsorted(host)
    count = host.searchsorted(host, side="right") - first
    src = first[found.src] + (found.dst - first[found.dst]) % count[found.src]
    pairs, pair = np.unique(src * len(host) + found.dst, return_inverse=True)
    share = np.bincount(pair, found.share).astype(np.float64)
    return Connections(pairs // len(host), pairs % len(host), share)
