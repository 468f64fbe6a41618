"""How each family of NICs chooses a queue pair's UDP source port, and what it tells of it."""

from typing import NamedTuple

ROCE_PORT = 4791


class Family(NamedTuple):
    follows_label: bool
    #: The most that one queue pair could send; 0 if the driver's PSNs do not count packets.
    max_pps: float


#: 800 Gbit/s in packets of 1,024 bytes.
_HARDWARE_PPS = 100e6
#: By how the name of the device's driver starts, as read from Linux 6.12.
_FAMILIES = {
    ("mlx5", "hns"): Family(True, _HARDWARE_PPS),
    # irdma, under its three Ethernet drivers, gives back the PSNs that the program set.
    ("ice", "i40e", "idpf", "erdma", "mana"): Family(True, 0),
    ("bnxt",): Family(False, _HARDWARE_PPS),
    ("rxe",): Family(True, 2e6),
}


def family_of(driver: str) -> Family:
    for names, family in _FAMILIES.items():
        if driver.startswith(names):
            return family
    return Family(False, 0)


def why_not_steerable(driver: str) -> str:
    if family_of(driver).follows_label:
        return ""
    return f"NICs with the driver {driver} are not known to follow the flow label"


def source_port(label: int, number: int, peer_number: int) -> int:
    """Return the port that Linux derives. With no label, it makes one from the two numbers."""
    if not label:
        product = number * peer_number
        product ^= product >> 20
        product ^= product >> 40
        label = product & 0xFFFFF
    return 0xC000 | ((label & 0x3FFF) ^ (label >> 14))
