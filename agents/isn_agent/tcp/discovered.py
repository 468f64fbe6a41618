"""A TCP connection of a program that knows nothing of ISN."""

from contextlib import suppress

from isn_agent.flows.flow import HostFlow
from isn_agent.flows.progress import Progress
from isn_agent.linux.egress import Ends, Selectors
from isn_agent.linux.processes import Holder, borrowed
from isn_agent.protocol import Message
from isn_agent.tcp.connections import MSS, SENT, UID, Reading, bound_device, progress
from isn_agent.tcp.discovery import NicShare
from isn_common.framing import Framing


class DiscoveredFlow(HostFlow):
    """All such flows are read at once, into `reading`, and capped at once, from `cap_bps`."""

    def __init__(
        self, ends: Ends, reading: Reading, holder: Holder | None, overhead: int, now: float
    ) -> None:
        self.ends = ends
        self.reading = reading
        self.holder = holder
        self.selectors = _selectors(reading, holder)
        self.framing = Framing(reading[MSS], overhead)
        self.share = NicShare(ends.src, reading[SENT])
        self.may_pace = False
        self.cap_bps: float | None = None
        self.busy_at = now
        facts: Message = {
            "id": f"seen/{ends.src}:{ends.src_port}-{ends.dst}:{ends.dst_port}",
            "ack_ratio": self.framing.ack_ratio,
            "discovered": True,
        }
        super().__init__(ends._asdict() | facts, now)

    def progress(self) -> Progress:
        return progress(self.reading)

    def set_rate(self, payload_bps: float | None) -> None:
        self.cap_bps = payload_bps

    def move(self, shares: dict[int, float]) -> None:
        """It cannot reconnect, and so is given no port but its own. Pins move it."""


def _selectors(reading: Reading, holder: Holder | None) -> Selectors:
    """The kernel's table shows ordinary users no mark, so ask the socket itself if possible."""
    if holder:
        with suppress(OSError), borrowed(holder) as sock:
            return Selectors.of(sock)
    return Selectors(reading[UID], bound_device(reading))
