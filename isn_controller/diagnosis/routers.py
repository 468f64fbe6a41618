"""What is amiss with routers: by SNMP, and by the probes that learn their hashes."""

from collections.abc import Iterator

import numpy as np

from isn.v1.diagnosis_pb2 import Concern
from isn_controller.allocator.graph import FloatArray
from isn_controller.controller import Controller
from isn_controller.errors import counted, rounded, some
from isn_controller.routing.port_errors import RISING_SECONDS, Rising
from isn_controller.southbound.driver import RouterStatus
from isn_controller.topology.fabric import Fabric

#: Linux counts a few stray frames as discards.
_DISCARDS_PER_SECOND = 10


def describe_errors(fabric: Fabric, rising: Rising) -> str:
    return (
        f"routers counted {counted(rising.errors, 'error')} in the last {RISING_SECONDS:.0f} s, in "
        f"what {fabric.port_names[rising.link]} sends"
    )


def router_faults(router: RouterStatus) -> Iterator[str]:
    if router.failure:
        yield f"{router.name} {router.failure}"
        return
    if router.missing_ports:
        own = f"; its own have names like {router.some_port}" if router.some_port else ""
        missing = some(router.missing_ports)
        yield f"{router.name} lacks ports that the topology names: {missing}{own}"
    if router.slow_ports:
        yield f"{router.name} runs ports slower than the topology says: {some(router.slow_ports)}"
    if not router.has_counters:
        yield f"{router.name} gives no 64-bit counters, so what it sends is unknown"
    if not router.has_lldp:
        yield f"{router.name} gives no LLDP-MIB, so where its cables lead is unknown"


def router_concerns(routers: list[RouterStatus]) -> Iterator[Concern]:
    for router in routers:
        for text in router_faults(router):
            yield Concern(kind="router", subject=router.name, text=f"router {text}")


def error_concerns(fabric: Fabric, rising_errors: list[Rising]) -> Iterator[Concern]:
    for rising in rising_errors:
        port, cable = fabric.port_names[rising.link], fabric.cable_name(rising.link)
        text = f"link {cable} damages packets: {describe_errors(fabric, rising)}"
        yield Concern(kind="errors", subject=port, text=text, links=[port])


def discard_concerns(fabric: Fabric, per_second: FloatArray) -> Iterator[Concern]:
    links = np.flatnonzero(per_second >= _DISCARDS_PER_SECOND)
    for link in links[np.argsort(-per_second[links], kind="stable")].tolist():
        port, packets = fabric.port_names[link], rounded(per_second[link])
        text = f"{packets} packets a second are discarded on {fabric.link_name(link)}"
        yield Concern(kind="discards", subject=port, text=text, links=[port])


def hash_concerns(controller: Controller) -> Iterator[Concern]:
    switches = controller.fabric.topology.switches
    for switch, own in controller.learning.hashes.items():
        if own.trouble and switches[switch].dpid is None:
            text = f"{own.trouble}; such traffic through it is left to ECMP"
            yield Concern(kind="hash", subject=switches[switch].name, text=text)
    for switch, failure in controller.studies.failures.items():
        text = f"the hash of {switches[switch].name} is not learnt: {failure}"
        yield Concern(kind="hash", subject=switches[switch].name, text=text)
