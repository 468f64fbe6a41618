"""An experiment as one HTML page."""

from pathlib import Path
from statistics import median

import numpy as np

from isn_controller.drawing.drawing import draw
from isn_controller.drawing.page import write_page
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.units import format_rate
from isn_lab.choices import modes_for
from isn_lab.experiment import Experiment
from isn_lab.results import summary
from isn_lab.results.run import Run


def write_report(path: Path, experiment: Experiment, runs: list[Run]) -> None:
    fabric, modes = Fabric(experiment.topology), summary.by_mode(runs)
    order = [mode for mode in ("ecmp", "isn", "ecmp4", "ecmp16", "lb", "cc") if mode in modes]
    figures = []
    for mode in order:
        run = sorted(modes[mode], key=lambda run: run.busbw_bps)[len(modes[mode]) // 2]
        load = np.array([run.link_load.get(str(port), 0.0) for port in fabric.ports])
        figures.append({"mode": mode, "run": run, "drawing": draw(fabric, load)})
    rates = sorted({link.rate_bps for link in experiment.topology.links})
    write_page(
        path,
        "isn_lab.results",
        "lab.html",
        experiment=experiment,
        rates=" and ".join(map(format_rate, rates)),
        verdict=summary.verdict(runs),
        warnings=summary.cpu_warnings(runs),
        table=summary.table(runs),
        modes=modes_for(experiment.links.nics),
        share={mode: median(run.line_rate_share for run in group) for mode, group in modes.items()},
        figures=figures,
        versions=summary.versions(experiment.is_roce),
    )
