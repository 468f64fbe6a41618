"""The controller's state on one screen, and its concerns: `isn status`, and the page's top."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern, GetStatusResponse, JobSummary
from isn_controller.allocator.graph import labels
from isn_controller.diagnosis.messages import rate
from isn_controller.diagnosis.reading import Reading
from isn_controller.diagnosis.roce import status as roce_status
from isn_controller.diagnosis.roce.pairs import Pairs
from isn_controller.diagnosis.routers import discard_concerns, error_concerns, router_concerns
from isn_controller.diagnosis.troubles import by_text
from isn_controller.errors import counted, some
from isn_controller.flows.intents import ALL_JOBS, WHY_DISABLED, State
from isn_controller.southbound.driver import SwitchStatus

#: Where no job has an agent, every link carries unmanaged traffic. So many get a concern each.
_MOST_UNMANAGED = 100


def summarise(reading: Reading, pairs: Pairs, stopped: Iterable[Concern] = ()) -> GetStatusResponse:
    """This takes long. `stopped` is what is known of RoCE jobs that have stalled."""
    fabric, switches, routers = reading.fabric, reading.switches, reading.routers
    links = Counter(reading.link_states)
    status = GetStatusResponse(
        role="observer" if reading.observing else "leader",
        topology=fabric.topology.name,
        switches=len(fabric.topology.switches),
        programmed_switches=len(switches),
        forwarding_switches=sum(s.forwarding and s.name not in reading.frozen for s in switches),
        switches_left_alone=sum(bool(switch.left_alone) for switch in switches),
        foreign_rules=sum(switch.foreign_rules for switch in switches),
        read_routers=len(routers),
        answering_routers=sum(not router.failure for router in routers),
        links=links.total(),
        links_in_service=links["up"],
        links_unknown=links["unknown"],
        hosts=len(fabric.topology.hosts),
        hosts_with_agents=len(reading.hosts_with_agents),
        agents=reading.agents,
        jobs=_jobs(reading),
    )
    attention = status.attention
    if failure := reading.store_failure:
        text = "state cannot be stored, so changes such as a drain fail"
        attention.add(kind="store", text=f"{text}, and a restart could move flows: {failure}")
    attention.extend(_switch_concerns(reading))
    attention.extend(router_concerns(routers))
    attention.extend(_link_concerns(reading))
    attention.extend(_unmanaged_concerns(reading))
    attention.extend(error_concerns(fabric, reading.rising_errors))
    attention.extend(discard_concerns(fabric, reading.discards_per_second))
    attention.extend(reading.hash_concerns)
    attention.extend(Concern(kind="order", text=note) for note in reading.notes)
    attention.extend(stopped)
    attention.extend(roce_status.failures(reading.failures, reading.now))
    attention.extend(_flow_concerns(reading, [job.name for job in status.jobs if job.fallen_back]))
    if reading.flows["qp_number"].any():
        attention.extend(roce_status.concerns(pairs))
    for job in reading.disabled:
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
    if not np.isnan(reading.load).all():
        status.fullest_link_share = np.nanmax(reading.load)
        if status.fullest_link_share >= 0.01:
            status.fullest_link = fabric.port_names[int(np.nanargmax(reading.load))]
    return status


def _jobs(reading: Reading) -> Iterator[JobSummary]:
    flows = reading.flows
    host_of = labels(nic.node for nic in reading.fabric.nics)
    for name, own in sorted(reading.jobs.items(), key=lambda item: (-len(item[1]), item[0])):
        states = np.bincount(flows.state[own], minlength=max(State) + 1).tolist()
        yield JobSummary(
            name=name,
            hosts=len(np.union1d(host_of[flows.src[own]], host_of[flows.dst[own]])),
            flows=len(own),
            busy=int(np.count_nonzero(~flows["idle"][own])),
            paced=int(np.count_nonzero(flows["paced"][own])),
            confirmed=states[State.CONFIRMED],
            planned=states[State.PLANNED],
            fallen_back=states[State.FALLEN_BACK],
        )


def _flow_concerns(reading: Reading, jobs: list[str]) -> Iterator[Concern]:
    flows = reading.flows
    is_unused = flows["idle"] & (flows["qp_number"] > 0)
    has_fallen_back = (flows.state == State.FALLEN_BACK) & ~is_unused
    is_on_ecmp = has_fallen_back & ~reading.has_no_way & (flows["reason"] != WHY_DISABLED)

    for job in jobs:
        own = reading.jobs[job]
        if len(rows := own[has_fallen_back[own] & reading.has_no_way[own]]):
            text = _with_reasons(job, "with no way through", list(map(reading.why_no_way, rows)))
            yield Concern(kind="no_way", subject=job, text=text)
    for job in jobs:
        own = reading.jobs[job]
        if reasons := flows["reason"][own[is_on_ecmp[own]]].tolist():
            text = _with_reasons(job, "with no planned path (fallen_back)", reasons)
            yield Concern(kind="ecmp", subject=job, text=text)


def _with_reasons(job: str, fate: str, reasons: list[str]) -> str:
    (commonest, _), *others = Counter(reasons).most_common()
    text = f"job {job} has {counted(len(reasons), 'flow')} {fate}: {commonest}"
    return f"{text}, and {counted(len(others), 'other reason')}" if others else text


def _switch_fault(reading: Reading, switch: SwitchStatus) -> str:
    """Return what is amiss with a switch that has a dpid, if anything."""
    if not switch.connected:
        return f"{switch.name} is not connected"
    if switch.name in reading.frozen:
        return f"{switch.name} has stopped answering"
    if switch.missing_ports:
        return f"{switch.name} lacks ports that the topology names: {some(switch.missing_ports)}"
    if switch.routes_refused:
        return f"{switch.routes_refused}; it drops the traffic that those would carry"
    if not (switch.forwarding or switch.left_alone or reading.observing):
        return f"{switch.name} has not confirmed its forwarding rules"
    return ""


def _switch_concerns(reading: Reading) -> Iterator[Concern]:
    for switch in reading.switches:
        if switch.turned_away:
            text = f"switch {switch.name}: {switch.turned_away}"
            yield Concern(kind="switch", subject=switch.name, text=text)
    # One that refuses its routes must not hide behind hundreds that are not connected yet.
    for switch in sorted(reading.switches, key=lambda switch: not switch.connected):
        if fault := _switch_fault(reading, switch):
            yield Concern(kind="switch", subject=switch.name, text=f"switch {fault}")
    for switch in reading.switches:
        if switch.left_alone:
            verb = "would leave" if reading.observing else "leaves"
            cure = (
                "`isn reclaim` ends that" if switch.released else "Delete them, or see --take-over"
            )
            text = f"switch {switch.left_alone}, so ISN {verb} it alone: no routes or pins. {cure}"
            yield Concern(kind="left_alone", subject=switch.name, text=text)


def _link_concerns(reading: Reading) -> Iterator[Concern]:
    if reading.why_not_drained:
        yield Concern(kind="drain", subject=reading.drained[0], text=reading.why_not_drained)

    def is_drained(link: int) -> bool:
        return reading.link_states[link // 2] == "drained"

    groups = by_text(reading.troubles)
    groups.sort(key=lambda group: (not group[0].miswired, is_drained(group[0].link), -len(group)))
    for group in groups:
        first, ports = group[0], reading.fabric.path_names(each.link for each in group)
        kind = "miswired" if first.miswired else "link"
        yield Concern(kind=kind, subject=first.switch or ports[0], text=first.text, links=ports)


def _unmanaged_concerns(reading: Reading) -> Iterator[Concern]:
    rates_bps, names = reading.unmanaged_bps, reading.fabric.port_names
    links = np.flatnonzero(rates_bps)
    links = links[np.argsort(-rates_bps[links], kind="stable")]
    for link in links[:_MOST_UNMANAGED].tolist():
        text = (
            f"{names[link]} sends at least {rate(rates_bps[link])} of unmanaged traffic, which "
            "belongs to no job"
        )
        yield Concern(kind="unmanaged", subject=names[link], text=text, links=[names[link]])
    if rest := reading.fabric.path_names(links[_MOST_UNMANAGED:].tolist()):
        text = f"unmanaged traffic also leaves {counted(len(rest), 'other port')}; see `isn links`"
        yield Concern(kind="unmanaged", text=text, links=rest)
