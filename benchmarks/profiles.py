"""`isn profile` on real jobs in the lab, against what the jobs know of themselves. Emulated.

python -m benchmarks.profiles [workloads | WORKLOAD] [gaps] [shapes] [rails] [gloo] [gloo-mixed]

Jobs have names that say nothing. The true step and share are by the first rank's own clock. The
share is a range: without and with all-reduces of under 4 kB, whose time is latency.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.targets import Targets, print_table
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.file import load_topology
from isn_lab.choices import Ring, Workload
from isn_lab.testbed.services import TOPOLOGY_FILE
from isn_lab.workloads.catalogue import Team, rails, schedule
from isn_lab.workloads.programs import Step
from tests.lab.profiling import profile, running
from tests.support.live_lab import live_lab
from tests.support.processes import eventually

PATTERNS = {
    "all_reduce": "ring",
    "all_to_all": "all-to-all",
    "gather": "incast",
    "pipeline": "pipeline",
}
#: About half a second of each on 10 Mbit/s links, and small messages beside them.
AMOUNTS = {"all_reduce": 84_000, "all_to_all": 168_000, "gather": 24_000, "pipeline": 72_000}
COMPUTE, CHATTER = Step("compute", 0.7), [Step("barrier"), Step("all_reduce", 64)]


class Case(NamedTuple):
    name: str
    teams: list[Team]
    #: Whether each round has one pause, so that it is the step that should be found.
    timed: bool = True
    gloo: bool = False


def team(nics: list[int], *operations: str) -> Team:
    steps = [Step(operation, AMOUNTS[operation]) for operation in operations]
    return Team("", nics, [], [COMPUTE, *steps, *CHATTER])


def cases(group: str, fabric: Fabric) -> Iterator[Case]:
    nics, *others = rails(fabric, Ring.CROSSING)
    if workloads := [each for each in Workload if group in ("workloads", each.value)]:
        for workload in workloads:
            teams = schedule(fabric, workload, Ring.CROSSING, 2, None).teams
            yield Case(workload.value, teams, workload is Workload.PHASES)
    elif group == "gaps":
        for operation in PATTERNS:
            yield Case(f"{operation} with gaps", [team(nics, operation)])
    elif group == "shapes":
        yield Case("2 hosts", [team(nics[:2], "all_reduce")])
        yield Case("3 hosts", [team(nics[:3], "all_reduce")])
        yield Case("3 hosts, all_to_all", [team(nics[:3], "all_to_all")])
        yield Case("2 ranks a host", [team(sorted(nics[:4] * 2), "all_reduce")])
        yield Case("2 rings", [team(nics[:4], "all_reduce"), team(nics[4:], "all_reduce")])
        yield Case("ring and pipeline", [team(nics, "all_reduce", "pipeline")])
    elif group == "rails":
        yield Case("2 NICs a host", [team(each, "all_reduce") for each in (nics, *others)], False)
    elif group == "gloo":
        for operation in ("all_reduce", "all_to_all", "pipeline"):
            yield Case(f"Gloo {operation}", [team(nics[:4], operation)], gloo=True)
    elif group == "gloo-mixed":
        gather = Team("", nics[:4], [], [COMPUTE, Step("gather", 56_000), *CHATTER])
        yield Case("Gloo gather", [gather], gloo=True)
        yield Case("Gloo, mixed", [team(nics[:4], "all_reduce", "all_to_all")], gloo=True)
    else:
        sys.exit(f"no case {group}\n{__doc__}")


def is_small(step: Step) -> bool:
    return step.operation == "all_reduce" and step.amount < 1000


def true_bytes(team: Team) -> dict[str, float]:
    """Return what a host sends in a round. A ring leaves it once, however many ranks it has."""
    ranks, sizes = len(team.nics), dict[str, float]()
    for step in team.steps:
        if (pattern := PATTERNS.get(step.operation)) and not is_small(step):
            senders = ranks - (pattern in ("incast", "pipeline"))
            sizes[pattern] = sizes.get(pattern, 0) + step.payload_bytes(ranks) / senders
    return sizes


def measure(lab: Any, fabric: Fabric, case: Case, targets: Targets) -> Iterator[list[str]]:
    names = [f"job{sorted({t.job for t in case.teams}).index(each.job)}" for each in case.teams]
    with ExitStack() as stack:
        outputs = [
            stack.enter_context(running(lab, fabric, name, each, case.gloo))
            for name, each in zip(names, case.teams, strict=True)
        ]
        for output in outputs:
            assert output.readline(), "the job failed"
        with ThreadPoolExecutor() as pool:
            jobs = sorted(set(names))
            found = dict(zip(jobs, pool.map(partial(profile, lab), jobs), strict=True))
        os.set_blocking(outputs[0].fileno(), False)
        rounds = [json.loads(line) for line in outputs[0].buffer.read().splitlines()][1:]
    for job, answer in found.items():
        sizes = true_bytes(case.teams[names.index(job)])
        parts = {part["pattern"]: part["bytes_per_step"] for part in answer["parts"]}
        print(*(f"       {note}" for note in answer["notes"]), sep="\n")
        targets.check(f"{case.name}: wrong patterns", len(parts.keys() ^ sizes.keys()), "<=", 0)
        row = [case.name, ", ".join(map(str, parts)), "", "", ""]
        if case.timed and parts.keys() == sizes.keys():
            seconds = [fmean(each) for each in zip(*rounds, strict=True)]
            spent = list(zip(case.teams[0].steps, seconds, strict=True))
            step = sum(seconds)
            inside = sum(t for each, t in spent if each.operation != "compute") / step
            share = inside - sum(t for each, t in spent if is_small(each)) / step
            off = max(((parts[key] or 0) / size - 1 for key, size in sizes.items()), key=abs)
            seen_step, seen_share = answer["step_seconds"] or 0, answer["communication_share"] or 0
            targets.check(f"{case.name}: error of bytes", abs(off), "<=", 0.05)
            targets.check(f"{case.name}: error of step", abs(seen_step / step - 1), "<=", 0.05)
            outside = max(share - seen_share, seen_share - inside, 0)
            targets.check(f"{case.name}: share outside its true range", outside, "<=", 0.05)
            row[2:] = (
                f"{off:+.1%}",
                f"{seen_step:.3f} ({step:.3f})",
                f"{seen_share:.1%} ({share:.1%} to {inside:.1%})",
            )
        yield row


def main() -> None:
    targets = Targets()
    rows = [
        [
            "Job",
            "Found",
            "Bytes a step",
            "Step, s (true)",
            "Communication (true)",
        ]
    ]
    for group in sys.argv[1:] or ("workloads", "gaps", "shapes", "rails", "gloo", "gloo-mixed"):
        name = "rail-4x2" if group == "rails" else "leaf-spine-8"
        with (
            tempfile.TemporaryDirectory() as folder,
            live_lab(Path(folder), name, "--link-rate", "10Mbps") as lab,
        ):
            (file := Path(folder) / "fabric.yaml").write_text(
                lab.output("h1", "cat", TOPOLOGY_FILE)
            )
            fabric = Fabric(load_topology(str(file)))
            for case in cases(group, fabric):
                rows += measure(lab, fabric, case, targets)
                eventually(lambda: not lab.flows())
    print_table("Profiles from 15 s of traffic on 10 Mbit/s links (emulated)", rows)
    targets.exit()


if __name__ == "__main__":
    main()
