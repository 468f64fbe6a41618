"""Sixteen UDP flows a pair, with and without standing pins. Needs root and an idle machine.

python -m benchmarks.roce

Each sender offers 95% of its NIC, and ignores loss. The figure is the slowest flow's rate, times
sixteen, since a transfer over sixteen queue pairs ends with the slowest.
"""

import json
import random
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.live import LiveLab, next_line
from benchmarks.targets import Targets, print_table

FLOWS, SEEDS, SECONDS, PAYLOAD, WIRE_BPS = 16, 5, 3, 1000, 10e6
PYTHON = [sys.executable, "-m", "benchmarks.roce"]
ISN = [sys.executable, "-m", "isn_tools"]
#: Spines, their links' rate, and pairs.
CASES = {
    "4 pairs on 4 uplinks": (4, "10Mbps", 4),
    "4 pairs on 3 uplinks": (3, "10Mbps", 4),
    "4 pairs on 2 uplinks": (2, "10Mbps", 4),
    "1 pair on 4 uplinks of a quarter its rate": (4, "2.5Mbps", 1),
}


def send(dst: str, seed: str, start: float) -> None:
    chance, socks = random.Random(seed), []
    for port in chance.sample(range(0xC000, 0x10000), FLOWS):
        socks.append(socket.socket(type=socket.SOCK_DGRAM))
        socks[-1].bind(("", port))
    gap, due = (PAYLOAD + 42) * 8 / WIRE_BPS / 0.95, start
    while due < start + SECONDS + 0.5:
        chance.shuffle(socks)  # in a fixed order, a full queue would always drop the same flows
        for sock in socks:
            time.sleep(max(0.0, due - time.monotonic()))
            sock.sendto(bytes(PAYLOAD), (dst, 4791))
            # With even gaps, two senders lock in phase at a full queue, and one loses everything.
            due += chance.expovariate(1 / gap)


def receive(start: float) -> None:
    sock, counts = socket.socket(type=socket.SOCK_DGRAM), Counter[int]()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 22)
    sock.bind(("", 4791))
    sock.settimeout(0.1)
    while (now := time.monotonic()) < start + SECONDS + 0.5:
        with suppress(TimeoutError):
            counts[sock.recvfrom(2000)[1][1]] += now > start + 0.5
    rates = [count * PAYLOAD * 8e-6 / SECONDS for count in counts.values()]
    print(json.dumps([FLOWS * min(rates) * (len(rates) == FLOWS), sum(rates)]))


def measure(lab: LiveLab, pairs: int, seed: int) -> tuple[float, float]:
    start = time.monotonic() + 3.5
    receivers = [lab.start(f"h{i + 4}", *PYTHON, "receive", start) for i in range(1, pairs + 1)]
    for i in range(1, pairs + 1):
        lab.start(f"h{i}", *PYTHON, "send", f"10.0.2.{i}", f"{seed}/{i}", start)
    slowest, totals = zip(*(json.loads(next_line(each)) for each in receivers), strict=True)
    return min(slowest), sum(totals)


def main() -> None:
    targets, rows = (
        Targets(),
        [["", "pairs pinned", "slowest: ECMP", "pins", "total: ECMP", "pins"]],
    )
    for case, (spines, rate, pairs) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = f"leaves: 2, spines: {spines}, hosts_per_leaf: 4, rate: {WIRE_BPS:.0f}bps"
            (topology := Path(folder, "fabric.yaml")).write_text(
                f"version: 1\nclos: {{{shape}, uplink_rate: {rate}}}"
            )
            lines = [f"roce,h{i},h{i + 4}" for i in range(1, pairs + 1)]
            (flows := Path(folder, "flows.csv")).write_text("\n".join(["job,src,dst", *lines]))
            with LiveLab("--topology", topology, "--buffer-kb", 32) as lab:
                hashed = [measure(lab, pairs, seed) for seed in range(SEEDS)]
                held = json.loads(lab.output("h1", *ISN, "submit", "--flows", flows, "--json"))
                pinned = [measure(lab, pairs, seed) for seed in range(SEEDS)]
        figures = [median(run[k] for run in runs) for k in (0, 1) for runs in (hashed, pinned)]
        count = sum(flow["mechanism"] == "pin" for flow in held["flows"])
        rows.append([case, str(count), *(f"{figure:.2f}" for figure in figures)])
        for k, name in enumerate(("slowest flow", "total")):
            worst = min(after[k] / before[k] for before, after in zip(hashed, pinned, strict=True))
            targets.check(f"{case}: {name} over ECMP's, in the worst seed", worst, ">=", 0.97)
    print_table("Mbit/s (emulated), medians", rows)
    targets.exit()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["send", dst, seed, start]:
            send(dst, seed, float(start))
        case ["receive", start]:
            receive(float(start))
        case _:
            main()
