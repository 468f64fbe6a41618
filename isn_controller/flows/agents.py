"""Who holds which flows and for how long, and their reports on the way into the flow table.

Reports merge while they wait: the newest word on a flow replaces older ones. So what waits is
bounded by the number of flows, however fast agents speak.

A stall of the controller does not count against agents' leases.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice, repeat
from typing import TypeVar

import numpy as np

from isn_controller.allocator.graph import BoolArray, IndexArray, IntArray
from isn_controller.defaults import MAX_FLOWS_PER_AGENT
from isn_controller.errors import InputError
from isn_controller.flows.columns import Planning
from isn_controller.flows.ended import EndedQueuePairs
from isn_controller.flows.intents import (
    INTENT_TYPES,
    SRC_PORT,
    STANDING,
    Columns,
    Intent,
    columns_of,
    objects,
    select,
)
from isn_controller.flows.table import FlowTable
from isn_controller.topology.headers import FIRST_STEERED_PORT, Header

MAX_FLOWS = 1 << 20
#: A step takes in so many intents and withdrawals of small reports, and so many of large ones.
MOST_AT_ONCE = 2048
SLICE = 1024
_TOO_MANY = f"an agent may hold {MAX_FLOWS_PER_AGENT:,} flows, and this one does"
_PORTS = (1 << 16) - FIRST_STEERED_PORT
_Value = TypeVar("_Value")


@dataclass
class Report:
    """One batch from an agent. With `keep`, the agent's other intents are withdrawn."""

    keep: set[str] | None = None
    withdrawn: list[str] = field(default_factory=list)
    intents: list[Intent] = field(default_factory=list)
    #: By id, the fields of `Activity`.
    activity: dict[str, tuple[bool, float]] = field(default_factory=dict)


@dataclass(slots=True)
class _Pending:
    """All by id. They are applied in this order."""

    withdrawn: dict[str, None] = field(default_factory=dict)
    intents: dict[str, Intent] = field(default_factory=dict)
    activity: dict[str, tuple[bool, float]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.withdrawn) + len(self.intents)


class Agents:
    """A job's standing intents count as an agent with no lease."""

    def __init__(self, table: FlowTable) -> None:
        self._table = table
        #: By agent and id: the flow's row.
        self.rows: dict[str, dict[str, int]] = {}
        #: In order of expiry.
        self.lease_end: dict[str, float] = {}
        #: By agent and id: why an intent was refused.
        self.refused: dict[str, dict[str, str]] = defaultdict(dict)
        #: How many intents have come since the last step. Queue pairs come with a path already.
        self.arrivals = 0
        self._pending: dict[str, _Pending] = {}
        #: Those that have more than a step takes in.
        self.backlog: dict[str, None] = {}
        self.ended = EndedQueuePairs(table)
        self._last_port = 0

    def held(self, agent: str) -> int:
        """Return how many flows an agent holds, or is about to."""
        rows = self.rows.get(agent, {})
        if (pending := self._pending.get(agent)) is None:
            return len(rows)
        return len(rows.keys() - pending.withdrawn.keys() | pending.intents.keys())

    def is_behind(self, agent: str) -> bool:
        return agent in self._pending

    def renew(self, agent: str, until: float) -> None:
        self.lease_end.pop(agent, None)
        self.lease_end[agent] = until

    def prolong(self, seconds: float) -> None:
        self.lease_end = {agent: until + seconds for agent, until in self.lease_end.items()}

    def report(self, agent: str, report: Report) -> None:
        if (pending := self._pending.get(agent)) is None:
            pending = self._pending[agent] = _Pending()
        rows = self.rows.get(agent, {})
        dropped = (
            () if report.keep is None else (rows.keys() | pending.intents.keys()) - report.keep
        )
        for flow_id in chain(dropped, report.withdrawn):
            pending.intents.pop(flow_id, None)
            pending.activity.pop(flow_id, None)
            if flow_id in rows:
                pending.withdrawn[flow_id] = None
        for intent in report.intents:
            if len(pending.intents) < MAX_FLOWS_PER_AGENT or intent.id in pending.intents:
                pending.intents[intent.id] = intent
            else:
                self.refused[agent][intent.id] = _TOO_MANY
        self.arrivals += sum(not intent.qp_number for intent in report.intents)
        pending.activity.update(report.activity)
        if len(pending.activity) > 2 * MAX_FLOWS_PER_AGENT:
            known = rows.keys() | pending.intents.keys()
            pending.activity = {
                key: pending.activity[key] for key in pending.activity.keys() & known
            }

    def check_room(self, jobs: dict[str, list[Intent]]) -> None:
        for job, intents in jobs.items():
            if len(intents) > MAX_FLOWS_PER_AGENT:
                raise InputError(
                    f"{job} has {len(intents):,} flows; the limit is {MAX_FLOWS_PER_AGENT:,}"
                )
        growth = sum(len(new) - self.held(STANDING + job) for job, new in jobs.items())
        if self._table.count + growth > MAX_FLOWS:
            raise InputError(f"the controller may hold {MAX_FLOWS:,} flows, and would hold more")

    def step(self, now: float) -> None:
        """Take what waits into the table: all small reports, and a slice of the large ones."""
        while self.lease_end and next(iter(self.lease_end.values())) <= now:
            del self.lease_end[agent := next(iter(self.lease_end))]
            self.report(agent, Report(keep=set()))
        self.arrivals = 0
        self.ended.expire(now)
        if not self._pending:
            return
        small, room = [], MOST_AT_ONCE
        for agent, pending in self._pending.items():
            if len(pending) and agent not in self.backlog:
                if len(pending) > MOST_AT_ONCE:
                    self.backlog[agent] = None
                else:
                    small.append(agent)
                    room -= len(pending)
        if room < 0:  # a burst, which is best planned as one
            self.backlog |= dict.fromkeys(small)
        else:
            self._take_in(small, MOST_AT_ONCE, Planning.DUE, now)
        self._take_in(list(self.backlog), SLICE, Planning.DEFERRED, now)
        done = [agent for agent, pending in self._pending.items() if not len(pending)]
        self._take_activity(done)
        for agent in done:
            del self._pending[agent]
            self.backlog.pop(agent, None)
            if not self.rows.get(agent):
                self.rows.pop(agent, None)

    def _take_in(self, agents: list[str], room: int, planning: Planning, now: float) -> None:
        gone = list[int]()
        for agent in agents:  # all withdrawals go first, since they make room
            withdrawn = _take_first(self._pending[agent].withdrawn, room)
            if withdrawn:
                gone += map(self.rows[agent].pop, withdrawn)
                room -= len(withdrawn)
        if gone:
            self.ended.add(np.array(gone), now)
            self._table.remove(np.array(gone))
        owners, intents = list[str](), list[Intent]()
        for agent in agents:
            taken = _take_first(self._pending[agent].intents, room)
            owners += [agent] * len(taken)
            intents += taken.values()
            room -= len(taken)
        if intents:
            self._put(owners, intents, planning)

    def _put(self, owners: list[str], intents: list[Intent], planning: Planning) -> None:
        table, flows = self._table, self._table.flows
        columns = columns_of(intents)
        held = [self.rows.setdefault(agent, {}) for agent in owners]
        rows = np.array([own.get(intent.id, 0) for own, intent in zip(held, intents, strict=True)])
        stays = self._keeps_header(rows, columns)
        if stays.any():
            old, new = flows.take(rows[stays], INTENT_TYPES), select(columns, stays)
            del old["header"]
            changed = np.any([old[name] != new[name] for name in old], axis=0)
            if changed.any():
                table.update(rows[stays][changed], select(new, changed))
        if (replaced := (rows > 0) & ~stays).any():
            table.remove(rows[replaced])
        places, headers = self._admit(np.flatnonzero(~stays).tolist(), owners, intents, columns)
        if not places:
            return
        columns = select(columns, places)
        columns["agent"] = objects(owners)[places]
        columns["standing"] = np.array([owners[place].startswith(STANDING) for place in places])
        rows = flows.allocate(len(places))
        table.add(rows, columns, headers[places])
        table.aggregates.planning[flows.aggregate[rows]] = planning
        for place, row in zip(places, rows.tolist(), strict=True):
            held[place][intents[place].id] = row

    def _keeps_header(self, rows: IndexArray, columns: Columns) -> BoolArray:
        """Tell which intents replace one whose aggregate they can stay in."""
        flows, aggregates = self._table.flows, self._table.aggregates
        stays = (rows > 0) & (flows.header[rows] == columns["header"]).all(axis=1)
        for place in np.flatnonzero(stays & (columns["header"][:, SRC_PORT] == 0)).tolist():
            given = aggregates.header[flows.aggregate[rows[place]], SRC_PORT]
            needs_port = columns["can_reconnect"][place]
            stays[place] = needs_port == bool(given) and given not in columns["taken_ports"][place]
        return np.asarray(stays)

    def _admit(
        self, places: list[int], owners: list[str], intents: list[Intent], columns: Columns
    ) -> tuple[list[int], IntArray]:
        """Return the new intents that there is room for, and the header that each is to go by."""
        admitted: list[int] = []
        headers = columns["header"].copy()
        given: set[Header] = set()
        for place in places:
            agent, intent = owners[place], intents[place]
            rows = self.rows[agent]
            rows.pop(intent.id, None)
            try:
                if len(rows) >= MAX_FLOWS_PER_AGENT:
                    raise InputError(_TOO_MANY)
                is_full = self._table.count + len(admitted) >= MAX_FLOWS
                if is_full and not agent.startswith(STANDING):  # an order has had its answer
                    raise InputError(f"the controller may hold {MAX_FLOWS:,} flows, and it does")
                if intent.can_reconnect and not intent.header.src_port:
                    headers[place] = self._unused_header(intent, given)
            except InputError as error:
                self.refused[agent][intent.id] = str(error)
            else:
                rows[intent.id] = 0
                admitted.append(place)
        return admitted, headers

    def _unused_header(self, intent: Intent, given: set[Header]) -> Header:
        """Choose a port for a connection that is yet to be made, so that it can be told apart.

        `given` gains the header; or the intent's own, if no port is left.
        """
        for _ in range(0 if intent.header in given else _PORTS):
            self._last_port = (self._last_port + 1) % _PORTS
            header = intent.header._replace(src_port=FIRST_STEERED_PORT + self._last_port)
            if not (
                header in given or header.src_port in intent.taken_ports or header in self._table
            ):
                given.add(header)
                return header
        given.add(intent.header)
        raise InputError(f"all {_PORTS:,} source ports to this destination are in use")

    def _take_activity(self, agents: list[str]) -> None:
        """That of a withdrawn or refused flow means nothing."""
        found, values = list[int](), list[tuple[bool, float]]()
        for agent in agents:
            activity = self._pending[agent].activity
            found += map(self.rows.get(agent, {}).get, activity, repeat(0))
            values += activity.values()
        if found:
            rows = np.array(found)
            pairs = np.fromiter(chain.from_iterable(values), np.float64).reshape(-1, 2)[rows > 0]
            self._table.set_activity(rows[rows > 0], pairs[:, 0] > 0, pairs[:, 1])


def _take_first(waiting: dict[str, _Value], count: int) -> dict[str, _Value]:
    return {key: waiting.pop(key) for key in list(islice(waiting, count))}
