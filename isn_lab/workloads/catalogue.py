"""The workloads: who takes part, in what order, and what they do.

Sizes follow from the link rate, so that a workload lasts about `seconds` on any fabric when nothing
collides. Hosts with several NICs run a copy of it on each rail at once.
"""

from collections import Counter
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_lab.choices import Interconnect, Ring, Workload
from isn_lab.workloads.programs import Step

HEAVY_WEIGHT = 3.0
_BARRIER = Step("barrier")


class Team(NamedTuple):
    """One communicator: its NICs in rank order, and its steps."""

    job: str
    nics: list[int]
    warmup: list[Step]
    steps: list[Step]
    weight: float = 1.0

    @property
    def payload_bytes(self) -> float:
        return sum(step.payload_bytes(len(self.nics)) for step in self.steps)


class Schedule(NamedTuple):
    teams: list[Team]
    #: Bandwidth is all payload over the time, divided by this: the ranks, for one collective.
    divisor: int
    #: The raw link rate that the bandwidth is compared with.
    line_bps: float


def rails(fabric: Fabric, ring: Ring) -> list[list[int]]:
    """Return each rail's live NICs: leaf by leaf, or with neighbours far apart."""
    graph = fabric.graph
    by_rail: dict[int, list[int]] = {}
    for nics in fabric.host_nics.values():
        for rail, nic in enumerate(nics):
            if graph.nic_link[nic] >= 0 and graph.capacity_bps[graph.nic_link[nic]]:
                by_rail.setdefault(rail, []).append(nic)

    def pods(nic: int) -> list[int]:
        return list(graph.pod[1:, graph.head[graph.nic_link[nic]]].tolist())

    def deal(nics: list[int]) -> list[int]:
        for tier in range(graph.tiers - 1):
            turn: Counter[int] = Counter()
            place = {}
            for nic in nics:
                turn[pods(nic)[tier]] += 1
                place[nic] = turn[pods(nic)[tier]]
            nics = sorted(nics, key=place.__getitem__)
        return nics

    ordered = [sorted(nics, key=lambda nic: pods(nic)[::-1]) for nics in by_rail.values()]
    ordered = [nics for nics in ordered if len(nics) > 1]
    if not ordered:
        raise InputError(f"{fabric.topology.name} needs two connected hosts to run a workload")
    for nics in ordered:
        if apart := [nic for nic in nics if pods(nic)[-1] != pods(nics[0])[-1]]:
            raise InputError(fabric.why_unreachable(nics[0], apart[0]))
    return [nics if ring is Ring.LEAF else deal(nics) for nics in ordered]


def libraries(fabric: Fabric) -> dict[int, str]:
    """Return each NIC's library in a job of two islands: half of the hosts each, leaf by leaf."""
    by_rail = rails(fabric, Ring.LEAF)
    if min(map(len, by_rail)) < 4:
        raise InputError(f"two islands need four hosts, and {fabric.topology.name} has fewer")
    return {
        nic: "gloo" if 2 * i < len(nics) else "mpi"
        for nics in by_rail
        for i, nic in enumerate(nics)
    }


def schedule(
    fabric: Fabric, workload: Workload, ring: Ring, seconds: float, islands: Interconnect | None
) -> Schedule:
    teams, line_bps = [], 0.0
    for nics in (by_rail := rails(fabric, ring)):
        rates = fabric.graph.capacity_bps[fabric.graph.nic_link[nics]].tolist()
        to_one = workload in (Workload.INCAST, Workload.TWO_JOBS)
        rate_bps = rates[0] if to_one else min(rates)
        if islands is Interconnect.PRIVATE:
            # Each way, the buffer crosses once, on the smaller island's NICs.
            rate_bps *= len(nics) // 2 * 2 * (len(nics) - 1) / len(nics)
        teams += _teams(workload, nics, rate_bps, seconds)
        # A pipeline's two ends each send half of what the others do.
        ends = workload is Workload.PIPELINE and len(nics) > 2
        line_bps += rate_bps * (1 if to_one else len(nics) - ends)
    collective = workload in (Workload.ALLREDUCE, Workload.ALLTOALL)
    divisor = sum(map(len, by_rail)) if collective else 1
    return Schedule(teams, divisor, line_bps / divisor)


def _step(operation: str, ranks: int, rate_bps: float, seconds: float, each: float = 1.0) -> Step:
    """Return operations of about `each` seconds that keep a link busy for `seconds` in all."""
    repeat = max(1, round(seconds / each))
    busiest = Step(operation, 1).payload_bytes(ranks) / (1 if operation == "gather" else ranks)
    if operation == "pipeline":
        busiest = Step(operation, 1).payload_bytes(min(ranks, 3)) / 2
    elements = rate_bps / 8 * seconds / repeat / busiest
    return Step(operation, max(1, round(elements / ranks)) * ranks, repeat)


def _teams(workload: Workload, nics: list[int], rate_bps: float, seconds: float) -> list[Team]:
    def step(operation: str, seconds: float, each: float = 1.0, ranks: int = len(nics)) -> Step:
        return _step(operation, ranks, rate_bps, seconds, each)

    if workload is Workload.TWO_JOBS:
        if (senders := (len(nics) - 1) // 2) == 0:
            raise InputError("two-jobs needs three hosts")

        def burst(share: float) -> list[Step]:
            return [step("gather", 2 * seconds * share, ranks=senders + 1), _BARRIER]

        warmup = [step("gather", 0.25, ranks=senders + 1), _BARRIER]
        pausing = [*burst(0.2), Step("compute", seconds / 2), *burst(0.1)]
        return [
            Team("heavy", nics[: senders + 1], warmup, pausing, HEAVY_WEIGHT),
            Team("light", [nics[0], *nics[senders + 1 : 2 * senders + 1]], warmup, burst(0.7)),
        ]
    if workload is Workload.PHASES:
        cycle = [
            Step("compute", 0.2),
            step("all_reduce", 0.5),
            Step("all_reduce", 256, 10),
            step("all_to_all", 0.5),
            step("gather", 0.3),
            step("all_reduce", 0.3),
        ]
        return [
            Team(
                "phases", nics, [_BARRIER, *cycle[1:], _BARRIER], cycle * max(1, round(seconds / 2))
            )
        ]
    operation = {"allreduce": "all_reduce", "alltoall": "all_to_all", "incast": "gather"}
    name = operation.get(workload.value, workload.value)
    warmup = [_BARRIER, step(name, 0.5), _BARRIER]
    return [Team(workload.value, nics, warmup, [step(name, seconds)])]
