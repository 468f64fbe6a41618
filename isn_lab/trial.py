"""One timed run of a workload on a live testbed."""

import json
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import median
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from isn_controller.errors import UnavailableError
from isn_lab.testbed.counters import Counters, glance, read_counters
from isn_lab.testbed.network import Network
from isn_lab.testbed.services import Services
from isn_lab.workloads.catalogue import Schedule, Team

_RENDEZVOUS_PORT = 29500
_HEADER_BYTES = 66
#: Left out at each edge of a two-jobs window, while the rates change over.
_SETTLE_SECONDS = 0.15
#: A command is timed without this part of its bytes at each end, and so without its start-up.
_EDGE_SHARE, _GLANCE_SECONDS = 0.01, 0.02


class Outcome(NamedTuple):
    spent: Counters
    seconds: float
    payload_bytes: float
    warmup_drops: int = 0
    confirm_seconds: float | None = None
    shares_bps: dict[str, float] | None = None
    warmup_seconds: float | None = None
    #: Further fields of `Run`.
    control: Mapping[str, Any] = MappingProxyType({})


class Trial:
    def __init__(self, network: Network, services: Services, settings: dict[str, str]) -> None:
        """`settings` is the mode, as environment variables."""
        self._network, self._services, self._settings = network, services, settings
        self._fabric = network.fabric

    def run_schedule(self, schedule: Schedule, seed: int) -> Outcome:
        """Run SynCCL ranks. The clock and the counters start once all have warmed up."""
        with ExitStack() as stack:
            cold, earlier = read_counters(self._network), self._services.census()
            teams = [
                [
                    self._start_rank(stack, team, number, rank, seed)
                    for rank in range(len(team.nics))
                ]
                for number, team in enumerate(schedule.teams)
            ]
            ranks = [process for team in teams for process in team]
            warmups = _hear_all(ranks)
            before = read_counters(self._network)
            began = time.monotonic()
            for process in ranks:
                _tell(process, "go")
            reports = _hear_all(ranks)
            spent = read_counters(self._network).since(before)
            census = self._services.census()
        confirmed = [seconds for report in reports.values() for seconds in report["confirm"]]
        roots = [
            (team.job, reports[processes[0]])
            for team, processes in zip(schedule.teams, teams, strict=True)
        ]
        return Outcome(
            spent,
            seconds=max(report["ends"][-1] for report in reports.values()) - began,
            payload_bytes=sum(team.payload_bytes for team in schedule.teams),
            warmup_drops=before.drops - cold.drops,
            confirm_seconds=median(confirmed) if confirmed else None,
            shares_bps=_shares(roots, began) if roots[0][0] == "heavy" else None,
            warmup_seconds=max(warmup["seconds"] for warmup in warmups.values()),
            control=census._replace(probes=census.probes - earlier.probes)._asdict(),
        )

    def run_command(self, command: list[str], nics: list[int], seed: int) -> Outcome:
        """Run the user's command in every host. Its payload is what the hosts' ports delivered."""
        before = read_counters(self._network)
        processes = {}
        for rank, nic in enumerate(nics):
            host, name = self._fabric.nics[nic]
            environment = {
                "RANK": str(rank),
                "LOCAL_RANK": "0",
                "WORLD_SIZE": str(len(nics)),
                "MASTER_ADDR": self._fabric.addresses[nics[0]],
                "MASTER_PORT": str(_RENDEZVOUS_PORT),
                "GLOO_SOCKET_IFNAME": name,
                "ISN_LAB_HOST": host,
                "ISN_LAB_SEED": str(seed),
            }
            processes[host] = self._spawn(host, command, environment, None)
        samples, glance_at = [before], 0.0
        while None in (statuses := [p.poll() for p in processes.values()]) and not any(statuses):
            if (now := time.monotonic()) >= glance_at:
                samples.append(glance(self._network))
                glance_at = now + max(_GLANCE_SECONDS, (now - before.seconds) / 1000)
            time.sleep(0.01)
        for host, status in zip(processes, statuses, strict=True):
            if status:
                raise UnavailableError(f"`{command[0]}` failed on {host} with exit status {status}")
        samples.append(after := read_counters(self._network))
        graph = self._fabric.graph
        arriving = (graph.nic_link[graph.nic_link >= 0] ^ 1).tolist()
        spent = _while_sending(samples, arriving)._replace(drops=after.drops - before.drops)
        payload = sum(spent.bytes[link] - _HEADER_BYTES * spent.packets[link] for link in arriving)
        return Outcome(spent, spent.seconds, max(payload, 0))

    def _spawn(
        self, host: str, command: list[str], environment: dict[str, str], pipes: int | None
    ) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            self._network.on_host(host, command),
            env=os.environ | self._services.environment(host) | self._settings | environment,
            stdin=pipes,
            stdout=pipes,
            text=True,
        )

    def _start_rank(
        self, stack: ExitStack, team: Team, number: int, rank: int, seed: int
    ) -> "subprocess.Popen[str]":
        addresses, nic = self._fabric.addresses, team.nics[rank]
        command = [sys.executable, "-m", "isn_lab.workloads.rank"]
        process = self._spawn(
            self._fabric.nics[nic].node, command, {"OPENBLAS_NUM_THREADS": "1"}, subprocess.PIPE
        )
        stack.enter_context(process)
        stack.push(lambda failure, *_: process.kill() if failure else None)
        communicator = {
            "rank": rank,
            "size": len(team.nics),
            "rendezvous": f"{addresses[team.nics[0]]}:{_RENDEZVOUS_PORT + number}",
            "address": addresses[nic],
            "job": team.job,
            "weight": team.weight,
            "timeout": 60,
        }
        orders: dict[str, Any] = {
            "communicator": communicator,
            "warmup": team.warmup,
            "steps": team.steps,
        }
        orders |= {"port_seed": f"{seed}/{number}/{rank}", "sample": rank == 0}
        _tell(process, json.dumps(orders))
        return process


def _while_sending(samples: list[Counters], links: list[int]) -> Counters:
    totals = np.array([sum(sample.bytes[link] for link in links) for sample in samples])
    edge = _EDGE_SHARE * (totals[-1] - totals[0])
    first = max(0, int(np.searchsorted(totals, totals[0] + edge)) - 1)
    last = max(first + 1, int(np.searchsorted(totals, totals[-1] - edge)))
    return samples[last].since(samples[first])


def _tell(process: "subprocess.Popen[str]", line: str) -> None:
    print(line, file=process.stdin, flush=True)


def _hear_all(processes: list["subprocess.Popen[str]"]) -> dict["subprocess.Popen[str]", Any]:
    """Return the next line of each rank, or fail as soon as one of them does."""
    heard: dict[subprocess.Popen[str], Any] = {}
    with selectors.DefaultSelector() as selector:
        for process in processes:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ, process)
        while len(heard) < len(processes):
            for key, _ in selector.select():
                selector.unregister(key.fileobj)
                if not (line := key.data.stdout.readline()):
                    raise UnavailableError("a rank of the workload failed; its error is above")
                heard[key.data] = json.loads(line)
    return heard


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
