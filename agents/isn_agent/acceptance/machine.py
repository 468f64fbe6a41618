"""What a host says about itself."""

import ctypes
import fcntl
import platform
import socket
import struct
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from isn.v1 import acceptance_pb2 as pb
from isn_agent.netlink import local_addresses

_SIOCGIFMTU, _SIOCETHTOOL = 0x8921, 0x8946
_GET_SETTINGS, _GET_DRIVER = 1, 3
_UNKNOWN_SPEEDS = (0xFFFF, 0xFFFFFFFF)


def describe(frame_overhead: int) -> pb.Machine:
    machine = pb.Machine(frame_overhead=frame_overhead)
    machine.software.update(kernel=platform.release(), python=platform.python_version())
    for package in ("isn", "grpcio", "numpy"):
        with suppress(PackageNotFoundError):
            machine.software[package] = version(package)
    with socket.socket() as sock:
        for ip, index in local_addresses().items():
            with suppress(OSError):  # it has just gone
                machine.interfaces.append(_interface(sock, socket.if_indextoname(index), ip))
    return machine


def _interface(sock: socket.socket, name: str, ip: str) -> pb.Interface:
    """Sysfs would be simpler, but shows the network namespace of whoever mounted it."""
    answer = fcntl.ioctl(sock, _SIOCGIFMTU, struct.pack("16s24x", name.encode()))
    interface = pb.Interface(ip=ip, name=name, mtu=struct.unpack_from("16xi", answer)[0])
    driver, firmware = struct.unpack_from("4x32s32x32s", _ethtool(sock, name, _GET_DRIVER))
    interface.driver, interface.firmware = (
        text.partition(b"\0")[0].decode(errors="replace") for text in (driver, firmware)
    )
    low, high = struct.unpack_from("12xH14xH", _ethtool(sock, name, _GET_SETTINGS))
    if (megabits := high << 16 | low) not in _UNKNOWN_SPEEDS:
        interface.speed_bps = megabits * 1e6
    return interface


def _ethtool(sock: socket.socket, name: str, command: int) -> bytes:
    """Return the driver's answer, which is zeros if it has none."""
    answer = ctypes.create_string_buffer(struct.pack("I", command), 256)
    with suppress(OSError):
        request = struct.pack("16sP16x", name.encode(), ctypes.addressof(answer))
        fcntl.ioctl(sock, _SIOCETHTOOL, request)
    return answer.raw
