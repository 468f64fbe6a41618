"""Who uses a link while a job's flows are waiting for it."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from isn_controller.diagnosis.snapshot import JobSnapshot

#: Less than this part of a link is taken for ACKs, and for counters read at different times.
_NOISE = 0.08


class Use(NamedTuple):
    """Rates on the wire, while the job sends."""

    flows: int
    own_bps: float
    by_job_bps: dict[str, float]
    #: What the switch counted beyond those; whether that goes on; and the jobs, with no
    #: measurements or no known path, that it may belong to.
    rest_bps: float
    rest_lasts: bool
    unmeasured_jobs: list[str]
    #: By other job: the rate that ISN has set aside.
    reserved_bps: dict[str, float]
    #: Parts of the link's rate: in use, and handed out.
    fill: float
    planned_fill: float


class Sharing(dict[int, Use]):
    """By link. Each is worked out when first wanted."""

    def __init__(self, snapshot: JobSnapshot) -> None:
        super().__init__()
        self._snapshot, routes, links = snapshot, snapshot.routes, len(snapshot.capacity_bps)
        self._order = np.argsort(routes.link, kind="stable")
        self._start = np.searchsorted(routes.link[self._order], np.arange(links + 1))
        own = snapshot.certain & (snapshot.own & snapshot.measured)[snapshot.flow_of]
        rows, at = snapshot.flow_of[own], routes.link[own]
        #: By link: the part of the time in which the job sends over it, and how full it makes it.
        self.sending = np.zeros(links)
        np.maximum.at(self.sending, at, snapshot.sending[rows])
        load_bps = np.bincount(at, snapshot.wire_bps[rows] * routes.share[own], links)
        self.own_fill = load_bps / np.maximum(self.sending, 1e-9) / snapshot.capacity_bps

    def __missing__(self, link: int) -> Use:
        snapshot, capacity_bps = self._snapshot, float(self._snapshot.capacity_bps[link])
        mean_bps, reserved_bps = defaultdict[str, float](float), defaultdict[str, float](float)
        sending, flows, unmeasured = defaultdict[str, float](float), Counter[str](), set[str]()
        for entry in self._order[self._start[link] : self._start[link + 1]].tolist():
            row, share = snapshot.flow_of[entry], float(snapshot.routes.share[entry])
            job = snapshot.flows["job"][row]
            reserved_bps[job] += share * snapshot.reserved_bps[row]
            flows[job] += bool(snapshot.certain[entry])
            if snapshot.certain[entry] and snapshot.measured[row]:
                mean_bps[job] += share * snapshot.wire_bps[row]
                sending[job] = max(sending[job], snapshot.sending[row])
            else:
                unmeasured.add(job)
        known_bps, least_bps = sum(mean_bps.values()), _NOISE * capacity_bps
        rest_bps, lately_bps = (
            bps[link] - known_bps for bps in (snapshot.measured_bps, snapshot.lately_bps)
        )
        rest_bps *= rest_bps >= least_bps
        # Another job is taken to send when this one does, as far as its own time allows.
        others = {j: bps / max(sending[j], self.sending[link]) for j, bps in mean_bps.items()}
        others = {j: bps for j, bps in others.items() if j != snapshot.job and bps >= least_bps / 8}
        own_bps = float(self.own_fill[link]) * capacity_bps
        self[link] = use = Use(
            flows[snapshot.job],
            own_bps,
            _largest_first(others),
            float(rest_bps),
            bool(lately_bps >= least_bps),
            sorted(unmeasured - {snapshot.job}),
            _largest_first(
                {j: bps for j, bps in reserved_bps.items() if j != snapshot.job and bps}
            ),
            (own_bps + sum(others.values()) + rest_bps) / capacity_bps,
            sum(reserved_bps.values()) / capacity_bps,
        )
        return use


def _largest_first(rates: dict[str, float]) -> dict[str, float]:
    return dict(sorted(rates.items(), key=lambda item: -item[1]))
