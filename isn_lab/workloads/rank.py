"""One rank of a lab workload, as a process.

It reads its orders from standard input, warms up, says so, and waits for the word to go. All ranks
share the machine's monotonic clock, so their times compare.
"""

import json
import random
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from isn_lab.workloads.programs import Step, Task
from synccl import Communicator


def _sample(comm: Communicator, samples: list[tuple[float, int]]) -> None:
    with suppress(OSError):  # the communicator has closed
        while True:
            samples.append((time.monotonic(), comm.statistics().received_bytes))
            time.sleep(0.02)


def main() -> None:
    orders: dict[str, Any] = json.loads(input())
    ports = random.Random(orders["port_seed"]).sample(range(10_000, 29_000), 4096)
    with Communicator(**orders["communicator"], ports=ports) as comm:
        warmup, steps = ([Step(*step) for step in orders[key]] for key in ("warmup", "steps"))
        tasks = {step: Task(comm, step) for step in {*warmup, *steps}}
        began = time.monotonic()
        for step in warmup:
            tasks[step].perform()
        print(json.dumps({"seconds": time.monotonic() - began}), flush=True)
        input()
        received: list[tuple[float, int]] = []
        if orders["sample"]:
            threading.Thread(target=_sample, args=(comm, received), daemon=True).start()
        ends = []
        for step in steps:
            tasks[step].perform()
            ends.append(time.monotonic())
        confirm = comm.statistics().confirm_seconds
        print(json.dumps({"ends": ends, "received": received, "confirm": confirm}), flush=True)
        sys.stdin.read()  # leaving now would take CPU and pins from ranks that are not done


if __name__ == "__main__":
    main()
