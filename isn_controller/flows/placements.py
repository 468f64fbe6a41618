"""A steered flow's place in the plan, for a search that finds another path than the planned one."""

import numpy as np

from isn_controller.allocator.graph import NO_LINK, FloatArray
from isn_controller.flows.columns import Planning
from isn_controller.flows.table import FlowTable
from isn_controller.routing.next_hops import Links, links_of


class TablePlacement:
    def __init__(self, table: FlowTable, capacity_bps: FloatArray, row: int) -> None:
        self._table = table
        self._capacity_bps = capacity_bps
        self._row = row
        self._path = links_of(table.aggregates.path[row])

    @property
    def kind(self) -> float | None:
        """The table's loads do not tell phases or stripes apart, so those keep to the plan."""
        aggregates = self._table.aggregates
        row = self._row
        if aggregates.stale[row] or aggregates.planning[row] != Planning.DONE:
            return None
        if aggregates.share[row] < 1 or self._table.flows.phase[aggregates.lead[row]]:
            return None
        return float(aggregates.weight[row])

    def fill(self, link: int) -> float:
        load = self._table.loads.placed[link]
        if link not in self._path:
            load += self._table.aggregates.weight[self._row]
        return float(load / self._capacity_bps[link])

    def move(self, path: Links, is_compromise: bool) -> None:
        table = self._table
        rows = np.array([self._row])
        padded = np.full((1, table.aggregates.path.shape[1]), NO_LINK, np.int32)
        padded[0, : len(path)] = path
        self._path = path
        table.set_homes(rows, padded, table.aggregates.weight[rows])
        table.aggregates.path[rows] = padded
        table.aggregates.is_compromise[rows] = is_compromise
        table.note_moves(rows)
