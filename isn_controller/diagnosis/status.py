"""The controller's state on one screen."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, GetStatusResponse, JobSummary
from isn_controller.controller import Controller
from isn_controller.diagnosis.messages import link_troubles, rate
from isn_controller.errors import counted, some
from isn_controller.flows.intents import State
from isn_controller.flows.planner import WHY_DISABLED
from isn_controller.flows.table import ALL_JOBS, STANDING, Flow
from isn_controller.state.admin import AdminState
from isn_controller.state.leadership import Leadership


def summarise(leadership: Leadership, now: float) -> GetStatusResponse:
    controller, orders = leadership.leading(), AdminState(leadership)
    states = Counter(controller.network.link_states(now))
    fabric, network = controller.fabric, controller.network
    topology, switches = fabric.topology, controller.switches.values()
    by_job: dict[str, list[Flow]] = defaultdict(list)
    for flow in controller.flows:
        by_job[flow.intent.job].append(flow)
    jobs = sorted(by_job.items(), key=lambda item: (-len(item[1]), item[0]))
    served = {fabric.nics[nic].node for each in controller.telemetry.values() for nic in each.nics}
    status = GetStatusResponse(
        role="observer" if controller.settings.observe else "leader",
        topology=topology.name,
        switches=len(topology.switches),
        programmed_switches=len(switches),
        forwarding_switches=sum(switch.forwarding for switch in switches),
        links=len(topology.links),
        links_in_service=states["up"],
        links_unknown=states["unknown"],
        switches_left_alone=sum(bool(switch.left_alone) for switch in switches),
        foreign_rules=sum(len(switch.foreign.all) for switch in switches),
        hosts=len(topology.hosts),
        hosts_with_agents=len(served),
        agents=sum(not agent.startswith(STANDING) for agent in controller.flows.by_agent),
        jobs=[_job(controller, name, flows) for name, flows in jobs],
    )
    if failure := leadership.store.failure:
        text = f"state cannot be stored, so orders fail and a restart could move flows: {failure}"
        status.attention.add(kind="store", text=text)
    status.attention.extend(_switch_concerns(controller, now))
    status.attention.extend(_link_concerns(controller, orders.drained))
    status.attention.extend(Concern(kind="order", text=note) for note in leadership.notes)
    status.attention.extend(_job_concerns(jobs, orders.disabled))
    if unknown := states["unknown"]:
        text = (
            f"the state and load of {counted(unknown, 'link')} are unknown: no switch reports on "
            "them, so ISN would not see a cut there"
        )
        status.attention.add(kind="unknown", text=text)
    known_bps, capacity_bps = network.polling.unmanaged.known_bps(now), fabric.graph.capacity_bps
    if not np.isnan(known_bps).all():
        fill = known_bps / np.where(capacity_bps, capacity_bps, np.inf)
        status.fullest_link_share = min(np.nanmax(fill), 1)
        if status.fullest_link_share >= 0.01:
            status.fullest_link = fabric.port_names[int(np.nanargmax(fill))]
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


def _switch_concerns(controller: Controller, now: float) -> Iterator[Concern]:
    observing, network = controller.settings.observe, controller.network
    for name, (until, why) in sorted(network.turned_away.items()):
        if now < until:
            yield Concern(kind="switch", subject=name, text=f"switch {name}: {why}")
    answering = set(network.polling.answering(now))
    for switch in controller.switches.values():
        if not switch.sync:
            text = f"{switch.name} is not connected"
        elif switch.index not in answering:
            text = f"{switch.name} has stopped answering"
        elif switch.missing_ports:
            text = (
                f"{switch.name} lacks ports that the topology names: {some(switch.missing_ports)}"
            )
        elif switch.routes_refused:
            text = f"{switch.routes_refused}; it drops the traffic that those would carry"
        elif not (switch.forwarding or switch.left_alone or observing):
            text = f"{switch.name} has not confirmed its forwarding rules"
        else:
            continue
        yield Concern(kind="switch", subject=switch.name, text=f"switch {text}")
    for switch in controller.switches.values():
        if switch.left_alone:
            verb = "would leave" if observing else "leaves"
            cure = "Delete them, or see --take-over"
            if switch.released:
                cure = "`isn reclaim` ends that"
            text = f"switch {switch.left_alone}, so ISN {verb} it alone: no routes or pins. {cure}"
            yield Concern(kind="left_alone", subject=switch.name, text=text)


def _link_concerns(controller: Controller, drained: list[str]) -> Iterator[Concern]:
    names, observing = controller.fabric.port_names, controller.settings.observe
    if drained and (text := controller.network.why_not_drained(some(drained), observing)):
        yield Concern(kind="drain", subject=drained[0], text=text)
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
