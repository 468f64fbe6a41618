"""A plan and its predictions as one document, which the terminal and the report also draw on."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from isn_controller.allocator.graph import NO_LINK, FloatArray
from isn_tools.plan.assumptions import assumptions
from isn_tools.plan.comparison import Turn
from isn_tools.plan.prediction import OVERLOADED, Prediction
from isn_tools.plan.solution import Solution

_WORST_LINKS = 5


def findings(turns: list[Turn]) -> dict[str, Any]:
    """Return everything but the list of flows, and the headline."""
    solutions = [turn.solution for turn in turns]
    fabric = solutions[0].fabric
    graph = fabric.graph
    # Loads are given in flows of weight 1 on the fastest switch-to-switch link.
    unit_bps = float(graph.capacity_bps[graph.cut >= 0].max(initial=0))
    return {
        "measurement": "simulated",
        "topology": fabric.topology.name,
        "solve_seconds": sum(each.solve_seconds for each in solutions),
        "seeds": len(turns[0].ecmp.peak),
        "counts": {
            "flows": sum(len(each.src) for each in solutions),
            "unreachable": sum(int((~each.reachable).sum()) for each in solutions),
            "left_to_ecmp": sum(int(each.hashed.sum()) for each in solutions),
            "split": sum(len(each.allocation.splits) for each in solutions),
            "unsized": sum(int((each.unsized | each.sized_by_others).sum()) for each in solutions),
            "links_down": sum(link.down for link in fabric.topology.links),
        },
        "load_unit_bps": unit_bps,
        "lower_bound": max(each.allocation.lower_bound for each in solutions) * unit_bps,
        "ecmp": _links(turns, [turn.ecmp for turn in turns], unit_bps),
        "isn": _links(turns, [turn.isn for turn in turns], unit_bps),
        "jobs": _jobs(turns),
        "assumptions": assumptions(solutions),
    }


def flow_rows(turns: list[Turn]) -> list[dict[str, Any]]:
    by_place = {
        place: row
        for turn in turns
        for place, row in zip(turn.flows.tolist(), _flow_rows(turn.solution), strict=True)
    }
    return [by_place[place] for place in range(len(by_place))]


def _flow_rows(solution: Solution) -> list[dict[str, Any]]:
    fabric = solution.fabric
    allocation = solution.allocation
    paths = allocation.paths.tolist()
    columns = solution.aggregate, solution.rows, solution.rate_bps
    rows = []
    for index, (first, count, rate_bps) in enumerate(
        zip(*(c.tolist() for c in columns), strict=True)
    ):
        flow = solution.traffic.flows[index]
        shares = allocation.splits.get(first, [])
        if count > 1 and paths[first][0] != NO_LINK:
            uses = Counter(map(tuple, paths[first : first + count]))
            shares = [(np.array(path), each / count) for path, each in uses.items()]
        stripes = [
            {"path": fabric.path_names(path), "share": share, "rate_bps": share * rate_bps}
            for path, share in shares
        ]
        path = stripes[0]["path"] if stripes else fabric.path_names(paths[first])
        rows.append(
            {
                "job": flow.job,
                "collective": flow.collective,
                "src": fabric.nic_names[flow.src],
                "dst": fabric.nic_names[flow.dst],
                "path": path or None,
                "rate_bps": rate_bps,
                "stripes": stripes if len(stripes) > 1 else [],
                "reason": None if path else solution.reason(index),
            }
        )
    return rows


def _spread(by_seed: FloatArray) -> dict[str, float] | None:
    """Return None if flows had no way through in it."""
    if not np.isfinite(by_seed).all():
        return None
    ordered = sorted(by_seed.tolist())
    median = (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2
    return {"median": median, "min": ordered[0], "max": ordered[-1]}


def _by_seed(columns: list[FloatArray]) -> FloatArray:
    """Stack figures of which some have fewer seeds. Those are repeated."""
    seeds = max(map(len, columns))
    return np.stack([np.resize(column, seeds) for column in columns])


def _jobs(turns: list[Turn]) -> list[dict[str, Any]]:
    #: By job: each turn that it has a part in, with its index there, its flows and those lost.
    parts: dict[str, list[tuple[Turn, int, int, int]]] = defaultdict(list)
    queue_pairs = {}
    for turn in turns:
        solution = turn.solution
        flows = np.bincount(solution.job).tolist()
        lost = np.bincount(solution.job, ~solution.reachable).tolist()
        is_roce = np.bincount(solution.job, solution.is_roce & solution.has_free_port) > 0
        for index, job in enumerate(solution.jobs):
            parts[job].append((turn, index, flows[index], int(lost[index])))
            if is_roce[index]:
                queue_pairs[job] = solution.options.queue_pairs
    compute_seconds = turns[0].solution.traffic.compute_seconds
    return [
        {
            "job": job,
            "queue_pairs": queue_pairs.get(job),
            "compute_seconds": compute_seconds.get(job),
            **_times(own),
            "patterns": [
                {"name": part[0].pattern[job], **_times([part])} for part in own if len(own) > 1
            ],
        }
        for job, own in parts.items()
    ]


def _times(parts: list[tuple[Turn, int, int, int]]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "flows": sum(flows for _, _, flows, _ in parts),
        "unreachable": sum(lost for *_, lost in parts),
        "ordered_seconds": None,
    }
    for key in parts[0][0].seconds:
        by_turn = _by_seed([turn.seconds[key][:, index] for turn, index, *_ in parts])
        found[f"{key}_seconds"] = _spread(by_turn.sum(axis=0))
    return found


def _links(turns: list[Turn], predictions: list[Prediction], unit_bps: float) -> dict[str, Any]:
    worst = []
    for turn, prediction in zip(turns, predictions, strict=True):
        routes = prediction.typical.routes
        offered = prediction.typical.offered
        names = turn.solution.fabric.port_names
        crowded = np.flatnonzero(offered > OVERLOADED)
        flow_of_entry = routes.flow
        worst += [
            {
                "link": names[link],
                "to": names[link ^ 1],
                "offered_load": float(offered[link]),
                "flows": turn.flows[np.unique(flow_of_entry[routes.link == link])].tolist(),
            }
            for link in crowded[np.argsort(-offered[crowded], kind="stable")[:_WORST_LINKS]]
        ]
    return {
        "busiest_link": _spread(_by_seed([p.peak for p in predictions]).max(axis=0) * unit_bps),
        "colliding_flows": _spread(_by_seed([p.colliding for p in predictions]).sum(axis=0)),
        "worst_links": sorted(worst, key=lambda link: -link["offered_load"])[:_WORST_LINKS],
    }
