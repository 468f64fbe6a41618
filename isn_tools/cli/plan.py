"""`isn plan`."""

import gc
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
    only_one,
    print_json,
)
from isn_tools.cli.durations import duration_option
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

#: NCCL's own limit.
_MOST_QUEUE_PAIRS = 128


class PinBy(str, Enum):
    CONNECTION = "connection"
    PAIR = "pair"


def plan(
    topology: TopologyOption,
    more_logs: MoreLogsArgument = None,
    flow_files: FlowsOption = None,
    nccl_log: NcclLogOption = None,
    layout: Annotated[
        list[str] | None, typer.Option(help="A job's sizes, like dp=16,pp=4,ep=8; may be repeated.")
    ] = None,
    qps: Annotated[
        int | None,
        typer.Option(
            min=1, max=_MOST_QUEUE_PAIRS, help="Queue pairs a connection. Default: the log's, or 1."
        ),
    ] = None,
    compute: Annotated[
        float | None, duration_option("The part of a step that does not wait for the network.")
    ] = None,
    down: Annotated[
        list[str] | None,
        typer.Option(metavar="LINK", help="Take a node:port or a switch as down; may be repeated."),
    ] = None,
    pxn: Annotated[
        bool, typer.Option("--pxn", help="Keep layouts' all-to-alls on their rails, as PXN does.")
    ] = False,
    maps: MapOption = None,
    nccl_use: NcclUseOption = ALL_USES,
    size: Annotated[
        str, typer.Option("--bytes", help="What a flow of unknown size sends.")
    ] = "1GB",
    pin_by: Annotated[
        PinBy, typer.Option(help="With pair, count only what `isn submit` does with no agents.")
    ] = PinBy.CONNECTION,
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
    from isn_tools.plan import findings, what_if
    from isn_tools.plan.comparison import compare
    from isn_tools.plan.headline import headline
    from isn_tools.plan.layout_flows import read_layouts
    from isn_tools.plan.solution import Options
    from isn_tools.plan.summary import summarise

    flows = only_one("--flows", flow_files)
    if [flows, nccl_log, layout].count(None) != 2:
        raise InputError("give the flows by one of --flows FILE, --nccl-log LOG… or --layout SIZES")
    if more_logs and not (nccl_log or down):
        raise InputError(f"cannot use {str(more_logs[0])!r:.80}; give each option its own value")
    logs = list(nccl_log or ())
    for word in more_logs or ():  # both options take several values
        if down and not (nccl_log and word.exists()):
            down.append(str(word))
        else:
            logs.append(word)
    if pxn and not layout:
        raise InputError("--pxn is for --layout; logs and files already give each flow's NICs")
    check_range("--headroom", headroom, 0, 0.9)
    default_bytes = parse_size(size)
    if report:
        strategy_file = strategy.rpartition(".py")[0] + ".py" if strategy else ""
        check_writable(report, [topology, flows or "", strategy_file, *logs, *(maps or ())])
    network = load_topology(topology)
    if max_rules is not None:
        network = what_if.with_rule_room(network, max_rules)
    fabric = Fabric(what_if.with_down(network, down) if down else network)
    if layout:
        traffic = read_layouts(layout, fabric, pxn)
    else:
        traffic = read_traffic(fabric, flows, logs, maps, nccl_use)
    if qps or nccl_log or pin_by is PinBy.PAIR:
        traffic.assume_roce()
    if compute:
        for job in {flow.job for flow in traffic.flows}:
            traffic.compute_seconds.setdefault(job, compute)
    planner = load_planner(fabric, strategy)

    if not is_compiled():
        err.print("Compiling the allocator. This takes half a minute, once.")
    compile_allocator()
    queue_pairs = qps or traffic.queue_pairs
    options = Options(headroom, default_bytes, stripes, pin_by is PinBy.PAIR, queue_pairs or 1)
    turns = compare(fabric, traffic, options, planner, seeds)
    found = findings.findings(turns)
    found = headline(found, are_queue_pairs_assumed=not queue_pairs) | found
    summary = summarise(traffic, turns, found)
    if report:  # first, since a closed pipe ends the command
        from isn_tools.plan.report import write_report

        write_report(report, turns, summary)
    if as_json:
        print_json({"flows": findings.flow_rows(turns), **found})
    else:
        _print_summary(summary)
    if report:
        err.print(f"Report: {report.resolve()}", soft_wrap=True)


def _print_summary(summary: "Summary") -> None:
    from rich.padding import Padding
    from rich.table import Table

    out.print(summary.title, style="bold")
    for caveat in summary.caveats:
        out.print(caveat, style="yellow")
    out.print("", *summary.headline, sep="\n")
    for section in summary.sections:
        table = Table(box=None, header_style="dim")
        for title in section.header:
            table.add_column(title, overflow="fold")
        for row in section.rows:
            table.add_row(*row)
        out.print(f"\n{section.title}", style="bold")
        out.print(table)
        if section.note:
            out.print(Padding(section.note, (0, 1), expand=False), style="dim")
    out.print("\nAssumptions", style="bold")
    for note in summary.assumptions:
        out.print(Padding(note, (0, 1), expand=False))
