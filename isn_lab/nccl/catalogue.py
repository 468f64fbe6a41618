"""The NCCL workloads: their jobs, and how much each pattern sends in a turn."""

import math
from collections import Counter
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_lab.choices import Ring, Workload
from isn_lab.nccl.patterns import MESSAGE_BYTES, streams
from isn_lab.workloads.catalogue import rails

_PATTERNS = {
    Workload.NCCL_RING: ["ring"],
    Workload.NCCL_ALLTOALL: ["alltoall"],
    Workload.NCCL_MIXED: ["ring", "tree", "alltoall"],
    Workload.NCCL_TWO_JOBS: ["ring"],
}
_MIXED_STAGGER_SECONDS = 2.0
#: NCCL_IB_TIMEOUT is an exponent: a queue pair sends again after this unit times two to its power.
_TIMEOUT_UNIT_SECONDS, _NCCL_DEFAULT_TIMEOUT = 4.096e-6, 20
#: By how much collisions may stretch the wait for an ACK.
_TIMEOUT_MARGIN = 8


class Plan(NamedTuple):
    #: By job name: a communicator for each rail, as its NICs in rank order.
    jobs: dict[str, list[list[int]]]
    patterns: list[str]
    #: Ranks start up to this far apart.
    stagger_seconds: float
    #: Of the slowest NIC.
    line_bps: float

    @property
    def divisor(self) -> int:
        """Bus bandwidth is all payload over the time, divided by this: the ranks of all jobs."""
        return sum(len(nics) for job in self.jobs.values() for nics in job)

    def round_seconds(self, pattern: str) -> float:
        """Return how long the busiest NIC takes to send one message on each connection."""
        size = max(len(nics) for job in self.jobs.values() for nics in job)
        busiest = max(Counter(stream.sender for stream in streams(pattern, size)).values())
        return 8 * MESSAGE_BYTES * busiest / self.line_bps

    def messages(self, pattern: str, seconds: float) -> int:
        """Return how many, on each connection, last about this long when nothing collides."""
        return max(1, round(seconds / self.round_seconds(pattern)))

    def payload_bytes(self, job: str, pattern: str, messages: int) -> int:
        connections = sum(len(streams(pattern, len(nics))) for nics in self.jobs[job])
        return connections * messages * MESSAGE_BYTES

    def ib_timeout(self) -> int:
        """Return NCCL's default, or more where the slow links alone would cause timeouts."""
        seconds = _TIMEOUT_MARGIN * max(map(self.round_seconds, self.patterns))
        return max(_NCCL_DEFAULT_TIMEOUT, math.ceil(math.log2(seconds / _TIMEOUT_UNIT_SECONDS)))


def plan(fabric: Fabric, workload: Workload, ring: Ring) -> Plan:
    if ring is Ring.FABRIC:
        raise InputError("--ring fabric is SynCCL's; for NCCL, choose crossing or leaf")
    by_rail = rails(fabric, ring)
    jobs = {workload.value: by_rail}
    if workload is Workload.NCCL_TWO_JOBS:
        if min(map(len, by_rail)) < 4:
            raise InputError(f"{workload.value} needs four hosts")
        halves = [_halves(fabric, nics) for nics in by_rail]
        jobs = {"first": [half[0] for half in halves], "second": [half[1] for half in halves]}
    graph = fabric.graph
    rate_bps = min(graph.capacity_bps[graph.nic_link[nics]].min() for nics in by_rail)
    stagger_seconds = _MIXED_STAGGER_SECONDS if workload is Workload.NCCL_MIXED else 0.0
    return Plan(jobs, _PATTERNS[workload], stagger_seconds, float(rate_bps))


def _halves(fabric: Fabric, nics: list[int]) -> tuple[list[int], list[int]]:
    """Deal each leaf's NICs to two jobs in turn, and keep their order."""
    graph = fabric.graph
    by_leaf = sorted(nics, key=lambda nic: graph.head[graph.nic_link[nic]])
    first = set(by_leaf[::2])
    return [nic for nic in nics if nic in first], [nic for nic in nics if nic not in first]
