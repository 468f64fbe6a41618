"""What holds back each flow that waits for the network."""

from collections import defaultdict

import numpy as np

from isn_controller.diagnosis.sharing import Sharing
from isn_controller.diagnosis.snapshot import JobSnapshot

#: A flow that waits for less of the time than this is not held back.
WAITS = 0.1
#: Parts of a link's rate. A host's own link at the first leaves nothing to gain, and at the last
#: nothing that can be told from the host's own pauses.
_LINE_RATE, FULL, _NEAR_LINE_RATE = 0.9, 0.8, 0.75
#: A bottleneck is fuller than the job makes its hosts' own links, by this much.
_FULLER = 0.08
#: A flow on a degraded link sends this part of its data again.
LOSSY = 0.05


class Delays:
    """Sorts the job's flows, as rows, by what delays them."""

    def __init__(self, snapshot: JobSnapshot) -> None:
        self._snapshot, self.sharing = snapshot, Sharing(snapshot)
        self.at_line_rate: list[int] = []
        #: By link: the flows that it holds back by being full, and by ISN's having handed it out.
        self.full: dict[int, list[int]] = defaultdict(list)
        self.reserved: dict[int, list[int]] = defaultdict(list)
        #: Those whose path is not known, with the full links that they may cross.
        self.hashed: dict[int, list[int]] = {}
        self.unexplained: list[int] = []
        #: By row: the part of its hosts' line rate that the job gets, where that is not all.
        self.pace: dict[int, float] = {}
        again_bps = snapshot.column("retransmitted_bps")
        #: By row: the part of its data that is sent again.
        self.resent = again_bps / np.maximum(snapshot.column("sent_bps") + again_bps, 1)
        for row in snapshot.rows:
            if not snapshot.measured[row]:
                self._sort_by_counters(row)
            elif snapshot.waiting[row] >= WAITS and min(snapshot.ends(row)) >= 0:
                self._sort(row)

    def cost(self, rows: list[int]) -> float | None:
        """A collective waits for its slowest flow, so the cost of several is the largest."""
        lost = (self._snapshot.sending[r] * (1 - self.pace[r]) for r in rows if r in self.pace)
        return max(map(float, lost), default=None)

    def _sort(self, row: int) -> None:
        snapshot, sharing = self._snapshot, self.sharing
        nic_fill = max(sharing.own_fill[link] for link in snapshot.ends(row))
        if nic_fill >= _LINE_RATE:
            self.at_line_rate.append(row)
            return
        self.pace[row] = float(nic_fill)
        links, certain = snapshot.routes.link[at := snapshot.entries(row)], snapshot.certain[at]
        if not (path := links[certain].tolist()):
            return  # it has no way through
        fullest = max(path, key=lambda link: sharing[link].fill)
        tightest = max(path, key=lambda link: sharing[link].planned_fill)
        at_cap = (
            snapshot.flows["paced"][row]
            and snapshot.wire_bps[row] / snapshot.sending[row] >= FULL * snapshot.reserved_bps[row]
        )
        maybe = links[~certain]
        crowded = (
            snapshot.measured_bps[maybe]
            >= FULL * snapshot.sending[row] * snapshot.capacity_bps[maybe]
        )
        if sharing[fullest].fill >= max(FULL, nic_fill + _FULLER):
            self.full[fullest].append(row)
        elif nic_fill >= _NEAR_LINE_RATE and self.resent[row] < LOSSY:
            self.at_line_rate.append(row)
        elif at_cap and sharing[tightest].reserved_bps:
            self.reserved[tightest].append(row)
        elif len(maybe) and (
            crowded.any() or snapshot.observing or not snapshot.counted[maybe].all()
        ):
            self.hashed[row] = maybe[crowded].tolist()
        else:
            self.unexplained.append(row)

    def _sort_by_counters(self, row: int) -> None:
        """Nobody measures a standing intent's flow; but it is held back if a link on its path is
        full while its hosts' links are in use and have room."""
        snapshot = self._snapshot
        path = snapshot.routes.link[snapshot.entries(row)]
        if snapshot.placed[row] and len(path) and not snapshot.has_moved(row):
            fill = snapshot.measured_bps[path] / snapshot.capacity_bps[path]
            ends = fill[snapshot.graph.cut[path] < 0]
            if fill.max() >= _LINE_RATE and ends.min() >= WAITS and ends.max() < _NEAR_LINE_RATE:
                self.full[int(path[np.argmax(fill)])].append(row)
