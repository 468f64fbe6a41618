"""How long failures hurt. Needs root, an idle machine and ten minutes.

python -m benchmarks.faults [cut] [failover] [orders] [--link-rate RATE]

An uplink of leaf-spine-8 is cut under an all-reduce, while a UDP probe crosses it each way every
millisecond. The other parts use real daemons, etcd, and Open vSwitch bridges with no hosts.
"""

import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.targets import Targets
from tests.lab.faults import AllReduce, port_hashed_onto, probing, set_link
from tests.support.bridges import Bridges
from tests.support.clients import PAIRS, Operator
from tests.support.etcd import Etcd
from tests.support.live_lab import live_lab
from tests.support.processes import agent, daemon, eventually, free_port, run

CUTS, RIVAL_RUNS, ROUNDS = 12, 5, 4


def seconds_until(condition: Callable[[], object], since: float | None = None) -> float:
    since = since or time.monotonic()
    eventually(condition)
    return time.monotonic() - since


def spread(values: list[float], scale: float = 1.0) -> str:
    low, middle, high = (scale * f(values) for f in (min, median, max))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def has_agent(operator: Any) -> bool:
    return bool(operator.call("ListAgents").agents)


def cut(targets: Targets, folder: Path, options: list[str]) -> None:
    with live_lab(folder, "leaf-spine-8", *options) as lab:
        ports = {uplink: port_hashed_onto(lab, uplink) for uplink in (5, 6, 7, 8)}
        gaps, calm, broken, mended = [], [], [], []
        with AllReduce(lab) as job:
            job.rounds(2)
            whole = job.rounds(ROUNDS)
            for turn in range(CUTS):
                uplink = 5 + turn % 4
                with probing(lab, ports[uplink]) as heard:
                    time.sleep(1)
                    cut_at = set_link(lab, port := f"leaf{1 + turn // 4 % 2}:{uplink}", "down")
                    time.sleep(1)
                gaps.append(max(end.longest_gap(cut_at, cut_at + 0.9) for end in heard))
                calm.append(max(end.longest_gap(cut_at - 0.9, cut_at) for end in heard))
                broken.append(job.rounds(ROUNDS))
                set_link(lab, port, "up")
                eventually(lambda: all(link["state"] == "up" for link in lab.links()))
                job.rounds(1)
                mended.append(job.rounds(ROUNDS))
        set_link(lab, "leaf1:5", "down")
        rivals = []
        for _ in range(RIVAL_RUNS):
            with AllReduce(lab, "ISN_ENFORCE=none", "SYNCCL_CONNECTIONS=16") as job:
                job.rounds(1)
                rivals.append(job.rounds(ROUNDS))
    targets.check("the probe's longest gap in either direction, ms", 1e3 * max(gaps), "<", 100)
    print(f"       by cut: {spread(gaps, 1e3)}; in the second before: {spread(calm, 1e3)}")
    targets.check("broken: isn over ecmp16", median(broken) / median(rivals), ">", 1)
    targets.check("mended over whole", median(mended) / whole, ">=", 0.98)
    for name, speeds in {
        "whole": [whole],
        "broken": broken,
        "ecmp16": rivals,
        "mended": mended,
    }.items():
        print(f"       {name}, Mbit/s (emulated): {spread(speeds, 1e-6)}")


def failover(targets: Targets, folder: Path, options: list[str]) -> None:
    """Served: the other has read all switches, confirmed every flow, and heard from the agent."""
    with ExitStack() as stack:
        etcd, bridges = (
            stack.enter_context(Etcd(folder)),
            stack.enter_context(Bridges(folder, "leaf-spine-8")),
        )
        places = [{"port": free_port(), "openflow": free_port()} for _ in range(2)]
        bridges.connect(*(f"127.0.0.1:{place['openflow']}" for place in places))

        def start(place: dict[str, int]) -> Any:
            return stack.enter_context(daemon("leaf-spine-8", "--state", etcd.url, **place))

        leader, standby = map(start, places)
        stack.enter_context(agent(f"{leader.address},{standby.address}", folder / "agent"))
        Operator(leader.address).call("Submit", intents=PAIRS)
        for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
            seconds = []
            for _ in range(5):
                time.sleep(2)
                leader.send_signal(number)
                began, operator = time.monotonic(), Operator(standby.address)
                operator.settled(4)
                seconds.append(seconds_until(partial(has_agent, operator), began))
                leader.kill()
                leader.wait()
                leader, standby = standby, start(places[0])
                places.reverse()
            targets.check(f"{number.name}: the standby serves within, s", max(seconds), "<", 5)
            print(f"       {spread(seconds)}")


def orders(targets: Targets, folder: Path, options: list[str]) -> None:
    with Bridges(folder, "leaf-spine-8") as bridges, daemon("leaf-spine-8") as process:
        bridges.connect(process.openflow)
        (operator := Operator(process.address)).call("Submit", intents=PAIRS)
        disabling, finding = [], []
        for spine in range(1, 5):
            operator.settled(4)
            began = time.monotonic()
            run("isn", "disable", "--controller", process.address)
            disabling.append(seconds_until(lambda: not bridges.pins(), began))
            operator.call("Enable")
            bridges.ofctl("add-flow", f"spine{spine}", "priority=9999,in_port=2,actions=drop")
            finding.append(seconds_until(operator.out_of_service))
            bridges.ofctl("del-flows", f"spine{spine}", "--strict", "priority=9999,in_port=2")
            eventually(lambda: not operator.out_of_service())
    targets.check("from typing `isn disable` to no pin, s", max(disabling), "<", 2)
    print(f"       a silent link is found in, s: {spread(finding)}")


def main() -> None:
    targets, parts = Targets(), {part.__name__: part for part in (cut, failover, orders)}
    options = [word for word in sys.argv[1:] if word not in parts]
    for name in [name for name in parts if name in sys.argv] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](targets, Path(folder), options)
    targets.exit()


if __name__ == "__main__":
    main()
