"""What a host says about itself."""

import fcntl
import platform
import socket
import struct
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from isn.v1 import acceptance_pb2 as pb
from isn_agent.acceptance import perftest
from isn_agent.linux.interfaces import local_addresses
from isn_agent.linux.nics import ask_driver, speed_bps
from isn_agent.linux.rdma_ports import sent_bytes
from isn_common.version import VERSION

_SIOCGIFMTU, _LOOK_SECONDS = 0x8921, 0.3
_GET_DRIVER = 3


def describe(frame_overhead: int) -> pb.Machine:
    machine = pb.Machine(frame_overhead=frame_overhead)
    machine.software.update(
        kernel=platform.release(), python=platform.python_version(), isn=VERSION
    )
    for package in ("grpcio", "numpy"):
        with suppress(PackageNotFoundError):
            machine.software[package] = version(package)
    devices = perftest.rdma_devices()
    before = _sent_bytes(devices)
    time.sleep(_LOOK_SECONDS)
    sent = _sent_bytes(devices) - before
    with socket.socket() as sock:
        for ip, index in local_addresses().items():
            with suppress(OSError):  # it has just gone
                machine.interfaces.append(_interface(sock, socket.if_indextoname(index), ip))
    for interface in machine.interfaces:
        if device := devices.get(interface.ip):
            interface.rdma_device = device.port.device
            interface.why_no_rdma = perftest.why_not_usable(device.port)
        interface.sending_bps = max(sent[interface.name], sent[interface.ip]) * 8 / _LOOK_SECONDS
    return machine


def _sent_bytes(devices: Mapping[str, perftest.RdmaDevice]) -> Counter[str]:
    """By an interface's name; and by its address for RDMA, which the kernel does not see."""
    rows = (line.rpartition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    by_name = {name.strip(): int(counts.split()[8]) for name, _, counts in rows}
    return Counter(by_name | {ip: sent_bytes(device.port) for ip, device in devices.items()})


def _interface(sock: socket.socket, name: str, ip: str) -> pb.Interface:
    """Sysfs would be simpler, but shows the network namespace of whoever mounted it."""
    answer = fcntl.ioctl(sock, _SIOCGIFMTU, struct.pack("16s24x", name.encode()))
    interface = pb.Interface(ip=ip, name=name, mtu=struct.unpack_from("16xi", answer)[0])
    driver, firmware = struct.unpack_from("4x32s32x32s", ask_driver(name, _GET_DRIVER))
    interface.driver, interface.firmware = (
        text.partition(b"\0")[0].decode(errors="replace") for text in (driver, firmware)
    )
    interface.speed_bps = speed_bps(name)
    return interface
