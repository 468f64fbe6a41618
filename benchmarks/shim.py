"""What the verbs shim costs a job, and what its queue pairs cost the agent. Needs an idle machine.

The shim and the agent are real, and run natively. libibverbs is the test library, whose calls cost
nothing, and the controller is a stand-in. A model gives RDMA netlink's answers, in the kernel's
format and through a real socket; its own work is counted as the agent's. What a NIC's firmware
takes to answer is unknown.

python -m benchmarks.shim [set-up] [following]
"""

import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.targets import Targets, print_table
from isn_agent.linux import processes
from tests.support import verbs
from tests.support.processes import eventually

MADE, FOLLOWED = 1000, 4096
SETTLE_SECONDS, WATCH_SECONDS = 30, 25
#: The real controller holds a process's first requests for up to this long, to plan them together.
HELD_REQUESTS, HOLD_SECONDS = 4, 0.1
LINE_RATE_PPS = 12e6


@contextmanager
def new_host(programs: Path) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, verbs.Host(Path(folder), programs) as host:
        yield host


def connect(host: Any, peers: int, **variables: str | None) -> tuple[float, int]:
    """Return the seconds that a rank takes to make its queue pairs, and how many are steered."""
    rank = host.start_rank(**variables)
    rank.do("create", 0, 0)
    began = time.monotonic()
    labels = rank.do("peers", peers, MADE // peers)
    seconds = time.monotonic() - began
    rank.finish()
    return seconds, sum(label > 0 for label in labels)


def set_up(host: Any, case: str) -> None:
    controller = host.controller

    def hold(request: Any) -> None:
        if request.ordinal < HELD_REQUESTS:
            threading.Timer(HOLD_SECONDS, controller.offer, [request]).start()
        else:
            controller.offer(request)

    if case != "no agent":
        host.start_agent()
    if case == "stalled agent":
        host.agent.send_signal(signal.SIGSTOP)
    elif case == "stalled controller":
        controller.on_request = lambda request: None
    elif case == "controller holds the first 4":
        controller.on_request = hold


def measure_set_up(programs: Path, targets: Targets) -> None:
    with new_host(programs) as host:
        baseline, _ = connect(host, 1, LD_PRELOAD=None)
    rows: list[list[object]] = [["Case", "Peers", "Seconds added", "Steered"]]
    cases = [("no agent", 1), ("stalled agent", 1)]
    for case in (
        "controller answers at once",
        "controller holds the first 4",
        "stalled controller",
    ):
        cases += [(case, peers) for peers in (1, 250, MADE)]
    for case, peers in cases:
        with new_host(programs) as host:
            set_up(host, case)
            seconds, steered = connect(host, peers)
        added = seconds - baseline
        rows.append([case, peers, f"{added:.3f}", steered])
        if case == "no agent":
            targets.check("ms a queue pair, with no agent", 1e3 * added / MADE, "<", 1)
        else:
            targets.check(f"seconds added, {case}, {peers} peers", added, "<", 2)
    print_table(f"A rank makes {MADE:,} queue pairs (test library)", rows)


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return (
        sum(int(processes.read(pid, f"task/{t.name}/schedstat").split()[0]) for t in threads) / 1e9
    )


def measure_following(programs: Path, targets: Targets) -> None:
    rows: list[list[object]] = [["Sending", "% of a core", "With a rate", "Oldest sample, s"]]
    for sending in (0, 64, FOLLOWED):
        with new_host(programs) as host:
            pps = LINE_RATE_PPS / max(sending, 1)
            host.set_kernel({"*": {}} | {17 + index: {"pps": pps} for index in range(sending)})
            host.start_agent()
            host.start_rank().do("peers", FOLLOWED // 16, 16)
            eventually(lambda host=host: len(host.controller.intents) == FOLLOWED)
            time.sleep(SETTLE_SECONDS)
            before = cpu_seconds(host.agent.pid)
            time.sleep(WATCH_SECONDS)
            percent = 100 * (cpu_seconds(host.agent.pid) - before) / WATCH_SECONDS
            samples = list(host.controller.samples.values())
        rates = [sample.sent_pps for sample in samples if sample.sent_pps]
        oldest = max(sample.seconds_since_sample for sample in samples)
        rows.append([sending, f"{percent:.2f}", len(rates), f"{oldest:.1f}"])
        targets.check(f"% of a core, with {sending} sending", percent, "<", 3)
        unread = sum(not sample.HasField("seconds_since_sample") for sample in samples)
        targets.check("queue pairs never read", FOLLOWED - len(samples) + unread, "<=", 0)
        if sending:
            error = max(abs(rate / pps - 1) for rate in rates)
            targets.check("largest error of a rate", error, "<", 0.25)
    print_table(f"The agent follows {FOLLOWED:,} queue pairs (modelled netlink)", rows)


def main() -> None:
    targets = Targets()
    parts = {"set-up": measure_set_up, "following": measure_following}
    with tempfile.TemporaryDirectory() as folder:
        programs = verbs.build(Path(folder))
        for name in sys.argv[1:] or parts:
            parts[name](programs, targets)
    targets.exit()


if __name__ == "__main__":
    main()
