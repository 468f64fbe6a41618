"""A plan and its predictions as one document, which the terminal and the report also draw on."""

from typing import Any

import numpy as np

from isn_controller.allocator.graph import NO_LINK, UNPROGRAMMED, FloatArray
from isn_controller.topology.summary import fabric_warnings
from isn_tools.plan.prediction import Outcome, Prediction
from isn_tools.plan.solution import Solution

_WORST_LINKS = 5


def findings(solution: Solution, ecmp: Prediction, isn: Prediction) -> dict[str, Any]:
    """Return everything but the list of flows."""
    graph = solution.fabric.graph
    # Loads are given in flows of weight 1 on the fastest switch-to-switch link.
    unit_bps = float(graph.capacity_bps[graph.cut >= 0].max(initial=0))
    flows_by_job = np.bincount(solution.job).tolist()
    lost_by_job = np.bincount(solution.job, ~solution.reachable).tolist()
    return {
        "measurement": "simulated",
        "topology": solution.fabric.topology.name,
        "solve_seconds": solution.solve_seconds,
        "seeds": len(ecmp.peak),
        "counts": {
            "flows": len(solution.src),
            "unreachable": int(np.count_nonzero(~solution.reachable)),
            "left_to_ecmp": int(np.count_nonzero(solution.hashed)),
            "split": len(solution.allocation.splits),
        },
        "load_unit_bps": unit_bps,
        "lower_bound": solution.allocation.lower_bound * unit_bps,
        **{
            name: {
                "busiest_link": _spread(prediction.peak * unit_bps),
                "colliding_flows": _spread(prediction.colliding),
                "worst_links": _worst_links(solution, prediction.typical),
            }
            for name, prediction in (("ecmp", ecmp), ("isn", isn))
        },
        "jobs": [
            {
                "job": job,
                "flows": flows,
                "unreachable": int(lost),
                "ecmp_seconds": before,
                "isn_seconds": after,
            }
            for job, flows, lost, before, after in zip(
                solution.jobs,
                flows_by_job,
                lost_by_job,
                _spreads(ecmp.seconds),
                _spreads(isn.seconds),
                strict=True,
            )
        ],
        "assumptions": _assumptions(solution),
    }


def flow_rows(solution: Solution) -> list[dict[str, Any]]:
    fabric, allocation = solution.fabric, solution.allocation
    ports, nics = list(map(str, fabric.ports)), list(map(str, fabric.nics))
    paths, rows = allocation.paths.tolist(), []
    for index, (flow, aggregate, rate_bps) in enumerate(
        zip(
            solution.traffic.flows,
            solution.aggregate.tolist(),
            solution.rate_bps.tolist(),
            strict=True,
        )
    ):
        stripes = [
            {"path": fabric.path_names(path), "share": share, "rate_bps": share * rate_bps}
            for path, share in allocation.splits.get(aggregate, ())
        ]
        path = (
            stripes[0]["path"] if stripes else [ports[x] for x in paths[aggregate] if x != NO_LINK]
        )
        rows.append(
            {
                "job": flow.job,
                "collective": flow.collective,
                "src": nics[flow.src],
                "dst": nics[flow.dst],
                "path": path or None,
                "rate_bps": rate_bps,
                "stripes": stripes,
                "reason": None if path else solution.reason(index),
            }
        )
    return rows


def flow_name(solution: Solution, flow: int) -> str:
    fabric = solution.fabric
    ends = (fabric.nics[nic] for nic in (solution.src[flow], solution.dst[flow]))
    name = "→".join(end.node if len(fabric.host_nics[end.node]) == 1 else str(end) for end in ends)
    return name + f" ({solution.jobs[solution.job[flow]]})" * (len(solution.jobs) > 1)


def _spreads(by_seed: FloatArray) -> list[dict[str, float]]:
    columns = np.quantile(by_seed, (0.5, 0, 1), axis=0).T.tolist()
    return [dict(zip(("median", "min", "max"), column, strict=True)) for column in columns]


def _spread(by_seed: FloatArray) -> dict[str, float]:
    return _spreads(by_seed[:, None])[0]


def _worst_links(solution: Solution, outcome: Outcome) -> list[dict[str, Any]]:
    ports, flow_of_entry = solution.fabric.ports, outcome.routes.flow
    crowded = np.flatnonzero(outcome.offered > 1.001)
    return [
        {
            "link": str(ports[link]),
            "to": str(ports[link ^ 1]),
            "offered_load": float(outcome.offered[link]),
            "flows": flow_of_entry[outcome.routes.link == link].tolist(),
        }
        for link in crowded[np.argsort(-outcome.offered[crowded], kind="stable")[:_WORST_LINKS]]
    ]


def _assumptions(solution: Solution) -> list[str]:
    options, traffic = solution.options, solution.traffic
    notes = [f"All {len(solution.src):,} flows start together, and each sends its bytes once."]
    if solution.unsized:
        notes.append(
            f"{solution.unsized:,} flows have no size, and send {options.default_bytes / 1e9:g} GB "
            "each; set it with --bytes."
        )
    if solution.sized_by_others:
        notes.append(
            f"{solution.sized_by_others:,} flows have no size, and send as much as the largest "
            "in their collective."
        )
    if options.by_pair:
        notes.append("Source ports are unknown, so the connections of a NIC pair take one path.")
    if traffic.closed_library:
        notes.append("Stock NCCL cannot be paced, so ISN's times count its paths alone.")
    elif (
        unprogrammed := np.count_nonzero(solution.fabric.rule_room == UNPROGRAMMED)
    ) and not options.by_pair:
        notes.append(
            f"{unprogrammed} switches have no dpid. Flows without a src_port are planned across "
            "them, which takes a library that can be steered, such as SynCCL."
        )
    return (
        notes + traffic.notes + [f"In the topology, {w}." for w in fabric_warnings(solution.fabric)]
    )
