"""NICs' pause, ECN and congestion-notification counters. Reading them needs no privileges."""

import asyncio
import fcntl
import re
import socket
from array import array
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from struct import pack, unpack_from

from isn.v1 import evidence_pb2
from isn_agent.linux.interfaces import local_addresses
from isn_agent.linux.rdma_ports import gids_of

_READ_SECONDS = 2.0
_SIOCETHTOOL, _GSTRINGS, _GSTATS, _GSSET_INFO = 0x8946, 0x1B, 0x1D, 0x37
_GET_SETTINGS = 1
_UNKNOWN_SPEEDS = (0xFFFF, 0xFFFFFFFF)
_STATISTICS, _NAME_BYTES = 1, 32
#: The kernel writes as many as the driver has by then, whatever the size of the buffer.
_SPARE_ENTRIES = 1 << 15

#: As mlx5, bnxt_en and ice name them, for the whole link and by priority.
_PAUSES = re.compile(
    r"([rt]x)_(?:pause_ctrl_phy|prio\d_pause|pause_frames|pfc_ena_frames_pri\d"
    r"|priority_\d_xoff\.nic)|link_xoff_([rt]x)\.nic"
)
#: As mlx5, bnxt_re and irdma name them.
_ROCE = {
    "ecn_marked": ("np_ecn_marked_roce_packets", "rx_ecn_marked_pkts", "RxECNMrkd"),
    "notifications_received": ("rp_cnp_handled", "rx_cnp_pkts", "cnpHandled"),
    "notifications_sent": ("np_cnp_sent", "tx_cnp_pkts", "np_cnp_pkts", "cnpSent"),
}


def ethtool(interface: str, request: bytes, answer_bytes: int = 0) -> bytes:
    buffer = array("B", request + bytes(answer_bytes))
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(
            sock, _SIOCETHTOOL, pack("16sP16x", interface.encode(), buffer.buffer_info()[0])
        )
    return buffer.tobytes()


def ask_driver(interface: str, command: int) -> bytes:
    """Return its answer, which is zeros if it has none."""
    with suppress(OSError):
        return ethtool(interface, pack("I", command), 256)
    return bytes(256)


def speed_bps(interface: str) -> float:
    """Return 0 if the driver does not say."""
    low, high = unpack_from("12xH14xH", ask_driver(interface, _GET_SETTINGS))
    megabits: int = high << 16 | low
    return 0 if megabits in _UNKNOWN_SPEEDS else megabits * 1e6


def statistics(interface: str) -> dict[str, int]:
    """Return what `ethtool -S` shows, or raise OSError."""
    sizes = ethtool(interface, pack("=IIQI", _GSSET_INFO, 0, 1 << _STATISTICS, 0))
    room = unpack_from("=I", sizes, 16)[0] + _SPARE_ENTRIES
    names = ethtool(interface, pack("=III", _GSTRINGS, _STATISTICS, 0), room * _NAME_BYTES)
    values = ethtool(interface, pack("=II", _GSTATS, 0), room * 8)
    if (count := unpack_from("=I", names, 8)[0]) != unpack_from("=I", values, 4)[0]:
        raise OSError("its statistics changed while they were read")
    spelt = unpack_from(f"{_NAME_BYTES}s" * count, names, 12)
    return {
        name.partition(b"\0")[0].decode(errors="replace"): value
        for name, value in zip(spelt, unpack_from(f"={count}Q", values, 8), strict=True)
    }


def pauses(found: dict[str, int]) -> dict[str, int]:
    """Return the pause frames among a NIC's statistics.

    Some drivers count a priority's frames in the link's total too, so the larger is taken.
    """
    totals: dict[str, list[int]] = {}
    for name, value in found.items():
        if match := _PAUSES.fullmatch(name):
            field = "pauses_received" if (match[1] or match[2]) == "rx" else "pauses_sent"
            totals.setdefault(field, [0, 0])["pri" in name] += value
    return {field: max(both) for field, both in totals.items()}


def roce_files(interface: str, devices: Path = Path("/sys/class/infiniband")) -> dict[str, Path]:
    """Return the file of each RoCE counter, for the RDMA port that an interface belongs to."""
    for port in devices.glob("*/ports/*"):
        if any(gid.interface == interface for gid in gids_of(port)):
            folder = port / "hw_counters"
            files = ((field, folder / name) for field, names in _ROCE.items() for name in names)
            return {field: file for field, file in files if file.exists()}
    return {}


class _Nic:
    def __init__(self, ip: str, interface: str) -> None:
        self._ip, self._interface = ip, interface
        self._files, self._has_pauses = roce_files(interface), True

    def read(self) -> evidence_pb2.NicCounters:
        counters: dict[str, int] = {}
        if self._has_pauses:
            with suppress(OSError):
                counters = pauses(statistics(self._interface))
                self._has_pauses = bool(counters)
        for field, file in self._files.items():
            with suppress(OSError, ValueError):
                counters[field] = int(file.read_text())
        return evidence_pb2.NicCounters(ip=self._ip, **counters)


class Nics:
    """Reads in a thread, because a driver may have to ask its firmware."""

    def __init__(self) -> None:
        self.latest: list[evidence_pb2.NicCounters] = []
        self._wanted: list[str] = []
        self._nics: dict[str, _Nic] = {}

    def follow(self, addresses: Iterable[str]) -> None:
        self._wanted = list(addresses)

    async def run(self) -> None:
        while True:
            if self._wanted:
                self.latest = await asyncio.to_thread(self._read, self._wanted)
            await asyncio.sleep(_READ_SECONDS)

    def _read(self, addresses: list[str]) -> list[evidence_pb2.NicCounters]:
        for ip in set(addresses) - self._nics.keys():
            with suppress(OSError, KeyError):
                self._nics[ip] = _Nic(ip, socket.if_indextoname(local_addresses()[ip]))
        return [self._nics[ip].read() for ip in addresses if ip in self._nics]
