"""What a prediction rests on, in sentences."""

from collections.abc import Iterator

import numpy as np

from isn_controller.allocator.graph import UNPROGRAMMED
from isn_controller.topology.summary import fabric_warnings
from isn_tools.plan.solution import Solution


def assumptions(solutions: list[Solution]) -> list[str]:
    """`solutions` are by turn."""
    first = solutions[0]
    warnings = [f"In the topology, {warning}." for warning in fabric_warnings(first.fabric)]
    return [*_of_traffic(solutions), *_of_enforcement(first), *first.traffic.notes, *warnings]


def _of_traffic(solutions: list[Solution]) -> Iterator[str]:
    if len(solutions) == 1:
        yield f"All {len(solutions[0].src):,} flows start together, and each sends its bytes once."
    else:
        yield (
            "A job's patterns take turns, and its time is their sum. Jobs run their heaviest "
            "patterns at the same time, and then their next."
        )
    if unsized := sum(each.unsized.sum() for each in solutions):
        size = f"{solutions[0].options.default_bytes / 1e9:g} GB"
        who = "a connection or rank" if solutions[0].traffic.closed_library else "each"
        yield f"{unsized:,} flows have no size, so {who} sends {size}; set it with --bytes."
    if count := sum(each.sized_by_others.sum() for each in solutions):
        yield f"{count:,} flows have no size, and send as much as the largest in their collective."


def _of_enforcement(solution: Solution) -> Iterator[str]:
    if solution.options.by_pair:
        yield (
            "With no agent on the hosts, nothing is paced, and all connections of a NIC pair take "
            "one pin, as with `isn submit`."
        )
        return
    if (solution.is_roce & solution.has_free_port).any():
        yield (
            "ISN steers each queue pair, and paces none. That takes its agent on the hosts, NICs "
            "that obey the flow label, and switches that hash the source port; see `isn doctor`."
        )
        yield (
            "All queue pairs are planned at once. In a real job, ranks that connect at different "
            "times on scattered hosts can leave some collisions."
        )
    elif solution.traffic.closed_library:
        yield "ISN pins each TCP connection, which takes its agent on the hosts. None is paced."
    if solution.options.max_stripes > 1 and not solution.is_paced.all():
        yield "--stripes does not apply to RoCE or stock NCCL. For those, give --qps."
    if solution.options.queue_pairs > 1 and not solution.is_roce.all():
        yield "Only RoCE has queue pairs, so each other flow has one connection."
    routers = np.count_nonzero(solution.fabric.rule_room == UNPROGRAMMED)
    if routers and (solution.is_paced & solution.has_free_port).any():
        yield (
            f"{routers:,} switches have no dpid. TCP flows without a src_port are planned across "
            "them, which takes a library that can be steered, such as SynCCL."
        )
