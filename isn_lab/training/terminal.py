"""Running the training experiment in front of a user."""

from collections import defaultdict
from dataclasses import asdict
from statistics import median

from isn_lab.results.summary import versions
from isn_lab.results.terminal import draw
from isn_lab.training.experiment import Training, TrainingRun, run_training
from isn_tools.cli.console import print_json
from isn_tools.cli.terminal import err, out

_COLUMNS = {
    "training": ("training_efficiency", ".1%"),
    "comm.": ("communication_efficiency", ".1%"),
    "of link": ("line_rate_share", ".1%"),
    "busiest/mean": ("busiest_over_mean", ".2f"),
    "Jain": ("jain_index", ".2f"),
}


def table(runs: list[TrainingRun]) -> list[list[str]]:
    """Return a header, and a row of medians for each pairing, mode and division of the batch."""
    groups = defaultdict(list)
    for run in sorted(runs, key=lambda run: -run.speed):
        groups[run.mode, f"1:{run.speed:g}", "by speed" if run.balanced else "even"].append(run)
    rows = [["mode", "speeds", "batch", *_COLUMNS]]
    for names, group in groups.items():
        rows.append(list(names))
        for field, form in _COLUMNS.values():
            values = [value for run in group if (value := getattr(run, field)) is not None]
            rows[-1].append(format(median(values), form) if values else "–")
    return rows


def run_and_show(training: Training, as_json: bool) -> None:
    runs, total = [], training.seeds * len(training.speeds) * (len(training.modes) + 1)
    for event in run_training(training):
        if isinstance(event, TrainingRun):
            runs.append(event)
        else:
            err.print(f"[{len(runs)}/{total}] {event}")
    title = f"DDP across a Gloo and an MPI island on {training.topology.name}"
    if as_json:
        facts = {"measurement": "emulated", "compute": "timed waits", "experiment": title}
        print_json(facts | {"versions": versions(), "runs": [asdict(run) for run in runs]})
        return
    out.print(f"{title}: emulated, with timed waits for compute")
    draw(table(runs))
    least = min(run.unhidden_share for run in runs)
    out.print(
        "Training efficiency is samples a second over the sum of each island's alone. "
        "Communication efficiency is the gradients' all-reduce against one ideal switch. Not "
        f"overlapped, it would take at least {least:.0%} of a step."
    )
