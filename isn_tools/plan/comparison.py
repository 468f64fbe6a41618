"""Traffic under ISN, beside what its owner could do alone, and beside a perfect switch."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from isn_controller.allocator.allocate import PathPlanner
from isn_controller.allocator.graph import FloatArray, IndexArray, IntArray
from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.headers import ROCE_PORT
from isn_tools.plan.prediction import Simulator
from isn_tools.plan.rank_order import in_leaf_order
from isn_tools.plan.solution import Options, Solution
from isn_tools.plan.traffic import Traffic

#: By their keys in the findings: the usual cures for collisions, in queue pairs a connection.
CURES = {"ecmp4": 4, "ecmp16": 16}
#: Paths drawn, over all seeds: by default, and at most.
_USUAL_EFFORT = 350_000
_MOST_EFFORT = 20_000_000
_LEAST_SEEDS = 3
_USUAL_SEEDS = 100
_MOST_QUEUE_PAIRS = 8_000_000


class Turn:
    """The flows that send at one time: all of them, or one pattern of each NCCL job."""

    def __init__(self, flows: IndexArray, solution: Solution, seeds: int) -> None:
        #: By job.
        self.pattern = {flow.job: flow.collective for flow in solution.traffic.flows}
        #: Their places in the input.
        self.flows = flows
        self.solution = solution
        self._seeds = seeds
        self._simulator = Simulator(solution)
        self.ecmp, self.isn = self._simulator.compare(seeds)
        #: By what is compared: times by seed and job.
        self.seconds: dict[str, FloatArray] = {
            "ecmp": self.ecmp.seconds,
            **{key: self._spread_seconds(count) for key, count in CURES.items()},
            "isn": self.isn.seconds,
            "ideal": self._simulator.ideal_seconds()[None],
            "ecmp_crossing": self.ecmp.crossing_seconds,
            "isn_crossing": self.isn.crossing_seconds,
        }

    def try_order(self, new_nic: IntArray) -> None:
        self.seconds["ordered"] = self._simulator.moved_seconds(new_nic, self._seeds)

    def _spread_seconds(self, connections: int) -> FloatArray:
        solution = self.solution
        if (solution.queue_pairs[solution.has_free_port] == connections).all():
            return self.ecmp.seconds
        seeds = min(self._seeds, _usual_seeds(len(self.flows) * connections))
        return self._simulator.spread_seconds(connections, seeds)


def compare(
    fabric: Fabric, traffic: Traffic, options: Options, planner: PathPlanner, seeds: int | None
) -> list[Turn]:
    paths = len(traffic.flows) * options.queue_pairs
    if paths > _MOST_QUEUE_PAIRS:
        raise InputError(
            f"that makes {paths:,} queue pairs, and the limit is {_MOST_QUEUE_PAIRS:,}"
        )
    if seeds and seeds * paths > _MOST_EFFORT:
        raise InputError(f"--seeds may be up to {_MOST_EFFORT // paths} for this many flows")
    parts = _split(traffic, options)
    if options.by_pair or any(flow.dst_port != ROCE_PORT for flow in traffic.flows):
        # Pins are planned for all patterns at once, and only queue pairs turn by turn.
        whole = Solution(fabric, traffic, options, planner)
        solutions = [whole] if len(parts) == 1 else list(map(whole.of_flows, parts))
    else:
        owns = (replace(traffic, flows=[traffic.flows[flow] for flow in part]) for part in parts)
        solutions = [Solution(fabric, own, options, planner) for own in owns]
    seeds = seeds or _usual_seeds(paths)
    turns = [Turn(*each, seeds) for each in zip(parts, solutions, strict=True)]
    if (new_nic := in_leaf_order(traffic, fabric)) is not None:
        for turn in turns:
            turn.try_order(new_nic)
    return turns


def _usual_seeds(paths: int) -> int:
    return max(_LEAST_SEEDS, min(_USUAL_SEEDS, _USUAL_EFFORT // paths))


def _split(traffic: Traffic, options: Options) -> list[IndexArray]:
    """Return each turn's flows: all jobs' heaviest patterns first."""
    if not traffic.closed_library:
        return [np.arange(len(traffic.flows))]
    flows = defaultdict(list)
    sent_bytes: dict[tuple[str, str], float] = defaultdict(float)
    for place, flow in enumerate(traffic.flows):
        pattern = flow.job, flow.collective
        flows[pattern].append(place)
        sent_bytes[pattern] += flow.size_bytes or flow.weight * options.default_bytes
    turns: dict[int, list[int]] = defaultdict(list)
    taken = Counter[str]()
    for job, name in sorted(flows, key=lambda pattern: -sent_bytes[pattern]):
        turns[taken[job]] += flows[job, name]
        taken[job] += 1
    return [np.sort(own) for own in turns.values()]
