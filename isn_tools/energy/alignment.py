"""Whether a power log would fit the run better at other times than those it gives.

With regular steps, a window and the rest of the step are mirror images: moved in time, they fit
alike, with high and low watts exchanged. So a fit in which computing draws less than waiting loses
to one that is as close and the right way up.
"""

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_tools.energy.figures import COMPUTING
from isn_tools.energy.meters import Meter

#: Lags of up to so many seconds are tried, or of a step if that is longer.
_REACH = 4.0
#: Another lag must leave this many times less, and the more so the fewer the samples are.
_CLEARLY, _EVIDENCE = 1.5, 30
#: A mirror image may leave this many times more.
_ALIKE = 1.3


def better_lag(
    meters: list[Meter],
    stated: FloatArray,
    windows: list[float],
    believed: tuple[float, float],
    step_seconds: float,
    ceiling: float,
    noise: float,
) -> float | None:
    """Return a lag that beats the `believed` window and lag, with watts up to `ceiling`.

    Readings are not expected to fit closer than `noise` watts.
    """
    length = min(meter.span[1] - meter.span[0] for meter in meters)
    reach = min(max(_REACH, step_seconds), length / 5)
    free, known = np.isnan(stated), np.nan_to_num(stated)
    inner = [
        (m.times >= m.span[0] + reach + max(windows)) & (m.times <= m.span[1] - reach)
        for m in meters
    ]
    read = np.concatenate([m.watts[own] for m, own in zip(meters, inner, strict=True)])
    if len(read) < _EVIDENCE / 2:
        return None

    def squares(window: float, lags: FloatArray, upright: bool) -> FloatArray:
        parts = [
            m.shares((m.times[own] - lags[:, None]).ravel(), window).reshape(len(lags), -1, 3)
            for m, own in zip(meters, inner, strict=True)
            if own.any()
        ]
        shares = np.concatenate(parts, axis=1)
        design, rest = shares[..., free], (read - shares @ known)[..., None]
        normal = design.swapaxes(1, 2) @ design + 1e-9 * np.eye(free.sum())
        watts = np.linalg.solve(normal, design.swapaxes(1, 2) @ rest).clip(0, ceiling)
        left = np.maximum(((rest - design @ watts) ** 2).mean(axis=(1, 2)), noise**2)
        every = np.tile(known, (len(lags), 1))
        every[:, free] = watts[..., 0]
        # A phase that the run barely has gets any watts, so it has no say.
        highest = every[:, shares.mean(axis=(0, 1)) >= 0.05 * shares.sum(axis=2).mean()].max(axis=1)
        return np.where(upright & (every[:, COMPUTING] < 0.95 * highest), np.inf, left)

    now, if_upright = (squares(believed[0], np.array(believed[1:]), up)[0] for up in (False, True))
    inverted = bool(np.isinf(if_upright))
    lags = np.linspace(-reach, reach, 161)
    left = np.min([squares(window, lags, inverted) for window in windows], axis=0)
    # Regular steps fit again a step later, so the nearest of the deep dips is taken.
    around = np.pad(left, 1, constant_values=np.inf)
    dips = (left <= around[:-2]) & (left <= around[2:])
    dips &= left <= left.min() + 0.2 * max(now - left.min(), left.min())
    nearest = min(np.flatnonzero(dips), key=lambda place: abs(lags[place]))
    close = lags[nearest] + np.linspace(-1, 1, 21) * (lags[1] - lags[0])
    left = np.min([squares(window, close, inverted) for window in windows], axis=0)
    margin = 1 / _ALIKE if inverted else _CLEARLY * np.exp(_EVIDENCE / len(read))
    if now <= left.min() * margin:
        return None
    return float(np.median(close[left <= left.min() * 1.01]))
