"""The answer to ListFlows. It is made a few flows at a time, so that nobody waits for it."""

import asyncio
import heapq
from itertools import islice

import numpy as np

from isn.v1 import flow_pb2
from isn.v1.operator_pb2 import ListFlowsRequest, ListFlowsResponse
from isn_controller.allocator.graph import IndexArray
from isn_controller.api.convert import write_assignment
from isn_controller.controller import Controller
from isn_controller.diagnosis.reading import read_flows
from isn_controller.diagnosis.windows import Windows
from isn_controller.errors import InputError, check_name, suggestion
from isn_controller.flows.intents import INTENT_TYPES, Mechanism, State
from isn_controller.flows.view import FlowView
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import Protocol

_MAX_PLACES = 256
_SENDING_SECONDS = 4.0
_SORTED_A_TURN = 2048
_WRITTEN_A_TURN = 128
_PROTOCOLS = {each: flow_pb2.Protocol.Value(f"PROTOCOL_{each.name}") for each in Protocol}
_SAME_FIELDS = [
    name
    for name in INTENT_TYPES
    if name in flow_pb2.Intent.DESCRIPTOR.fields_by_name and name != "taken_ports"
]


async def list_flows(controller: Controller, request: ListFlowsRequest) -> bytes:
    """Return a ListFlowsResponse, encoded: one call to encode them all would take seconds."""
    fabric = controller.fabric
    if len(request.hosts) + len(request.through) > _MAX_PLACES:
        raise InputError(f"a listing may name {_MAX_PLACES} hosts, switches and links")
    nics = [nic for host in request.hosts for nic in _nics(host, fabric)]
    links = [link for place in request.through for link in _links(place, fabric)]
    windows = Windows(controller.telemetry, _SENDING_SECONDS, asyncio.get_running_loop().time())
    view = await read_flows(controller)
    places = await asyncio.to_thread(_select, view, request, nics, links)
    runs = []
    for start in range(0, len(places), _SORTED_A_TURN):
        part = places[start : start + _SORTED_A_TURN]
        keys = (view[name][part].tolist() for name in ("job", "id", "agent"))
        runs.append(sorted(zip(*keys, part.tolist(), strict=True)))
        await asyncio.sleep(0)
    in_order, parts = heapq.merge(*runs), []
    while some := [key[-1] for key in islice(in_order, _WRITTEN_A_TURN)]:
        parts.append(_write(view, some, fabric, windows, request.with_spells))
        await asyncio.sleep(0)
    while runs:  # freeing them at once would take long too
        runs.pop().clear()
        await asyncio.sleep(0)
    return await asyncio.to_thread(b"".join, parts)


def _select(
    view: FlowView, request: ListFlowsRequest, nics: list[int], links: list[int]
) -> IndexArray:
    chosen = np.ones(len(view), np.bool_)
    if request.jobs:
        chosen[:] = False
        by_job = view.by_job()
        for job in by_job.keys() & request.jobs:
            chosen[by_job[job]] = True
    if states := [s for s in State if flow_pb2.State.Value(f"STATE_{s.name}") in request.states]:
        chosen &= np.isin(view.state, states)
    if request.mechanisms:
        wanted = [
            each
            for each in Mechanism
            if flow_pb2.Mechanism.Value(f"MECHANISM_{each.name}") in request.mechanisms
        ]
        chosen &= np.isin(view.mechanism, wanted)
    if request.only_busy:
        chosen &= ~view["idle"]
    if request.hosts:
        chosen &= np.isin(view.src, nics) | np.isin(view.dst, nics)
    if links:
        crosses = np.bincount(view.routes.flow, np.isin(view.routes.link, links), len(view)) > 0
        chosen &= crosses & (view["path"][:, 0] >= 0)
    if not view["rated"][chosen].all():
        _ = view.rate_bps  # here, and not on the event loop
    return np.flatnonzero(chosen)


def _write(
    view: FlowView, places: list[int], fabric: Fabric, windows: Windows, with_bursts: bool
) -> bytes:
    columns, assignments = view.take(np.array(places))
    own = {name: column.tolist() for name, column in columns.items()}
    response = ListFlowsResponse()
    for at, fields in enumerate(zip(*(own[name] for name in _SAME_FIELDS), strict=True)):
        src, dst, protocol, src_port, dst_port = own["header"][at]
        flow_id = own["id"][at]
        intent = dict(zip(_SAME_FIELDS, fields, strict=True))
        intent.update(
            src=fabric.nic_names[src], dst=fabric.nic_names[dst], protocol=_PROTOCOLS[protocol]
        )
        intent.update(
            src_port=src_port, dst_port=dst_port, taken_ports=sorted(own["taken_ports"][at])
        )
        if number := own["qp_number"][at]:
            intent["queue_pair"] = {
                "number": number,
                "peer_number": own["peer_qp_number"][at],
                "turn": own["turn"][at],
                "why_not_steered": own["why_no_offer"][at],
            }
        activity = {
            "id": flow_id,
            "idle": own["idle"][at],
            "app_limited_bps": own["app_limited_bps"][at],
        }
        message = response.flows.add(intent=intent, activity=activity)
        write_assignment(flow_id, assignments[at], fabric, message.assignment)
        if own["standing"][at]:
            continue
        message.agent = own["agent"][at]
        window = windows[message.agent]
        if number and (sample := window.samples.get(flow_id)):
            message.sample.CopyFrom(sample)
        elif usage := window.totals(flow_id):
            message.usage.CopyFrom(usage)
            if not with_bursts:
                del message.usage.spells[:]
            if (lately := window.flow(flow_id)).seconds:
                message.sent_bps = lately.sent_bps
    return response.SerializeToString()


def _nics(name: str, fabric: Fabric) -> list[int]:
    check_name("host", name)
    return fabric.host_nics.get(name) or [fabric.nic(name)]


def _links(name: str, fabric: Fabric) -> list[int]:
    check_name("switch or link", name)
    ports = enumerate(zip(fabric.ports, fabric.port_names, strict=True))
    if not (found := [link for link, (port, full) in ports if name in (port.node, full)]):
        hint = suggestion(name, fabric.port_names if ":" in name else fabric.switch_index)
        raise InputError(f"{fabric.topology.name} has no switch or cabled port {name!r}{hint}")
    return [*found, *(link ^ 1 for link in found)]
