"""Flows from a stated training layout, such as `dp=16,pp=4,ep=8:64MB`.

Ranks fill the hosts in order, tensor-parallel neighbours first, then data-parallel, then pipeline
stages, as Megatron-LM numbers them. Expert groups are runs of data-parallel ranks.
"""

import re
from collections.abc import Iterator

import numpy as np

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.units import parse_size
from isn_tools.plan.traffic import MAX_FLOWS, Demand, Traffic

_KINDS = ("tp", "dp", "pp", "ep")


def read_layout(text: str, fabric: Fabric, default_bytes: float) -> Traffic:
    degree, sent_bytes = dict.fromkeys(_KINDS, 1), dict.fromkeys(_KINDS, default_bytes)
    seen = set()
    for part in re.split(r" ?[,;] ?| (?=\w+ ?=)", " ".join(text.split()).strip(" ,;")):
        match = re.fullmatch(r"(tp|dp|pp|ep)\s*=\s*([1-9]\d{0,6})(?::(.+))?", part, re.IGNORECASE)
        if not match or (kind := match[1].lower()) in seen:
            raise InputError(f"--layout: cannot use {part!r}; write it like dp=16,pp=4,ep=8:64MB")
        seen.add(kind)
        degree[kind] = int(match[2])
        sent_bytes[kind] = parse_size(match[3]) if match[3] else default_bytes
    tp, dp, pp, ep = degree.values()
    if dp % ep:
        raise InputError(f"--layout: ep ({ep}) must divide dp ({dp}), whose ranks it groups")
    if tp * dp * pp * ep > 2 * MAX_FLOWS:
        raise InputError(f"--layout: that makes more than {MAX_FLOWS:,} flows, which is the limit")

    nics, traffic = _rank_nics(fabric, tp * dp * pp), Traffic()
    rank = np.arange(len(nics)).reshape(pp, dp, tp)
    for kind, a, b in _pairs(rank, ep):
        size = sent_bytes[kind] / (ep - 1 if kind == "ep" else 1)
        for src, dst in zip(nics[a].ravel().tolist(), nics[b].ravel().tolist(), strict=True):
            if fabric.nics[src].node != fabric.nics[dst].node:
                traffic.add(Demand(src, dst, "layout", "layout", size))
    if not traffic.flows:
        raise InputError(
            "--layout: all of its ranks fit in one host, so nothing crosses the fabric"
        )
    traffic.notes.append(
        f"The layout's {len(nics)} ranks fill the hosts in order: tensor-parallel neighbours "
        "first, then data-parallel, then pipeline stages. Its rings, pipeline and all-to-all "
        "are taken to overlap; give one at a time to see them apart."
    )
    return traffic


def _pairs(rank: np.ndarray, ep: int) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    yield "tp", rank, np.roll(rank, -1, axis=2)
    yield "dp", rank, np.roll(rank, -1, axis=1)
    yield "pp", rank[:-1], rank[1:]
    yield "pp", rank[1:], rank[:-1]
    experts = rank.reshape(len(rank), -1, ep, rank.shape[2])
    for step in range(1, ep):
        yield "ep", experts, np.roll(experts, -step, axis=2)


def _rank_nics(fabric: Fabric, ranks: int) -> np.ndarray:
    """Return each rank's NIC. A host has a rank for each GPU, or if unstated for each NIC."""
    nics: list[int] = []
    for host in fabric.topology.hosts:
        own = fabric.host_nics[host.name]
        gpus = host.inventory.get("gpus", len(own))
        nics += (own[gpu * len(own) // gpus] for gpu in range(min(gpus, ranks - len(nics))))
    if len(nics) < ranks:
        raise InputError(
            f"--layout needs {ranks} ranks, and {fabric.topology.name} has room for {len(nics)}; "
            "a host holds one for each of its `gpus`, or else for each NIC"
        )
    return np.array(nics)
