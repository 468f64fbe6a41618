"""The live page. It judges nothing: concerns and verdicts are those of `isn status` and `explain`.

Tables hold the worst rows, and counts are never cut short.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, JobSummary
from isn_controller.allocator.graph import FloatArray
from isn_controller.drawing.colours import FAILED, MISWIRED, RESTING, Fault, describe_load
from isn_controller.drawing.drawing import Drawing, draw
from isn_controller.routing.health import Cause
from isn_controller.web.concerns import KINDS, by_kind, job_of
from isn_controller.web.rendering import render
from isn_controller.web.snapshot import Lead, Snapshot
from isn_controller.web.verdicts import Verdict, Verdicts

MOST_ROWS = 100
_WIDTH = 780
_MOST_FULL = 5
#: Less would read as 0%.
_LEAST_LOAD = 0.005
_RESTING = Cause.DRAINED.value, Cause.HELD.value, Cause.FOREIGN.value
_LEGEND = {"failed": FAILED, "drained, held or foreign": RESTING, "miswired": MISWIRED}


class JobRow(NamedTuple):
    summary: JobSummary
    verdict: Verdict | None
    concerns: list[Concern]

    @property
    def is_troubled(self) -> bool:
        return bool(self.concerns or (self.verdict and self.verdict.answer.causes))

    def badness(self) -> tuple[bool, bool, float, bool, int]:
        causes = self.verdict.answer.causes if self.verdict else []
        return (
            any(KINDS[concern.kind].level == "bad" for concern in self.concerns),
            bool(causes),
            round(max((cause.cost for cause in causes), default=0), 1),  # noise must not sort
            bool(self.concerns),
            self.summary.fallen_back,
        )


def render_page(snapshot: Snapshot, overview: "Overview | None") -> str:
    """There is no overview unless the controller leads."""
    values = overview.values() if overview else {}
    return render("live.html", snapshot=snapshot, overview=overview, **values)


class Overview:
    """A leader's findings and its drawing, which the page and its details share."""

    def __init__(self, snapshot: Snapshot, lead: Lead, verdicts: Verdicts) -> None:
        self.time = snapshot.time
        self.findings = lead.findings
        self.pins = lead.pins
        self.reading = lead.findings.reading
        self.fabric = self.reading.fabric
        self.verdicts = verdicts
        self.status = lead.findings.status()
        self.is_measured = self.status.HasField("fullest_link_share")

    def values(self) -> dict[str, Any]:
        reading, jobs = self.reading, self.job_rows(self.reading.jobs)
        fullest = np.argsort(-reading.load, kind="stable")[:_MOST_FULL].tolist()
        faulty = (each for each in self.status.attention if each.kind in ("switch", "router"))
        return {
            "status": self.status,
            "reading": reading,
            "ports": self.fabric.port_names,
            "concerns": by_kind(self.status.attention),
            "concern_kinds": [KINDS[concern.kind] for concern in self.status.attention],
            "faulty_switches": {concern.subject for concern in faulty},
            "uncounted": int(np.isnan(reading.measured_bps).reshape(-1, 2).any(axis=1).sum()),
            "fullest": [link for link in fullest if reading.load[link] >= _LEAST_LOAD],
            "jobs": jobs[:MOST_ROWS],
            "troubled_jobs": sum(job.is_troubled for job in jobs),
            "no_way": int(reading.has_no_way.sum()),
            "faults": _LEGEND,
        }

    def job_rows(self, names: Iterable[str]) -> list[JobRow]:
        """Return the worst first, and of equals the largest."""
        wanted, now = set(names), self.reading.now
        rows = [
            JobRow(job, self.verdicts.latest(job.name, now), self.concerns_by_job[job.name])
            for job in self.status.jobs
            if job.name in wanted
        ]
        return sorted(rows, key=JobRow.badness, reverse=True)

    @cached_property
    def concerns_by_job(self) -> dict[str, list[Concern]]:
        found = defaultdict(list)
        for concern in self.status.attention:
            if job := job_of(concern):
                found[job].append(concern)
        return found

    @cached_property
    def drawing(self) -> Drawing:
        load = self.reading.load if self.is_measured else self._planned_load()
        faults = dict(self.faults)
        for link, (text, colour) in self.faults.items():
            if self.reading.load[link] >= _LEAST_LOAD:  # routers do not obey a drain
                faults[link] = Fault(f"{text}, at {describe_load(load[link])}", colour)
        return draw(self.fabric, load, faults, _WIDTH)

    @cached_property
    def faults(self) -> dict[int, Fault]:
        """By link: what to show in place of its load."""
        reading, found = self.reading, {}
        for link, _ in reading.rising_errors:
            found[link] = Fault("damages packets", FAILED)
        for trouble in reversed(reading.troubles):
            if trouble.miswired:
                found[trouble.link] = Fault("miswired", MISWIRED)
            else:
                state = reading.link_states[trouble.link // 2]
                fault = Fault(state, RESTING if state in _RESTING else FAILED)
                found[trouble.link] = found[trouble.link ^ 1] = fault
        return found

    def links(self, ports: Iterable[str]) -> list[int]:
        """A verdict may be older than the topology, and name a port that has gone."""
        link_from = self.fabric.link_from
        return [link_from[port] for port in ports if port in link_from]

    def shapes(self, links: Any) -> str:
        """Name the lines or cells that show these links, for the script to pick out."""
        shapes = self.drawing.shapes[np.asarray(links, np.int64)]
        return " ".join(map(str, np.unique(shapes).tolist()))

    def _planned_load(self) -> FloatArray:
        """Return by link the load of the flows that have a planned path."""
        flows = self.reading.flows
        rates_bps = flows.rate_bps * (flows["path"][:, 0] >= 0)
        return np.minimum(
            self.reading.share(flows.routes.load(rates_bps, len(flows.graph.head))), 1
        )
