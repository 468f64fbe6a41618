"""An all-reduce in the lab under random faults. Needs root and an idle machine.

python -m benchmarks.soak [MINUTES] [--link-rate RATE]
"""

import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.targets import Targets
from tests.lab.faults import AllReduce, set_link
from tests.lab.flows import announced, lab_with_sink
from tests.support.processes import BIN, eventually

_DROP = "priority=9999,in_port=1"
Undo = Callable[[], object]


class Faults:
    """Each breaks something at one spine, and returns what mends it. None ends the controller."""

    def __init__(self, lab: Any) -> None:
        self._lab, self._rng = lab, random.Random(0)

    def cut(self, spine: str) -> Undo:
        set_link(self._lab, port := f"{spine}:{self._rng.choice('12')}", "down")
        return lambda: set_link(self._lab, port, "up")

    def flap(self, spine: str) -> Undo:
        for state in ("down", "up") * 3:
            set_link(self._lab, f"{spine}:1", state)
            time.sleep(self._rng.random() / 3)
        return lambda: None

    def silence(self, spine: str) -> Undo:
        self._lab.ofctl(spine, "add-flow", f"{_DROP},actions=drop")
        return lambda: self._lab.ofctl(spine, "del-flows", "--strict", _DROP)

    def drain(self, spine: str) -> Undo:
        self._isn("drain", spine)
        return lambda: self._isn("undrain", spine)

    def disable(self, spine: str) -> Undo:
        self._isn("disable")
        return lambda: self._isn("enable")

    def reconnect(self, spine: str) -> Undo:
        self._lab.output(spine, "ovs-appctl", "bridge/reconnect", self._lab.bridge(spine))
        return lambda: None

    def wipe(self, spine: str) -> Undo:
        self._lab.ofctl(spine, "del-flows")
        return self.reconnect(spine)

    def freeze(self, spine: str) -> Undo:
        self._lab.signal_controller("STOP")
        time.sleep(4 * self._rng.random())
        self._lab.signal_controller("CONT")
        return lambda: None

    def reload(self, spine: str) -> Undo:
        self._lab.output(
            spine,
            "sh",
            "-c",
            r"""sed -i -E 's/^(name: .*)/\1x/; t; 1a name: x' /run/isn-lab/topology.yaml""",
        )
        self._isn("reload")
        return lambda: None

    def churn(self, spine: str) -> Undo:
        first = self._rng.randrange(20_000, 30_000)
        held = announced(self._lab, range(first, first + 50), wait=False, nic_share=0.001)
        held.__enter__()
        return lambda: held.__exit__(None, None, None)

    def _isn(self, *words: str) -> None:
        self._lab.run("h1", BIN / "isn", *words)  # a drain may be refused


def resident_mb(lab: Any) -> float:
    status = Path(f"/proc/{lab.state['pid']}/root/proc/{lab.controller_pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1e3


def tables(lab: Any) -> list[list[str]]:
    dumps = (*lab.dump_all("--no-stats dump-flows").values(), *lab.dump_all("dump-groups").values())
    return [sorted(dump.splitlines()) for dump in dumps]


def main() -> None:
    options = sys.argv[1:]
    minutes = float(options.pop(0)) if options and options[0][0].isdecimal() else 10
    targets, rng, counts, memory = Targets(), random.Random(0), Counter[str](), []
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    with (
        tempfile.TemporaryDirectory() as folder,
        lab_with_sink(Path(folder), "leaf-spine-8", *options) as lab,
    ):
        faults, fresh, active = Faults(lab), tables(lab), dict[str, Undo]()
        with AllReduce(lab) as job:
            job.rounds(2)
            before, end = job.rounds(6), time.monotonic() + 60 * minutes
            while time.monotonic() < end:
                spine, kind = f"spine{rng.randint(1, 4)}", rng.choice(kinds)
                if spine in active or len(active) == 2:
                    active.pop(spine if spine in active else next(iter(active)))()
                else:
                    active[spine] = getattr(faults, kind)(spine)
                    counts[kind] += 1
                time.sleep(3 * rng.random())
                memory.append(resident_mb(lab))
            for undo in active.values():
                undo()
            eventually(lambda: all(link["state"] == "up" for link in lab.links()), 90)
            job.rounds(6)
            after, ends = job.rounds(6), job.ends()
            astray = sum(flow["state"] != "confirmed" for flow in lab.flows())
        eventually(lambda: not lab.flows())
        time.sleep(1)
        differing = sum(a != b for a, b in zip(tables(lab), fresh, strict=True))
        logs = "".join(log.read_text() for log in Path(folder).glob("*.log"))
    print(f"{counts.total()} faults: {dict(counts)}")
    longest = max(b - a for a, b in pairwise(ends))
    print(f"{len(ends)} rounds, every sum right; the longest took {longest:.1f} s")
    targets.check("speed after, over before", after / before, ">=", 0.97)
    targets.check("flows that are not confirmed", astray, "<=", 0)
    targets.check("tables that differ from the start's", differing, "<=", 0)
    targets.check("tracebacks in the logs", logs.count("Traceback"), "<=", 0)
    fifth = len(memory) // 5
    early, late = median(memory[fifth : 2 * fifth]), median(memory[-fifth:])
    targets.check("the daemon's memory, last fifth over second", late / early, "<", 1.02)
    print(f"       {early:.1f} MB, then {late:.1f} MB")
    targets.exit()


if __name__ == "__main__":
    main()
