"""The flow table as pages of rows to store, and stored rows back into a table.

A flow returns to the row that it had, so a restart has no page to write.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import NO_LINK, IndexArray
from isn_controller.flows.agents import Agents
from isn_controller.flows.columns import Planning, Stale
from isn_controller.flows.intents import DST, INTENT_TYPES, SRC_PORT, Columns, State, select
from isn_controller.flows.planner import MOST_IN_A_STEP
from isn_controller.flows.table import FlowTable
from isn_controller.routing.forwarding import Forwarding

PAGE_ROWS = 128
_RESTORED_AT_A_TIME = 8192


class Pages(NamedTuple):
    """Besides the intents' columns: `row`, `agent`, `standing`, `home`, the `given_port` that a
    flow goes by, and `steered`: None, or pairs of each subflow's port and the one found for it."""

    numbers: list[int]
    columns: Columns

    def split(self) -> Iterator[tuple[int, slice]]:
        """Yield each page's number, and its part of the columns."""
        rows = self.columns["row"]
        starts = rows.searchsorted(np.array(self.numbers) * PAGE_ROWS).tolist()
        yield from zip(self.numbers, map(slice, starts, [*starts[1:], len(rows)]), strict=True)


def unsaved_pages(table: FlowTable, most: int) -> IndexArray:
    """Flows that are yet to be planned wait, or they would be written twice."""
    flows = table.flows
    rows = np.flatnonzero(flows.unsaved)
    rows = rows[~flows.live[rows] | (table.aggregates.state[flows.aggregate[rows]] > 0)]
    return np.unique(rows[: most * PAGE_ROWS] // PAGE_ROWS)[:most]


def rows_of_pages(table: FlowTable, pages: IndexArray) -> IndexArray:
    rows = (pages[:, None] * PAGE_ROWS + np.arange(PAGE_ROWS)).ravel()
    return rows[rows < len(table.flows)]


def copy_pages(table: FlowTable, pages: IndexArray) -> Pages:
    """`pages` are in rising order."""
    flows, aggregates = table.flows, table.aggregates
    rows = rows_of_pages(table, pages)
    rows = rows[flows.live[rows]]
    own = flows.aggregate[rows]
    # A standing flow's intent is in its order.
    intent = ("id",) if flows.standing[rows].all() else INTENT_TYPES
    columns = flows.take(rows, ("agent", "standing", *intent))
    columns["row"] = rows
    columns["home"] = aggregates.home.take(own, axis=0)
    # A queue pair's path is worth keeping only if a pin holds it there.
    columns["home"][(columns["home"] == aggregates.hashed[own]).all(axis=1)] = NO_LINK
    columns["given_port"] = aggregates.header[own, SRC_PORT]
    columns["steered"] = np.empty(len(rows), object)
    for place in np.flatnonzero(aggregates.steered[own]).tolist():
        columns["steered"][place] = [
            (int(aggregates.header[each, SRC_PORT]), int(aggregates.port[each]))
            for each in table.subflows.get(own[place], [own[place]])
        ]
    return Pages(pages.tolist(), columns)


def index_by_agent(index: dict[str, dict[str, int]], flows: Columns, numbers: IndexArray) -> None:
    """Enter each flow's number, by its agent and id. An agent's flows mostly lie together."""
    ids, values, start = flows["id"].tolist(), numbers.tolist(), 0
    for agent, run in groupby(flows["agent"].tolist()):
        stop = start + len(list(run))
        index.setdefault(agent, {}).update(zip(ids[start:stop], values[start:stop], strict=True))
        start = stop


def slices(count: int) -> list[slice]:
    """One call on all rows would keep the interpreter from the event loop for too long."""
    return [slice(at, at + _RESTORED_AT_A_TIME) for at in range(0, count, _RESTORED_AT_A_TIME)]


def restore(
    table: FlowTable, agents: Agents, forwarding: Forwarding, stored: Columns, some_disabled: bool
) -> None:
    """Fill an empty table from columns like those of `Pages`. Row 0 stands for any."""
    flows, aggregates = table.flows, table.aggregates
    rows = stored["row"].copy()
    flows.claim(rows[rows > 0])
    is_new = rows == 0
    rows[is_new] = flows.allocate(int(np.count_nonzero(is_new)))
    aggregates.make_room(len(rows) + 1)
    parts = slices(len(rows))
    for part in parts:
        intents = {name: stored[name][part] for name in ("agent", "standing", *INTENT_TYPES)}
        headers = intents["header"].copy()
        given = stored["given_port"][part]
        unconnected = intents["can_reconnect"] & (headers[:, SRC_PORT] == 0)
        headers[unconnected, SRC_PORT] = given[unconnected]
        table.add(rows[part], intents, headers)
        index_by_agent(agents.rows, intents, rows[part])
    table.reweigh()
    flows.unsaved[rows] = is_new
    for part in parts:
        _restore_paths(table, forwarding, rows[part], select(stored, part), some_disabled)
    if len(rows) > MOST_IN_A_STEP:
        aggregates.planning[aggregates.live] = Planning.DEFERRED


def _restore_paths(
    table: FlowTable, forwarding: Forwarding, rows: IndexArray, stored: Columns, some_disabled: bool
) -> None:
    flows, aggregates, nic_link = table.flows, table.aggregates, forwarding.graph.nic_link
    home, dst = stored["home"], stored["header"][:, DST]
    last = home[np.arange(len(home)), (home != NO_LINK).sum(axis=1) - 1]
    kept = forwarding.are_paths(home, dst) & (last == nic_link[dst] ^ 1)
    kept &= aggregates.lead[flows.aggregate[rows]] == rows
    own = flows.aggregate[rows[kept]].astype(np.int64)
    table.set_homes(own, home[kept], table.demands(own, table.members(own)).weight)
    # Only a plan can say how a flow is striped, or that it is disabled.
    plain = ~stored["stripe_ports"][kept].astype(np.bool_) & (not some_disabled)
    aggregates.path[own[plain]] = home[kept][plain]
    aggregates.state[own[plain]] = State.PLANNED
    aggregates.stale[own[plain]] = Stale.LARGE_PLAN
    steered = stored["steered"][kept]
    for place in np.flatnonzero(steered.astype(np.bool_)).tolist():
        header = table.header_of(row := own[place])
        ports = dict(steered[place])
        aggregates.steered[row] = True
        aggregates.port[row] = ports.pop(header.src_port, 0)
        table.stored_ports |= {header._replace(src_port=leg): port for leg, port in ports.items()}
