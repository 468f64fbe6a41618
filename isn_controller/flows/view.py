"""Copies of rows of the flow table, for hosts and for readers in other threads."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isn_controller.allocator.allocate import routes_of
from isn_controller.allocator.graph import NO_LINK, FloatArray, Graph, IndexArray
from isn_controller.allocator.pacing import Demands, rates_afresh
from isn_controller.allocator.routes import Routes
from isn_controller.flows.intents import (
    DST,
    INTENT_TYPES,
    OBSERVING,
    SRC,
    SRC_PORT,
    Assignment,
    Columns,
    Mechanism,
    State,
    Stripe,
    flow_label,
)
from isn_controller.flows.rates import limit_bps
from isn_controller.flows.table import FlowTable

#: The flows' own columns that hosts are told from, and that readers get.
TOLD = ("agent", "id", "header", "stripe_ports", "generation", "rate_bps", "paced", "moved")
SHOWN = tuple({*TOLD, *INTENT_TYPES, "standing", "job_code", "scaled_weight", "rated"})
SHOWN += ("idle", "app_limited_bps", "moved_at")
_OF_AGGREGATES = ("path", "state", "mechanism", "reason", "why_not_steered")
_STATES = (State.PLANNED, *State)
_MECHANISMS = (Mechanism.ECMP, *Mechanism)


def copy_rows(table: FlowTable, rows: IndexArray, names: tuple[str, ...]) -> Columns:
    """Return some columns of these flows, and what has been decided for their aggregates."""
    aggregates = table.aggregates
    own = table.flows.aggregate[rows].astype(np.int64)
    columns = table.flows.take(rows, names) | aggregates.take(own, _OF_AGGREGATES)

    def ports(subflows: Any) -> Any:
        port = aggregates.port[subflows]
        return np.where(port, port, aggregates.header[subflows, SRC_PORT])

    columns["port"] = ports(own)
    if aggregates.trace[own].any():  # a queue pair with no plan still has the path of its hash
        unplanned = columns["path"][:, 0] == NO_LINK
        columns["path"][unplanned] = aggregates.hashed[own[unplanned]]
    given = columns["why_not_steered"].astype(np.bool_)
    columns["why_not_steered"][~given] = table.flows.why_no_offer[rows[~given]]
    columns["stripes"] = np.empty(len(rows), object)
    for place, split in table.splits(own).items():
        found = zip(split, ports(table.subflows[own[place]]).tolist(), strict=True)
        columns["stripes"][place] = [(path.tolist(), port, share) for (path, share), port in found]
    return columns


def assignments(columns: Columns, observing: bool) -> Iterator[Assignment]:
    names = "generation", "mechanism", "state", "reason", "why_not_steered", "paced", "rate_bps"
    decided = zip(*(columns[name].tolist() for name in names), strict=True)
    whole = zip(columns["path"].tolist(), columns["port"].tolist(), strict=True)
    own_ports = zip(columns["header"][:, SRC_PORT].tolist(), columns["stripe_ports"], strict=True)
    for decision, (path, port), split, (own_port, spare_ports) in zip(
        decided, whole, columns["stripes"], own_ports, strict=True
    ):
        generation, mechanism, state, reason, why_not_steered, paced, rate_bps = decision
        if observing and not reason:
            reason = OBSERVING
        elif why_not_steered:
            not_pinned = f"; not pinned: {reason}" if reason else ""
            if reason.startswith("its path"):
                not_pinned = f"; {reason}"
            reason = f"not steered: {why_not_steered}{not_pinned}"
        stripes = []
        for links, source, share in split or ((path, port, 1.0),):
            is_hosts = source in (own_port, *spare_ports) and mechanism != Mechanism.STEER
            label = 0 if is_hosts else flow_label(source)
            hops = links if links[-1] != NO_LINK else links[: links.index(NO_LINK)]
            stripes.append(Stripe(tuple(hops), source, share, share * rate_bps, label))
        yield Assignment(
            generation, _MECHANISMS[mechanism], _STATES[state], reason, tuple(stripes), paced
        )


def unenforced(assignment: Assignment) -> Assignment:
    """Return what to tell a host so that it changes nothing."""
    stripe = assignment.stripes[0]._replace(path=(), share=1.0, rate_bps=0.0)
    generation = assignment.generation
    return Assignment(generation, Mechanism.ECMP, State.FALLEN_BACK, OBSERVING, (stripe,), False)


class FlowView:
    """All flows, by place. It never changes, and its properties may take long."""

    def __init__(
        self, columns: Columns, graph: Graph, usable_bps: FloatArray, observing: bool
    ) -> None:
        self._columns = columns
        self.graph = graph
        self._usable_bps = usable_bps
        self._observing = observing
        self.src = columns["header"][:, SRC].copy()
        self.dst = columns["header"][:, DST].copy()
        #: One that is yet to be planned counts as planned, with no path.
        self.state = np.maximum(columns["state"], State.PLANNED)
        self.mechanism = np.maximum(columns["mechanism"], Mechanism.ECMP)

    def __len__(self) -> int:
        return len(self.src)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._columns[name]

    def take(self, places: Any, with_rates: bool = True) -> tuple[Columns, list[Assignment]]:
        columns = {name: column[places] for name, column in self._columns.items()}
        if with_rates and not columns["rated"].all():
            columns["rate_bps"] = self.rate_bps[places]
        return columns, list(assignments(columns, self._observing))

    def by_job(self) -> dict[str, IndexArray]:
        order = np.argsort(self["job_code"], kind="stable")
        starts = np.flatnonzero(np.diff(self["job_code"][order], prepend=-1))
        return dict(zip(self["job"][order[starts]], np.split(order, starts[1:]), strict=False))

    @cached_property
    def routes(self) -> Routes:
        striped = np.flatnonzero(self["stripes"].astype(np.bool_)).tolist()
        splits = {
            place: [(np.array(path, np.int32), share) for path, _, share in self["stripes"][place]]
            for place in striped
        }
        return routes_of(self.graph, self.src, self.dst, self["path"], splits)

    @cached_property
    def rate_bps(self) -> FloatArray:
        """A flow that is not rated is given what it would get, if all such flows were sending."""
        if self["rated"].all():
            return self["rate_bps"]
        demand_bps = np.minimum(limit_bps(self["demand_bps"]), limit_bps(self["app_limited_bps"]))
        weight = self["scaled_weight"] * ~self["idle"]
        demands = Demands(weight, demand_bps, self["ack_ratio"], self["job_code"])
        afresh = rates_afresh(self.routes, self._usable_bps, demands)
        return np.where(self["rated"], self["rate_bps"], afresh)
