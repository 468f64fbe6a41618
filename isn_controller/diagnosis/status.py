"""The controller's state on one screen."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, GetStatusResponse, JobSummary
from isn_controller.control.controller import Controller
from isn_controller.control.flows import ALL_JOBS, STANDING, Flow
from isn_controller.control.intents import State
from isn_controller.control.planner import WHY_DISABLED
from isn_controller.diagnosis.words import link_troubles, rate
from isn_controller.errors import counted, some


def summarise(controller: Controller, disabled: list[str]) -> GetStatusResponse:
    fabric, network = controller.fabric, controller.network
    topology, switches = fabric.topology, controller.switches.values()
    by_job: dict[str, list[Flow]] = defaultdict(list)
    for flow in controller.flows:
        by_job[flow.intent.job].append(flow)
    jobs = sorted(by_job.items(), key=lambda item: (-len(item[1]), item[0]))
    served = {fabric.nics[nic].node for each in controller.testimony.values() for nic in each.nics}
    status = GetStatusResponse(
        role="observer" if controller.settings.observe else "leader",
        topology=topology.name,
        switches=len(topology.switches),
        programmed_switches=len(switches),
        forwarding_switches=sum(switch.forwarding for switch in switches),
        links=len(topology.links),
        links_in_service=len(topology.links)
        - len(network.health.out)
        - sum(link.down for link in topology.links),
        hosts=len(topology.hosts),
        hosts_with_agents=len(served),
        agents=sum(not agent.startswith(STANDING) for agent in controller.flows.by_agent),
        jobs=[_job(controller, name, flows) for name, flows in jobs],
        attention=[*_fabric_concerns(controller), *_job_concerns(jobs, disabled)],
    )
    capacity_bps = fabric.graph.capacity_bps
    fill = network.polling.unmanaged.measured_bps / np.where(capacity_bps, capacity_bps, np.inf)
    if fill.max(initial=0) >= 0.01:
        status.fullest_link = fabric.port_names[int(fill.argmax())]
        status.fullest_link_share = min(fill.max(), 1)
    return status


def _job(controller: Controller, name: str, flows: list[Flow]) -> JobSummary:
    states = [flow.assignment.state for flow in flows if flow.assignment]
    confirmed, fallen_back = states.count(State.CONFIRMED), states.count(State.FALLEN_BACK)
    nics = {nic for flow in flows for nic in flow.intent.header[:2]}
    return JobSummary(
        name=name,
        hosts=len({controller.fabric.nics[nic].node for nic in nics}),
        flows=len(flows),
        busy=sum(not flow.activity.idle for flow in flows),
        paced=sum(flow.paced for flow in flows),
        confirmed=confirmed,
        planned=len(flows) - confirmed - fallen_back,
        fallen_back=fallen_back,
    )


def _fabric_concerns(controller: Controller) -> Iterator[Concern]:
    names, observing = controller.fabric.port_names, controller.settings.observe
    for switch in controller.switches.values():
        if not switch.sync:
            text = "is not connected"
        elif switch.missing_ports:
            text = f"lacks ports that the topology names: {some(list(switch.missing_ports))}"
        elif not switch.forwarding and not observing:
            text = "has not confirmed its forwarding rules"
        else:
            continue
        yield Concern(kind="switch", subject=switch.name, text=f"switch {switch.name} {text}")
    for link, text, _, miswired in link_troubles(controller.network):
        yield Concern(kind="miswired" if miswired else "link", subject=names[link], text=text)
    unmanaged_bps = controller.network.polling.unmanaged.rate_bps
    for link in np.flatnonzero(unmanaged_bps).tolist():
        text = f"{names[link]} sends at least {rate(unmanaged_bps[link])} that belongs to no job"
        yield Concern(kind="unmanaged", subject=names[link], text=text)


def _job_concerns(jobs: list[tuple[str, list[Flow]]], disabled: list[str]) -> Iterator[Concern]:
    for name, flows in jobs:
        reasons = Counter(flow.bundle.reason for flow in flows if flow.bundle.reason)
        del reasons[WHY_DISABLED]
        if reasons:
            more = f", and {counted(len(reasons) - 1, 'other reason')}" * (len(reasons) > 1)
            text = f"job {name} has {counted(reasons.total(), 'flow')} with no planned path: "
            yield Concern(
                kind="ecmp", subject=name, text=text + reasons.most_common(1)[0][0] + more
            )
    for job in disabled:
        text = "ISN is disabled for " + ("all jobs" if job == ALL_JOBS else f"job {job}")
        yield Concern(kind="disabled", subject=job, text=text)
