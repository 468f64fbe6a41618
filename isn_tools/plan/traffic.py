"""The flows to be planned, whichever file they came from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_controller.topology.headers import ROCE_PORT, Protocol

MAX_FLOWS = 2_000_000


class Demand(NamedTuple):
    """One connection between two NICs. Zero stands for unknown, unlimited or any."""

    src: int
    dst: int
    job: str
    collective: str
    size_bytes: float = 0.0
    weight: float = 1.0
    demand_bps: float = 0.0
    protocol: Protocol = Protocol.TCP
    src_port: int = 0
    dst_port: int = 0
    max_stripes: int = 0
    protocol_stated: bool = False


@dataclass
class Traffic:
    flows: list[Demand] = field(default_factory=list)
    #: What had to be assumed, as sentences.
    notes: list[str] = field(default_factory=list)
    #: The sender is stock NCCL. It takes no rate, and a collective's flows move in step. A flow
    #: with no size then sends the part of the usual size that its weight gives.
    closed_library: bool = False
    #: Queue pairs a connection, if a log states that.
    queue_pairs: int = 0
    #: By job, where that is known: its hosts in the order of their ranks.
    hosts: dict[str, list[str]] = field(default_factory=dict)
    #: By job, where it is stated: the part of a step that does not wait for the network.
    compute_seconds: dict[str, float] = field(default_factory=dict)

    def assume_roce(self) -> None:
        """Take the flows that name no protocol for RoCE, unless they name another port."""
        count = 0
        for i, flow in enumerate(self.flows):
            ports_fit = flow.dst_port == ROCE_PORT or not (flow.dst_port or flow.src_port)
            if ports_fit and not flow.protocol_stated:
                self.flows[i] = flow._replace(protocol=Protocol.UDP, dst_port=ROCE_PORT)
                count += 1
        if count:
            self.notes.append(
                f"Flows that name no protocol ({count:,}) are taken to be RoCE: UDP to port "
                f"{ROCE_PORT}. For others, give the columns protocol and dst_port."
            )

    def add(self, flow: Demand) -> None:
        if len(self.flows) == MAX_FLOWS:
            raise InputError(f"more than {MAX_FLOWS:,} flows, which is the limit")
        self.flows.append(flow)
