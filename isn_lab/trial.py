"""One timed run of a workload on a live testbed."""

import time
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from isn_controller.errors import UnavailableError
from isn_lab.choices import Interconnect
from isn_lab.nccl.catalogue import Plan
from isn_lab.nccl.jobs import Jobs, jobs_bps, phases_bps
from isn_lab.testbed.counters import Counters, glance, read_counters
from isn_lab.testbed.network import Network
from isn_lab.testbed.process_group import Member, ProcessGroup, hear_all, tell_all
from isn_lab.testbed.services import Census, Services
from isn_lab.workloads.catalogue import Schedule, Team, libraries

_RENDEZVOUS_PORT = 29500
_HEADER_BYTES = 66
#: Left out at each edge of a two-jobs window, while the rates change over.
_SETTLE_SECONDS = 0.15
#: A command is timed without this part of its bytes at each end, and so without its start-up.
_EDGE_SHARE, _GLANCE_SECONDS = 0.01, 0.02
#: Where NCCL's patterns take turns, each has this many.
_TURNS = 2


class Outcome(NamedTuple):
    spent: Counters
    seconds: float
    payload_bytes: float
    warmup_drops: int = 0
    confirm_seconds: float | None = None
    shares_bps: dict[str, float] | None = None
    warmup_seconds: float | None = None
    census: Census | None = None
    phases_bps: dict[str, float] | None = None
    jobs_bps: dict[str, float] | None = None


class Trial:
    def __init__(
        self,
        network: Network,
        services: Services,
        settings: dict[str, str],
        islands: Interconnect | None,
    ) -> None:
        """`settings` is the mode, as environment variables."""
        self._network, self._services, self._settings = network, services, settings
        self._fabric, self._islands = network.fabric, islands
        self._libraries = libraries(network.fabric) if islands else {}

    def run_schedule(self, schedule: Schedule, seed: int) -> Outcome:
        """Run SynCCL ranks. The clock and the counters start once all have warmed up."""
        algorithm = {"SYNCCL_ALGORITHM": "islands" if self._islands else "ring"}
        teams = [[self._member(nic, algorithm) for nic in team.nics] for team in schedule.teams]
        places = [
            (team, number, rank)
            for number, team in enumerate(schedule.teams)
            for rank in range(len(team.nics))
        ]
        with ProcessGroup(self._network, self._services, self._islands) as process_group:
            lines = process_group.enlist("isn_lab.workloads.rank", teams)
            earlier = self._services.census()
            for line, place in zip(lines, places, strict=True):
                line.send(self._orders(*place, seed))
            hear_all(lines)
            cold = read_counters(self._network)
            tell_all(lines, "warm up")
            warmups = hear_all(lines)
            before = read_counters(self._network)
            began = time.monotonic()
            tell_all(lines, "go")
            reports = hear_all(lines)
            spent = read_counters(self._network).since(before)
            census = self._services.census()
        confirmed = [seconds for report in reports for seconds in report["confirm"]]
        roots = [
            (place[0].job, report)
            for place, report in zip(places, reports, strict=True)
            if place[2] == 0
        ]
        return Outcome(
            spent,
            seconds=max(report["ends"][-1] for report in reports) - began,
            payload_bytes=sum(team.payload_bytes for team in schedule.teams),
            warmup_drops=before.drops - cold.drops,
            confirm_seconds=median(confirmed) if confirmed else None,
            shares_bps=_shares(roots, began) if roots[0][0] == "heavy" else None,
            warmup_seconds=max(warmup["seconds"] for warmup in warmups),
            census=census._replace(probes=census.probes - earlier.probes),
        )

    def run_nccl(self, plan: Plan, seconds: float, seed: int, shim: bool) -> Outcome:
        """Run NCCL's transport. Each pattern warms up, and then has about `seconds` in all."""
        host = next(iter(self._network.host_pids))
        settings = self._services.environment(host) | self._settings
        rounds = _TURNS if len(plan.patterns) > 1 else 1
        earlier = self._services.census()
        cold = read_counters(self._network)
        with Jobs(plan, self._network.on_host(host, []), settings) as jobs:
            warmup_seconds = jobs.connect(seed, shim)
            for pattern in plan.patterns:
                warmup_seconds += max(jobs.take_turn(pattern, 0).seconds.values())
            before = read_counters(self._network)
            turns = [jobs.take_turn(name, seconds / rounds) for name in plan.patterns * rounds]
            spent = read_counters(self._network).since(before)
            census = self._services.census()
        return Outcome(
            spent,
            seconds=sum(max(turn.seconds.values()) for turn in turns),
            payload_bytes=sum(sum(turn.payload_bytes.values()) for turn in turns),
            warmup_drops=before.drops - cold.drops,
            warmup_seconds=warmup_seconds,
            census=census._replace(probes=census.probes - earlier.probes),
            phases_bps=phases_bps(plan, turns) if len(plan.patterns) > 1 else None,
            jobs_bps=jobs_bps(plan, turns) if len(plan.jobs) > 1 else None,
        )

    def run_command(self, command: list[str], nics: list[int], seed: int) -> Outcome:
        """Run the user's command in every host. Its payload is what the hosts' ports delivered."""
        before = read_counters(self._network)
        members = []
        for rank, nic in enumerate(nics):
            environment = {
                "RANK": str(rank),
                "LOCAL_RANK": "0",
                "WORLD_SIZE": str(len(nics)),
                "MASTER_ADDR": self._fabric.addresses[nics[0]],
                "MASTER_PORT": str(_RENDEZVOUS_PORT),
                "ISN_LAB_HOST": self._fabric.nics[nic].node,
                "ISN_LAB_SEED": str(seed),
            }
            # mpirun gives its own ranks a job id, which the others lack.
            members.append(
                self._member(nic, environment | ({"ISN_JOB": "lab"} if self._islands else {}))
            )
        with ProcessGroup(self._network, self._services, self._islands) as process_group:
            process_group.start(command, members)
            samples, glance_at = [before], 0.0
            while None in (ends := [p.poll() for _, p in process_group.processes]) and not any(
                ends
            ):
                if (now := time.monotonic()) >= glance_at:
                    samples.append(glance(self._network))
                    glance_at = now + max(_GLANCE_SECONDS, (now - before.seconds) / 1000)
                time.sleep(0.01)
            for (host, _), status in zip(process_group.processes, ends, strict=True):
                if status:
                    raise UnavailableError(
                        f"`{command[0]}` failed on {host} with exit status {status}"
                    )
        samples.append(after := read_counters(self._network))
        graph = self._fabric.graph
        arriving = (graph.nic_link[graph.nic_link >= 0] ^ 1).tolist()
        spent = _while_sending(samples, arriving)._replace(drops=after.drops - before.drops)
        payload = sum(spent.bytes[link] - _HEADER_BYTES * spent.packets[link] for link in arriving)
        return Outcome(spent, spent.seconds, max(payload, 0))

    def _member(self, nic: int, environment: dict[str, str]) -> Member:
        return Member(nic, self._settings | environment, self._libraries.get(nic, ""))

    def _orders(self, team: Team, number: int, rank: int, seed: int) -> dict[str, Any]:
        addresses, nic = self._fabric.addresses, team.nics[rank]
        communicator = {
            "rank": rank,
            "size": len(team.nics),
            "rendezvous": f"{addresses[team.nics[0]]}:{_RENDEZVOUS_PORT + number}",
            "address": addresses[nic],
            "job": team.job,
            "weight": team.weight,
            "timeout": 60,
        }
        return {
            "communicator": communicator,
            "warmup": team.warmup,
            "steps": team.steps,
            "port_seed": f"{seed}/{number}/{rank}",
            "sample": rank == 0,
        }


def _while_sending(samples: list[Counters], links: list[int]) -> Counters:
    totals = np.array([sum(sample.bytes[link] for link in links) for sample in samples])
    edge = _EDGE_SHARE * (totals[-1] - totals[0])
    first = max(0, int(np.searchsorted(totals, totals[0] + edge)) - 1)
    last = max(first + 1, int(np.searchsorted(totals, totals[-1] - edge)))
    return samples[last].since(samples[first])


def _shares(roots: list[tuple[str, Any]], began: float) -> dict[str, float]:
    """Return bandwidths before and during the heavy job's pause, summed over the rails."""

    def rate_bps(report: Any, start: float, stop: float) -> float:
        margin = min(_SETTLE_SECONDS, (stop - start) / 4)
        window = start + margin, stop - margin / 4
        times, received = np.array(report["received"]).T
        first, last = np.interp(window, times, received)
        return float(8 * (last - first) / (window[1] - window[0]))

    shares = dict.fromkeys(("heavy", "light", "light_alone"), 0.0)
    for (_, heavy), (_, light) in zip(roots[::2], roots[1::2], strict=True):
        paused, _, resumed = heavy["ends"][:3]
        shares["heavy"] += rate_bps(heavy, began, paused)
        shares["light"] += rate_bps(light, began, paused)
        shares["light_alone"] += rate_bps(light, paused, resumed)
    return shares
