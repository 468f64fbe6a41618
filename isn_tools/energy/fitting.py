"""Each phase's power, by least squares on the samples of one kind of device.

A reading is the mean power over a window that ended a little before its time, so it is the phases'
watts weighted by their parts of that window. That holds however slowly the sensor is read. The
window and the lag are searched for, and others that fit as well widen the intervals. If the data
cannot tell phases apart, as when every window holds the same mix, they are given one power.
So they are if the log's clock seems to be off. Their intervals then cover how they might differ.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.errors import InputError
from isn_tools.energy.alignment import better_lag
from isn_tools.energy.figures import COMMUNICATING, PHASES, PREPROCESSING
from isn_tools.energy.meters import Meter

MIN_SAMPLES = 8
#: A power needs so many samples' worth of its own. A phase under this share may take another's.
_MIN_SEEN, _MINOR = 3, 0.05
#: Averages hide peaks, but no power is believed beyond so many times the highest reading.
_CEILING = 2
#: Where the search starts, in seconds.
_WINDOWS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5, 2.0)
_LAGS = (-0.2, -0.1, 0.0, 0.05, 0.1, 0.2)
_LONGEST_INSTANT = 0.2
#: The search looks at about so many sensors and samples.
_SEARCH_METERS, _SEARCH_SAMPLES, _ALIGNMENT_SAMPLES = 8, 4000, 400
#: A sensor is plausible unless another lowers the squares by this many variances.
_EVIDENCE = 12
#: Of the mean power: the least noise assumed, and the widest interval that still says something.
_NOISE_FLOOR, _WIDEST = 0.01, 0.25
#: Neighbouring samples err together, so errors are also judged from this many stretches of time.
_BLOCKS = 20
#: Standard errors in half of a 95% interval, by Student's t for that many blocks.
SIGMAS = 2.1


class Sensor(NamedTuple):
    window_seconds: float
    lag_seconds: float


@dataclass
class Fit:
    kind: str
    #: By phase; those that were stated are as stated.
    watts: FloatArray
    covariance: FloatArray
    #: Phases that share one power.
    groups: list[tuple[int, ...]]
    samples: int
    sensor: Sensor
    #: The root mean square of what the fit leaves of a reading.
    residual_watts: float
    #: Seconds to add to the log's times, if its clock seems to be off.
    shift: float | None


class _Samples(NamedTuple):
    shares: FloatArray
    #: Without what the stated phases account for.
    watts: FloatArray
    block: IntArray
    #: For one rank.
    mean_watts: float


def fit_powers(
    kind: str, meters: list[Meter], stated: FloatArray, window: float | None, step_seconds: float
) -> Fit:
    """`stated` is by phase, with NaN for those to fit. With no `window`, the data choose one."""
    fit = _fit(kind, meters, stated, window, step_seconds)
    lag = fit.sensor.lag_seconds
    if not _at_bound(lag):
        return fit
    # The true lag may lie beyond the bound, so the search starts again from there.
    moved = [replace(meter, times=meter.times - lag, shift=meter.shift - lag) for meter in meters]
    again = _fit(kind, moved, stated, window, step_seconds)
    if again.shift is not None:
        return fit
    sensor = again.sensor._replace(lag_seconds=round(lag + again.sensor.lag_seconds, 4))
    return replace(again, sensor=sensor)


def _at_bound(lag: float) -> bool:
    return abs(lag) > 0.95 * _LAGS[-1]


def _fit(
    kind: str, meters: list[Meter], stated: FloatArray, window: float | None, step_seconds: float
) -> Fit:
    free = np.flatnonzero(np.isnan(stated)).tolist()
    peak = max(float(meter.watts.max()) / len(meter.ranks) for meter in meters)
    ceiling, windows = _CEILING * peak, _windows(meters) if window is None else [window]
    few, device = _thinned(meters, _SEARCH_SAMPLES), kind or "the devices"
    plausible = _plausible_sensors(few, stated, windows, ceiling)
    sensor = next(iter(plausible), Sensor(window or 0.0, 0.0))
    samples = _samples(meters, stated, sensor)
    if (count := len(samples.watts)) < MIN_SAMPLES:
        raise InputError(
            f"the power log has {count} samples of {device} within the run, and a "
            f"fit needs {MIN_SAMPLES}; sample more often, or state --watts"
        )
    mix = sum((rank.seconds for meter in meters for rank in meter.ranks), np.zeros(3))
    views = (samples, *(_samples(few, stated, each) for each in plausible))
    parts = (v.shares / v.shares.sum(axis=1, keepdims=True).clip(1e-9) for v in views)
    seen = np.min([part.sum(axis=0) for part in parts], axis=0)
    if unseen := [PHASES[p] for p in free if seen[p] < _MIN_SEEN and mix[p] >= _MINOR * mix.sum()]:
        raise InputError(
            f"the power log may have next to no samples of {device} while {' or '.join(unseen)}; "
            "log whole steps, at an interval that does not keep time with them, or state "
            f"--watts {','.join(f'{phase}=…' for phase in unseen)}"
        )
    lag = better_lag(
        _thinned(meters, _ALIGNMENT_SAMPLES),
        stated,
        sorted({sensor.window_seconds, *windows}),
        sensor,
        step_seconds,
        ceiling,
        _NOISE_FLOOR * samples.mean_watts,
    )
    if lag is None and _at_bound(sensor.lag_seconds):
        lag = sensor.lag_seconds
    shift = None if lag is None else meters[0].shift - lag
    # Samples that keep time with the steps see another mix of the phases than the run had.
    mixes = (each.shares.sum(axis=0) / each.shares.sum() for each in (samples, *plausible.values()))
    seen_mix = max(mixes, key=lambda each: np.abs(each - mix / mix.sum()).max())

    def solve(groups: list[tuple[int, ...]]) -> Fit:
        member = np.array([[phase in group for group in groups] for phase in range(3)], np.float64)
        watts, covariance, residual = _solve(samples, samples.shares @ member)
        if rivals := [_least_squares(e, e.shares @ member)[0] for e in plausible.values()]:
            gaps = (rival - rivals[0] for rival in rivals if rival.min() >= 0)
            gap = max(gaps, key=lambda gap: gap @ gap, default=np.zeros(len(groups))) / SIGMAS
            covariance = covariance + np.outer(gap, gap)
        watts, covariance = member @ watts + np.nan_to_num(stated), member @ covariance @ member.T
        return Fit(kind, watts, covariance, groups, count, sensor, residual, shift)

    def is_sound(fit: Fit) -> bool:
        widest = SIGMAS * np.sqrt(fit.covariance.diagonal().max())
        return bool(
            shift is None
            and widest <= _WIDEST * samples.mean_watts
            and 0 <= fit.watts[free].min() <= fit.watts[free].max() <= ceiling
            and all(seen[list(group)].sum() >= _MIN_SEEN for group in fit.groups)
        )

    def misfit(fit: Fit) -> float:
        """The device computes in neither of two phases, so they are the likeliest to be alike."""
        return fit.residual_watts * (1 if (PREPROCESSING, COMMUNICATING) in fit.groups else 1.01)

    def widened(fit: Fit) -> Fit:
        """Phases that share a power may really differ, as far as the data allow."""
        choices = [_spread(fit, seen_mix, ceiling)]
        if shift is None and (seen[free] >= _MIN_SEEN).all():
            gap = (apart.watts - fit.watts) / SIGMAS
            choices.append(2 * (apart.covariance + np.outer(gap, gap)))
        return replace(fit, covariance=fit.covariance + min(choices, key=np.trace))

    apart = solve([(phase,) for phase in free])
    if is_sound(apart):
        return apart
    pairs = combinations(free, 2) if len(free) == 3 else ()
    fits = [solve([pair, tuple(set(free) - set(pair))]) for pair in pairs]
    if sound := list(filter(is_sound, fits)):
        return widened(min(sound, key=misfit))
    together = solve([tuple(free)])
    hint = "" if shift is None else f"; its clock seems off, so try {shift_option(shift)}"
    if (watts := together.watts[free[0]]) < 0:
        raise InputError(f"the stated watts alone come to more than the power log shows{hint}")
    if watts > ceiling or seen[free].sum() < _MIN_SEEN:
        raise InputError(
            f"the power log of {device}, which peaks at {peak:,.0f} W, does not bear out a power "
            f"for {' and '.join(PHASES[p] for p in free)}; check the stated --watts, or state "
            f"all three{hint}"
        )
    return widened(together)


def _spread(fit: Fit, mix: FloatArray, ceiling: float) -> FloatArray:
    """Return a covariance that covers every way to divide a shared power among its phases.

    Their mean, in the `mix` that the samples saw, stays as fitted, and each lies between 0 and
    `ceiling`. So the total keeps its narrow interval, and what depends on the division does not.
    """
    covariance = np.zeros((3, 3))
    for group in fit.groups:
        shared = float(fit.watts[group[0]])
        # Of two phases, either one fixes the other.
        for phase in group if len(group) > 2 else group[1:]:
            others = [other for other in group if other != phase]
            ratio = max(float(mix[phase]), 1e-9) / max(float(mix[others].sum()), 1e-9)
            up = min(ceiling - shared, shared / ratio)
            down = min(shared, (ceiling - shared) / ratio)
            move = np.zeros(3)
            move[phase] = max(up, down)
            move[others] = -move[phase] * ratio
            covariance += np.outer(move, move) / SIGMAS**2
    return covariance


def shift_option(seconds: float) -> str:
    return f"--shift {round(seconds, 2) + 0.0:+.10g}s"


def _samples(
    meters: list[Meter],
    stated: FloatArray,
    sensor: Sensor,
    margins: tuple[float, float] | None = None,
) -> _Samples:
    """Leave out `margins` at the run's two ends: by default, readings that reach beyond it."""
    first, last = margins or (sum(sensor), -sensor.lag_seconds)
    shares, watts, blocks = [], [], []
    for meter in meters:
        began, ended = meter.span
        times = meter.times[
            usable := (meter.times >= began + first) & (meter.times <= ended - last)
        ]
        shares.append(meter.shares(times - sensor.lag_seconds, sensor.window_seconds))
        watts.append(meter.watts[usable])
        blocks.append(((times - began) / (ended - began) * _BLOCKS).astype(np.int32))
    mix, read = np.concatenate(shares), np.concatenate(watts)
    mean = float(read.sum() / max(mix.sum(), 1e-9))
    return _Samples(mix, read - mix @ np.nan_to_num(stated), np.concatenate(blocks), mean)


def _thinned(meters: list[Meter], count: int) -> list[Meter]:
    """Choose samples at random, since every n-th could keep time with the steps."""
    some, rng = meters[:: -(-len(meters) // _SEARCH_METERS)], np.random.default_rng(0)
    chosen = (np.sort(rng.permutation(len(m.times))[: count // len(some)]) for m in some)
    return [
        replace(meter, times=meter.times[own], watts=meter.watts[own])
        for meter, own in zip(some, chosen, strict=True)
    ]


def _windows(meters: list[Meter]) -> list[float]:
    longest = min(meter.span[1] - meter.span[0] for meter in meters) / 4
    longest = min(longest, _LONGEST_INSTANT if all(m.instant for m in meters) else _WINDOWS[-1])
    return [window for window in _WINDOWS if window <= longest]


def _plausible_sensors(
    few: list[Meter], stated: FloatArray, windows: list[float], ceiling: float
) -> dict[Sensor, _Samples]:
    """Return those that fit about as well as the best, and first the one to believe.

    That has round figures if possible, and the longest window. Averaged readings barely vary, and
    a short window would explain that with equal powers.
    """
    grid, free = [Sensor(w, lag) for w in windows for lag in _LAGS], np.isnan(stated)
    margins = sum(grid[-1]), -_LAGS[0]
    tried: dict[Sensor, tuple[float, _Samples]] = {}
    if (count := len(_samples(few, stated, grid[0], margins).watts)) < MIN_SAMPLES:
        return {}

    def squares(sensor: Sensor) -> float:
        if sensor not in tried:
            samples = _samples(few, stated, sensor, margins)
            watts, left, _ = _least_squares(samples, design := samples.shares[:, free])
            left = left + design @ (watts - watts.clip(0, ceiling))  # the excess explains nothing
            floor = (_NOISE_FLOOR * samples.mean_watts) ** 2 / 100
            tried[sensor] = max(float(left @ left) / count, floor), samples
        return tried[sensor][0]

    # A short window and a long one can fit alike, so the best of each is followed.
    for starts in ([s for s in grid if s[0] < 0.5], [s for s in grid if s[0] >= 0.5]):
        best, step = min(starts or grid, key=squares), 0.05
        while step > 0.002:
            moves = ((0, 0), (0, 1), (0, -1), (2, -1), (-2, 1))  # the last two keep the middle
            near = (
                Sensor(round(best[0] + a * step, 4), round(best[1] + b * step, 4)) for a, b in moves
            )
            allowed = (s for s in near if windows[0] <= s[0] <= windows[-1] and abs(s[1]) <= 0.2)
            best, last = min((best, *allowed), key=squares), best
            step /= 2 if best == last else 1
    bar = squares(least := min(tried, key=squares)) * (1 + _EVIDENCE / count)
    plausible = [sensor for sensor in tried if squares(sensor) <= bar]
    first = max(
        (s for s in plausible if s in grid), key=lambda s: (s[0], -abs(s[1])), default=least
    )
    return {sensor: tried[sensor][1] for sensor in (first, *plausible)}


def _least_squares(
    samples: _Samples, design: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the watts, what they leave of each reading, and the inverse of the normal matrix."""
    normal = design.T @ design + 1e-9 * np.eye(design.shape[1])
    inverse = np.linalg.inv(normal).astype(np.float64)
    watts = inverse @ (design.T @ samples.watts)
    return watts, samples.watts - design @ watts, inverse


def _solve(samples: _Samples, design: FloatArray) -> tuple[FloatArray, FloatArray, float]:
    """Return the watts, their covariance and the residual. What the data hide gets a vast error."""
    count, unknowns = design.shape
    watts, left, inverse = _least_squares(samples, design)
    variance = float(left @ left) / (count - unknowns)
    plain = inverse * max(variance, (_NOISE_FLOOR * samples.mean_watts) ** 2)
    scores = np.zeros((_BLOCKS + 1, unknowns))
    np.add.at(scores, samples.block, design * left[:, None])
    pulls = scores @ inverse
    blocked = pulls.T @ pulls * _BLOCKS / (_BLOCKS - unknowns)
    return watts, max(plain, blocked, key=np.trace), variance**0.5
