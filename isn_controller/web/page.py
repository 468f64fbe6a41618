"""The live page, and the part of it that shows one job. Tables are cut short; counts never are."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment

from isn_controller.allocator.graph import FloatArray
from isn_controller.drawing.colours import FAILED, MISWIRED, RESTING, Fault, describe_load
from isn_controller.drawing.drawing import draw
from isn_controller.drawing.page import environment
from isn_controller.errors import counted, some
from isn_controller.flows.intents import Assignment, Intent, State
from isn_controller.flows.table import ALL_JOBS
from isn_controller.routing.health import Cause
from isn_controller.topology.units import format_rate
from isn_controller.web.snapshot import Lead, Snapshot

_WIDTH = 780
_MOST_JOBS, _MOST_FLOWS, _MOST_FAULTS, _MOST_BUSY = 100, 100, 100, 5
_NO_FAILURE = (Cause.DRAINED.value, Cause.HELD.value, Cause.FOREIGN.value)


@dataclass
class Job:
    name: str
    flows: list[tuple[Intent, Assignment, bool]] = field(default_factory=list)
    links: set[int] = field(default_factory=set)
    fallen_back: int = 0
    paced: int = 0
    planned_bps: float = 0.0


class Trouble(NamedTuple):
    place: str
    fault: Fault
    links: tuple[int, ...]


@cache
def _templates() -> Environment:
    templates = environment("isn_controller.web")
    templates.globals.update(counted=counted, some=some)
    templates.filters.update(rate=lambda bps: format_rate(bps, 4), load=describe_load)
    return templates


class Page:
    """What one snapshot looks like."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.jobs = snapshot, dict[str, Job]()
        values = self._of_leader(snapshot.lead) if snapshot.lead else {}
        self.html = self._render("live.html", **values)

    def job(self, name: str) -> str:
        """Return the part that shows a job's flows, those that fell back first."""
        if not (job := self.jobs.get(name)):
            return self._render("job.html", name=name, job=None)
        flows = heapq.nsmallest(
            _MOST_FLOWS,
            job.flows,
            key=lambda flow: (flow[1].state is not State.FALLEN_BACK, flow[2], flow[0].header),
        )
        reasons = Counter(a.reason for _, a, _ in job.flows if a.state is State.FALLEN_BACK)
        return self._render(
            "job.html",
            name=name,
            job=job,
            flows=flows,
            reasons=reasons.most_common(3),
            **self._helpers(),
        )

    def _render(self, template: str, **values: Any) -> str:
        snapshot, fabric = self._snapshot, self._snapshot.fabric
        values |= {"snapshot": snapshot, "lead": snapshot.lead, "topology": fabric.topology}
        values |= {"ports": fabric.port_names, "nics": fabric.nic_names}
        return _templates().get_template(template).render(values)

    def _helpers(self) -> dict[str, Any]:
        def shapes(links: Iterable[int]) -> str:
            """Name the lines or cells that show these links, for the script to pick out."""
            return " ".join(map(str, np.unique(self._drawing.shapes[list(links)]).tolist()))

        def peak(links: Iterable[int]) -> float:
            return float(np.fmax.reduce(self._load[list(links)], initial=np.nan))

        return {"shapes": shapes, "peak": peak, "measured": self._measured}

    def _of_leader(self, lead: Lead) -> dict[str, Any]:
        snapshot, fabric = self._snapshot, self._snapshot.fabric
        planned_bps, uncounted = self._gather_jobs(lead), np.isnan(lead.measured_bps)
        self._measured = not uncounted.all()
        self._load = snapshot.load(lead.measured_bps if self._measured else planned_bps)
        troubles = self._troubles(lead)
        faults = {link: each.fault for each in reversed(troubles) for link in each.links}
        # Counters are not read at one instant, so a full link can seem a little over.
        self._load = np.minimum(self._load, 1)
        self._drawing = draw(fabric, self._load, faults, _WIDTH)
        busiest = np.argsort(-self._load, kind="stable")[:_MOST_BUSY].tolist()
        cabled = int(np.count_nonzero(fabric.graph.capacity_bps)) // 2
        return self._helpers() | {
            "drawing": self._drawing,
            "uncounted": int(uncounted.reshape(-1, 2).any(axis=1).sum()),
            "absent": {switch.name: None for switch in lead.switches if not switch.connected},
            "left_alone": [switch.name for switch in lead.switches if switch.left_alone],
            "in_service": cabled - len(lead.out) - lead.unknown,
            "all_disabled": ALL_JOBS in lead.disabled,
            "troubles": troubles[:_MOST_FAULTS],
            "trouble_count": len(troubles),
            "busiest": [link for link in busiest if self._load[link] >= 0.005],
            "jobs": heapq.nsmallest(
                _MOST_JOBS,
                self.jobs.values(),
                key=lambda job: (not job.fallen_back, -len(job.flows), job.name),
            ),
            "job_count": len(self.jobs),
            "fallen_back": sum(job.fallen_back for job in self.jobs.values()),
            "kinds": {"failed": FAILED, "drained or held": RESTING, "miswired": MISWIRED},
        }

    def _gather_jobs(self, lead: Lead) -> FloatArray:
        """Fill `jobs`, and return each link's planned rate."""
        planned_bps = [0.0] * len(self._snapshot.fabric.ports)
        for flow in lead.flows:
            intent, assignment, _ = flow
            if not (job := self.jobs.get(intent.job)):
                job = self.jobs[intent.job] = Job(intent.job)
            job.flows.append(flow)
            job.fallen_back += assignment.state is State.FALLEN_BACK
            job.paced += assignment.paced
            for path, _, _, rate_bps in assignment.stripes:
                job.links.update(path)
                job.planned_bps += rate_bps
                for link in path:
                    planned_bps[link] += rate_bps
        return np.array(planned_bps)

    def _troubles(self, lead: Lead) -> list[Trouble]:
        """Return the ports and cables that need attention, the worst first."""
        names = self._snapshot.fabric.port_names
        troubles = []
        for link, found in sorted(lead.miswired.items()):
            fault = Fault(f"miswired: leads to {found[:200]}, not {names[link ^ 1]}", MISWIRED)
            troubles.append(Trouble(names[link], fault, (link,)))
        for cable, state in sorted(lead.out.items(), key=lambda o: (o[1] in _NO_FAILURE, o[0])):
            a, b = links = 2 * cable, 2 * cable + 1
            fault = Fault(state, RESTING if state in _NO_FAILURE else FAILED)
            troubles.append(Trouble(f"{names[a]} – {names[b]}", fault, links))
        return troubles
