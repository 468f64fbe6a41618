"""A path strategy: each flow, heaviest first, takes the path whose busiest link is least loaded.

isn plan --topology leaf-spine-8 --flows examples/flows.csv --strategy examples/least_loaded.py
isn-lab run --modes ecmp,lb --strategy examples/least_loaded.py
"""

from collections import defaultdict
from typing import Any

Path = tuple[str, ...]


def choose(flows: list[Any], capacity_bps: dict[str, float]) -> list[Path]:
    load: dict[str, float] = defaultdict(float)
    chosen: dict[int, Path] = {}
    running_first = sorted(
        enumerate(flows), key=lambda item: (not item[1].current, -item[1].weight)
    )
    for index, flow in running_first:
        busiest = {
            path: max(((load[p] + flow.weight) / capacity_bps[p] for p in path[1:-1]), default=0)
            for path in flow.paths
        }
        chosen[index] = flow.current or min(busiest, key=busiest.__getitem__)
        for port in chosen[index]:
            load[port] += flow.weight
    return [chosen[index] for index in range(len(flows))]
