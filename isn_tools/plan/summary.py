"""A plan's findings in words and tables, for the terminal and the report."""

from typing import Any, NamedTuple

import numpy as np

from isn_controller.errors import counted, rounded, some
from isn_controller.topology.units import format_rate
from isn_tools.plan.findings import flow_name
from isn_tools.plan.solution import Solution

_MAX_JOBS, _MAX_UNPLACED = 20, 10


class Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Summary(NamedTuple):
    title: str
    verdict: str
    sections: list[Section]
    assumptions: list[str]


def summarise(solution: Solution, found: dict[str, Any]) -> Summary:
    sections = [_links(found), _jobs(found)]
    for name, label in (("ecmp", "ECMP (the median seed)"), ("isn", "ISN")):
        rows = [
            [
                f"{link['link']} → {link['to']}",
                f"{link['offered_load']:.0%}",
                some([flow_name(solution, flow) for flow in link["flows"]], 4),
            ]
            for link in found[name]["worst_links"]
        ]
        sections.append(
            Section(f"Worst links under {label}", ["link", "offered", "shared by"], rows)
        )
    for title, which in (("Unreachable", ~solution.reachable), ("Left to ECMP", solution.hashed)):
        flows = np.flatnonzero(which).tolist()
        rows = [[flow_name(solution, f), solution.reason(f) or ""] for f in flows[:_MAX_UNPLACED]]
        shown = f", of which the first {len(rows)}" * (len(rows) < len(flows))
        sections.append(
            Section(f"{title}: {counted(len(flows), 'flow')}{shown}", ["flow", "reason"], rows)
        )
    title = f"{counted(found['counts']['flows'], 'flow')} on {found['topology']}"
    simulated = (
        f"Figures are simulated: ECMP's are the median and range of {found['seeds']} random hashes."
    )
    return Summary(
        title, _verdict(found), [s for s in sections if s.rows], [simulated, *found["assumptions"]]
    )


def _verdict(found: dict[str, Any]) -> str:
    flows, before, after = (
        found["counts"]["flows"],
        *(found[m]["colliding_flows"]["median"] for m in ("ecmp", "isn")),
    )
    ecmp, isn = (
        max(job[f"{m}_seconds"]["median"] for job in found["jobs"]) for m in ("ecmp", "isn")
    )
    if not isn:
        return "No flow has a way through the fabric."
    crowded = (
        f"Under ECMP, {before / flows:.0%} of the flows cross an overloaded link between "
        f"switches; under ISN, {after / flows:.0%}."
    )
    if ecmp < 1.02 * isn:
        return f"{crowded} ISN would gain nothing here."
    return f"{crowded} They would finish {ecmp / isn:.2f}× as fast."


def _range(spread: dict[str, float], scale: float = 1.0, unit: str = "") -> str:
    median, low, high = (rounded(spread[key] * scale) for key in ("median", "min", "max"))
    return f"{median}{unit}" + f" ({low}–{high})" * (low != high)


def _links(found: dict[str, Any]) -> Section:
    if not found["load_unit_bps"]:
        return Section("", [], [])
    ecmp, isn, unit = found["ecmp"], found["isn"], format_rate(found["load_unit_bps"])
    rows = [
        [
            f"busiest, in full flows per {unit}",
            _range(ecmp["busiest_link"]),
            _range(isn["busiest_link"]),
            f"{found['lower_bound']:.3g}",
        ],
        [
            "flows on overloaded ones",
            _range(ecmp["colliding_flows"]),
            _range(isn["colliding_flows"]),
            "",
        ],
    ]
    if found["counts"]["split"]:
        rows.append(["flows split into stripes", "", f"{found['counts']['split']:,}", ""])
    return Section("Links between switches", ["", "ECMP", "ISN", "lower bound"], rows)


def _jobs(found: dict[str, Any]) -> Section:
    jobs, rows = sorted(found["jobs"], key=lambda job: -job["ecmp_seconds"]["median"]), []
    for job in jobs[:_MAX_JOBS]:
        ecmp, isn = job["ecmp_seconds"], job["isn_seconds"]
        flows = f"{job['flows']:,}" + f" ({job['unreachable']:,} unreachable)" * bool(
            job["unreachable"]
        )
        scale = (1.0, " s") if ecmp["median"] >= 1 else (1e3, " ms")
        gain = f"{ecmp['median'] / isn['median']:.2f}×" if isn["median"] else ""
        rows.append([job["job"], flows, _range(ecmp, *scale), _range(isn, *scale), gain])
    title = "Predicted time" + f" of the slowest {_MAX_JOBS} of {len(jobs):,} jobs" * (
        len(jobs) > _MAX_JOBS
    )
    return Section(title, ["job", "flows", "ECMP", "ISN", "speed"], rows)
