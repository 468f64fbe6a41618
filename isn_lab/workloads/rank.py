"""One rank of a lab workload, as a process.

It takes its orders, warms up, says so, and waits for the word to go. All ranks
share the machine's monotonic clock, so their times compare.
"""

import random
import threading
import time

from isn_lab.workloads.orders import Orders
from isn_lab.workloads.programs import Task
from synccl import Communicator


def _sample(comm: Communicator, samples: list[tuple[float, int]]) -> None:
    while True:
        samples.append((time.monotonic(), comm.statistics().received_bytes))
        time.sleep(0.02)


def main() -> None:
    lab = Orders()
    orders = lab.next()
    ports = random.Random(orders["port_seed"]).sample(range(10_000, 29_000), 4096)
    with Communicator(**orders["communicator"], ports=ports) as comm:
        warmup, steps = orders["warmup"], orders["steps"]
        tasks = {step: Task(comm, step) for step in {*warmup, *steps}}
        lab.report("met")
        lab.next()
        began = time.monotonic()
        for step in warmup:
            tasks[step].perform()
        lab.report({"seconds": time.monotonic() - began})
        lab.next()
        received: list[tuple[float, int]] = []
        if orders["sample"]:
            threading.Thread(target=_sample, args=(comm, received), daemon=True).start()
        ends = []
        for step in steps:
            tasks[step].perform()
            ends.append(time.monotonic())
        confirm = comm.statistics().confirm_seconds
        lab.report({"ends": ends, "received": received, "confirm": confirm})
        lab.next()  # leaving now would take CPU and pins from ranks that are not done


if __name__ == "__main__":
    main()
