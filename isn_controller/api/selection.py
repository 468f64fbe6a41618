"""Which flows a ListFlows request asks for."""

from collections.abc import Iterable

from isn.v1 import flow_pb2
from isn.v1.operator_pb2 import ListFlowsRequest
from isn_controller.errors import InputError, suggestion
from isn_controller.flows.intents import State, check_name
from isn_controller.flows.table import Flow
from isn_controller.topology.fabric import Fabric

_MAX_PLACES = 256


def select(flows: Iterable[Flow], request: ListFlowsRequest, fabric: Fabric) -> list[Flow]:
    """Return those that have an assignment, by job and id."""
    if len(request.hosts) + len(request.through) > _MAX_PLACES:
        raise InputError(f"a listing may name {_MAX_PLACES} hosts, switches and links")
    jobs = set(request.jobs)
    states = {s for s in State if flow_pb2.State.Value(f"STATE_{s.name}") in request.states}
    nics = {nic for host in request.hosts for nic in _nics(host, fabric)}
    links = {link for place in request.through for link in _links(place, fabric)}
    chosen = (
        flow
        for flow in flows
        if (assignment := flow.assignment)
        and (not jobs or flow.intent.job in jobs)
        and (not states or assignment.state in states)
        and not (request.only_busy and flow.activity.idle)
        and (not request.hosts or not nics.isdisjoint(flow.intent.header[:2]))
        and (not links or any(not links.isdisjoint(s.path) for s in assignment.stripes))
    )
    return sorted(chosen, key=lambda flow: (flow.intent.job, flow.intent.id, flow.agent))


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
