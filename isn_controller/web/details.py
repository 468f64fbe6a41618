"""The part of the page that shows one job, host, switch or link."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from isn.v1.diagnosis_pb2 import Finding
from isn_controller.allocator.graph import IndexArray
from isn_controller.flows.intents import Assignment, State
from isn_controller.web.page import MOST_ROWS, Overview
from isn_controller.web.rendering import render


class FlowRow(NamedTuple):
    key: str
    id: str
    job: str
    src: str
    dst: str
    queue_pair: int
    idle: bool
    #: Empty unless it has no way through.
    why_no_way: str
    assignment: Assignment
    #: Each is None unless the flow's host measures it.
    sent_bps: float | None
    sent_pps: float | None
    failed: bool
    #: Of the fullest link that it is known to cross, or NaN; and whether some are not measured.
    load: float
    is_partly_measured: bool


def render_job(overview: Overview, name: str) -> str:
    reading = overview.reading
    is_known = name in reading.jobs or name in overview.findings.pairs.jobs
    answer = overview.verdicts.explain(overview.findings, name) if is_known else None
    own = reading.jobs.get(name, np.zeros(0, np.int64))
    placed = own[reading.flows["path"][own, 0] >= 0]
    return _render(
        "job.html",
        overview,
        name=name,
        answer=answer,
        concerns=overview.concerns_by_job.get(name, []),
        links=reading.flows.routes.take(placed).link,
        flows=_worst_flows(overview, own, answer.causes if answer else []),
        flow_count=len(own),
    )


def render_place(overview: Overview, name: str) -> str:
    """`name` is that of a host, a switch, or the port at one end of a link."""
    reading, fabric = overview.reading, overview.fabric
    if name in fabric.host_nics:
        own = fabric.graph.nic_link[fabric.host_nics[name]]
        kind, links = "host", own[own >= 0].tolist()
        state = "has an agent" if name in reading.hosts_with_agents else "has no agent"
    elif name in fabric.switch_index:
        links = np.flatnonzero(fabric.graph.tail == fabric.switch_index[name]).tolist()
        kind, state = "switch", _switch_state(overview, name)
    elif name in fabric.link_from:
        kind, links = "link", [fabric.link_from[name]]
        state = f"to {fabric.port_names[links[0] ^ 1]}"
    else:
        return _render("place.html", overview, name=name, kind="")

    both_ways = [*links, *(link ^ 1 for link in links)]
    names = {name, *fabric.path_names(both_ways)}
    if kind != "switch":
        names.update(fabric.ports[link].node for link in both_ways)
    flows = reading.flows
    crosses = np.zeros(len(flows), np.bool_)
    crosses[flows.routes.flow[np.isin(flows.routes.link, both_ways)]] = True
    # A flow with no way through crosses nothing, and still belongs to its NICs' links.
    for nics in (flows.src, flows.dst):
        crosses |= np.isin(fabric.graph.nic_link[nics], both_ways)
    rows = np.flatnonzero(crosses)
    flows_by_job = Counter(flows["job"][rows].tolist())
    return _render(
        "place.html",
        overview,
        name=name,
        kind=kind,
        state=state,
        links=both_ways,
        concerns=[
            concern
            for concern in overview.status.attention
            if concern.subject in names or not names.isdisjoint(concern.links)
        ],
        cables=_worst_links(overview, links),
        cable_count=len(links),
        jobs=overview.job_rows(flows_by_job)[:MOST_ROWS],
        flows_by_job=flows_by_job,
        flows=_worst_flows(overview, rows, []),
        flow_count=len(rows),
        hashed=int(np.count_nonzero((flows["path"][rows, 0] < 0) & ~reading.has_no_way[rows])),
    )


def _render(template: str, overview: Overview, **values: Any) -> str:
    shared = {"reading": overview.reading, "ports": overview.fabric.port_names}
    return render(template, overview=overview, **shared, **values)


def _switch_state(overview: Overview, name: str) -> str:
    """Its concerns say why."""
    reading = overview.reading
    for router in reading.routers:
        if router.name == name:
            return "does not answer SNMP" if router.failure else "answers SNMP"
    for switch in reading.switches:
        if switch.name != name:
            continue
        if not switch.connected:
            return "not connected"
        if name in reading.frozen:
            return "has stopped answering"
        state = "forwarding" if switch.forwarding else "connected, not forwarding"
        return f"{state}; pins: {overview.pins[switch.switch]:,}"
    return "not programmed, and not read"


def _worst_links(overview: Overview, links: list[int]) -> list[int]:
    load = np.nan_to_num(overview.reading.load, nan=-1)

    def badness(link: int) -> tuple[bool, float]:
        is_faulty = link in overview.faults or link ^ 1 in overview.faults
        return is_faulty, max(load[link], load[link ^ 1])

    return sorted(links, key=badness, reverse=True)[:MOST_ROWS]


def _worst_flows(
    overview: Overview, rows: IndexArray, causes: Collection[Finding]
) -> list[FlowRow]:
    """First come those with no way through, and the queue pairs that a cause names. Then come
    the busy ones: those on a cause's links, those that have fallen back, and the rest by load."""
    reading, nic_names = overview.reading, overview.fabric.nic_names
    flows, paths = reading.flows, reading.flows["path"][rows]
    blamed_links = overview.links(port for cause in causes for port in cause.links)
    named = {name for cause in causes for name in cause.queue_pairs}
    is_named = np.zeros(len(rows), np.bool_)
    if named:
        senders = zip(flows.src[rows].tolist(), flows["qp_number"][rows].tolist(), strict=True)
        is_named[:] = [f"{nic_names[nic]}/{number}" in named for nic, number in senders]
    load = np.fmax.reduce(np.where(paths >= 0, reading.load[paths], np.nan), axis=1)
    order = np.lexsort(
        (
            *flows["header"][rows].T[::-1],
            -np.nan_to_num(load, nan=-1).round(1),  # or rows would change places at every reading
            flows.state[rows] != State.FALLEN_BACK,
            ~np.isin(paths, blamed_links).any(axis=1),
            flows["idle"][rows],
            ~is_named,
            ~reading.has_no_way[rows],
        )
    )[:MOST_ROWS]
    _, assignments = flows.take(rows[order])
    each = zip(rows[order].tolist(), assignments, load[order].tolist(), strict=True)
    return [_flow_row(overview, *values) for values in each]


def _flow_row(overview: Overview, row: int, assignment: Assignment, load: float) -> FlowRow:
    reading = overview.reading
    flows, nic_names = reading.flows, reading.fabric.nic_names
    agent, flow_id, job = (flows[name][row] for name in ("agent", "id", "job"))
    window = overview.findings.windows[agent]
    lately, sample = window.flow(flow_id), window.samples.get(flow_id)
    sent_pps = sample.sent_pps if sample and sample.HasField("sent_pps") else math.nan
    path = flows["path"][row]
    return FlowRow(
        key=repr((agent, flow_id)),
        id=flow_id,
        job=job,
        src=nic_names[flows.src[row]],
        dst=nic_names[flows.dst[row]],
        queue_pair=int(flows["qp_number"][row]),
        idle=bool(flows["idle"][row]),
        why_no_way=reading.why_no_way(row) if reading.has_no_way[row] else "",
        assignment=assignment,
        sent_bps=lately.sent_bps if lately.seconds else None,
        sent_pps=sent_pps if 0 <= sent_pps < math.inf else None,
        failed=bool(sample and sample.HasField("seconds_since_failed")),
        load=load,
        is_partly_measured=bool(np.isnan(reading.load[path[path >= 0]]).any()),
    )
