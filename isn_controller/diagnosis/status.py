"""The controller's state on one screen."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, GetStatusResponse, JobSummary
from isn_controller.allocator.graph import labels
from isn_controller.controller import Controller
from isn_controller.defaults import DEFAULT_EXPLAIN_SECONDS
from isn_controller.diagnosis.messages import link_troubles, rate, why_not_drained
from isn_controller.diagnosis.reading import read_flows
from isn_controller.diagnosis.roce import status as roce_status
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.routers import error_concerns, hash_concerns, router_concerns
from isn_controller.errors import counted, some
from isn_controller.flows.intents import ALL_JOBS, WHY_DISABLED, State
from isn_controller.flows.view import FlowView
from isn_controller.southbound.driver import SwitchStatus
from isn_controller.state.assembly import DaemonState
from isn_controller.topology.fabric import Fabric


async def summarise(
    state: DaemonState, now: float, stopped_jobs: Iterable[Concern] = ()
) -> GetStatusResponse:
    controller, admin = state.leadership.leading(), state.admin
    fabric, network = controller.fabric, controller.network
    flows = await read_flows(controller)
    jobs, job_concerns = await asyncio.to_thread(_jobs, flows, fabric)
    if flows["qp_number"].any():
        pairs = Pairs(controller, flows, DEFAULT_EXPLAIN_SECONDS, now)
        job_concerns += await asyncio.to_thread(roce_status.concerns, pairs)
    switches = controller.driver.status(now)
    routers = controller.routers()
    links = Counter(network.link_states(now))
    served = {fabric.nics[nic].node for each in controller.telemetry.values() for nic in each.nics}
    status = GetStatusResponse(
        role="observer" if controller.settings.observe else "leader",
        topology=fabric.topology.name,
        switches=len(fabric.topology.switches),
        programmed_switches=len(switches),
        forwarding_switches=sum(switch.forwarding for switch in switches),
        switches_left_alone=sum(bool(switch.left_alone) for switch in switches),
        foreign_rules=sum(switch.foreign_rules for switch in switches),
        read_routers=len(routers),
        answering_routers=sum(not router.failure for router in routers),
        links=links.total(),
        links_in_service=links["up"],
        links_unknown=links["unknown"],
        hosts=len(fabric.topology.hosts),
        hosts_with_agents=len(served),
        agents=len(controller.agents.lease_end),
        jobs=jobs,
    )
    attention = status.attention
    if failure := state.store.failure:
        text = f"state cannot be stored, so orders fail and a restart could move flows: {failure}"
        attention.add(kind="store", text=text)
    attention.extend(_switch_concerns(controller, switches, now))
    attention.extend(router_concerns(routers))
    attention.extend(_link_concerns(controller, admin.drained))
    attention.extend(error_concerns(controller, now))
    attention.extend(hash_concerns(controller))
    attention.extend(Concern(kind="order", text=note) for note in admin.notes)
    attention.extend(stopped_jobs)
    attention.extend(roce_status.failures(controller.agents.ended.failures.values(), now))
    attention.extend(job_concerns)
    for job in admin.disabled:
        text = "ISN is disabled for " + ("all jobs" if job == ALL_JOBS else f"job {job}")
        attention.add(kind="disabled", subject=job, text=text)
    if unknown := links["unknown"]:
        text = (
            f"the state and load of {counted(unknown, 'link')} are unknown: no switch reports on "
            "them, so ISN would not see a cut there"
        )
        if not routers and len(switches) < len(fabric.topology.switches):
            text += ". With --snmp the controller reads routers that have a `management` address"
        attention.add(kind="unknown", text=text)
    known_bps, capacity_bps = network.unmanaged.known_bps(now), fabric.graph.capacity_bps
    if not np.isnan(known_bps).all():
        fill = known_bps / np.where(capacity_bps, capacity_bps, np.inf)
        status.fullest_link_share = min(np.nanmax(fill), 1)
        if status.fullest_link_share >= 0.01:
            status.fullest_link = fabric.port_names[int(np.nanargmax(fill))]
    return status


def _jobs(flows: FlowView, fabric: Fabric) -> tuple[list[JobSummary], list[Concern]]:
    host_of = labels(nic.node for nic in fabric.nics)
    jobs, concerns = [], []
    for name, own in sorted(flows.by_job().items(), key=lambda item: (-len(item[1]), item[0])):
        states = np.bincount(flows.state[own], minlength=max(State) + 1).tolist()
        summary = JobSummary(
            name=name,
            hosts=len(np.union1d(host_of[flows.src[own]], host_of[flows.dst[own]])),
            flows=len(own),
            busy=int(np.count_nonzero(~flows["idle"][own])),
            paced=int(np.count_nonzero(flows["paced"][own])),
            confirmed=states[State.CONFIRMED],
            planned=states[State.PLANNED],
            fallen_back=states[State.FALLEN_BACK],
        )
        jobs.append(summary)
        is_unused = flows["idle"][own] & (flows["qp_number"][own] > 0)
        fallen_back = own[(flows.state[own] == State.FALLEN_BACK) & ~is_unused]
        reasons = Counter(flows["reason"][fallen_back].tolist())
        del reasons[WHY_DISABLED]
        if reasons:
            text = f"job {name} has {counted(reasons.total(), 'flow')} with no planned path: "
            text += reasons.most_common(1)[0][0]
            if len(reasons) > 1:
                text += f", and {counted(len(reasons) - 1, 'other reason')}"
            concerns.append(Concern(kind="ecmp", subject=name, text=text))
    return jobs, concerns


def _switch_concerns(
    controller: Controller, switches: list[SwitchStatus], now: float
) -> Iterator[Concern]:
    observing = controller.settings.observe
    for switch in switches:
        if switch.turned_away:
            text = f"switch {switch.name}: {switch.turned_away}"
            yield Concern(kind="switch", subject=switch.name, text=text)
    for switch in switches:
        if not switch.connected:
            text = f"{switch.name} is not connected"
        elif not controller.network.is_answering(switch.switch, now):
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
    for switch in switches:
        if switch.left_alone:
            verb = "would leave" if observing else "leaves"
            cure = (
                "`isn reclaim` ends that" if switch.released else "Delete them, or see --take-over"
            )
            text = f"switch {switch.left_alone}, so ISN {verb} it alone: no routes or pins. {cure}"
            yield Concern(kind="left_alone", subject=switch.name, text=text)


def _link_concerns(controller: Controller, drained: list[str]) -> Iterator[Concern]:
    names = controller.fabric.port_names
    if drained and (text := why_not_drained(controller, some(drained))):
        yield Concern(kind="drain", subject=drained[0], text=text)
    for link, text, _, miswired, _ in link_troubles(controller):
        yield Concern(kind="miswired" if miswired else "link", subject=names[link], text=text)
    unmanaged_bps = controller.network.unmanaged.rate_bps
    for link in np.flatnonzero(unmanaged_bps).tolist():
        text = f"{names[link]} sends at least {rate(unmanaged_bps[link])} that belongs to no job"
        yield Concern(kind="unmanaged", subject=names[link], text=text)
