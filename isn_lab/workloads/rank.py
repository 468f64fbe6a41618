"""One rank of a lab workload, as a process.

It reads its orders from standard input, warms up, says so, and waits for the word to go. All ranks
share the machine's monotonic clock, so their times compare.
"""

import json
import random
import sys
import threading
import time
from typing import Any

from isn_lab.workloads.programs import Step, perform
from synccl import Communicator


def _sample(comm: Communicator, samples: list[tuple[float, int]]) -> None:
    while True:
        samples.append((time.monotonic(), comm._transport.received_bytes))
        time.sleep(0.02)


def main() -> None:
    orders: dict[str, Any] = json.loads(input())
    ports = random.Random(orders["port_seed"]).sample(range(10_000, 29_000), 4096)
    with Communicator(**orders["communicator"], ports=ports) as comm:
        for step in orders["warmup"]:
            perform(comm, Step(*step))
        print("{}", flush=True)
        input()
        received: list[tuple[float, int]] = []
        if orders["sample"]:
            threading.Thread(target=_sample, args=(comm, received), daemon=True).start()
        ends = []
        for step in orders["steps"]:
            perform(comm, Step(*step))
            ends.append(time.monotonic())
        confirm = comm._agent.confirm_seconds
        print(json.dumps({"ends": ends, "received": received, "confirm": confirm}), flush=True)
        sys.stdin.read()  # leaving now would take CPU and pins from ranks that are not done


if __name__ == "__main__":
    main()
