"""Between the API's messages and the controller's values."""

from collections.abc import Iterator

import numpy as np

from isn.v1 import agent_pb2, flow_pb2, operator_pb2
from isn_controller.controller import Report
from isn_controller.diagnosis.windows import Window
from isn_controller.errors import InputError
from isn_controller.flows.intents import (
    MAX_NAME,
    TCP_ACK_RATIO,
    Activity,
    Assignment,
    Header,
    Intent,
    Mechanism,
    Protocol,
    State,
    check_name,
    flow_label,
)
from isn_controller.flows.table import STANDING, Flow
from isn_controller.routing.network import Network
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.steering.probes import Probe
from isn_controller.topology.fabric import Fabric

_PROTOCOLS = {
    flow_pb2.PROTOCOL_UNSPECIFIED: Protocol.TCP,
    flow_pb2.PROTOCOL_TCP: Protocol.TCP,
    flow_pb2.PROTOCOL_UDP: Protocol.UDP,
}
_MECHANISMS = {each: getattr(flow_pb2, f"MECHANISM_{each.name}") for each in Mechanism}
_STATES = {each: getattr(flow_pb2, f"STATE_{each.name}") for each in State}


def read_request(
    request: agent_pb2.SessionRequest, fabric: Fabric
) -> tuple[Report, dict[str, str]]:
    """Return the good entries of a request, and the cause for each bad one."""
    report, refused = Report(withdrawn=list(request.withdrawn)), {}
    if request.snapshot:
        report.keep = {message.id for message in request.intents}
    for message in request.intents:
        try:
            report.intents.append(read_intent(message, fabric))
        except InputError as error:
            refused[message.id[:MAX_NAME]] = str(error)
    for entry in request.activity:
        try:
            report.activity[entry.id] = Activity(entry.idle, entry.app_limited_bps)
        except InputError as error:
            refused[entry.id[:MAX_NAME]] = str(error)
    return report, refused


def read_intent(message: flow_pb2.Intent, fabric: Fabric) -> Intent:
    if (protocol := _PROTOCOLS.get(message.protocol)) is None:
        raise InputError(f"protocol {message.protocol} is neither TCP nor UDP")
    check_name("src", src := message.src)
    check_name("dst", dst := message.dst)
    job = message.job or "default"
    usual_acks = TCP_ACK_RATIO if protocol is Protocol.TCP else 0.0
    return Intent(
        id=message.id,
        job=job,
        collective=message.collective or job,
        header=Header(
            fabric.nic(src), fabric.nic(dst), protocol, message.src_port, message.dst_port
        ),
        phase=message.phase,
        size_bytes=message.size_bytes,
        weight=message.weight if message.HasField("weight") else 1.0,
        demand_bps=message.demand_bps,
        ack_ratio=message.ack_ratio if message.HasField("ack_ratio") else usual_acks,
        can_pin=message.can_pin or not message.HasField("can_pin"),
        can_pace=message.can_pace or not message.HasField("can_pace"),
        immovable=message.immovable,
        stripe_ports=tuple(message.stripe_ports),
        can_reconnect=message.can_reconnect,
        taken_ports=frozenset(message.taken_ports),
        nic_share=message.nic_share if message.HasField("nic_share") else 1.0,
        discovered=message.discovered,
    )


def write_probe(probe: Probe, fabric: Fabric) -> agent_pb2.Probe:
    header = probe.question.header
    return agent_pb2.Probe(
        id=probe.id,
        src=fabric.addresses[header.src],
        dst=fabric.addresses[header.dst],
        protocol=f"PROTOCOL_{header.protocol.name}",
        src_port=header.src_port,
        dst_port=header.dst_port,
        ttl=probe.question.ttl,
    )


def write_assignment(
    flow: Flow, assignment: Assignment, fabric: Fabric, into: flow_pb2.Assignment
) -> None:
    """Fill a message in place, which takes half the time of making and copying one."""
    intent = flow.intent
    into.id, into.generation, into.paced = intent.id, assignment.generation, assignment.paced
    into.mechanism, into.state = _MECHANISMS[assignment.mechanism], _STATES[assignment.state]
    into.reason = assignment.reason
    for path, port, share, rate_bps in assignment.stripes:
        stripe = into.stripes.add(src_port=port, share=share, rate_bps=rate_bps)
        stripe.path.extend(fabric.path_names(path))
        if port != intent.header.src_port and port not in intent.stripe_ports:
            stripe.flow_label = flow_label(port)


def write_flow(flow: Flow, fabric: Fabric, window: Window) -> operator_pb2.Flow:
    intent, header = flow.intent, flow.intent.header
    message = operator_pb2.Flow(
        agent="" if flow.agent.startswith(STANDING) else flow.agent,
        intent=flow_pb2.Intent(
            id=intent.id,
            job=intent.job,
            collective=intent.collective,
            phase=intent.phase,
            src=str(fabric.nics[header.src]),
            dst=str(fabric.nics[header.dst]),
            protocol=f"PROTOCOL_{header.protocol.name}",
            src_port=header.src_port,
            dst_port=header.dst_port,
            size_bytes=intent.size_bytes,
            weight=intent.weight,
            demand_bps=intent.demand_bps,
            ack_ratio=intent.ack_ratio,
            can_pin=intent.can_pin,
            can_pace=intent.can_pace,
            immovable=intent.immovable,
            stripe_ports=intent.stripe_ports,
            can_reconnect=intent.can_reconnect,
            taken_ports=sorted(intent.taken_ports),
            nic_share=intent.nic_share,
            discovered=intent.discovered,
        ),
        activity=flow_pb2.Activity(
            id=intent.id, idle=flow.activity.idle, app_limited_bps=flow.activity.app_limited_bps
        ),
    )
    if usage := window.totals(intent.id):
        message.usage.CopyFrom(usage)
        if (lately := window.flow(intent.id)).seconds:
            message.sent_bps = lately.sent_bps
    if flow.assignment:
        write_assignment(flow, flow.assignment, fabric, message.assignment)
    return message


def write_switch(switch: ProgrammedSwitch) -> operator_pb2.Switch:
    message = operator_pb2.Switch(
        name=switch.name,
        dpid=switch.dpid,
        connected=switch.sync is not None,
        forwarding=switch.forwarding,
        pins=len(switch.pins),
        left_alone=switch.left_alone,
    )
    if switch.sync:
        message.rules = switch.sync.rule_count
        message.groups = len(switch.sync.groups.held)
        message.foreign_rules = len(switch.foreign.all)
    return message


def write_links(network: Network, now: float) -> Iterator[operator_pb2.Link]:
    states = network.link_states(now)
    measured_bps = network.polling.unmanaged.known_bps(now)
    unmanaged_bps = np.where(np.isnan(measured_bps), np.nan, network.polling.unmanaged.rate_bps)
    for cable, link in enumerate(network.fabric.topology.links):
        both = slice(2 * cable, 2 * cable + 2)
        yield operator_pb2.Link(
            endpoints=[str(link.a), str(link.b)],
            state=states[cable],
            rate_bps=link.rate_bps,
            measured_bps=measured_bps[both].tolist(),
            unmanaged_bps=unmanaged_bps[both].tolist(),
        )
