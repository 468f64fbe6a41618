"""What a host's agent says of its NICs when it connects, for discovery and for `isn doctor`."""

import socket
import time
from contextlib import suppress

from isn.v1.cabling_pb2 import HostReport
from isn_agent.linux.interfaces import ethernet_interfaces
from isn_agent.linux.nics import speed_bps
from isn_agent.linux.rdma_ports import rdma_ports
from isn_agent.rdma import preload
from isn_agent.rdma.ports import why_not_steerable

_MOST_NICS = 256
_MOST_ADDRESSES = 16
#: With no controller, an agent tries to connect several times a second.
_FRESH_SECONDS = 5.0


class HostReporter:
    def __init__(self) -> None:
        self._report = HostReport()
        self._until = 0.0

    def report(self) -> HostReport:
        if time.monotonic() > self._until:
            self._report = HostReport(name=socket.gethostname(), has_shim=preload.LIBRARY.exists())
            with suppress(OSError):
                _add_nics(self._report)
            self._until = time.monotonic() + _FRESH_SECONDS
        self._report.unix_seconds = time.time()
        return self._report


def _add_nics(report: HostReport) -> None:
    ports = {gid.interface: port for port in rdma_ports() for gid in port.gids}
    interfaces = [interface for interface in ethernet_interfaces() if interface.addresses]
    interfaces.sort(key=lambda interface: interface.name not in ports)
    for interface in interfaces[:_MOST_NICS]:
        nic = report.nics.add(
            name=interface.name.encode(errors="replace").decode(),
            mac=interface.mac.hex(":"),
            addresses=interface.addresses[:_MOST_ADDRESSES],
            speed_bps=speed_bps(interface.name),
        )
        if port := ports.get(interface.name):
            nic.rdma_device = port.device
            nic.why_not_steerable = why_not_steerable(port.driver)
            nic.has_ipv4_gid = any(gid.address in interface.addresses for gid in port.gids)
