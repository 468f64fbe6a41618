"""The live page, and the part of it that shows one job. Tables are cut short; counts never are."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment

from isn_controller.allocator.graph import FloatArray, IndexArray
from isn_controller.drawing.colours import FAILED, MISWIRED, RESTING, Fault, describe_load
from isn_controller.drawing.drawing import draw
from isn_controller.drawing.page import environment
from isn_controller.errors import counted, some
from isn_controller.flows.intents import ALL_JOBS, State
from isn_controller.flows.view import FlowView
from isn_controller.routing.health import Cause
from isn_controller.topology.units import format_rate
from isn_controller.web.snapshot import Lead, Snapshot

_WIDTH = 780
_MOST_JOBS, _MOST_FLOWS, _MOST_FAULTS, _MOST_BUSY = 100, 100, 100, 5
_NO_FAILURE = (Cause.DRAINED.value, Cause.HELD.value, Cause.FOREIGN.value)


class Job(NamedTuple):
    name: str
    #: Their places among all flows.
    flows: IndexArray
    links: list[int]
    fallen_back: int
    paced: int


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
        self._snapshot = snapshot
        #: Each one's flows.
        self.jobs = snapshot.lead.flows.by_job() if snapshot.lead else {}
        values = self._of_leader(snapshot.lead) if snapshot.lead else {}
        self.html = self._render("live.html", **values)

    def job(self, name: str) -> str:
        """Return the part that shows a job's flows, those that fell back first."""
        if not (lead := self._snapshot.lead) or name not in self.jobs:
            return self._render("job.html", name=name, job=None)
        view, job = lead.flows, self._job(lead.flows, name)
        is_placed = view.state[job.flows] != State.FALLEN_BACK
        order = np.lexsort((*view["header"][job.flows].T[::-1], view["idle"][job.flows], is_placed))
        first, assignments = view.take(job.flows[order[:_MOST_FLOWS]])
        _, fallen = view.take(job.flows[~is_placed], with_rates=False)
        reasons = Counter(assignment.reason for assignment in fallen)
        shown = (
            first["id"],
            first["header"].tolist(),
            assignments,
            first["idle"],
            first["qp_number"],
        )
        return self._render(
            "job.html",
            name=name,
            job=job,
            flows=list(zip(*shown, strict=True)),
            planned_bps=view.rate_bps[job.flows].sum(),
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
        uncounted = np.isnan(lead.measured_bps)
        self._measured = not uncounted.all()
        self._load = snapshot.load(
            lead.measured_bps if self._measured else _planned_bps(lead.flows)
        )
        troubles = self._troubles(lead)
        faults = {link: each.fault for each in reversed(troubles) for link in each.links}
        # Counters are not read at one instant, so a full link can seem a little over.
        self._load = np.minimum(self._load, 1)
        self._drawing = draw(fabric, self._load, faults, _WIDTH)
        busiest = np.argsort(-self._load, kind="stable")[:_MOST_BUSY].tolist()
        fallen = lead.flows.state == State.FALLEN_BACK
        ranks = {name: (not fallen[own].any(), -len(own), name) for name, own in self.jobs.items()}
        worst_first = sorted(ranks, key=ranks.__getitem__)
        cabled = int(np.count_nonzero(fabric.graph.capacity_bps)) // 2
        return self._helpers() | {
            "drawing": self._drawing,
            "uncounted": int(uncounted.reshape(-1, 2).any(axis=1).sum()),
            "absent": {switch.name: None for switch in lead.switches if not switch.connected},
            "silent": {router.name: None for router in lead.routers if router.failure},
            "left_alone": [switch.name for switch in lead.switches if switch.left_alone],
            "in_service": cabled - len(lead.out) - lead.unknown,
            "all_disabled": ALL_JOBS in lead.disabled,
            "troubles": troubles[:_MOST_FAULTS],
            "trouble_count": len(troubles),
            "busiest": [link for link in busiest if self._load[link] >= 0.005],
            "jobs": [self._job(lead.flows, name) for name in worst_first[:_MOST_JOBS]],
            "job_count": len(self.jobs),
            "fallen_back": int(fallen.sum()),
            "kinds": {"failed": FAILED, "drained or held": RESTING, "miswired": MISWIRED},
        }

    def _job(self, view: FlowView, name: str) -> Job:
        own = self.jobs[name]
        placed = own[view["path"][own, 0] >= 0]
        links = np.unique(view.routes.take(placed).link).tolist()
        fallen_back = int(np.count_nonzero(view.state[own] == State.FALLEN_BACK))
        return Job(name, own, links, fallen_back, int(view["paced"][own].sum()))

    def _troubles(self, lead: Lead) -> list[Trouble]:
        """Return the ports and cables that need attention, the worst first."""
        names = self._snapshot.fabric.port_names
        troubles = []
        for link, found in sorted(lead.miswired.items()):
            fault = Fault(f"miswired: leads to {found[:200]}, not {names[link ^ 1]}", MISWIRED)
            troubles.append(Trouble(names[link], fault, (link,)))
        for link, errors in lead.rising_errors:
            fault = Fault(f"{counted(errors, 'error')} in the last minute", FAILED)
            troubles.append(Trouble(f"{names[link]} – {names[link ^ 1]}", fault, (link,)))
        for cable, state in sorted(lead.out.items(), key=lambda o: (o[1] in _NO_FAILURE, o[0])):
            a, b = links = 2 * cable, 2 * cable + 1
            fault = Fault(state, RESTING if state in _NO_FAILURE else FAILED)
            troubles.append(Trouble(f"{names[a]} – {names[b]}", fault, links))
        return troubles


def _planned_bps(flows: FlowView) -> FloatArray:
    """Return by link the rate of the flows that have a planned path."""
    return flows.routes.load(flows.rate_bps * (flows["path"][:, 0] >= 0), len(flows.graph.head))
