"""A workload under several modes and seeds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product

from isn_controller.topology.fabric import Fabric
from isn_controller.topology.model import Topology
from isn_lab.choices import (
    Hashing,
    Interconnect,
    Mode,
    Nics,
    Paths,
    Ring,
    Switching,
    Workload,
    modes_for,
)
from isn_lab.guest.downloads import fetch_machine, fetch_nccl
from isn_lab.nccl import catalogue as nccl
from isn_lab.results.run import Run, balance, is_cpu_bound, link_loads
from isn_lab.testbed.adapt import one_switch
from isn_lab.testbed.counters import peak_memory_bytes
from isn_lab.testbed.network import LinkSettings, Network
from isn_lab.testbed.process_group import require_islands
from isn_lab.testbed.sandbox import sandboxed
from isn_lab.testbed.services import Services
from isn_lab.trial import Outcome, Trial
from isn_lab.workloads.catalogue import Schedule, libraries, rails, schedule


@dataclass(frozen=True)
class Experiment:
    topology: Topology
    #: A shipped workload, or the user's command.
    workload: Workload | list[str]
    modes: list[str]
    seeds: int
    seconds: float = 4.0
    ring: Ring = Ring.CROSSING
    links: LinkSettings = field(default_factory=LinkSettings)
    strategy: str | None = None
    paths: Paths = Paths.STEER
    islands: Interconnect | None = None

    @property
    def title(self) -> str:
        name = self.workload.value if isinstance(self.workload, Workload) else self.workload[0]
        routed = {Switching.ROUTED: "routed ", Switching.BGP: "BGP "}.get(self.links.switching, "")
        crc = ", hashed by CRC" if self.links.hashing is Hashing.CRC else ""
        name += f" across islands ({self.islands.value} interconnect)" if self.islands else ""
        return f"{name} on {routed}{self.topology.name}{crc}"

    @property
    def is_roce(self) -> bool:
        return self.links.nics is Nics.ROCE

    @property
    def transport(self) -> str:
        return "Soft-RoCE" if self.is_roce else self.links.congestion_control.upper()

    def mode(self, name: str) -> Mode:
        return modes_for(self.links.nics)[name]


def run_experiment(experiment: Experiment, progress: Callable[[str, int], None]) -> list[Run]:
    """Return the runs, by seed and mode. `progress` hears what is next, and how many are done."""
    fabric = Fabric(experiment.topology)
    nics = rails(fabric, experiment.ring)[0]
    if experiment.islands:
        require_islands()
        libraries(fabric)  # too few hosts show before the lab is built
    plan: Schedule | nccl.Plan
    if isinstance(experiment.workload, Workload) and experiment.workload.is_nccl:
        plan = nccl.plan(fabric, experiment.workload, experiment.ring)
    elif isinstance(experiment.workload, Workload):
        plan = schedule(
            fabric, experiment.workload, experiment.ring, experiment.seconds, experiment.islands
        )
    else:
        plan = Schedule([], 1, float(fabric.graph.capacity_bps[fabric.graph.nic_link[nics]].sum()))
    if experiment.is_roce:
        fetch_machine(lambda step: progress(step, 0))
    if isinstance(plan, nccl.Plan):
        fetch_nccl(lambda step: progress(step, 0))
    runs: list[Run] = []
    for topology, modes in (
        (experiment.topology, [mode for mode in experiment.modes if mode != "ideal"]),
        (one_switch(experiment.topology), [mode for mode in experiment.modes if mode == "ideal"]),
    ):
        if modes:
            with sandboxed(_measure, experiment, topology, modes, plan, nics) as events:
                for event in events:
                    if isinstance(event, Run):
                        runs.append(event)
                    else:
                        progress(event, len(runs))
    ideal = {run.seed: run.busbw_bps for run in runs if run.mode == "ideal"}
    for run in runs:
        if ideal.get(run.seed):
            run.efficiency = run.busbw_bps / ideal[run.seed]
    return sorted(runs, key=lambda run: (run.seed, experiment.modes.index(run.mode)))


def _measure(
    experiment: Experiment,
    topology: Topology,
    modes: list[str],
    plan: Schedule | nccl.Plan,
    nics: list[int],
) -> Iterator[str | Run]:
    yield "building the network"
    network = Network(Fabric(topology), experiment.links)
    # Without the shim, NCCL has no use for an agent, which is slow to start in the guest.
    agents = isinstance(plan, Schedule) or any(experiment.mode(mode).steers for mode in modes)
    services = Services(network, experiment.strategy, agents=agents)
    yield "starting the controller (its first start compiles the allocator)"
    if network.guest:
        yield "booting the virtual machine that holds the NICs"
    for seed, mode in product(range(experiment.seeds), modes):
        if mode == modes[0] and (seed == 0 or len(topology.switches) > 1):
            services.start(seed)
        yield f"{mode}, seed {seed}"
        outcomes = []
        for enforce in experiment.mode(mode).enforce:
            settings = experiment.mode(mode).environment(enforce)
            settings["SYNCCL_RING"] = "fabric" if experiment.ring is Ring.FABRIC else "rank"
            settings |= {"ISN_PATHS": experiment.paths.value, "ISN_LAB_MODE": mode}
            trial = Trial(network, services, settings, experiment.islands)
            if isinstance(plan, nccl.Plan):
                shim = experiment.mode(mode).steers
                outcomes.append(trial.run_nccl(plan, experiment.seconds, seed, shim))
            elif isinstance(experiment.workload, Workload):
                outcomes.append(trial.run_schedule(plan, seed))
            else:
                outcomes.append(trial.run_command(experiment.workload, nics, seed))
            services.wait_until_unused()
        best = max(outcomes, key=lambda outcome: outcome.payload_bytes / outcome.seconds)
        yield _run(
            mode, seed, best, plan, network.fabric, peak_memory_bytes(services.controller_pid)
        )


def _run(
    mode: str, seed: int, outcome: Outcome, plan: Schedule | nccl.Plan, fabric: Fabric, memory: int
) -> Run:
    spent = outcome.spent
    busbw_bps = 8 * outcome.payload_bytes / outcome.seconds / plan.divisor
    loads = link_loads(fabric, spent)
    busiest_over_mean, jain_index = balance(fabric, loads)
    vswitchd_cpu = spent.vswitchd_cpu_seconds / spent.seconds
    machine_cpu = max(0.0, 1 - spent.idle_seconds / spent.seconds)
    return Run(
        mode=mode,
        seed=seed,
        seconds=outcome.seconds,
        busbw_bps=busbw_bps,
        line_rate_share=busbw_bps / plan.line_bps,
        drops=spent.drops,
        warmup_drops=outcome.warmup_drops,
        busiest_over_mean=busiest_over_mean,
        jain_index=jain_index,
        vswitchd_cpu=vswitchd_cpu,
        machine_cpu=machine_cpu,
        cpu_bound=is_cpu_bound(vswitchd_cpu, machine_cpu, max(loads.values())),
        confirm_seconds=outcome.confirm_seconds,
        controller_memory_bytes=memory,
        link_load=loads,
        shares_bps=outcome.shares_bps or {},
        phases_bps=outcome.phases_bps or {},
        jobs_bps=outcome.jobs_bps or {},
        warmup_seconds=outcome.warmup_seconds,
        **(outcome.census._asdict() if outcome.census else {}),
    )
