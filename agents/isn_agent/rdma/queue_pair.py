"""A connected queue pair: its intent, and what its samples have shown.

It is a `Flow` and no `HostFlow`: it has no byte counts or queue to watch, and takes no rate.
"""

import math

from isn.v1.evidence_pb2 import QueuePairSample
from isn_agent.flows.activity import Activity
from isn_agent.flows.flow import Flow
from isn_agent.protocol import Message
from isn_agent.rdma.messages import Facts
from isn_agent.rdma.netlink import Address, Reading
from isn_agent.rdma.ports import ROCE_PORT, family_of
from isn_agent.rdma.psn import PacketCounter

IDLE_SHARE = 0.001
#: It is idle when a sample shows that it has sent nothing for this long.
LATELY_SECONDS = 5.0
_READY_TO_SEND, _SEND_ERROR, _ERROR = 3, 5, 6
_IDLE, _BUSY = Activity(idle=True), Activity()


class QueuePair(Flow):
    def __init__(self, intent: Message, facts: Facts, uid: int, now: float) -> None:
        roce = {
            "protocol": "PROTOCOL_UDP",
            "dst_port": ROCE_PORT,
            "can_pace": False,
            "ack_ratio": 0,
        }
        ends = {"src": facts.src, "dst": facts.dst, "nic_share": IDLE_SHARE}
        super().__init__(intent | roce | ends)
        self.facts = facts
        self.uid = uid
        self.max_pps = family_of(facts.driver).max_pps
        self.sent = PacketCounter(self.max_pps) if self.max_pps else None
        self.received = PacketCounter(self.max_pps) if self.max_pps else None
        #: None if the kernel does not show the agent its device.
        self.address: Address | None = None
        #: Its packets a second over the last several seconds; None until that is known.
        self.load: float | None = None
        self.idle = True
        self._cannot_send = False
        self.began_at = now
        self.sampled_at: float | None = None
        self.failed_at: float | None = None

    @property
    def activity(self) -> Activity:
        return _IDLE if self.idle else _BUSY

    def observe(self, reading: Reading, now: float, slack: float) -> None:
        self.sampled_at = now
        self._cannot_send = reading.state < _READY_TO_SEND
        if reading.state in (_SEND_ERROR, _ERROR) and self.failed_at is None:
            self.failed_at = now
        if self.sent and self.received:
            self.received.observe(reading.receive_psn, now, slack)
            if not self._cannot_send:  # or it has no send PSN yet
                self.sent.observe(reading.send_psn, now, slack)
            self.idle = _ago(self.sent.moved_at, now) > LATELY_SECONDS
        if self.failed_at is not None:
            self.idle = True

    def is_active(self) -> bool:
        """Tell whether either PSN had moved shortly before the last sample."""
        if not (self.sent and self.received and self.sampled_at) or self.failed_at is not None:
            return False
        return not self.idle or _ago(self.received.moved_at, self.sampled_at) <= LATELY_SECONDS

    def write_sample(self, sample: QueuePairSample, now: float) -> None:
        sample.id = self.intent["id"]
        sample.path_mtu = self.facts.path_mtu
        sample.observed_seconds = now - self.began_at
        sample.ended = self.ended
        if self.sampled_at is None:
            return
        sample.seconds_since_sample = now - self.sampled_at
        if self.failed_at is not None:
            sample.seconds_since_failed = now - self.failed_at
        if self._cannot_send:
            sample.sent_pps = 0
        elif (sent := self.sent) and sent.psn is not None:
            sample.send_psn = sent.psn
            sample.rewinds = sent.rewinds
            sample.sending_pauses = sent.pauses(now)
            if sent.pps is not None:
                sample.sent_pps = sent.pps
            if sent.moved_at is not None:
                sample.seconds_since_sent = now - sent.moved_at
        if (received := self.received) and received.psn is not None:
            sample.receive_psn = received.psn
            sample.receiving_pauses = received.pauses(now)
            if received.pps is not None:
                sample.received_pps = received.pps
            if received.moved_at is not None:
                sample.seconds_since_received = now - received.moved_at
                sample.seconds_before_received = now - received.moved_after


def _ago(then: float | None, now: float) -> float:
    return math.inf if then is None else now - then
