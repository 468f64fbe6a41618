"""NCCL's transport on Soft-RoCE: ISN against ECMP and an ideal switch, as ratios in one run.

Needs root and an idle machine. All parts on both fabrics take about an hour.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import mean, median

from benchmarks.lab import measure
from benchmarks.targets import Targets
from isn_lab.results.run import Run
from isn_lab.results.summary import by_mode, cpu_warnings
from isn_lab.testbed.services import AGENT_PID_FILE
from tests.lab import planting
from tests.support.live_lab import live_lab
from tests.support.processes import BIN, eventually, run_json
from tests.support.roce_lab import nccl_job

PARTS = ("ring", "alltoall", "mixed", "two-jobs", "cut", "kills", "predicted")
FABRICS = ("routed", "ovs")


def figures(run: Run) -> dict[str, float]:
    """Return the bandwidth of each phase or job, or else of the whole."""
    return run.phases_bps or run.jobs_bps or {"whole": run.busbw_bps}


def judge(part: str, fabric: str, runs: list[Run], targets: Targets) -> None:
    for warning in cpu_warnings(runs):
        print(f"       warning: {warning}")
    for name in figures(runs[0]):
        speed = {
            mode: median(figures(run)[name] for run in group)
            for mode, group in by_mode(runs).items()
        }
        title = f"nccl-{part} ({name}) on {fabric}: isn over"
        if part == "ring":
            for baseline, target in (("ideal", 0.97), ("ecmp", 1.8), ("ecmp16", 1.15)):
                targets.check(f"{title} {baseline}", speed["isn"] / speed[baseline], ">=", target)
            continue
        better = max(speed["ecmp"], speed["ecmp16"])
        targets.check(f"{title} the better of ecmp and ecmp16", speed["isn"] / better, ">=", 0.97)
        if name == "ring":
            targets.check(f"{title} ideal", speed["isn"] / speed["ideal"], ">=", 0.95)


def after_a_cut(fabric: str, trials: int, targets: Targets) -> None:
    """Cut off a spine under a running ring. Each job has new queue pairs, and so a new hash.

    Static routes see only their own ports, so both its links are cut. With BGP, one is.
    """
    speeds: dict[str, list[float]] = {"ecmp": [], "isn": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        live_lab(Path(folder), "leaf-spine-8", "--nics", "roce", "--fabric", fabric) as lab,
    ):
        for trial, mode in product(range(trials), speeds):
            port = 5 + trial % 4
            with (
                nccl_job(lab, mode=mode) as job,
                nullcontext() if fabric == "bgp" else planting.cut(lab, f"leaf1:{port}"),
                planting.cut(lab, f"leaf2:{port}"),
            ):
                job.await_turn()  # which the cut fell in
                speeds[mode].append(job.turn()["busbw_bps"])
            print(f"       {mode}: {speeds[mode][-1] / 1e6:.2f} Mbit/s (emulated)", flush=True)
            eventually(lambda: all(link["state"] in ("up", "unknown") for link in lab.links()))
    ratio = mean(speeds["isn"]) / mean(speeds["ecmp"])
    title = f"nccl-ring after a cut on {fabric}: isn over ecmp, means"
    targets.check(title, ratio, ">=", 1.05 if fabric == "ovs" else 1)


def with_kills(fabric: str, targets: Targets) -> None:
    """Kill the controller, and then the agent: while a job connects, before one, and after that."""
    with (
        tempfile.TemporaryDirectory() as folder,
        live_lab(Path(folder), "leaf-spine-8", "--nics", "roce", "--fabric", fabric) as lab,
        ThreadPoolExecutor() as threads,
    ):

        def kill_agent() -> None:
            assert lab.run("h1", "sh", "-c", f"kill -9 $(cat {AGENT_PID_FILE})").returncode == 0

        def start_agent() -> None:
            script = f"echo $$ > {AGENT_PID_FILE}; exec {BIN}/isn-agent serve --no-lldp 2>&1"
            agent = lab.enter_context(lab.start("h1", "sh", "-c", script, stdout=subprocess.PIPE))
            while "connected to" not in agent.stdout.readline():
                assert agent.poll() is None

        def kill_at_first_flow(kill: Callable[[], object]) -> int:
            connected = len(eventually(lab.flows))
            kill()
            return connected

        victims = {
            "controller": (lab.kill_controller, lab.start_controller),
            "agent": (kill_agent, start_agent),
        }
        for name, (kill, start) in victims.items():
            eventually(lambda: not lab.flows())
            killing = threads.submit(kill_at_first_flow, kill)
            with nccl_job(lab, "nccl-mixed") as job:
                turns = [job.turn()]
            print(f"       the {name} was killed with {killing.result()} queue pairs connected")
            with nccl_job(lab) as job:
                turns.append(job.turn())
            start()
            with nccl_job(lab) as job:
                assert lab.flows()
                kill()
                job.await_turn()
                turns.append(job.turn())
            start()
            title = f"on {fabric}, jobs of 3 that went on without the {name}"
            targets.check(title, sum(map(bool, turns)), ">=", 3)


def beside_prediction(fabric: str, seeds: int, targets: Targets) -> None:
    """Hold `isn plan`'s medians for the ring against the lab's."""
    modes = "ecmp,ecmp4,ecmp16,isn"
    runs = measure(f"--nics roce --fabric {fabric} --modes {modes} --seconds 3", seeds=seeds)
    ring = "dp=8:1GB,hosts=h[1,5,2,6,3,7,4,8]"
    plan = run_json("isn", "plan", "--topology", "leaf-spine-8", "--layout", ring, "--seeds", 1001)
    (job,) = plan["jobs"]
    for mode, own in by_mode(runs).items():
        share = job["ideal_seconds"]["median"] / job[f"{mode}_seconds"]["median"]
        measured = median(run.line_rate_share for run in own)
        print(f"       {mode}: {share:.1%} of the link predicted, and {measured:.1%} measured")
        error = abs(share / measured - 1)
        targets.check(f"nccl-ring on {fabric}, {mode}: the prediction's error", error, "<=", 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark nccl", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--fabric", choices=[*FABRICS, "bgp"], help="default: the first two")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    targets = Targets()
    for part in arguments.parts or PARTS:
        modes = "ecmp,ecmp16,isn,ideal" if part in ("ring", "mixed") else "ecmp,ecmp16,isn"
        for fabric in [arguments.fabric] if arguments.fabric else FABRICS:
            if part == "cut":
                after_a_cut(fabric, arguments.seeds, targets)
                continue
            if part == "predicted":
                beside_prediction(fabric, arguments.seeds, targets)
                continue
            if part == "kills":
                with_kills(fabric, targets)
                continue
            options = f"--nics roce --fabric {fabric} --workload nccl-{part} --modes {modes}"
            judge(part, fabric, measure(f"{options} --seconds 8", seeds=arguments.seeds), targets)
    targets.exit()


if __name__ == "__main__":
    main()
