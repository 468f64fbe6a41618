"""`isn plan`'s rates beside those measured in the lab. Needs root and an idle machine.

python -m benchmarks.prediction
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.lab import measure
from benchmarks.targets import Targets
from isn_controller.topology.file import dump_topology, load_topology

RING = [(1, 5), (5, 2), (2, 6), (6, 3), (3, 7), (7, 4), (4, 8), (8, 1)]
INCAST = [(host, 1) for host in range(2, 9)]


def predicted_bps(topology: str, pairs: list[tuple[int, int]], folder: str) -> list[float]:
    flows = Path(folder, "flows.csv")
    flows.write_text("src,dst\n" + "".join(f"h{a},h{b}\n" for a, b in pairs))
    options = ["--topology", topology, "--flows", str(flows), "--stripes", "4", "--json"]
    plan = json.loads(
        subprocess.check_output([sys.executable, "-m", "isn_tools", "plan", *options])
    )
    return [flow["rate_bps"] for flow in plan["flows"]]


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        healthy, degraded = load_topology("leaf-spine-8"), Path(folder, "three-uplinks.yaml")
        links = tuple(link._replace(down=link.b.node == "spine4") for link in healthy.links)
        degraded.write_text(dump_topology(replace(healthy, links=links)))
        for name, topology, pairs, options in (
            ("ring", "leaf-spine-8", RING, "--modes isn"),
            ("oversubscribed ring", "oversubscribed-8", RING, "--modes isn"),
            ("striped ring", str(degraded), RING, "--modes ecmp,ecmp16,isn"),
            ("incast", "leaf-spine-8", INCAST, "--modes isn --workload incast"),
        ):
            runs = [run for run in measure(options, topology, seeds=3) if run.mode == "isn"]
            errors = [
                median(run.link_load[f"h{src}:eth0"] for run in runs) * 25e6 / rate_bps - 1
                for (src, _), rate_bps in zip(
                    pairs, predicted_bps(topology, pairs, folder), strict=True
                )
            ]
            targets.check(
                f"{name}: worst error in a NIC's wire rate", max(map(abs, errors)), "<=", 0.05
            )
    targets.exit()


if __name__ == "__main__":
    main()
