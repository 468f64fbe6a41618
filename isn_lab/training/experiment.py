"""Training under each mode and pairing of speeds, beside each island alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Topology
from isn_lab.choices import MODES, Interconnect, Ring, Workload
from isn_lab.results.run import balance, link_loads
from isn_lab.testbed.adapt import one_switch
from isn_lab.testbed.counters import Counters, glance
from isn_lab.testbed.network import LinkSettings, Network
from isn_lab.testbed.process_group import Member, ProcessGroup, hear_all, require_islands, tell_all
from isn_lab.testbed.sandbox import sandboxed
from isn_lab.testbed.services import Services
from isn_lab.training.job import EXCHANGE_SHARE, SAMPLES_PER_RANK, Group, Lesson
from isn_lab.workloads.catalogue import libraries, rails, schedule

_FIRST_PORT = 20_000


@dataclass(frozen=True)
class Training:
    topology: Topology
    modes: list[str]
    #: Of the MPI island's ranks; the Gloo island's is 1.
    speeds: list[float]
    seeds: int
    steps: int
    #: What a step's compute takes when the batch is divided by speed.
    step_seconds: float
    interconnect: Interconnect
    links: LinkSettings


@dataclass
class TrainingRun:
    mode: str
    seed: int
    speed: float
    #: Whether the batch was divided by measured speed, or evenly.
    balanced: bool
    batch_sizes: list[int]
    samples_per_second: float
    #: The sum of each island's alone.
    alone_samples_per_second: float
    training_efficiency: float
    #: Over what the timed waits alone would allow.
    compute_share: float
    #: Of one all-reduce of all gradients, with nothing beside it.
    exchange_seconds: float
    #: The part of a step that it would be if it were not overlapped.
    unhidden_share: float
    line_rate_share: float
    busiest_over_mean: float | None
    jain_index: float | None
    communication_efficiency: float | None = None


class _Timed(NamedTuple):
    samples_per_second: float
    batch_sizes: list[int]
    spent: Counters
    #: The slowest rank's wait in a step.
    compute_seconds: float


class _Ideal(NamedTuple):
    exchange_seconds: float


def run_training(training: Training) -> Iterator[str | TrainingRun]:
    """Yield what is being done, and each run."""
    require_islands()
    of_nic = libraries(fabric := Fabric(training.topology))
    nics = rails(fabric, Ring.LEAF)[0]
    ranks = {nic: of_nic[nic] for nic in nics}
    plan = schedule(fabric, Workload.ALLREDUCE, Ring.LEAF, 1.0, training.interconnect)
    full_link_bytes_per_second = plan.line_bps / 8 * len(nics) / (2 * (len(nics) - 1))
    size = round(full_link_bytes_per_second * training.step_seconds * EXCHANGE_SHARE)
    ideal = 0.0
    for function in (_on_one_switch, _on_the_fabric):
        with sandboxed(function, training, ranks, size) as events:
            for event in events:
                if isinstance(event, _Ideal):
                    ideal = event.exchange_seconds
                    continue
                if isinstance(event, TrainingRun):
                    event.communication_efficiency = ideal / event.exchange_seconds
                yield event


class _School:
    """The ranks of both islands, which stay from run to run because PyTorch is slow to start."""

    def __init__(
        self, training: Training, topology: Topology, ranks: dict[int, str], size: int
    ) -> None:
        self.network = Network(Fabric(topology), training.links)
        self.services = Services(self.network, None)
        self.services.start(0)
        self.process_group = ProcessGroup(self.network, self.services, training.interconnect)
        members = [Member(nic, {}, library) for nic, library in ranks.items()]
        lines = self.process_group.enlist("isn_lab.training.rank", [members])
        self._lines: dict[int, Connection] = dict(zip(ranks, lines, strict=True))
        self._training, self._ranks, self._size = training, ranks, size
        self._ports = count(_FIRST_PORT)

    @contextmanager
    def group(self, nics: Sequence[int], environment: dict[str, str]) -> Iterator[float]:
        """Give the seconds that the gradients' all-reduce takes."""
        addresses, lines = self.network.fabric.addresses, [self._lines[nic] for nic in nics]
        url = f"tcp://{addresses[nics[0]]}:{next(self._ports)}"
        for rank, (nic, line) in enumerate(zip(nics, lines, strict=True)):
            own = environment | {"SYNCCL_ADDRESS": addresses[nic], "SYNCCL_ALGORITHM": "islands"}
            line.send(Group(url, rank, len(nics), self._size, own))
        yield max(hear_all(lines))
        tell_all(lines, "leave")
        hear_all(lines)
        self.services.wait_until_unused()

    def train(self, nics: Sequence[int], mpi_speed: float, balanced: bool) -> _Timed:
        training, lines = self._training, [self._lines[nic] for nic in nics]
        shares = [SAMPLES_PER_RANK * (mpi_speed if self._ranks[n] == "mpi" else 1) for n in nics]
        batch_size = round(sum(shares))
        for line, share in zip(lines, shares, strict=True):
            line.send(Lesson(batch_size, share / training.step_seconds, balanced, training.steps))
        hear_all(lines)
        before = glance(self.network)
        reports = hear_all(lines)
        rate = batch_size * training.steps / max(report["seconds"] for report in reports)
        sizes, spent = reports[0]["batch_sizes"], glance(self.network).since(before)
        longest = max(size / share for size, share in zip(sizes, shares, strict=True))
        return _Timed(rate, sizes, spent, longest * training.step_seconds)


def _on_one_switch(training: Training, ranks: dict[int, str], size: int) -> Iterator[str | _Ideal]:
    yield "starting PyTorch on one ideal switch"
    school, times = _School(training, one_switch(training.topology), ranks, size), []
    with school.process_group:
        for enforce in MODES["ideal"].enforce:
            with school.group(list(ranks), MODES["ideal"].environment(enforce)) as seconds:
                times.append(seconds)
    yield _Ideal(min(times))


def _on_the_fabric(
    training: Training, ranks: dict[int, str], size: int
) -> Iterator[str | TrainingRun]:
    yield f"starting PyTorch on {training.topology.name}"
    school, nics = _School(training, training.topology, ranks, size), list(ranks)
    with school.process_group:
        alone = {}
        for library, speeds in (("gloo", [1.0]), ("mpi", training.speeds)):
            yield f"the {library} island alone"
            own = [nic for nic in nics if ranks[nic] == library]
            with school.group(own, MODES["isn"].environment("both")):
                for speed in speeds:
                    alone[library, speed] = school.train(own, speed, False).samples_per_second
        for seed in range(training.seeds):
            if seed:
                school.services.start(seed)
            for mode in training.modes:
                with school.group(nics, MODES[mode].environment(*MODES[mode].enforce)) as exchange:
                    for speed in training.speeds:
                        for balanced in [True, *[False] * (mode == training.modes[-1])]:
                            yield f"{mode}, seed {seed}, speed {speed:g}" + ", even" * (
                                not balanced
                            )
                            timed = school.train(nics, speed, balanced)
                            both = alone["gloo", 1.0] + alone["mpi", speed]
                            step = sum(timed.batch_sizes) / timed.samples_per_second
                            fabric = school.network.fabric
                            yield TrainingRun(
                                mode,
                                seed,
                                speed,
                                balanced,
                                timed.batch_sizes,
                                timed.samples_per_second,
                                both,
                                timed.samples_per_second / both,
                                training.step_seconds / step,
                                exchange,
                                exchange / (exchange + timed.compute_seconds),
                                EXCHANGE_SHARE * training.step_seconds / exchange,
                                *balance(fabric, link_loads(fabric, timed.spent)),
                            )
