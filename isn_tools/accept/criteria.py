"""What a test sends, and what counts as passing."""

from dataclasses import dataclass

ENVIRONMENT, CABLING, LINKS = "environment", "cabling", "link state"
CONNECTIVITY, LOSS, MTU, ACCURACY = "connectivity", "packet loss", "MTU", "data accuracy"
LATENCY, BANDWIDTH = "latency", "pair bandwidth"
BISECTION, COLLECTIVE, COVERAGE = "bisection", "all-reduce", "coverage"
CHECKS = (
    *(ENVIRONMENT, CABLING, LINKS, CONNECTIVITY, LOSS, MTU, ACCURACY),
    *(LATENCY, BANDWIDTH, BISECTION, COLLECTIVE, COVERAGE),
)


@dataclass(frozen=True)
class Criteria:
    seconds: float
    packets: int
    port: int
    #: Connections a path. This and the next are 0 to have them chosen.
    streams: int
    mtu: int
    #: Shares are from 0 to 1, and of what the topology's rates allow.
    max_loss: float
    max_p99_seconds: float
    min_bandwidth: float
    min_throughput: float
    #: Whether bulk traffic is RDMA. With None it is if all NICs can send that.
    rdma: bool | None = None
    #: RDMA's. With None it is that of each NIC's last job.
    traffic_class: int | None = None
