"""A router that hashes with a real CRC, as switch silicon does.

A CRC is the XOR of one constant for each set bit of its input, so nftables computes it with a rule
for each bit. Its lowest bits mark the packet, and the mark picks one of the routing tables that
`buckets` fills.
"""

import subprocess
import sys

from isn_controller.allocator.crc import FIELD_BYTES, Crc
from isn_controller.errors import UnavailableError
from isn_lab.testbed import buckets
from isn_lab.testbed.linux import inside, run
from isn_lab.testbed.requirements import require_packages

#: Where nftables finds each field: its header, and its first bit there.
_PLACES = {
    "src_ip": "@nh,96",
    "dst_ip": "@nh,128",
    "protocol": "@nh,72",
    "src_port": "@th,0",
    "dst_port": "@th,16",
}
#: Polynomial and width, for odd and even tiers. One CRC in both would polarise them.
_CRCS = {1: (0x1021, 16), 0: (0x04C11DB7, 32)}


class CrcHash:
    def __init__(self, pid: int, tier: int) -> None:
        require_packages({"nftables": ("nft",)})
        self._pid = pid
        self._tier = tier
        self._follower: subprocess.Popen[bytes] | None = None

    def start(self, seed: int) -> None:
        """The seed varies the CRC's first value, and the order of the next hops."""
        polynomial, width = _CRCS[self._tier % 2]
        crc = Crc(polynomial, seed % (1 << width), tuple(FIELD_BYTES), width)
        run(inside(self._pid, ["nft", "-f", "-"]), _rules(crc))
        if self._follower:
            self._follower.terminate()
            self._follower.communicate()
        command = inside(self._pid, [sys.executable, "-m", buckets.__name__, str(seed)])
        self._follower = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self._follower.stdout
        if not self._follower.stdout.readline():
            raise UnavailableError("a router's tables for --hash crc could not be filled")


def _rules(crc: Crc) -> list[str]:
    blank = crc.of_header({})
    lines = [
        "flush ruleset",
        "table ip crc { chain hash { type filter hook prerouting priority mangle;",
        "meta l4proto != { tcp, udp } return",
        f"meta mark set {buckets.FIRST + blank % buckets.COUNT}",
    ]
    for field, place in _PLACES.items():
        bits = 8 * FIELD_BYTES[field]
        for bit in range(bits):
            if term := (crc.of_header({field: 1 << bit}) ^ blank) % buckets.COUNT:
                lines.append(f"{place},{bits} & {1 << bit} != 0 meta mark set meta mark xor {term}")
    return [*lines, "}", "}"]
