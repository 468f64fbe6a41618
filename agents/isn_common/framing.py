"""Between payload rates, which sockets count, and wire rates, which the controller does."""

from typing import NamedTuple

#: Ethernet's header, checksum, preamble and gap.
ETHERNET_OVERHEAD_BYTES = 38
USUAL_MSS = 1448
_IP_TCP_BYTES = 52  # with timestamps


class Framing(NamedTuple):
    mss: int
    overhead_bytes: int

    @classmethod
    def of_mtu(cls, mtu: int, overhead_bytes: int) -> "Framing":
        return cls(mtu - _IP_TCP_BYTES, overhead_bytes)

    @property
    def payload_share(self) -> float:
        return self.mss / (self.mss + _IP_TCP_BYTES + self.overhead_bytes)

    @property
    def ack_ratio(self) -> float:
        """Wire bits that return for each bit sent, at one ACK for two segments."""
        return (1 - self.payload_share) / 2
