"""The split by time, and the errors of a forecast.

The first 70% is for training and scaling, 10% for validation, and the last 20% is held out. At each
midnight, every sample of the coming day is forecast. NRMSE is the root-mean-square error over the
mean absolute load. MAPE leaves out loads below 1% of that mean.
"""

from typing import NamedTuple

import numpy as np
from series import Floats, Indices, Series

from isn_controller.errors import InputError

HISTORY_DAYS = 14
MIN_DAYS = 42
#: MAPE leaves out loads below this part of the mean.
NEAR_ZERO = 0.01


class Split(NamedTuple):
    """The samples to forecast in the first 70%, the next 10% and the last 20% of a series."""

    training: Indices
    validation: Indices
    held_out: Indices


class Score(NamedTuple):
    mape_percent: float
    nrmse: float

    def beats(self, other: "Score") -> bool:
        return self.mape_percent < other.mape_percent and self.nrmse < other.nrmse


def split_by_time(series: Series) -> Split:
    """Keep the samples that were measured, as were those that the baselines repeat for them."""
    length, day = len(series.load), series.per_day
    if length < MIN_DAYS * day:
        raise InputError(
            f"{series.name}: too short, at {length // day} whole days; give {MIN_DAYS} or more"
        )
    samples = np.arange((HISTORY_DAYS + 1) * day, length)
    measured = series.measured
    samples = samples[measured[samples] & measured[samples - day] & measured[samples - 7 * day]]
    split = Split(
        *np.split(samples, np.searchsorted(samples, [length * 7 // 10, length * 8 // 10]))
    )
    for name, part in zip(Split._fields, split, strict=True):
        if not series.load[part].any():
            raise InputError(
                f"{series.name}: the {name.replace('_', '-')} part has only gaps and zeros to "
                "forecast; check --load, or cut that period off"
            )
    return split


def naive(series: Series, samples: Indices, days: int) -> Floats:
    """Return the seasonal-naive forecast: the load some days before."""
    return series.load[samples - days * series.per_day]


def near_zero(actual: Floats) -> Indices:
    """Return the positions that MAPE leaves out."""
    return np.flatnonzero(np.abs(actual) < NEAR_ZERO * np.abs(actual).mean())


def score(actual: Floats, forecast: Floats) -> Score:
    """Return MAPE, and the root-mean-square error over the mean size of the load."""
    error, size, skipped = np.abs(forecast - actual), np.abs(actual), near_zero(actual)
    mape = np.mean(np.delete(error, skipped) / np.delete(size, skipped))
    return Score(100 * float(mape), float(np.sqrt(np.mean(error**2)) / size.mean()))
