"""What ISN needs of a fabric and its hosts, and whether it has it. Nothing is sent to find out."""

from collections import defaultdict
from collections.abc import Iterator

from isn.v1.cabling_pb2 import HostReport
from isn_common.checks import (
    FAILS,
    LIMITED,
    MOST_CLOCK_SECONDS,
    SET_CLOCKS,
    UNKNOWN,
    UNUSED,
    WORKS,
    Check,
)
from isn_controller.controller import Controller
from isn_controller.diagnosis.routers import router_faults
from isn_controller.errors import counted, some
from isn_controller.steering.hashes import Kind

_LIFT_ICMP_LIMIT = (
    "Let routers answer expired TTLs: on Linux, clear bit 11 of net.ipv4.icmp_ratemask, and see "
    "the control-plane policer. Give each router its `ip` in the topology."
)
_HASHES = {
    Kind.DECLARED: "as declared",
    Kind.LINEAR: "linear",
    Kind.NOT_LINEAR: "not linear",
    Kind.QUEUE_PAIR_NUMBER: "takes in the queue pair's number",
    Kind.NOT_REPEATABLE: "sprays packets, or is not repeatable",
}


def fabric_checks(controller: Controller, hosts: list[HostReport], now: float) -> Iterator[Check]:
    yield _agents(controller)
    yield from _hosts(controller, hosts)
    if controller.driver.programmed.any():
        yield _openflow(controller, now)
    if not controller.driver.programmed.all():
        yield _snmp(controller)
        yield from _probes(controller)
    yield _cabling(controller)


def _agents(controller: Controller) -> Check:
    fabric = controller.fabric
    served = {fabric.nics[nic].node for each in controller.telemetry.values() for nic in each.nics}
    text = f"{len(served):,} of {counted(len(fabric.host_nics), 'host')} have one"
    if lacking := [host for host in fabric.host_nics if host not in served]:
        step = "Start `isn-agent serve` there, and check that the topology has their addresses."
        return Check("agents", LIMITED if served else FAILS, f"{text}; not {some(lacking)}", step)
    return Check("agents", WORKS, text)


def _hosts(controller: Controller, hosts: list[HostReport]) -> Iterator[Check]:
    if not hosts:
        yield Check("hosts' NICs", UNKNOWN, "no `isn-agent serve` is connected")
        return
    fabric = controller.fabric
    # A second agent, as in a container, need not see its host's devices.
    seen = {ip for host in hosts for nic in host.nics if nic.rdma_device for ip in nic.addresses}
    is_lacking = [bool(nic.rdma) and nic.ip not in seen for nic in fabric.nic_entries]
    roce = set()
    faults: dict[str, list[str]] = defaultdict(list)
    for host in hosts:
        for nic in host.nics:
            own = [fabric.nic_at[ip] for ip in nic.addresses if ip in fabric.nic_at]
            if not (own and (nic.rdma_device or is_lacking[own[0]])):
                continue
            roce.add(own[0])
            fault = nic.why_not_steerable
            if not nic.rdma_device:
                fault = "the host lacks the RDMA device that the topology names"
            elif not nic.has_ipv4_gid:
                fault = "it has no RoCEv2 GID for its IPv4 address"
            elif not host.has_shim:
                fault = "ISN is installed there without the verbs shim"
            if fault:
                faults[fault[:200]].append(fabric.nic_names[own[0]])
    if faults:
        text = "; ".join(f"{some(names)}: {fault}" for fault, names in list(faults.items())[:3])
        result = FAILS if sum(map(len, faults.values())) >= len(roce) else LIMITED
        yield Check("hosts' NICs", result, text, "Run `isn-agent doctor` on those hosts.")
    elif roce:
        yield Check("hosts' NICs", WORKS, f"RoCE can be steered on {counted(len(roce), 'NIC')}")
    else:
        yield Check("hosts' NICs", UNUSED, "no NIC of the topology has an RDMA device")
    if off := [host for host in hosts if not abs(host.clock_ahead_seconds) < MOST_CLOCK_SECONDS]:
        each = [f"{host.name[:64]} by {host.clock_ahead_seconds:+,.0f} s" for host in off]
        text = f"these differed from the controller's when they connected: {some(each)}"
        yield Check("hosts' clocks", LIMITED, text, SET_CLOCKS)
    else:
        text = f"all were within {MOST_CLOCK_SECONDS:g} s of the controller's when they connected"
        yield Check("hosts' clocks", WORKS, text)


def _openflow(controller: Controller, now: float) -> Check:
    switches = controller.driver.status(now)
    observing = controller.settings.observe
    ready = [each for each in switches if (each.connected if observing else each.forwarding)]
    text = f"{len(ready):,} of {len(switches):,} switches {'connect' if observing else 'forward'}"
    if len(ready) == len(switches):
        return Check("OpenFlow", WORKS, text)
    return Check("OpenFlow", LIMITED if ready else FAILS, text, "`isn status` says why.")


def _snmp(controller: Controller) -> Check:
    routers = controller.routers()
    if not routers:
        step = "Give each router a `management` address in the topology, and the controller --snmp."
        return Check("SNMP", LIMITED, "no router is read, so links' states are unknown", step)
    read = {router.name for router in routers}
    switches = controller.fabric.topology.switches
    faults = [fault for router in routers for fault in router_faults(router)]
    if unread := [each.name for each in switches if each.dpid is None and each.name not in read]:
        faults.append(f"these have no `management` address: {some(unread)}")
    answering = sum(not router.failure for router in routers)
    text = f"{answering:,} of {counted(len(routers), 'router')} answer"
    if not faults:
        return Check("SNMP", WORKS, text)
    step = "Check those routers' SNMP service and access lists, and their entries in the topology."
    return Check("SNMP", LIMITED if answering else FAILS, f"{text}; {some(faults, 3)}", step)


def _probes(controller: Controller) -> Iterator[Check]:
    names = [switch.name for switch in controller.fabric.topology.switches]
    learning = controller.learning
    by_kind: dict[Kind, list[str]] = defaultdict(list)
    for switch, own in learning.hashes.items():
        if own.kind is not Kind.UNKNOWN and not controller.driver.programmed[switch]:
            by_kind[own.kind].append(names[switch])
    if failures := list(controller.studies.failures.values()):
        result = LIMITED if by_kind else FAILS
        yield Check("ICMP replies", result, some(failures, 2), _LIFT_ICMP_LIMIT)
    elif policed := [names[switch] for switch in learning.probes.budget.policed]:
        text = f"{some(policed)} dropped answers lately, so ISN probes more slowly"
        yield Check("ICMP replies", LIMITED, text, _LIFT_ICMP_LIMIT)
    elif learning.crossed_at:
        routers = {learning.hops.head(link) for link in learning.crossed_at}
        text = f"probes were answered by {counted(len(routers), 'router')}"
        yield Check("ICMP replies", WORKS, text)
    elif controller.studies.is_paused:
        step = "Give the controller --probe beside --observe, or run `isn enable`."
        yield Check("ICMP replies", UNKNOWN, "the controller may send no probes", step)
    else:
        step = "Start an agent on a host whose leaf has several uplinks, and ask again."
        yield Check("ICMP replies", UNKNOWN, "no probe has been answered yet", step)
    yield _hash(by_kind)
    if cause := learning.hops.why_blurred(learning.crossed_at):
        step = (
            "Queue pairs are spread over routers, and the hash picks among parallel links. To "
            "steer onto each, number them, or have routers name their ports in ICMP (RFC 5837)."
        )
        yield Check("parallel links", LIMITED, cause, step)


def _hash(by_kind: dict[Kind, list[str]]) -> Check:
    if not by_kind:
        return Check("hash", UNKNOWN, "no router's hash is learnt yet")
    text = "; ".join(
        f"{_HASHES[kind]}: {some(sorted(names), 3)}" for kind, names in by_kind.items()
    )
    if by_kind.keys() & {Kind.QUEUE_PAIR_NUMBER, Kind.NOT_REPEATABLE}:
        step = "ISN leaves that traffic alone. To steer it, hash on addresses and ports only."
        return Check("hash", FAILS, text, step)
    if Kind.NOT_LINEAR in by_kind:
        text += ". Flows are steered, and each takes some probes of its own"
    return Check("hash", WORKS, text)


def _cabling(controller: Controller) -> Check:
    cabling = controller.cabling
    cables = len(controller.fabric.topology.links)
    text = f"{len(cabling.confirmed):,} of {counted(cables, 'link')} are confirmed"
    step = "`isn topology check --cabling` lists the others."
    if cabling.miswired:
        text += f", and {counted(len(cabling.miswired), 'port')} miswired"
        return Check("cabling", FAILS, text, step)
    if len(cabling.confirmed) == cables:
        return Check("cabling", WORKS, text)
    return Check("cabling", LIMITED if cabling.confirmed else UNKNOWN, text, step)
