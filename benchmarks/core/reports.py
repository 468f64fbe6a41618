"""Agents whose flows all go idle or busy every 200 ms, as a training job's do.

The load is an open loop: each report has its time, spread evenly over the period, and is sent then
whether or not earlier ones were answered. Lag runs from that time to the acknowledgement.
"""

import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.core import workload
from benchmarks.core.agents import Agent, Agents
from benchmarks.core.comparison import Comparison, Release
from benchmarks.core.daemon import Daemon, cpu_clock
from isn.v1.agent_pb2 import SessionRequest
from isn.v1.flow_pb2 import Activity, Intent
from tests.support.processes import ROOT, started

PERIOD_SECONDS = 0.2
FLOWS_PER_AGENT = 16
#: Agents do not renew while the daemon is made ready.
_LONG_LEASE = ("--lease", 60)
#: How long the last reports may take. Those still unanswered count with their lag so far.
_LAST_ANSWERS_SECONDS = 2.0
Flows = Mapping[str, Sequence[Intent]]


class Outcome(NamedTuple):
    #: The 99th percentiles of lag, in seconds.
    lag: float
    first_third: float
    last_third: float
    unanswered: int
    #: Each of a core.
    server_share: float
    agents_share: float

    def __str__(self) -> str:
        unanswered = f"; {self.unanswered:,} reports unanswered" if self.unanswered else ""
        return (
            f"99% of lags are within {1e3 * self.lag:,.0f} ms (first third "
            f"{1e3 * self.first_third:,.0f}, last {1e3 * self.last_third:,.0f}); the server uses "
            f"{self.server_share:.0%} of a core, the agents {self.agents_share:.0%}{unanswered}"
        )


def from_many_agents(comparison: Comparison) -> None:
    flows = _flows(1024 // comparison.shrink)
    seconds = max(60 / comparison.shrink, 3)
    short_seconds = max(seconds / 4, 3)
    outcome = _on_daemon(comparison, comparison.current, flows, 0, seconds)
    comparison.check("the 99th percentile of lag, s", outcome.lag, "<", 0.5)
    growth = outcome.last_third - outcome.first_third
    comparison.check("its growth from the first third to the last, s", growth, "<=", 0.05)
    comparison.check("reports left unanswered", outcome.unanswered, "<=", 0)
    floor = _on_echo(flows, short_seconds)
    comparison.note(f"a bare gRPC echo, for {short_seconds:g} s: {floor}")
    if comparison.baseline:
        _on_daemon(comparison, comparison.baseline, flows, 0, short_seconds)


def beside_many_flows(comparison: Comparison) -> None:
    flows = _flows(16)
    seconds = max(10 / comparison.shrink, 3)
    outcome = _on_daemon(comparison, comparison.current, flows, comparison.large, seconds)
    comparison.check("the daemon's share of a core", outcome.server_share, "<", 0.3)
    comparison.check("the 99th percentile of lag, s", outcome.lag, "<", 0.5)
    if comparison.baseline:
        _on_daemon(comparison, comparison.baseline, flows, comparison.large, seconds)


def _flows(agents: int) -> Flows:
    hosts = workload.some_hosts(agents)
    intents = workload.rings("training", agents * FLOWS_PER_AGENT, hosts, workload.AGENT_PORT)
    return workload.by_source(intents)


def _on_daemon(
    comparison: Comparison, release: Release, flows: Flows, standing: int, seconds: float
) -> Outcome:
    with Daemon(release, *_LONG_LEASE) as daemon, Agents(daemon.port) as agents:
        daemon.fill(workload.standing_jobs(standing))
        reporters = agents.admit(flows)
        daemon.rest(wait=agents.listen)
        outcome = _report(agents, reporters, flows, seconds, daemon.cpu_seconds)
    beside = f" beside {standing:,} flows" if standing else ""
    comparison.note(f"{release.name}, {len(flows):,} agents{beside}, for {seconds:g} s: {outcome}")
    return outcome


def _on_echo(flows: Flows, seconds: float) -> Outcome:
    command = ("python", "-m", "benchmarks.core.echo")
    with (
        started(*command, stdout=subprocess.PIPE, cwd=ROOT) as server,
        Agents(int(server.stdout.readline())) as agents,
    ):
        clock = cpu_clock(server.pid)
        reporters = agents.admit(dict.fromkeys(flows, ()))
        return _report(agents, reporters, flows, seconds, lambda: time.clock_gettime(clock))


def _encode(intents: Sequence[Intent], idle: bool) -> bytes:
    activity = [Activity(id=intent.id, idle=idle) for intent in intents]
    return SessionRequest(activity=activity).SerializeToString()


def _report(
    agents: Agents,
    reporters: Sequence[Agent],
    flows: Flows,
    seconds: float,
    server_cpu_seconds: Callable[[], float],
) -> Outcome:
    requests = [(_encode(own, idle=True), _encode(own, idle=False)) for own in flows.values()]
    gap = PERIOD_SECONDS / len(reporters)
    for agent in reporters:
        agent.lags.clear()

    server_used = server_cpu_seconds()
    own_used = time.process_time()
    began = time.monotonic()
    for number in range(round(seconds / gap)):
        due = began + number * gap
        turn, index = divmod(number, len(reporters))
        if (early := due - time.monotonic()) > 0 or index == 0:
            agents.listen(early)
        reporters[index].send(requests[index][turn % 2], due)
    elapsed = time.monotonic() - began
    server_share = (server_cpu_seconds() - server_used) / elapsed
    agents_share = (time.process_time() - own_used) / elapsed
    agents.listen_until(lambda: not any(a.unanswered for a in reporters), _LAST_ANSWERS_SECONDS)

    now = time.monotonic()
    answered = [pair for agent in reporters for pair in agent.lags]
    unanswered = [(due, now - due) for agent in reporters for _, due in agent.unanswered]
    lags = np.array([lag for _, lag in sorted(answered + unanswered)])
    first, _, last = np.array_split(lags, 3)
    return Outcome(
        lag=float(np.percentile(lags, 99)),
        first_third=float(np.percentile(first, 99)),
        last_third=float(np.percentile(last, 99)),
        unanswered=len(unanswered),
        server_share=server_share,
        agents_share=agents_share,
    )
