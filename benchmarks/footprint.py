"""What `isn-agent run` costs with 1,000 connections. Needs root and an idle machine.

python -m benchmarks.footprint
"""

import json
import os
import selectors
import socket
import sys
import time
from pathlib import Path

from benchmarks.live import LiveLab, next_line
from benchmarks.targets import Targets
from isn_agent.linux import processes
from isn_agent.tcp import sockets
from isn_common.descriptors import allow_more_descriptors

CONNECTIONS, SETTLE_SECONDS, SECONDS = 1000, 15, 20
PYTHON = [sys.executable, "-m", "benchmarks.footprint"]


def sink() -> None:
    selector = selectors.DefaultSelector()
    selector.register(
        server := socket.create_server(("", 7000), backlog=4096), selectors.EVENT_READ
    )
    print("listening", flush=True)
    while True:
        for key, _ in selector.select():
            if key.fileobj is server:
                selector.register(server.accept()[0], selectors.EVENT_READ)
            elif not os.read(key.fd, 1 << 20):
                selector.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]


def cost(pid: int) -> tuple[float, float]:
    """Return a process's CPU seconds so far, and its peak memory in MB."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak_kb = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak_kb) * 1024e-6


def job(busy: int) -> None:
    """Keep some connections full and let the others chatter; then report on ISN's processes."""
    socks = [socket.create_connection((f"10.0.2.{i % 4 + 1}", 7000)) for i in range(CONNECTIONS)]
    agent = os.getppid()
    supervisor = int(Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2].split()[1])
    (witness,) = set(processes.living(agent)) - {os.getpid()}
    for sock in socks[:busy]:  # unchecked, a thousand would overflow the host's queue and time out
        sockets.pace(sock, 64e6 / busy)
    for _ in range(10):  # a connection's first ten segments are not paced
        for sock in socks:
            sock.send(b"x")
        time.sleep(0.3)
    marks, data = [], bytes(1 << 17)
    for seconds in (SETTLE_SECONDS, SECONDS):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for i, sock in enumerate(socks):
                try:
                    sock.send(data if i < busy else data[:20], socket.MSG_DONTWAIT)
                except BlockingIOError:
                    continue
            time.sleep(0.25)
        costs = map(cost, (agent, supervisor, witness))
        marks.append((time.monotonic(), *map(sum, zip(*costs, strict=True))))
    (began, before, _), (ended, after, memory_mb) = marks
    print(json.dumps([(after - before) / (ended - began), memory_mb]), flush=True)
    sys.stdin.read()


def main() -> None:
    targets = Targets()
    for busy in (8, CONNECTIONS):
        with LiveLab("--link-rate", "100Mbps") as lab:
            for host in ("h5", "h6", "h7", "h8"):
                next_line(lab.start(host, *PYTHON, "sink"))
            sidecar = [sys.executable, "-m", "isn_agent", "run", "--"]
            cpu, memory_mb = json.loads(next_line(lab.start("h1", *sidecar, *PYTHON, busy)))
            listed = lab.output("h1", sys.executable, "-m", "isn_tools", "flows", "--json")
        case = f"{busy} of {CONNECTIONS} connections in bulk"
        targets.check(f"{case}: flows found", len(json.loads(listed)["flows"]), ">=", busy)
        targets.check(f"{case}: agent, guard and witness, % of a core", 100 * cpu, "<", 3)
        targets.check(f"{case}: agent, guard and witness, peak MB", memory_mb, "<", 80)
    targets.exit()


if __name__ == "__main__":
    allow_more_descriptors()
    match sys.argv[1:]:
        case ["sink"]:
            sink()
        case [busy]:
            job(int(busy))
        case _:
            main()
