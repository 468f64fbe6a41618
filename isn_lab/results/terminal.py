"""Running an experiment in front of a user."""

import os
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from isn_controller.textfile import check_writable
from isn_lab.experiment import Experiment, run_experiment
from isn_lab.results import summary
from isn_lab.results.report import write_report
from isn_lab.results.run import Run
from isn_tools.cli.console import print_json, warn
from isn_tools.cli.terminal import err, out


def run_and_show(experiment: Experiment, as_json: bool, report: Path | None) -> None:
    if report:
        check_writable(report)
    runs = _run_with_progress(experiment)
    warnings = summary.cpu_warnings(runs)
    if as_json:
        print_json(
            {
                "measurement": "emulated",
                "experiment": experiment.title,
                "fabric": experiment.links.switching.value,
                "nics": experiment.links.nics.value,
                "tcp": experiment.links.congestion_control,
                "cores": len(os.sched_getaffinity(0)),
                "versions": summary.versions(experiment.is_roce),
                "warnings": warnings,
                "runs": [asdict(run) for run in runs],
            }
        )
    else:
        _print_table(experiment, runs)
    for warning in warnings:
        warn(warning)
    if report:
        write_report(report, experiment, runs)
        err.print(f"Report: {report.resolve()}", soft_wrap=True)


def _run_with_progress(experiment: Experiment) -> list[Run]:
    total = experiment.seeds * len(experiment.modes)
    if not err.is_terminal:
        return run_experiment(experiment, lambda step, done: err.print(f"[{done}/{total}] {step}"))
    text = TextColumn("{task.description}", markup=False)
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), text)
    with Progress(*columns, console=err, transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("starting", total=total)
        return run_experiment(
            experiment, lambda step, done: bar.update(task, description=step, completed=done)
        )


def draw(cells: list[list[str]]) -> None:
    """Print a header and its rows, which start with a mode."""
    header, *rows = cells
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in header:
        table.add_column(title, justify="left" if title == "mode" else "right", overflow="fold")
    for row in rows:
        table.add_row(*row, style="bold" if row[0] == "isn" else None)
    out.print(table)


def _print_table(experiment: Experiment, runs: list[Run]) -> None:
    seeds = f"median of {experiment.seeds} seeds" if experiment.seeds > 1 else "one seed"
    out.print(f"{experiment.title}: emulated, {experiment.transport}, {seeds}")
    cells = summary.table(runs)
    parts = len(runs[0].phases_bps | runs[0].jobs_bps)
    shared = len(cells[0]) - parts
    draw([row[:shared] for row in cells])
    if parts:  # in a table of their own, since one would be too wide for a terminal
        out.print("Mbit/s of each phase:" if runs[0].phases_bps else "Mbit/s of each job:")
        draw([[row[0], *row[shared:]] for row in cells])
    if verdict := summary.verdict(runs):
        out.print(verdict)
