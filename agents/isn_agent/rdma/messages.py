"""The lines between the shim and the agent: words with spaces between, since C writes them.

After HELLO the shim sends:

    program NAME
    env NAME VALUE
    ask ID FACTS SITE AGE_US IN_INIT BUDGET_US                 before RTR; always answered
    connected ID FACTS LABEL TURN READ_BACK MOVABLE REASON     after RTR; again to a new agent
    ready ID SEND_PSN                                          after RTS
    moved ID PORT ERRNO
    ended ID STATE SEND_PSN RECEIVE_PSN                        STATE is -1 if unknown

The agent sends `label ID LABEL TURN REASON` and `move ID PORT`. FACTS are the words of `Facts`.
A job keeps its shim through an upgrade of the agent, so a change here needs a new HELLO.
"""

from functools import lru_cache
from ipaddress import IPv6Address
from typing import NamedTuple

HELLO = b"verbs 1\n"
MAX_LINE_BYTES = 1024
FACT_WORDS = 12


class Facts(NamedTuple):
    """What a queue pair is connected with. The shim writes `-` for a file that it cannot read."""

    device: str
    port: int
    driver: str
    link_layer: str
    gid_type: str
    #: The GIDs' IPv4 addresses; empty if they are not such.
    src: str
    dst: str
    number: int
    peer_number: int
    path_mtu: int
    #: The flow label that the program set.
    own_label: int
    traffic_class: int

    @classmethod
    def parse(cls, words: list[str]) -> "Facts":
        device, port, driver, link_layer, gid_type, src, dst, *numbers = words
        number, peer, mtu, label, traffic_class = numbers
        return cls(
            device,
            unsigned(port, 8),
            driver,
            link_layer,
            gid_type,
            _ipv4(src),
            _ipv4(dst),
            unsigned(number, 24),
            unsigned(peer, 32) & 0xFFFFFF,
            128 << int(mtu) if mtu in ("1", "2", "3", "4", "5") else 0,
            unsigned(label, 32) & 0xFFFFF,
            unsigned(traffic_class, 8),
        )

    def why_left_alone(self) -> str:
        """Return why ISN has nothing to do with such a queue pair, if that is so."""
        if self.link_layer == "InfiniBand":
            return "it is on InfiniBand"
        if self.gid_type == "-":
            return f"the job cannot read its GID in /sys/class/infiniband/{self.device}"
        if self.gid_type != "RoCE_v2":
            return "its GID is for RoCEv1, which has no UDP port"
        if not self.src or not self.dst:
            return "its GID is not an IPv4 address"
        if self.src == self.dst:
            return "it loops back to its own NIC"
        return ""


def unsigned(word: str, bits: int) -> int:
    if not word.isdecimal() or int(word) >> bits:
        raise ValueError(f"{word!r:.40} is not a number of {bits} bits")
    return int(word)


@lru_cache(maxsize=4096)
def _ipv4(gid: str) -> str:
    if gid == "-":
        return ""
    return str(IPv6Address(gid).ipv4_mapped or "")
