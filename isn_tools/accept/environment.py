"""The record of what was tested, and the faults that show before any traffic is sent."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict
from hashlib import sha256
from typing import Any

from isn_controller.diagnosis.messages import WHY_OUT
from isn_controller.errors import counted, some
from isn_controller.routing.health import Cause
from isn_controller.topology.file import dump_topology
from isn_controller.topology.summary import summarise
from isn_controller.topology.units import format_rate
from isn_tools.accept.criteria import CABLING, COVERAGE, ENVIRONMENT, LINKS, MTU
from isn_tools.accept.fault_isolation import Blame, Symptom
from isn_tools.accept.session import Session

_FAULTY = {cause.value: cause for cause in Cause if cause not in (Cause.UNUSED, Cause.DRAINED)}


def usual_mtu(session: Session, nics: Collection[int]) -> int:
    """Of two that are equally common, the smaller is the likelier mistake."""
    counts = Counter(min(session.nics[nic][1].mtu, 65535) for nic in nics)
    return max(counts, key=lambda mtu: (counts[mtu], mtu))


def describe(session: Session, nics: Collection[int]) -> dict[str, Any]:
    fabric, hosts = session.fabric, dict[str, Any]()
    for nic in sorted(nics):
        (machine, interface), port = session.nics[nic], fabric.nics[nic]
        software = dict(sorted(machine.software.items()))
        host = hosts.setdefault(port.node, {"name": port.node, "software": software, "nics": []})
        facts = {
            key: getattr(interface, key) or None
            for key in ("mtu", "speed_bps", "driver", "firmware", "rdma_device")
        }
        host["nics"].append(
            {"name": port.name, "ip": interface.ip, "device": interface.name, **facts}
        )
    digest = sha256(dump_topology(fabric.topology).encode()).hexdigest()
    topology = {"name": fabric.topology.name, "sha256": digest, **asdict(summarise(fabric))}
    return {"topology": topology, "hosts": list(hosts.values())}


def differences(environment: dict[str, Any]) -> Iterator[str]:
    """Yield a note for each piece of software that is not the same on all hosts."""
    versions: dict[str, dict[str, dict[str, None]]] = {}
    for host in environment["hosts"]:
        firmware = [(f"{nic['driver']} firmware", nic["firmware"]) for nic in host["nics"]]
        for name, version in (*host["software"].items(), *firmware):
            versions.setdefault(name, {}).setdefault(version or "unknown", {})[host["name"]] = None
    for name, hosts in versions.items():
        if len(hosts) > 1:
            usual, *rest = sorted(hosts, key=lambda version: -len(hosts[version]))
            odd = "; ".join(f"{version} on {some(list(hosts[version]))}" for version in rest)
            yield f"{name} is {usual} on {counted(len(hosts[usual]), 'host')}, but {odd}"


def why_no_rdma(session: Session, nics: Collection[int]) -> str:
    by_cause: dict[str, list[str]] = {}
    for nic in sorted(nics):
        interface = session.nics[nic][1]
        if cause := interface.why_no_rdma if interface.rdma_device else "it has no RoCEv2 device":
            by_cause.setdefault(cause[:200], []).append(session.fabric.nic_names[nic])
    return "; ".join(f"{some(names, 3)}: {cause}" for cause, names in list(by_cause.items())[:3])


def nic_faults(session: Session, nics: Collection[int], mtu: int) -> Iterator[Blame]:
    fabric = session.fabric
    for nic in sorted(nics):
        interface, link = session.nics[nic][1], int(fabric.graph.nic_link[nic])
        name, both = fabric.nics[nic], frozenset((link, link ^ 1))
        if min(interface.mtu, 65535) != mtu:
            yield Blame(Symptom(MTU, f"{name} has MTU {interface.mtu:,}, not {mtu:,}"), both)
        elif 0 < interface.speed_bps < 0.99 * (rate_bps := fabric.graph.capacity_bps[link]):
            speeds = f"{format_rate(interface.speed_bps)}, not {format_rate(rate_bps)}"
            yield Blame(Symptom(ENVIRONMENT, f"{name} runs at {speeds}"), both)


def link_faults(session: Session) -> Iterator[Blame]:
    """Yield what the controller knows. A miswired cable's state says nothing more."""
    names, wrong = session.fabric.port_names, session.miswired
    for cable in sorted({link // 2 for link in wrong}):
        ends = [link for link in (2 * cable, 2 * cable + 1) if link in wrong]
        text = "; ".join(f"{names[link]} leads to {wrong[link]}" for link in ends)
        yield Blame(Symptom(CABLING, text), frozenset((2 * cable, 2 * cable + 1)))
    for cable, state in sorted(session.out_of_service.items()):
        both = frozenset((2 * cable, 2 * cable + 1))
        if state in _FAULTY and both.isdisjoint(wrong):
            yield Blame(Symptom(LINKS, f"it is {WHY_OUT[_FAULTY[state]]}"), both)


def missing_agents(session: Session, wanted: Collection[int]) -> Symptom | None:
    if missing := [
        session.fabric.nic_names[nic] for nic in sorted(wanted) if nic not in session.nics
    ]:
        cure = "run `isn-agent serve` there, or name the other hosts with --hosts"
        return Symptom(COVERAGE, f"no agent has the address of {some(missing)}; {cure}")
    return None
