"""Paths and rates for a list of flows, from the daemon's allocator."""

import time
from dataclasses import dataclass

import numpy as np

from isn_controller.allocator.allocate import Allocation, Flows, PathPlanner, allocate
from isn_controller.allocator.concentration import WHY_NOT_CONCENTRATED
from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    BoolArray,
    FloatArray,
    IntArray,
    labels,
)
from isn_controller.allocator.pacing import flow_weights
from isn_controller.allocator.paths import path_weights
from isn_controller.allocator.rates import fair_rates
from isn_controller.allocator.routes import Routes
from isn_controller.flows.intents import Protocol
from isn_controller.topology.fabric import Fabric
from isn_tools.plan.traffic import Traffic


@dataclass(frozen=True)
class Options:
    headroom: float
    default_bytes: float
    max_stripes: int
    #: Source ports are not known to ISN, so all connections of a NIC pair take one pin.
    by_pair: bool


class Solution:
    """Arrays are by flow, in input order; `bundle` maps them to the allocation's rows."""

    def __init__(
        self, fabric: Fabric, traffic: Traffic, options: Options, planner: PathPlanner
    ) -> None:
        self.fabric, self.traffic, self.options = fabric, traffic, options
        graph, flows = fabric.graph, traffic.flows
        columns = list(zip(*flows, strict=True))
        src, dst, jobs, collectives, size, weight, demand = columns[:7]
        protocol, src_port, dst_port, stripes = columns[7:11]
        self.src, self.dst = np.array(src, np.int32), np.array(dst, np.int32)
        self.job, self.jobs = labels(jobs), list(dict.fromkeys(jobs))
        self.demand_bps: FloatArray = np.array([each or np.inf for each in demand])
        stated_bytes, collective = np.array(size), labels(zip(jobs, collectives, strict=True))
        self.weight = flow_weights(np.array(weight), stated_bytes, collective)
        largest = np.zeros(collective.max() + 1)
        np.maximum.at(largest, collective, stated_bytes)
        assumed = np.where(largest > 0, largest, options.default_bytes)[collective]
        self.size_bytes: FloatArray = np.where(stated_bytes > 0, stated_bytes, assumed)
        self.sized_by_others = int(
            np.count_nonzero((stated_bytes == 0) & (largest[collective] > 0))
        )
        self.unsized = int(np.count_nonzero(largest[collective] == 0))

        headers = zip(src, dst, protocol, src_port, dst_port, strict=True)
        self.connection: IntArray = labels(h if h[3] else i for i, h in enumerate(headers))
        self.bundle = labels(zip(src, dst, strict=True)) if options.by_pair else self.connection
        _, lead, members = np.unique(self.bundle, return_index=True, return_counts=True)
        self.load = path_weights(graph, self.src, self.weight, self.demand_bps)
        can_stripe = (members == 1) & (not options.by_pair)
        most = np.array([each or options.max_stripes for each in stripes], np.int32)[lead]
        bundles = Flows(
            src=self.src[lead],
            dst=self.dst[lead],
            weight=np.bincount(self.bundle, self.load).astype(np.float64),
            placeable=np.ones(len(lead), np.bool_),
            immovable=np.zeros(len(lead), np.bool_),
            max_stripes=np.where(can_stripe, most, 1).astype(np.int32),
            has_acks=np.array(protocol)[lead] == Protocol.TCP,
            free_port=(np.array(src_port)[lead] == 0) & (not options.by_pair),
            job=self.job[lead],
            phase=np.zeros(len(lead), np.int32),
            herds=np.full(len(lead), options.by_pair),
        )
        self.usable_bps = graph.capacity_bps * (1 - options.headroom)

        began = time.perf_counter()
        self.allocation: Allocation = allocate(graph, bundles, fabric.rule_room, planner=planner)
        merged, routes = len(lead) < len(flows), self.allocation.routes
        self.routes: Routes = routes.take(self.bundle) if merged else routes
        self.rate_bps = fair_rates(
            self.routes, self.usable_bps, self.weight, self.demand_bps
        ).rate_bps
        self.solve_seconds = time.perf_counter() - began

        self.reachable: BoolArray = np.diff(self.routes.start) > 0
        self.hashed: BoolArray = self.allocation.hashed[self.bundle] & self.reachable

    def reason(self, flow: int) -> str | None:
        """Return why a flow has no path of its own, if it has none."""
        row = self.bundle[flow]
        if self.allocation.paths[row, 0] != NO_LINK:
            return None
        if (switch := self.allocation.blocker[row]) != NO_SWITCH:
            return f"left to ECMP: {self.fabric.why_no_rule(switch)}"
        if self.allocation.concentrating[row]:
            return f"left to ECMP: {WHY_NOT_CONCENTRATED}"
        return self.fabric.why_unreachable(self.src[flow], self.dst[flow])
