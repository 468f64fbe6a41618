"""Paths and rates for a list of flows, from the daemon's allocator."""

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from isn_controller.allocator.allocate import Allocation, Flows, PathPlanner, allocate, routes_of
from isn_controller.allocator.concentration import WHY_NOT_CONCENTRATED
from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    BoolArray,
    FloatArray,
    IndexArray,
    IntArray,
    labels,
)
from isn_controller.allocator.paths import path_weights
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_controller.flows.intents import DST_PORT, PROTOCOL, SRC_PORT, Columns, objects
from isn_controller.flows.rates import limit_bps
from isn_controller.flows.table import FlowTable
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol
from isn_tools.plan.traffic import Demand, Traffic

_BY_FLOW = (
    *("src", "dst", "demand_bps", "has_free_port", "is_roce", "queue_pairs", "is_paced", "weight"),
    *("load", "size_bytes", "sized_by_others", "unsized", "aggregate", "rows", "rate_bps"),
    *("reachable", "hashed"),
)


@dataclass(frozen=True)
class Options:
    headroom: float
    default_bytes: float
    max_stripes: int
    #: Source ports are not known to ISN, so all connections of a NIC pair take one pin.
    by_pair: bool
    #: Of each RoCE connection.
    queue_pairs: int = 1


class Solution:
    """Arrays are by flow, in input order; `aggregate` maps them to the allocation's rows.

    A flow that is steered as several queue pairs has a row for each, from that one on.
    """

    def __init__(
        self, fabric: Fabric, traffic: Traffic, options: Options, planner: PathPlanner
    ) -> None:
        self.fabric = fabric
        self.traffic = traffic
        self.options = options
        graph = fabric.graph
        given = dict(zip(Demand._fields, zip(*traffic.flows, strict=True), strict=True))
        intents = _intents(given)
        self.src = np.array(given["src"], np.int32)
        self.dst = np.array(given["dst"], np.int32)
        self.job = labels(given["job"])
        self.jobs = list(dict.fromkeys(given["job"]))
        self.demand_bps = limit_bps(intents["demand_bps"])
        headers = _connections(intents["header"])
        self.connection: IntArray = labels(map(tuple, headers.tolist()))
        self.has_free_port: BoolArray = headers[:, SRC_PORT] < 0
        is_udp = headers[:, PROTOCOL] == Protocol.UDP
        self.is_roce: BoolArray = is_udp & (headers[:, DST_PORT] == ROCE_PORT)
        self.queue_pairs = np.where(self.is_roce & self.has_free_port, options.queue_pairs, 1)
        self.is_paced: BoolArray = ~(self.is_roce | options.by_pair | traffic.closed_library)
        if options.by_pair:
            headers[:, PROTOCOL:] = 0

        table = FlowTable(graph)
        rows = table.flows.allocate(len(headers))
        table.add(rows, intents, headers)
        table.reweigh()
        self.weight = table.flows.scaled_weight[rows]
        self.load = path_weights(graph, self.src, self.weight, self.demand_bps)
        self._assume_sizes(intents, table.largest_bytes(rows))
        own, aggregate = np.unique(table.flows.aggregate[rows], return_inverse=True)
        lead: IndexArray = rows.searchsorted(table.aggregates.lead[own])
        is_free = table.aggregates.header[own, SRC_PORT] < 0
        is_steered = is_free & self.is_roce[lead]
        copies = np.where(is_steered, self.queue_pairs[lead], 1)
        can_stripe = (table.aggregates.members[own] == 1) & self.is_paced[lead]
        most = np.array([each or options.max_stripes for each in given["max_stripes"]])[lead]
        whole = table.demands(own, table.members(own))._replace(
            max_stripes=np.where(can_stripe, most, 1).astype(np.int32),
            free_port=is_free & (not traffic.closed_library),
            steered=is_steered,
        )
        whole = whole._replace(weight=whole.weight / copies)
        columns: list[Any] = [None if each is None else np.repeat(each, copies) for each in whole]
        flows = Flows(*columns)
        first = np.append(0, np.cumsum(copies))
        self.aggregate: IndexArray = first[aggregate]
        self.rows: IndexArray = copies[aggregate]
        headroom = options.headroom if self.is_paced.any() else 0.0
        self.usable_bps = graph.capacity_bps * (1 - headroom)

        began = time.perf_counter()
        self.allocation: Allocation = allocate(graph, flows, fabric.rule_room, planner=planner)
        start, links, shares = routes_of(
            graph, flows.src, flows.dst, self.allocation.paths, self.allocation.splits
        )
        start = start[first]
        routes = Routes(start, links, shares / np.repeat(copies, np.diff(start)))
        self.routes: Routes = routes.take(aggregate) if len(own) < len(rows) else routes
        self.rate_bps = fair_rates(
            self.routes, self.usable_bps, self.share_weight, self.demand_bps
        ).rate_bps
        self.solve_seconds = time.perf_counter() - began

        self.reachable: BoolArray = np.diff(self.routes.start) > 0
        self.hashed: BoolArray = self.allocation.hashed[self.aggregate] & self.reachable

    @property
    def share_weight(self) -> FloatArray:
        """How flows share a link under ISN. A paced one can take nothing from one that is not."""
        if self.is_paced.all():
            return self.weight
        heaviest = self.weight[self.is_paced].max(initial=1)
        return np.where(self.is_paced, self.weight / heaviest, self.queue_pairs)

    def of_flows(self, flows: IndexArray) -> "Solution":
        """Return the same plan, as it is while only these flows send."""
        part = copy(self)
        for name in _BY_FLOW:
            setattr(part, name, getattr(self, name)[flows])
        part.traffic = replace(self.traffic, flows=[self.traffic.flows[flow] for flow in flows])
        part.job = labels(flow.job for flow in part.traffic.flows)
        part.jobs = list(dict.fromkeys(flow.job for flow in part.traffic.flows))
        part.connection = labels(self.connection[flows].tolist())
        part.routes = self.routes.take(flows)
        part.allocation = self.allocation._replace(lower_bound=0.0)
        part.solve_seconds *= len(flows) / len(self.src)
        return part

    def reason(self, flow: int) -> str | None:
        """Return why a flow has no path of its own, if it has none."""
        row = self.aggregate[flow]
        if self.allocation.paths[row, 0] != NO_LINK:
            return None
        if (switch := self.allocation.blocker[row]) != NO_SWITCH:
            return f"left to ECMP: {self.fabric.why_no_rule(switch)}"
        if self.allocation.concentrating[row]:
            return f"left to ECMP: {WHY_NOT_CONCENTRATED}"
        return self.fabric.why_unreachable(self.src[flow], self.dst[flow])

    def _assume_sizes(self, intents: Columns, largest_bytes: FloatArray) -> None:
        """A flow of unknown size is taken to be as large as the largest in its collective."""
        stated_bytes = intents["size_bytes"]
        share = intents["weight"] if self.traffic.closed_library else 1.0
        assumed = np.where(largest_bytes > 0, largest_bytes, self.options.default_bytes * share)
        self.size_bytes: FloatArray = np.where(stated_bytes > 0, stated_bytes, assumed)
        self.sized_by_others: BoolArray = (stated_bytes == 0) & (largest_bytes > 0)
        self.unsized: BoolArray = largest_bytes == 0


def _intents(given: Mapping[str, Sequence[Any]]) -> Columns:
    intents: Columns = {name: objects(given[name]) for name in ("job", "collective")}
    for name in ("size_bytes", "weight", "demand_bps"):
        intents[name] = np.array(given[name], np.float64)
    intents["header"] = np.array([given[name] for name in Header._fields], np.int32).T
    return intents


def _connections(headers: IntArray) -> IntArray:
    """A flow that states no source port is a connection of its own. It gets a negative one."""
    headers = headers.copy()
    unported = np.flatnonzero(headers[:, SRC_PORT] == 0)
    headers[unported, SRC_PORT] = -1 - unported
    return headers
