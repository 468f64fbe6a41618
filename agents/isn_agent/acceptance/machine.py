"""What a host says about itself."""

import fcntl
import platform
import socket
import struct
import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from isn.v1 import acceptance_pb2 as pb
from isn_agent.linux.interfaces import local_addresses
from isn_agent.linux.nics import ethtool

_SIOCGIFMTU, _LOOK_SECONDS = 0x8921, 0.3
_GET_SETTINGS, _GET_DRIVER = 1, 3
_UNKNOWN_SPEEDS = (0xFFFF, 0xFFFFFFFF)


def describe(frame_overhead: int) -> pb.Machine:
    machine = pb.Machine(frame_overhead=frame_overhead)
    machine.software.update(kernel=platform.release(), python=platform.python_version())
    for package in ("isn", "grpcio", "numpy"):
        with suppress(PackageNotFoundError):
            machine.software[package] = version(package)
    before = _sent_bytes()
    time.sleep(_LOOK_SECONDS)
    sent = _sent_bytes() - before
    with socket.socket() as sock:
        for ip, index in local_addresses().items():
            with suppress(OSError):  # it has just gone
                machine.interfaces.append(_interface(sock, socket.if_indextoname(index), ip))
    for interface in machine.interfaces:
        interface.sending_bps = sent[interface.name] * 8 / _LOOK_SECONDS
    return machine


def _sent_bytes() -> Counter[str]:
    rows = (line.rpartition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return Counter({name.strip(): int(counts.split()[8]) for name, _, counts in rows})


def _interface(sock: socket.socket, name: str, ip: str) -> pb.Interface:
    """Sysfs would be simpler, but shows the network namespace of whoever mounted it."""
    answer = fcntl.ioctl(sock, _SIOCGIFMTU, struct.pack("16s24x", name.encode()))
    interface = pb.Interface(ip=ip, name=name, mtu=struct.unpack_from("16xi", answer)[0])
    driver, firmware = struct.unpack_from("4x32s32x32s", _ask(name, _GET_DRIVER))
    interface.driver, interface.firmware = (
        text.partition(b"\0")[0].decode(errors="replace") for text in (driver, firmware)
    )
    low, high = struct.unpack_from("12xH14xH", _ask(name, _GET_SETTINGS))
    if (megabits := high << 16 | low) not in _UNKNOWN_SPEEDS:
        interface.speed_bps = megabits * 1e6
    return interface


def _ask(name: str, command: int) -> bytes:
    """Return the driver's answer, which is zeros if it has none."""
    with suppress(OSError):
        return ethtool(name, struct.pack("I", command), 256)
    return bytes(256)
