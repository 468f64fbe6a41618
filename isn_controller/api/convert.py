"""Between the API's messages and the controller's values."""

import sys
import time
from collections.abc import Iterator

import numpy as np

from isn.v1 import agent_pb2, flow_pb2, operator_pb2
from isn.v1.cabling_pb2 import HostReport
from isn_controller.errors import MAX_NAME, InputError, check_name, check_range
from isn_controller.flows.agents import Report
from isn_controller.flows.births import GROUP, MAX_TURN, PortRequest
from isn_controller.flows.intents import (
    MAX_RATE_BPS,
    TCP_ACK_RATIO,
    Assignment,
    Intent,
    Mechanism,
    State,
    flow_label,
)
from isn_controller.flows.offers import Offer
from isn_controller.routing.network import Network
from isn_controller.southbound.driver import SwitchStatus
from isn_controller.steering.hops import Hops
from isn_controller.steering.probes import Probe
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT, Header, Protocol

_NO_PORTS = frozenset[int]()
_MAX_QP_NUMBER = (1 << 24) - 1
_MOST_HOST_BYTES = 64 << 10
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
    report.activity = {each.id: (each.idle, each.app_limited_bps) for each in request.activity}
    for flow_id, (_, bps) in list(report.activity.items()):
        if not 0 <= bps <= MAX_RATE_BPS:
            try:
                check_range("app_limited_bps", bps, 0, MAX_RATE_BPS)
            except InputError as error:
                refused[flow_id[:MAX_NAME]] = str(error)
                del report.activity[flow_id]
    return report, refused


def read_intent(message: flow_pb2.Intent, fabric: Fabric) -> Intent:
    if (protocol := _PROTOCOLS.get(message.protocol)) is None:
        raise InputError(f"protocol {message.protocol} is neither TCP nor UDP")
    check_name("src", src := message.src)
    check_name("dst", dst := message.dst)
    job = sys.intern(message.job or "default")
    usual_acks = TCP_ACK_RATIO if protocol is Protocol.TCP else 0.0
    intent = Intent(
        id=message.id,
        job=job,
        collective=sys.intern(message.collective or job),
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
        stripe_ports=tuple(spare) if (spare := message.stripe_ports) else (),
        can_reconnect=message.can_reconnect,
        taken_ports=frozenset(taken) if (taken := message.taken_ports) else _NO_PORTS,
        nic_share=message.nic_share if message.HasField("nic_share") else 1.0,
        discovered=message.discovered,
    )
    if message.HasField("queue_pair"):
        _read_queue_pair(message.queue_pair, intent)
    return intent


def _read_queue_pair(message: flow_pb2.QueuePair, intent: Intent) -> None:
    if (intent.header.protocol, intent.header.dst_port) != (Protocol.UDP, ROCE_PORT):
        raise InputError(f"a queue pair sends UDP to port {ROCE_PORT}")
    if intent.stripe_ports or (intent.can_reconnect and not intent.header.src_port):
        raise InputError("a queue pair has no stripe_ports, and needs a src_port to be moved")
    check_range("queue pair number", message.number, 1, _MAX_QP_NUMBER)
    check_range("peer_number", message.peer_number, 0, _MAX_QP_NUMBER)
    check_range("turn", message.turn, 0, MAX_TURN)
    if message.why_not_steered:
        check_name("why_not_steered", message.why_not_steered[:MAX_NAME])
    intent.qp_number = message.number
    intent.peer_qp_number = message.peer_number
    intent.turn = message.turn
    intent.why_no_offer = sys.intern(message.why_not_steered[:MAX_NAME])


def read_port_request(agent: str, message: agent_pb2.PortRequest, fabric: Fabric) -> PortRequest:
    job = message.job or "default"
    for name, value in (("job", job), ("src", message.src), ("dst", message.dst)):
        check_name(name, value)
    check_range("count", message.count, 1, GROUP)
    src, dst = fabric.nic(message.src), fabric.nic(message.dst)
    if src == dst:
        raise InputError("src and dst are the same NIC")
    return PortRequest(
        agent,
        message.id,
        job,
        src,
        dst,
        message.count,
        message.site,
        message.ordinal,
        message.number,
        message.peer_number,
        message.age_seconds,
    )


def read_host_report(first: agent_pb2.SessionRequest, certified_name: str) -> HostReport | None:
    if not first.HasField("host") or first.host.ByteSize() > _MOST_HOST_BYTES:
        return None
    report = HostReport()
    report.CopyFrom(first.host)  # or all of the request would be kept
    report.name = certified_name or report.name
    report.clock_ahead_seconds = clock_ahead(report)
    return report


def clock_ahead(report: HostReport) -> float:
    return float(report.unix_seconds - time.time())


def write_offer(offer: Offer) -> agent_pb2.PortOffer:
    return agent_pb2.PortOffer(
        request=offer.request,
        index=offer.place,
        src_port=offer.port,
        flow_label=flow_label(offer.port),
        reason=offer.reason,
        turn=offer.turn,
        receives=offer.receives,
    )


def write_probe(probe: Probe, fabric: Fabric, hops: Hops) -> agent_pb2.Probe:
    header = probe.key.header
    message = agent_pb2.Probe(
        id=probe.id,
        src=fabric.addresses[header.src],
        dst=fabric.addresses[header.dst],
        protocol=f"PROTOCOL_{header.protocol.name}",
        src_port=header.src_port,
        dst_port=header.dst_port,
        ttl=probe.key.ttl,
    )
    if (traffic_class := hops.traffic(header)) >= 0:
        message.traffic_class = traffic_class
        message.qp_number = probe.qp_number
    return message


def write_assignment(
    flow_id: str, assignment: Assignment, fabric: Fabric, into: flow_pb2.Assignment
) -> None:
    """Fill a message in place, which takes half the time of making and copying one."""
    into.id = flow_id
    into.generation = assignment.generation
    into.paced = assignment.paced
    into.mechanism = _MECHANISMS[assignment.mechanism]
    into.state = _STATES[assignment.state]
    if assignment.reason:
        into.reason = assignment.reason
    for path, port, share, rate_bps, label in assignment.stripes:
        stripe = into.stripes.add()
        stripe.path.extend(map(fabric.port_names.__getitem__, path))
        stripe.src_port = port
        stripe.share = share
        stripe.rate_bps = rate_bps
        if label:
            stripe.flow_label = label


def write_nics(fabric: Fabric) -> list[operator_pb2.Nic]:
    """Roles are inferred from the cables too, which the reader does not get."""
    return [
        operator_pb2.Nic(
            host=host,
            name=nic.name,
            ip=nic.ip,
            rdma=nic.rdma,
            role=role,
            host_gpus=len(fabric.gpu_nics(host)),
        )
        for (host, _), nic, role in zip(fabric.nics, fabric.nic_entries, fabric.roles, strict=True)
    ]


def write_switch(status: SwitchStatus, fabric: Fabric, pins: list[int]) -> operator_pb2.Switch:
    message = operator_pb2.Switch(
        name=status.name,
        dpid=fabric.topology.switches[status.switch].dpid,
        connected=status.connected,
        forwarding=status.forwarding,
        pins=pins[status.switch],
        left_alone=status.left_alone,
    )
    if status.connected:
        message.rules = status.rules
        message.groups = status.groups
        message.foreign_rules = status.foreign_rules
    return message


def write_links(network: Network, now: float) -> Iterator[operator_pb2.Link]:
    states = network.link_states(now)
    measured_bps = network.unmanaged.known_bps(now)
    unmanaged_bps = np.where(np.isnan(measured_bps), np.nan, network.unmanaged.rate_bps)
    errors, discards = network.errors.per_second(now)
    for cable, link in enumerate(network.fabric.topology.links):
        both = slice(2 * cable, 2 * cable + 2)
        yield operator_pb2.Link(
            endpoints=[str(link.a), str(link.b)],
            state=states[cable],
            rate_bps=link.rate_bps,
            measured_bps=measured_bps[both].tolist(),
            unmanaged_bps=unmanaged_bps[both].tolist(),
            errors_per_second=errors[both].tolist(),
            discards_per_second=discards[both].tolist(),
        )
