"""Layouts as jobs on a fabric's hosts, and their flows."""

import random
from collections import Counter

import numpy as np

from isn_controller.errors import InputError, some, suggestion
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Protocol
from isn_tools import hostlists
from isn_tools.plan.layout import Layout, connections, parse_layout
from isn_tools.plan.traffic import Demand, Traffic

_MOST_JOBS = 64
_RANDOM = "random"


def read_layouts(texts: list[str], fabric: Fabric, pxn: bool = False) -> Traffic:
    if len(texts) > _MOST_JOBS:
        raise InputError(f"--layout is given {len(texts)} times, and the limit is {_MOST_JOBS}")
    layouts = list(map(parse_layout, texts))
    for number, layout in enumerate(layouts, 1):
        layout.name = layout.name or ("layout" if len(layouts) == 1 else f"layout-{number}")
    if twice := [name for name, uses in Counter(each.name for each in layouts).items() if uses > 1]:
        raise InputError(f"--layout: two jobs have the name {twice[0]}")
    traffic = Traffic(closed_library=True)
    hosts = traffic.hosts = _choose_hosts(layouts, fabric)
    for layout in layouts:
        _add_flows(traffic, layout, hosts[layout.name], fabric, pxn)
        if layout.compute_seconds:
            traffic.compute_seconds[layout.name] = layout.compute_seconds
        order = "chosen at random" if layout.hosts.lower() == _RANDOM else "in order"
        traffic.notes.append(
            f"{layout.name} has {layout.ranks:,} ranks on {len(hosts[layout.name]):,} hosts, "
            f"{order}: {some(hosts[layout.name], 4)}."
        )
    traffic.notes.append(
        "Ranks are numbered by tp first, then cp, dp and pp. They run NCCL over RoCE, and send "
        "inside a host without the fabric."
    )
    traffic.notes += fabric.role_notes()
    return traffic


def _choose_hosts(layouts: list[Layout], fabric: Fabric) -> dict[str, list[str]]:
    """Jobs that name their hosts get them first. The others take what is left."""
    free = {host: gpus for host in fabric.host_nics if (gpus := len(fabric.gpu_nics(host)))}
    chosen: dict[str, list[str]] = {}
    chance = random.Random(0)
    for layout in sorted(layouts, key=lambda each: each.hosts.lower() in ("", _RANDOM)):
        offered = list(free)
        if layout.hosts.lower() == _RANDOM:
            chance.shuffle(offered)
        elif layout.hosts:
            offered = list(dict.fromkeys(hostlists.expand(layout.hosts)))
            _check_free(offered, free, fabric)
        totals = np.cumsum([0, *(free[host] for host in offered)])
        if totals[-1] < layout.ranks:
            where = "its hosts have" if layout.hosts else f"{fabric.topology.name} has"
            beside = " beside the other jobs" if chosen else ""
            raise InputError(
                f"--layout needs {layout.ranks:,} ranks, and {where} room for {totals[-1]:,}"
                f"{beside}; a host holds one for each of its `gpus`, or else for each GPU's NIC"
            )
        chosen[layout.name] = offered[: int(totals.searchsorted(layout.ranks))]
        for host in chosen[layout.name]:
            del free[host]
    return chosen


def _check_free(hosts: list[str], free: dict[str, int], fabric: Fabric) -> None:
    for host in hosts:
        if host not in fabric.host_nics:
            raise InputError(f"--layout: unknown host {host!r:.80}{suggestion(host, free)}")
        if host not in free:
            cause = "is in another job" if fabric.gpu_nics(host) else "has no GPU"
            raise InputError(f"--layout: {host} {cause}")


def _add_flows(
    traffic: Traffic, layout: Layout, hosts: list[str], fabric: Fabric, pxn: bool
) -> None:
    by_host = list(map(fabric.gpu_nics, hosts))
    nics = [gpu for own in by_host for gpu in own]
    host = np.repeat(np.arange(len(hosts)), list(map(len, by_host)))[: layout.ranks]
    before = len(traffic.flows)
    for kind, found in connections(layout, host, pxn):
        stated_bytes = layout.sent_bytes.get(kind, 0.0)
        for src, dst, share in zip(*(column.tolist() for column in found), strict=True):
            ports = max(len(nics[src]), len(nics[dst]))
            for port in range(ports):
                flow = Demand(
                    nics[src][port % len(nics[src])],
                    nics[dst][port % len(nics[dst])],
                    layout.name,
                    kind,
                    size_bytes=stated_bytes * share / ports,
                    weight=1.0 if stated_bytes else share / ports,
                    protocol=Protocol.UDP,
                    dst_port=ROCE_PORT,
                    protocol_stated=True,
                )
                traffic.add(flow)
    if len(traffic.flows) == before:
        raise InputError(
            f"--layout: all ranks of {layout.name} fit in one host, so nothing crosses the fabric"
        )
    if not pxn and layout.degree["ep"] > 1 and len(by_host[0]) > layout.degree["tp"]:
        traffic.notes.append(
            f"The all-to-all of {layout.name} crosses between rails. Where NVLink joins a host's "
            "GPUs, NCCL's PXN keeps it on them: add --pxn."
        )
