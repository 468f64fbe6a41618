"""What switches can tell one flow from another by."""

from enum import IntEnum
from typing import NamedTuple

#: The controller chooses source ports from here up, which is the range that RoCEv2 can produce.
FIRST_STEERED_PORT = 0xC000
ROCE_PORT = 4791


class Protocol(IntEnum):
    TCP = 6
    UDP = 17


class Header(NamedTuple):
    """The ends are NIC indices; port 0 stands for any."""

    src: int
    dst: int
    protocol: Protocol = Protocol.TCP
    src_port: int = 0
    dst_port: int = 0

    def reversed(self) -> "Header":
        return Header(self.dst, self.src, self.protocol, self.dst_port, self.src_port)
