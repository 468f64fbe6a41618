"""From a rank's intent to its confirmed rules, in the lab. Needs root and an idle machine.

python -m benchmarks.latency
"""

import json
import os
import select
import sys
import time
from statistics import median, quantiles

from benchmarks.live import LiveLab, next_line
from benchmarks.targets import Targets
from isn_agent.client.link import AgentLink

LOAD = (
    "import os; os.environ['SYNCCL_RING'] = 'rank'\n"
    "import numpy, synccl, sys; c = synccl.Communicator(int(sys.argv[1]), 8, '10.0.1.1:29500')\n"
    "sys.stderr = None  # its peers are killed at the end\n"
    "for _ in range(60): c.all_reduce(numpy.zeros(400_000, 'f')); print(flush=True)"
)


def probe() -> None:
    """In a host: announce cross-leaf flows one at a time, and print how long each took."""
    link, seconds = AgentLink(os.environ["ISN_AGENT"]), []
    for port in range(20_000, 20_100):
        intent = {"id": str(port), "src": "h1", "dst": "h5", "src_port": port, "dst_port": 9}
        began, states = time.perf_counter(), set()
        link.send({"intents": [intent], "activity": [{"id": str(port), "idle": True}]})
        while (str(port), "confirmed") not in states:
            if not select.select([link.sock], [], [], 5)[0]:
                sys.exit("no confirmation")
            news = (entry for message in link.receive() for entry in message.get("assignments", ()))
            states = {(entry["id"], entry["state"]) for entry in news}
        seconds.append(time.perf_counter() - began)
        link.send({"withdrawn": [str(port)]})
        time.sleep(0.05)
    print(json.dumps(seconds))


def main() -> None:
    targets = Targets()
    with LiveLab() as lab:

        def measure(when: str) -> None:
            seconds = json.loads(
                lab.output("h1", sys.executable, "-m", "benchmarks.latency", "probe")
            )
            targets.check(f"{when}: median ms (emulated)", 1e3 * median(seconds), "<", 20)
            print(f"       95th percentile: {1e3 * quantiles(seconds, n=20)[-1]:.1f} ms")

        measure("idle fabric")
        ring = ["h1", "h5", "h2", "h6", "h3", "h7", "h4", "h8"]
        ranks = [
            lab.start(host, sys.executable, "-c", LOAD, rank) for rank, host in enumerate(ring)
        ]
        next_line(ranks[0])
        measure("during a full-speed all-reduce")
        targets.check("ranks that ended early", sum(r.poll() is not None for r in ranks), "<=", 0)
    targets.exit()


if __name__ == "__main__":
    probe() if sys.argv[1:] == ["probe"] else main()
