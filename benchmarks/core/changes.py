"""What one small change costs, beside many flows.

The cost is the daemon's CPU time from the request until it is idle again, less what it uses when
idle. So work that is put off until after the answer, such as storing, still counts.
"""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.core import workload
from benchmarks.core.agents import Agents
from benchmarks.core.comparison import Comparison, Release
from benchmarks.core.daemon import PATIENCE_SECONDS, Daemon
from isn.v1.flow_pb2 import Activity
from isn.v1.operator_pb2 import DrainRequest

REPEATS = 5
ADMITTING = "admitting 64 flows"
ACTIVITY = "one change of activity"
DRAINING = "one drained link"
#: No agent renews here, so that a cost holds nothing but its change.
_LONG_LEASE = ("--lease", 3600)
#: The daemon may start on deferred work this long after its answer.
_DEFERRED_SECONDS = 1.0
#: The idle rate wavers, so a smaller cost cannot be told from this.
_RESOLUTION_SECONDS = 1e-4


class Cost(NamedTuple):
    cpu_seconds: float
    #: Until the answer.
    wall_seconds: float


class Meter:
    def __init__(self, daemon: Daemon, agents: Agents) -> None:
        self._daemon = daemon
        self._agents = agents
        daemon.rest(wait=agents.listen)
        # Each sample is a second long, to hold whole periods of the daemon's timers.
        samples = [sum(self._busy_share() for _ in range(4)) / 4 for _ in range(3)]
        self.idle_share = median(samples)

    def cost(self, change: Callable[[int], object]) -> Cost:
        """Return the medians. `change` is given the number of the repeat."""
        costs = [self._once(change, repeat) for repeat in range(REPEATS)]
        cpu_seconds = median(cost.cpu_seconds for cost in costs)
        wall_seconds = median(cost.wall_seconds for cost in costs)
        return Cost(max(cpu_seconds, _RESOLUTION_SECONDS), wall_seconds)

    def _busy_share(self) -> float:
        return self._daemon.busy_share(self._agents.listen)

    def _once(self, change: Callable[[int], object], repeat: int) -> Cost:
        used = self._daemon.cpu_seconds()
        began = time.monotonic()
        change(repeat)
        wall_seconds = time.monotonic() - began
        self._agents.listen(_DEFERRED_SECONDS)
        while self._busy_share() > self.idle_share + 0.02:
            if time.monotonic() - began > PATIENCE_SECONDS:
                raise TimeoutError("the daemon is still busy long after a change")
        idle_seconds = self.idle_share * (time.monotonic() - began)
        return Cost(self._daemon.cpu_seconds() - used - idle_seconds, wall_seconds)


def beside_standing_flows(comparison: Comparison) -> None:
    large = comparison.large
    few = _standing_costs(comparison, comparison.current, comparison.small, [ADMITTING])
    many = _standing_costs(comparison, comparison.current, large, [ADMITTING, ACTIVITY, DRAINING])
    comparison.check(
        f"{ADMITTING}: CPU beside {large:,} over that beside {comparison.small:,}",
        many[ADMITTING].cpu_seconds / few[ADMITTING].cpu_seconds,
        "<=",
        3,
    )
    if not comparison.baseline:
        wall_ms = 1e3 * many[ADMITTING].wall_seconds
        comparison.check(f"{ADMITTING} beside {large:,}, ms", wall_ms, "<=", 40)
        return
    before = _standing_costs(comparison, comparison.baseline, large, list(many))
    faster = before[ADMITTING].wall_seconds / many[ADMITTING].wall_seconds
    comparison.check(f"{ADMITTING}: times as fast as the baseline", faster, ">=", 20)
    for name, cost in many.items():
        cheaper = before[name].cpu_seconds / cost.cpu_seconds
        comparison.check(f"{name}: the baseline's CPU over this", cheaper, ">=", 20)


def beside_paced_flows(comparison: Comparison) -> None:
    cost = _paced_cost(comparison, comparison.current)
    if comparison.baseline:
        cheaper = _paced_cost(comparison, comparison.baseline).cpu_seconds / cost.cpu_seconds
        comparison.check(f"{ACTIVITY}, all paced: the baseline's CPU over this", cheaper, ">=", 20)


def _standing_costs(
    comparison: Comparison, release: Release, flows: int, names: list[str]
) -> dict[str, Cost]:
    with Daemon(release, *_LONG_LEASE) as daemon, Agents(daemon.port) as agents:
        daemon.fill(workload.standing_jobs(flows))
        first, *later = (workload.small_job(number, 64) for number in range(1 + REPEATS))
        (agent,) = agents.admit({"agent": first})

        def admit(repeat: int) -> None:
            agents.ask(agent, later[repeat])

        def change_activity(repeat: int) -> None:
            agents.ask(agent, activity=[Activity(id=first[0].id, idle=repeat % 2 == 0)])

        def drain(repeat: int) -> None:
            uplink = f"leaf{1 + repeat}:{workload.HOSTS_PER_LEAF + 1 + repeat}"
            daemon.call("Drain", DrainRequest(target=uplink))

        changes = {ADMITTING: admit, ACTIVITY: change_activity, DRAINING: drain}
        meter = Meter(daemon, agents)
        title = f"{release.name}, beside {flows:,} standing flows"
        comparison.note(f"{title}: idle, it uses {meter.idle_share:.2%} of a core")
        costs = {}
        for name in names:
            costs[name] = meter.cost(changes[name])
            comparison.note(f"{title}: {name}: {_describe(costs[name])}")
        return costs


def _paced_cost(comparison: Comparison, release: Release) -> Cost:
    """Each sending host has an agent, and all flows are busy, in jobs of 64 hosts."""
    flows = comparison.large
    hosts = workload.some_hosts(2048 // min(comparison.shrink, 32))
    groups = [hosts[start : start + 64] for start in range(0, len(hosts), 64)]
    intents = []
    for number, group in enumerate(groups):
        intents += workload.rings(f"job{number}", flows // len(groups), group, workload.AGENT_PORT)
    by_host = workload.by_source(intents)
    with Daemon(release, *_LONG_LEASE) as daemon, Agents(daemon.port) as agents:
        daemon.fill([])
        agent = agents.admit(by_host)[0]

        def change_activity(repeat: int) -> None:
            agents.ask(agent, activity=[Activity(id=intents[0].id, idle=repeat % 2 == 0)])

        cost = Meter(daemon, agents).cost(change_activity)
    title = f"{release.name}, among {flows:,} busy flows of {len(by_host):,} agents"
    comparison.note(f"{title}: {ACTIVITY}: {_describe(cost)}")
    return cost


def _describe(cost: Cost) -> str:
    return f"{1e3 * cost.cpu_seconds:,.1f} ms of CPU, answered in {1e3 * cost.wall_seconds:,.1f} ms"
