"""`isn plan`."""

import gc
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from isn_controller.defaults import DEFAULT_HEADROOM, MAX_STRIPES
from isn_controller.errors import InputError
from isn_controller.topology.units import parse_size
from isn_tools.cli.console import (
    HeadroomOption,
    JsonOption,
    StrategyOption,
    TopologyOption,
    print_json,
)
from isn_tools.cli.sources import (
    ALL_USES,
    FlowsOption,
    MapOption,
    MoreLogsArgument,
    NcclLogOption,
    NcclUseOption,
    read_traffic,
)
from isn_tools.cli.terminal import err, out

if TYPE_CHECKING:
    from isn_tools.plan.summary import Summary

#: Flows times seeds: by default, and at most.
_USUAL_EFFORT, _MOST_EFFORT = 350_000, 20_000_000


class PinBy(str, Enum):
    CONNECTION = "connection"
    PAIR = "pair"


def plan(
    topology: TopologyOption,
    more_logs: MoreLogsArgument = None,
    flows: FlowsOption = None,
    nccl_log: NcclLogOption = None,
    layout: Annotated[
        str | None, typer.Option(help="Parallel sizes, like dp=16,pp=4,ep=8.")
    ] = None,
    maps: MapOption = None,
    nccl_use: NcclUseOption = ALL_USES,
    size: Annotated[
        str, typer.Option("--bytes", help="What a flow of unknown size sends.")
    ] = "1GB",
    pin_by: Annotated[
        PinBy | None,
        typer.Option(help="What a pin can tell apart. Default: pair for NCCL, else connection."),
    ] = None,
    stripes: Annotated[
        int, typer.Option(min=1, max=MAX_STRIPES, help="The most connections a flow may use.")
    ] = 1,
    max_rules: Annotated[
        int | None, typer.Option(min=0, max=10**9, help="Room for pins in every switch.")
    ] = None,
    headroom: HeadroomOption = DEFAULT_HEADROOM,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="ECMP hashes to try. Default: up to 100.")
    ] = None,
    strategy: StrategyOption = None,
    as_json: JsonOption = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report here.")] = None,
) -> None:
    """Plan flows offline: is the fabric colliding, and what would ISN gain?"""
    gc.disable()  # it would only rescan the millions of values in a large topology
    from isn_controller.errors import check_range
    from isn_controller.textfile import check_writable
    from isn_controller.topology.fabric import Fabric
    from isn_controller.topology.file import load_topology
    from isn_controller.topology.strategy import load_planner
    from isn_controller.warmup import compile_allocator, is_compiled
    from isn_tools.plan import findings
    from isn_tools.plan.layout import read_layout
    from isn_tools.plan.prediction import Simulator
    from isn_tools.plan.solution import Options, Solution
    from isn_tools.plan.summary import summarise

    if [flows, nccl_log, layout].count(None) != 2 or (more_logs and not nccl_log):
        raise InputError("give the flows by one of --flows FILE, --nccl-log LOG… or --layout SIZES")
    check_range("--headroom", headroom, 0, 0.9)
    default_bytes = parse_size(size)
    if report:
        check_writable(report)
    network = load_topology(topology)
    if max_rules is not None:
        network = replace(
            network, switches=tuple(s._replace(max_rules=max_rules) for s in network.switches)
        )
    fabric = Fabric(network)
    if layout is not None:
        traffic = read_layout(layout, fabric, default_bytes)
    else:
        logs = [*(nccl_log or ()), *(more_logs or ())]
        traffic = read_traffic(fabric, flows, logs, maps, nccl_use)
    seeds = seeds or max(3, min(100, _USUAL_EFFORT // len(traffic.flows)))
    if seeds * len(traffic.flows) > _MOST_EFFORT:
        raise InputError(
            f"--seeds may be up to {_MOST_EFFORT // len(traffic.flows)} for this many flows"
        )
    planner = load_planner(fabric, strategy)

    if not is_compiled():
        err.print("Compiling the allocator. This takes half a minute, once.")
    compile_allocator()
    by_pair = pin_by is PinBy.PAIR or (pin_by is None and traffic.closed_library)
    options = Options(headroom, default_bytes, stripes, by_pair)
    solution = Solution(fabric, traffic, options, planner)
    ecmp, isn = Simulator(solution).compare(seeds)
    found = findings.findings(solution, ecmp, isn)
    if as_json:
        print_json({"flows": findings.flow_rows(solution), **found})
    else:
        _print_summary(summarise(solution, found))
    if report:
        from isn_controller.drawing.drawing import draw
        from isn_controller.drawing.page import write_page

        drawings = {
            "ECMP": draw(fabric, ecmp.typical.offered),
            "ISN": draw(fabric, isn.typical.offered),
        }
        write_page(
            report,
            "isn_tools.plan",
            "plan.html",
            summary=summarise(solution, found),
            drawings=drawings,
        )
        err.print(f"Report: {report.resolve()}", soft_wrap=True)


def _print_summary(summary: "Summary") -> None:
    from rich.padding import Padding
    from rich.table import Table

    out.print(summary.title, style="bold")
    out.print(summary.verdict)
    for section in summary.sections:
        table = Table(box=None, header_style="dim")
        for title in section.header:
            table.add_column(title, overflow="fold")
        for row in section.rows:
            table.add_row(*row)
        out.print(f"\n{section.title}", style="bold")
        out.print(table)
    out.print("\nAssumptions", style="bold")
    for note in summary.assumptions:
        out.print(Padding(note, (0, 1), expand=False))
