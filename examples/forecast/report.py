"""What a training run achieved, as a table or as JSON.

The time to accuracy is the training time at the first checkpoint that beats last week's load in
both measures, on up to 4,096 validation samples. Checkpoints come at each of the first 20 steps,
then about every 10% more, and are scored after the clock stops.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from model import Features
from scoring import NEAR_ZERO, Score, Split, naive, near_zero, score
from series import Floats, Indices, Series
from training import Checkpoint

JSON_VERSION = 1
MAX_VALIDATION_SAMPLES = 4096


class Progress(NamedTuple):
    step: int
    seconds: float
    validation: Score


@dataclass(frozen=True)
class Report:
    series: Series
    ranks: int
    gradient_bytes: int
    held_out: Indices
    forecast: Floats
    scores: dict[str, Score]
    progress: list[Progress]
    #: Last week's load on the validation part.
    target: Score

    @property
    def reached(self) -> Progress | None:
        """The first checkpoint to beat the target in both measures."""
        return next((point for point in self.progress if point.validation.beats(self.target)), None)

    @property
    def near_zero_samples(self) -> int:
        return len(near_zero(self.series.load[self.held_out]))


def evaluate(
    series: Series, split: Split, features: Features, checkpoints: list[Checkpoint], ranks: int
) -> Report:
    """Score every checkpoint on the validation part, and only the last on the held-out part."""
    checked = np.random.default_rng(0).permutation(split.validation)[:MAX_VALIDATION_SAMPLES]
    progress = [
        Progress(step, seconds, score(series.load[checked], features.forecast(network, checked)))
        for step, seconds, network in checkpoints
    ]
    network, held_out = checkpoints[-1].network, split.held_out
    forecasts = {
        "forecaster": features.forecast(network, held_out),
        "last_week": naive(series, held_out, days=7),
        "yesterday": naive(series, held_out, days=1),
    }
    return Report(
        series=series,
        ranks=ranks,
        gradient_bytes=sum(weights.nbytes for weights in network.parameters()),
        held_out=held_out,
        forecast=forecasts["forecaster"],
        scores={name: score(series.load[held_out], loads) for name, loads in forecasts.items()},
        progress=progress,
        target=score(series.load[checked], naive(series, checked, days=7)),
    )


def as_text(report: Report) -> str:
    """Return the table of errors, and the times."""
    series, last, reached = report.series, report.progress[-1], report.reached
    first_time, last_time = _held_out_span(report)
    lines = [
        f"{series.name}: {len(series.load):,} samples, {series.step_s // 60} minutes apart",
        f"Day-ahead forecasts of the held-out 20%, {first_time[:10]} to {last_time[:10]}",
        "",
        f"{'':12}{'MAPE':>8}{'NRMSE':>9}",
        *(
            f"{name.replace('_', ' '):12}{errors.mape_percent:7.2f}%{errors.nrmse:9.4f}"
            for name, errors in report.scores.items()
        ),
        "",
        f"Training: {last.seconds:.1f} s for {last.step} steps on {report.ranks} "
        f"rank{'s' * (report.ranks > 1)}, with {report.gradient_bytes / 1e6:.2f} MB of gradients",
        f"Time to accuracy: {reached.seconds:.1f} s; "
        f"step {reached.step} beat last week's load on validation data"
        if reached
        else "Time to accuracy: not reached; no step beat last week's load on validation data",
    ]
    if report.near_zero_samples:
        lines.append(
            f"Loads below {NEAR_ZERO:.0%} of the mean, left out of MAPE: {report.near_zero_samples}"
        )
    return "\n".join(lines)


def as_document(report: Report) -> dict[str, Any]:
    """Return what `--json` prints."""
    series, last, reached = report.series, report.progress[-1], report.reached
    first_time, last_time = _held_out_span(report)
    return {
        "version": JSON_VERSION,
        "series": {
            "name": series.name,
            "generated": series.generated,
            "samples": len(series.load),
            "filled_samples": int(np.count_nonzero(~series.measured)),
            "interval_minutes": series.step_s // 60,
        },
        "held_out": {
            "first": first_time,
            "last": last_time,
            "scored_samples": len(report.held_out),
            "near_zero_samples": report.near_zero_samples,
        },
        "scores": {name: errors._asdict() for name, errors in report.scores.items()},
        "training": {
            "ranks": report.ranks,
            "steps": last.step,
            "seconds": last.seconds,
            "gradient_bytes": report.gradient_bytes,
        },
        "time_to_accuracy": reached and {"step": reached.step, "seconds": reached.seconds},
        "validation": {
            "last_week": report.target._asdict(),
            "forecaster": [
                {"step": step, "seconds": seconds, **errors._asdict()}
                for step, seconds, errors in report.progress
            ],
        },
    }


def _held_out_span(report: Report) -> list[str]:
    seconds = report.series.seconds(report.held_out[[0, -1]])
    return [str(time) for time in seconds.astype("datetime64[s]")]
