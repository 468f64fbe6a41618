"""A plan's findings in words and tables, for the terminal and the report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from isn_controller.errors import counted, rounded, some
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.units import format_rate
from isn_tools.plan.comparison import CURES, Turn
from isn_tools.plan.headline import gain
from isn_tools.plan.traffic import Demand, Traffic

_MOST_JOBS = 20
_MOST_UNPLACED = 10


class Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


class Summary(NamedTuple):
    title: str
    caveats: list[str]
    headline: list[str]
    sections: list[Section]
    assumptions: list[str]


def summarise(traffic: Traffic, turns: list[Turn], found: dict[str, Any]) -> Summary:
    fabric = turns[0].solution.fabric
    sections = [
        _jobs(found),
        _links(found),
        *_worst_links(traffic, fabric, found),
        *_unplaced(turns, found),
    ]
    simulated = (
        f"Figures are simulated: ECMP's are the median and range of {found['seeds']} random hashes."
    )
    return Summary(
        f"{counted(found['counts']['flows'], 'flow')} on {found['topology']}",
        found["caveats"],
        found["headline"],
        [section for section in sections if section.rows],
        [simulated, *found["assumptions"]],
    )


def _flow_name(flow: Demand, fabric: Fabric, found: dict[str, Any]) -> str:
    ends = fabric.nics[flow.src], fabric.nics[flow.dst]
    name = "→".join(end.node if len(fabric.host_nics[end.node]) == 1 else str(end) for end in ends)
    return f"{name} ({flow.job})" if len(found["jobs"]) > 1 else name


def _range(spread: dict[str, float], scale: float = 1.0) -> str:
    median, low, high = (rounded(spread[key] * scale) for key in ("median", "min", "max"))
    return median if low == high else f"{median} ({low}–{high})"


def _jobs(found: dict[str, Any]) -> Section:
    jobs = sorted(found["jobs"], key=lambda job: -job["ecmp_seconds"]["median"])
    scale, unit = (1.0, "seconds") if jobs[0]["ecmp_seconds"]["median"] >= 1 else (1e3, "ms")
    others = [*CURES, "isn", "ideal"]
    rows = []
    for job in jobs[:_MOST_JOBS]:
        named = [(job["job"], job), *((f"  {each['name']}", each) for each in job["patterns"])]
        for name, times in named:
            flows = f"{times['flows']:,}"
            if times["unreachable"]:
                flows += f" ({times['unreachable']:,} unreachable)"
            cells = [rounded(times[f"{key}_seconds"]["median"] * scale) for key in others]
            cells = [_range(times["ecmp_seconds"], scale), *cells, f"{gain(times):.2f}×"]
            rows.append([name, flows, *(cell if gain(times) else "–" for cell in cells)])
    title = f"Predicted time in {unit}"
    if len(jobs) > _MOST_JOBS:
        title += f", of the slowest {_MOST_JOBS} of {len(jobs):,} jobs"
    header = ["job", "flows", "ECMP", *(f"×{n}" for n in CURES.values()), "ISN", "ideal", "gain"]
    what = (
        "queue pairs a connection" if any(j["queue_pairs"] for j in jobs) else "connections a flow"
    )
    note = f"×4 and ×16 are ECMP with so many {what}. Ideal is one perfect switch."
    return Section(title, header, rows, note)


def _links(found: dict[str, Any]) -> Section:
    rows = []
    if found["load_unit_bps"]:
        both = found["ecmp"], found["isn"]
        busiest = f"busiest, in full flows per {format_rate(found['load_unit_bps'])}"
        rows = [
            [
                busiest,
                *(_range(each["busiest_link"]) for each in both),
                rounded(found["lower_bound"]),
            ],
            ["flows on overloaded ones", *(_range(each["colliding_flows"]) for each in both), ""],
        ]
    if split := found["counts"]["split"]:
        rows.append(["flows split into stripes", "", f"{split:,}", ""])
    return Section("Links between switches", ["", "ECMP", "ISN", "lower bound"], rows)


def _worst_links(traffic: Traffic, fabric: Fabric, found: dict[str, Any]) -> Iterator[Section]:
    examples = "These are examples, under one random hash. The cables are not at fault."
    for key, title, note in (
        ("ecmp", "Worst links under ECMP", examples),
        ("isn", "Worst links under ISN", examples if found["counts"]["left_to_ecmp"] else ""),
    ):
        rows = [
            [
                f"{link['link']} → {link['to']}",
                f"{link['offered_load']:.0%}",
                some([_flow_name(traffic.flows[flow], fabric, found) for flow in link["flows"]], 3),
            ]
            for link in found[key]["worst_links"]
        ]
        yield Section(title, ["link", "offered", "shared by"], rows, note)


def _unplaced(turns: list[Turn], found: dict[str, Any]) -> Iterator[Section]:
    for title, key in (("Unreachable", "unreachable"), ("Left to ECMP", "left_to_ecmp")):
        rows: list[list[str]] = []
        for solution in (turn.solution for turn in turns):
            which = ~solution.reachable if key == "unreachable" else solution.hashed
            for flow in np.flatnonzero(which)[: _MOST_UNPLACED - len(rows)].tolist():
                name = _flow_name(solution.traffic.flows[flow], solution.fabric, found)
                rows.append([name, solution.reason(flow) or ""])
        count = found["counts"][key]
        shown = f", of which the first {len(rows)}" if len(rows) < count else ""
        yield Section(f"{title}: {counted(count, 'flow')}{shown}", ["flow", "reason"], rows)
