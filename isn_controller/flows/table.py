"""The flow table: the one record of what is to be sent, and of where it goes.

It is columns, so that a change to many flows is a few operations on arrays. Whoever changes a row
marks it for those that come after: the planner, enforcement, the rates, the hosts and the store.
Each takes only its marked rows, so a change costs what it touches.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from isn_controller.allocator.allocate import Flows
from isn_controller.allocator.graph import (
    NO_LINK,
    BoolArray,
    FloatArray,
    Graph,
    IndexArray,
    IntArray,
)
from isn_controller.allocator.paths import path_weights
from isn_controller.allocator.routes import widened
from isn_controller.allocator.stripes import Split
from isn_controller.flows.columns import AggregateRows, FlowRows, Planning, RateChange, Stale, Trace
from isn_controller.flows.header_index import HeaderIndex
from isn_controller.flows.intents import DST, DST_PORT, PROTOCOL, SRC, SRC_PORT, Columns, State
from isn_controller.flows.loads import LinkLoads
from isn_controller.flows.rows import Names
from isn_controller.topology.headers import Header, Protocol

_OF_QUEUE_PAIRS = ("trace", "hashed", "why_untraced", "turn", "has_sent")
#: What goes with an aggregate's last flow. The rest stays until its pins or its port have gone.
_ENDS_WITH_FLOWS = (
    *("lead", "owner", "planning", "weight", "home", "path", "share", "steered", "reason"),
    *("contingent", "confirmed", "state", "port", "why_not_steered", "failed_searches"),
    *("steer_again_at", "refusal", "refused_until", "pin_unused"),
    *_OF_QUEUE_PAIRS,
)


class Members(NamedTuple):
    """The flows of some aggregates, and for each the place of its aggregate among them."""

    flows: IndexArray
    place: IndexArray
    aggregates: int

    def total(self, by_flow: FloatArray | BoolArray) -> FloatArray:
        return np.bincount(self.place, by_flow, self.aggregates).astype(np.float64)

    def any(self, by_flow: BoolArray) -> BoolArray:
        return self.total(by_flow) > 0


class Placed(NamedTuple):
    """A plan for some aggregates, with the fields of `AggregateRows`."""

    home: IntArray
    weight: FloatArray
    steered: BoolArray
    reason: np.ndarray
    contingent: BoolArray


class FlowTable:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.flows = FlowRows()
        self.aggregates = AggregateRows(2 * graph.tiers)
        self.loads = LinkLoads(graph, self.aggregates)
        self.jobs = Names()
        self.count = 0
        self.leaf_of_nics = np.append(graph.head, -1)[graph.nic_link]
        #: By striped aggregate: its subflows, itself first.
        self.subflows: dict[int, list[int]] = {}
        #: By the header of a further subflow: the port that an earlier controller steered it to.
        self.stored_ports: dict[Header, int] = {}
        #: Since these were last taken: the flows that ceased to be rated, those that began to send,
        #: and the NICs whose flows came, went or moved.
        self.unrated: list[IndexArray] = []
        self.woken: list[IndexArray] = []
        self.moved_nics: list[IntArray] = []
        #: Whether an aggregate has gone since the last plan.
        self.has_shrunk = False
        self._index = HeaderIndex(self.aggregates)
        self._collectives = Names()
        #: By collective's code: its largest flow, and whether that may have changed.
        self._largest_bytes = np.zeros(1)
        self._resized = np.zeros(1, np.bool_)

    def __contains__(self, header: object) -> bool:
        """Tell whether some intent or stripe has this header."""
        row = self.row_of(cast(Header, header))
        return bool(self.aggregates.members[row] or self.aggregates.owner[row])

    def row_of(self, header: Header) -> int:
        return int(self.find(np.array([header], np.int32))[0])

    def header_of(self, row: int) -> Header:
        src, dst, protocol, src_port, dst_port = self.aggregates.header[row].tolist()
        return Header(src, dst, Protocol(protocol), src_port, dst_port)

    def find(self, headers: IntArray) -> IndexArray:
        """Return each header's aggregate, or 0."""
        return self._index.find(headers)

    def is_pair_pinned(self, header: Header) -> bool:
        """Tell whether a pin for all source ports would overrule the hash for this header."""
        wide = np.array([header, header], np.int32)
        wide[:, SRC_PORT] = 0
        wide[1, DST_PORT] = 0
        return bool((self.aggregates.pin_link[self.find(wide)] != NO_LINK).any())

    def members(self, rows: IndexArray) -> Members:
        """`rows` are distinct aggregates."""
        counts = self.aggregates.members[rows]
        if counts.max(initial=0) <= 1:
            place = np.flatnonzero(counts)
            return Members(self.aggregates.lead[rows[place]].astype(np.int64), place, len(rows))
        places = np.full(len(self.aggregates), -1, np.int32)
        places[rows] = np.arange(len(rows))
        place = places[self.flows.aggregate]
        flows = np.flatnonzero(place >= 0)
        return Members(flows, place[flows].astype(np.int64), len(rows))

    def owners(self, rows: IndexArray) -> IndexArray:
        """Return the distinct aggregates that these subflows belong to."""
        owner = self.aggregates.owner[rows]
        rows = np.unique(np.where(owner, owner, rows))
        return rows[self.aggregates.members[rows] > 0]

    # Intents.

    def add(self, rows: IndexArray, intents: Columns, headers: IntArray) -> None:
        """Fill new rows of `flows`. Those with equal `headers` make one aggregate."""
        flows, aggregates = self.flows, self.aggregates
        flows.put(rows, intents)
        flows.untold[rows] = flows.moved[rows] = ~flows.standing[rows]
        flows.rated[rows] = ~flows.standing[rows] & (flows.qp_number[rows] == 0)
        joined = flows.aggregate[rows] = self._index.find_or_make(headers)
        for owner in np.unique(aggregates.owner[joined]).tolist():
            if owner:  # a flow of its own has more right to a port than a stripe
                self._set_subflows(owner, [], Stale.SMALL_PLAN)
                aggregates.planning[owner] = Planning.DUE
        leaderless = aggregates.members[joined] == 0
        aggregates.lead[joined[leaderless][::-1]] = rows[leaderless][::-1]
        np.add.at(aggregates.members, joined, 1)
        begun = joined[leaderless]
        aggregates.trace[begun[self._are_traceable(begun)]] = Trace.WANTED
        self.count += len(rows)
        self.woken.append(rows)
        self.moved_nics.append(headers[:, SRC])
        self._enter(rows)

    def update(self, rows: IndexArray, intents: Columns) -> None:
        """Give flows new intents that have the same headers."""
        self._leave(rows)
        self.flows.put(rows, intents)
        self.flows.rated[rows] |= ~self.flows.standing[rows] & (self.flows.qp_number[rows] == 0)
        self._enter(rows)
        self._follow_leads(self.flows.aggregate[rows])
        aggregates = self.aggregates
        for row in rows[self.flows.taken_ports[rows].astype(np.bool_)].tolist():
            aggregate = int(self.flows.aggregate[row])
            for each in self.subflows.get(aggregate, [aggregate]):
                if (
                    aggregates.confirmed[each]
                    and aggregates.port[each] in self.flows.taken_ports[row]
                ):
                    aggregates.stale[each] = Stale.SMALL_PLAN

    def remove(self, rows: IndexArray) -> None:
        flows, aggregates = self.flows, self.aggregates
        self._leave(rows)
        left = flows.aggregate[rows].astype(np.int64)
        np.subtract.at(aggregates.members, left, 1)
        self.count -= len(rows)
        self.unrated.append(rows[flows.rated[rows]])
        self.moved_nics.append(flows.header[rows, SRC])
        flows.free(rows)
        flows.unsaved[rows] = True
        left = np.unique(left)
        empty = aggregates.members[left] == 0
        self._end(left[empty])
        if len(rest := left[~empty]):
            aggregates.planning[rest] = Planning.DUE
            others = np.flatnonzero(np.isin(flows.aggregate, rest))[::-1]
            aggregates.lead[flows.aggregate[others]] = others
            self._follow_leads(rest)

    def set_activity(self, rows: IndexArray, idle: BoolArray, app_limited_bps: FloatArray) -> None:
        flows = self.flows
        was_idle = flows.idle[rows]
        changed = (idle != was_idle) | (app_limited_bps != flows.app_limited_bps[rows])
        self.woken.append(rows[was_idle & ~idle])
        flows.idle[rows] = idle
        flows.app_limited_bps[rows] = app_limited_bps
        self.rate_again(rows[changed], RateChange.ACTIVITY)

    def rate_again(self, rows: IndexArray, change: RateChange) -> None:
        rows = rows[self.flows.rated[rows]]
        self.flows.rate_change[rows] = np.maximum(self.flows.rate_change[rows], change)

    # Plans.

    def reweigh(self) -> None:
        """Scale weights anew where a collective's largest flow has changed."""
        if not self._resized.any():
            return
        flows, before = self.flows, self._largest_bytes.copy()
        rows = np.flatnonzero(self._resized[flows.collective_code])
        codes = flows.collective_code[rows]
        self._largest_bytes[self._resized] = 0
        self._resized[:] = False
        np.maximum.at(self._largest_bytes, codes, flows.size_bytes[rows])
        self._weigh(rows[(self._largest_bytes != before)[codes]])

    def largest_bytes(self, rows: IndexArray) -> FloatArray:
        """Return for each flow the largest size in its collective."""
        return np.asarray(self._largest_bytes[self.flows.collective_code[rows]])

    def demands(self, rows: IndexArray, members: Members) -> Flows:
        """Return aggregates as the allocator takes them, with what their intents allow."""
        flows, own = self.flows, members.flows
        header = self.aggregates.header.take(rows, axis=0)
        lead = self.aggregates.lead[rows]
        alone = self.aggregates.members[rows] == 1
        demand_bps = np.where(flows.demand_bps[own] > 0, flows.demand_bps[own], np.inf)
        weight = path_weights(
            self._graph, flows.header[own, SRC], flows.scaled_weight[own], demand_bps
        )
        max_stripes = np.ones(len(rows), np.int32)
        for place in np.flatnonzero(alone & flows.stripe_ports[lead].astype(np.bool_)).tolist():
            max_stripes[place] += len(self._spare_headers(int(rows[place])))
        return Flows(
            src=header[:, SRC].copy(),
            dst=header[:, DST].copy(),
            weight=members.total(weight * flows.nic_share[own]),
            placeable=~members.any(~flows.can_pin[own]),
            immovable=members.any(flows.immovable[own]),
            max_stripes=max_stripes,
            has_acks=flows.header[lead, PROTOCOL] == Protocol.TCP,
            free_port=np.zeros(len(rows), np.bool_),
            job=flows.job_code[lead],
            phase=flows.phase[lead].astype(np.int32),
            steered=alone & flows.can_reconnect[lead],
            all_ports=header[:, SRC_PORT] == 0,
        )

    def place(
        self, rows: IndexArray, plan: Placed, splits: Mapping[int, Split], stale: Stale
    ) -> None:
        """Take a plan. `splits` are by aggregate."""
        aggregates = self.aggregates
        moved = (plan.home != aggregates.home.take(rows, axis=0)).any(axis=1)
        reloaded = moved | (plan.weight != aggregates.weight[rows])
        self.set_homes(rows[reloaded], plan.home[reloaded], plan.weight[reloaded])
        switched = plan.steered != aggregates.steered[rows]
        moved |= switched | (plan.reason != aggregates.reason[rows])
        moved |= (plan.home[:, 0] != NO_LINK) & (aggregates.path[rows, 0] == NO_LINK)
        aggregates.port[rows[switched]] = 0
        aggregates.why_not_steered[rows[plan.steered]] = ""
        aggregates.steered[rows] = plan.steered
        aggregates.reason[rows[moved]] = plan.reason[moved]
        aggregates.contingent[rows] = plan.contingent
        aggregates.planning[rows] = Planning.DONE

        striped = aggregates.share[rows] < 1
        if splits:
            striped |= np.isin(rows, list(splits))
        self._set_paths(rows[moved & ~striped], plan.home[moved & ~striped], stale)
        # Those that lose stripes go first, since a port may pass from one to another.
        for row in sorted(rows[striped].tolist(), key=splits.__contains__):
            self._set_subflows(row, splits.get(row, []), stale)
        self.note_moves(rows[moved])

    def set_homes(self, rows: IndexArray, home: IntArray, weight: FloatArray) -> None:
        self.loads.count(rows, -1)
        self.aggregates.home[rows] = home
        self.aggregates.weight[rows] = weight
        self.loads.count(rows, 1)

    def drop_paths(self, rows: IndexArray) -> None:
        """Leave these subflows to ECMP until their aggregates are planned again."""
        self._set_paths(rows, np.full((1, 1), NO_LINK, np.int32), Stale.SMALL_PLAN)
        self.aggregates.planning[owners := self.owners(rows)] = Planning.DUE
        self.note_moves(owners)

    def note_moves(self, rows: IndexArray) -> None:
        """These aggregates have other paths or ports."""
        if len(rows):
            own = self.members(rows).flows
            self.flows.untold[own] = ~self.flows.standing[own]
            self.flows.moved[own] = self.flows.unsaved[own] = True
            self.rate_again(own, RateChange.ROUTE)
            self.moved_nics.append(self.aggregates.header[rows, SRC])

    def splits(self, rows: IndexArray) -> dict[int, Split]:
        """Return the stripes of those of these aggregates that have any, by their place."""
        path, share = self.aggregates.path, self.aggregates.share
        return {
            place: [(path[each].copy(), float(share[each])) for each in self.subflows[rows[place]]]
            for place in np.flatnonzero(share[rows] < 1).tolist()
        }

    def free_unused(self, rows: IndexArray) -> None:
        """Nothing of these rows is left in switches or in steering, unless they are in use."""
        aggregates = self.aggregates
        rows = rows[(aggregates.members[rows] == 0) & (aggregates.owner[rows] == 0)]
        if len(rows):
            self._index.free(rows)

    def _are_traceable(self, rows: IndexArray) -> BoolArray:
        """An aggregate counts as a queue pair if its first flow is one."""
        is_queue_pair = self.flows.qp_number[self.aggregates.lead[rows]] > 0
        return np.asarray(is_queue_pair & (self.aggregates.header[rows, SRC_PORT] > 0))

    def _follow_leads(self, rows: IndexArray) -> None:
        """Start afresh with the aggregates that have become queue pairs, or ceased to be."""
        aggregates = self.aggregates
        was_traced = aggregates.trace[rows] != Trace.NONE
        rows = rows[was_traced != self._are_traceable(rows)]
        if len(rows):
            self._clear(rows, _OF_QUEUE_PAIRS)
            aggregates.trace[rows[self._are_traceable(rows)]] = Trace.WANTED
            aggregates.planning[rows] = Planning.DUE
            aggregates.stale[rows] = Stale.SMALL_PLAN

    def _clear(self, rows: IndexArray, names: tuple[str, ...]) -> None:
        for name in names:
            column = getattr(self.aggregates, name)
            column[rows] = column[:1]

    def _enter(self, rows: IndexArray) -> None:
        flows = self.flows
        jobs, collectives = (
            each.tolist() for each in flows.take(rows, ("job", "collective")).values()
        )
        flows.job_code[rows] = self.jobs.take(jobs)
        codes = self._collectives.take(list(zip(jobs, collectives, strict=True)))
        flows.collective_code[rows] = codes
        self._largest_bytes = widened(self._largest_bytes, self._collectives.size)
        self._resized = widened(self._resized, self._collectives.size)
        self._resized[codes[flows.size_bytes[rows] > self._largest_bytes[codes]]] = True
        flows.unsaved[rows] = True
        self._weigh(rows)

    def _leave(self, rows: IndexArray) -> None:
        codes, size_bytes = self.flows.collective_code[rows], self.flows.size_bytes[rows]
        self._resized[codes[(size_bytes > 0) & (size_bytes >= self._largest_bytes[codes])]] = True
        self.jobs.give_back(self.flows.job_code[rows])
        self._collectives.give_back(codes)

    def _weigh(self, rows: IndexArray) -> None:
        """A collective's flows are to finish together. Size 0 is unknown."""
        flows = self.flows
        size_bytes = flows.size_bytes[rows]
        largest = np.maximum(self.largest_bytes(rows), size_bytes)
        part = np.divide(size_bytes, largest, np.ones(len(rows)), where=size_bytes > 0)
        flows.scaled_weight[rows] = flows.weight[rows] * np.maximum(part, 1e-9)
        due = flows.aggregate[rows]
        waiting = self.aggregates.planning[due] == Planning.DEFERRED
        self.aggregates.planning[due[~waiting]] = Planning.DUE
        self.rate_again(rows, RateChange.ROUTE)

    def _end(self, rows: IndexArray) -> None:
        aggregates = self.aggregates
        for row in rows[aggregates.share[rows] < 1].tolist():
            if further := self.subflows.pop(row, [row])[1:]:
                self._end(np.array(further))
        self.loads.count(rows, -1)
        self._clear(rows, _ENDS_WITH_FLOWS)
        aggregates.stale[rows] = Stale.LARGE_PLAN
        self.has_shrunk |= bool(len(rows))

    def _set_paths(self, rows: IndexArray, paths: IntArray, stale: Stale) -> None:
        aggregates = self.aggregates
        aggregates.path[rows] = paths
        aggregates.stale[rows] = stale
        aggregates.confirmed[rows] = False
        aggregates.state[rows[aggregates.state[rows] > 0]] = State.PLANNED

    def _spare_headers(self, row: int) -> list[Header]:
        """Return the headers of an aggregate's spare ports that nobody else has."""
        aggregates, header = self.aggregates, self.header_of(row)
        spare = []
        for port in dict.fromkeys(self.flows.stripe_ports[aggregates.lead[row]]):
            other = self.row_of(each := header._replace(src_port=port))
            if not aggregates.members[other] and aggregates.owner[other] in (0, row):
                spare.append(each)
        return spare

    def _set_subflows(self, row: int, split: Split, stale: Stale) -> None:
        """Give an aggregate these stripes; or with none, its whole path."""
        aggregates = self.aggregates
        spare = self._spare_headers(row)[: len(split) - 1] if split else []
        if len(spare) + 1 != len(split):
            spare, split = [], [(aggregates.home[row].copy(), 1.0)]
        rows = [row, *self._index.find_or_make(np.array(spare, np.int32).reshape(-1, 5)).tolist()]
        before = self.subflows.pop(row, [row])
        shrunk = self.has_shrunk
        self._end(np.array([each for each in before if each not in rows], np.int64))
        self.has_shrunk = shrunk
        moved = rows != before
        if moved and aggregates.state[row] == State.PLANNED:
            aggregates.stale[row] = stale  # it may have been waiting only for a stripe that goes
        for each, (path, share) in zip(rows, split, strict=True):
            switched = aggregates.steered[each] != aggregates.steered[row]
            if switched or each not in before:
                aggregates.steered[each] = aggregates.steered[row]
                aggregates.port[each] = self.stored_ports.pop(self.header_of(each), 0)
            is_held = aggregates.steering[each] == aggregates.steered[row]
            if (path != aggregates.path[each]).any() or not is_held or path[0] == NO_LINK:
                self._set_paths(np.array([each]), path, stale)
                moved = True
            moved |= share != aggregates.share[each]
            aggregates.share[each] = share
        aggregates.owner[rows[1:]] = row
        if len(rows) > 1:
            self.subflows[row] = rows
        if moved:
            self.note_moves(np.array([row]))
