"""Compiling the allocator before it is needed."""

import ctypes
import platform

import numpy as np

from isn_controller.allocator.budgets import PinRequests, admit
from isn_controller.allocator.ecmp import ecmp_routes, hashed_paths, spread
from isn_controller.allocator.jit import is_cached
from isn_controller.allocator.paths import no_paths, plan_paths
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes, rows_crossing
from isn_controller.allocator.stripes import plan_stripes
from isn_controller.allocator.turns import ingress_ranks, plan_connections
from isn_controller.flows.header_index import HeaderIndex
from isn_controller.flows.table import FlowTable
from isn_controller.routing.forwarding import Forwarding
from isn_controller.topology.clos import Clos
from isn_controller.topology.fabric import Fabric

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def is_compiled() -> bool:
    return is_cached(spread)


def share_freed_memory() -> None:
    """By default glibc keeps what a thread has freed for that thread. Call before any starts."""
    _set_malloc_option(_M_ARENA_MAX, 1)


def _keep_working_memory() -> None:
    """Have glibc reuse the allocator's arrays. Mapping them afresh is a third of a plan's time."""
    _set_malloc_option(_M_TRIM_THRESHOLD, 64 << 20)
    _set_malloc_option(_M_MMAP_THRESHOLD, 32 << 20)
    np.ones(24 << 20, np.uint8)  # maps the first of it now


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def compile_allocator() -> None:
    """Run every kernel once. The first time takes half a minute; then they load from a cache."""
    _keep_working_memory()
    clos = Clos.model_validate({"leaves": 2, "spines": 6, "hosts_per_leaf": 7, "rate": "1Gbps"})
    fabric = Fabric(clos.build("warm-up"))
    graph, src = fabric.graph, np.arange(7, dtype=np.int32)
    dst, ones = src + np.int32(7), np.ones(7)
    paths = plan_paths(graph, src, dst, ones).paths
    piled = no_paths(graph, 7)
    piled[:6] = paths[0]
    plan_paths(graph, src, dst, np.arange(1.0, 8.0), previous=piled)
    fair_rates(ecmp_routes(graph, src, dst), graph.capacity_bps, ones, ones * np.inf)
    rows_crossing(paths, graph.capacity_bps > 0)
    hashed_paths(graph, src, dst, 1)
    admit(graph, PinRequests(src, dst, paths, ones > 0, ones > 0), src, fabric.rule_room)
    plan_stripes(graph, paths, ones, dst, Routes.of_paths(paths).load(ones, len(graph.head)))
    ends, sizes = np.array([src, dst]), dst - src
    plan_connections(
        graph, ingress_ranks(graph), ends, sizes, src[:0], paths[:0], graph.capacity_bps
    )
    table = FlowTable(graph)
    Forwarding(fabric).rerouted({}, table.aggregates.path, table.aggregates.header)
    index = HeaderIndex(table.aggregates)
    index.free(index.find_or_make(np.arange(100, dtype=np.int32).reshape(-1, 5)))
