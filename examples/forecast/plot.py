"""A picture of a held-out week, and of the error as training went on."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from report import Report
from scoring import naive

FORECAST, NAIVE = "#0072b2", "#e69f00"


def draw(report: Report, path: Path) -> None:
    """Write the picture, in the format that the path's ending names."""
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(11, 7), layout="constrained")
        week, mape, nrmse = figure.subplot_mosaic("WW;MN", height_ratios=[3, 2]).values()
        figure.suptitle(f"Day-ahead load forecast: {report.series.name}", fontweight="bold")
        _draw_week(week, report)
        _draw_progress(mape, report, 0, "Validation MAPE (%)")
        _draw_progress(nrmse, report, 1, "Validation NRMSE")
        figure.savefig(path, dpi=120)


def _draw_week(axes: Axes, report: Report) -> None:
    series, held_out = report.series, report.held_out
    day = series.per_day
    start = series.midnight(held_out[:1] + day - 1)[0]
    week = np.arange(start, min(start + 7 * day, len(series.load)))
    times = series.seconds(week).astype("datetime64[s]")
    forecast = np.full(len(series.load), np.nan)
    forecast[held_out] = report.forecast
    last_week = np.where(np.isnan(forecast[week]), np.nan, naive(series, week, days=7))

    def label(text: str, name: str) -> str:
        errors = report.scores[name]
        return f"{text}: MAPE {errors.mape_percent:.2f}%, NRMSE {errors.nrmse:.4f}"

    actual = np.where(series.measured[week], series.load[week], np.nan)
    axes.plot(times, actual, color="black", linewidth=1.8, label="Actual")
    axes.plot(times, forecast[week], color=FORECAST, label=label("Forecast", "forecaster"))
    axes.plot(times, last_week, "--", color=NAIVE, label=label("Last week's load", "last_week"))
    axes.set_title("The first held-out week; the errors are of all held-out data", fontsize=10)
    axes.set_ylabel("Generated load" if series.generated else "Load, in the file's unit")
    axes.set_xticks(times[::day], [f"{time:%a %d %b %Y}" for time in times[::day].tolist()])
    axes.margins(x=0, y=0.16)
    axes.legend(loc="upper center", ncols=3, frameon=False)


def _draw_progress(axes: Axes, report: Report, measure: int, name: str) -> None:
    seconds = [point.seconds for point in report.progress]
    errors = [point.validation[measure] for point in report.progress]
    axes.plot(seconds, errors, ".-", color=FORECAST, label="Forecast")
    axes.axhline(report.target[measure], linestyle="--", color=NAIVE, label="Last week's load")
    if reached := report.reached:
        text = f"Beats it in both: {reached.seconds:.1f} s, step {reached.step}"
        axes.axvline(reached.seconds, linestyle=":", color="gray", label=text)
    axes.set_xlabel(f"Training time on {report.ranks} rank{'s' * (report.ranks > 1)} (s)")
    axes.set_ylabel(name)
    axes.set_xlim(left=0)
    axes.set_ylim(0, min(axes.get_ylim()[1], 2.5 * max(errors[-1], report.target[measure])))
    axes.legend(frameon=False)
