"""This host's RDMA ports and their GIDs, as sysfs shows them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

#: A GID table has up to 1,024 entries and is filled from the start. After so many unused ones, the
#: rest are taken to be unused too.
_UNUSED_GIDS = 16


class Gid(NamedTuple):
    number: int
    interface: str
    #: Its IPv4 address, if it is one and is for RoCEv2. ISN can do nothing with any other.
    address: str


class RdmaPort(NamedTuple):
    device: str
    number: int
    driver: str
    is_ethernet: bool
    is_up: bool
    gids: list[Gid]


def devices_folder() -> Path:
    return Path(os.environ.get("SYSFS_PATH") or "/sys", "class/infiniband")  # as libibverbs has it


def rdma_ports() -> list[RdmaPort]:
    found = []
    for folder in sorted(devices_folder().glob("*/ports/*")):
        device = folder.parents[1]
        driver = device / "device/driver"
        port = RdmaPort(
            device.name,
            int(folder.name),
            driver.resolve().name if driver.is_symlink() else _read(device / "node_desc"),
            _read(folder / "link_layer") == "Ethernet",
            "ACTIVE" in _read(folder / "state"),
            list(gids_of(folder)),
        )
        found.append(port)
    return found


def sent_bytes(port: RdmaPort) -> int:
    """Return 0 for a port that has no counter. It counts words of four bytes."""
    words = _read(devices_folder() / f"{port.device}/ports/{port.number}/counters/port_xmit_data")
    return 4 * int(words) if words.isdecimal() else 0


def gids_of(port: Path) -> Iterator[Gid]:
    number = unused = 0
    while unused < _UNUSED_GIDS:
        if interface := _read(port / f"gid_attrs/ndevs/{number}"):
            address = None
            if _read(port / f"gid_attrs/types/{number}") == "RoCE v2":
                with suppress(ValueError):
                    address = IPv6Address(_read(port / f"gids/{number}")).ipv4_mapped
            yield Gid(number, interface, str(address or ""))
        else:
            unused += 1
        number += 1


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # as for an unused GID
        return ""
