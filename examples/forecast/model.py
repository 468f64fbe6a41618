"""A network that forecasts one sample, up to a day after an origin, from the loads before it.

It is a perceptron with two hidden layers of 384, beside a linear term. It sees the load at the same
time on each of the last 14 days, how the last 24 hours differed from a day and a week before, the
time of day, the weekday and the lead time. Weather is not used. The hyper-parameters were chosen on
the validation part of Tetouan's load.
"""

import numpy as np
import torch
from scoring import HISTORY_DAYS
from series import HOUR_S, Floats, Indices, Series

from isn_tools.cells import DAY_S

WIDTH = 384
_RECENT_HOURS = np.array([0, 1, 2, 4, 6, 9, 12, 16, 20])


class Features:
    """A series as the network sees it: less the mean of the day before the origin, and scaled."""

    def __init__(self, series: Series, training: Indices) -> None:
        self._series = series
        self._sums: Floats = np.r_[0, np.cumsum(series.load)]
        load = series.load[training]
        self._scale = float(max(load.std(), np.abs(load).mean() / 1000))
        change = load - series.load[training - series.per_day]
        self._change_scale = max(float(change.std()), self._scale / 100)

    def inputs(self, samples: Indices, origins: Indices) -> torch.Tensor:
        """Return a row for each sample. It reads no load at or after the sample's origin."""
        series, day = self._series, self._series.per_day
        hour = HOUR_S // series.step_s
        past = series.load[samples[:, None] - day * np.arange(1, HISTORY_DAYS + 1)]
        ends = origins[:, None] - hour * _RECENT_HOURS

        def change(days: int) -> Floats:
            last = series.load[origins - 1] - series.load[origins - 1 - days * day]
            return np.column_stack(
                [last, self._mean(ends, hour) - self._mean(ends - days * day, hour)]
            )

        seconds = series.seconds(samples)
        angle = 2 * np.pi * (seconds % DAY_S / DAY_S)[:, None] * np.arange(1, 4)
        lead = (samples - origins) / day
        columns = [
            (past[:, [0, 6]] - self._mean(origins, day)[:, None]) / self._scale,
            np.column_stack([past[:, 1:] - past[:, :1], change(1), change(7)])
            / self._change_scale
            / 2,
            np.sin(angle),
            np.cos(angle),
            np.eye(7)[seconds // DAY_S % 7],
            2 * lead - 1,
            np.exp(-8 * lead),
        ]
        return torch.from_numpy(np.column_stack(columns)).float()

    def targets(self, samples: Indices, origins: Indices) -> torch.Tensor:
        """Return what the network should output."""
        level = self._mean(origins, self._series.per_day)
        return torch.from_numpy((self._series.load[samples] - level) / self._scale).float()

    def forecast(self, network: torch.nn.Module, samples: Indices) -> Floats:
        """Return the samples' loads, each forecast at the midnight that begins its day."""
        parts = []
        for part in np.array_split(samples, len(samples) // 4096 + 1):
            origins = self._series.midnight(part)
            with torch.no_grad():
                output = network(self.inputs(part, origins)).double().numpy()
            parts.append(self._mean(origins, self._series.per_day) + self._scale * output)
        return np.concatenate(parts)

    def _mean(self, ends: Indices, samples: int) -> Floats:
        return (self._sums[ends] - self._sums[ends - samples]) / float(samples)


class Network(torch.nn.Module):
    """Two hidden layers beside a linear forecast. Smooth activations keep rounding errors small."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(inputs, 1)
        self.hidden = torch.nn.Sequential(
            torch.nn.Linear(inputs, WIDTH),
            torch.nn.SiLU(),
            torch.nn.Linear(WIDTH, WIDTH),
            torch.nn.SiLU(),
            torch.nn.Linear(WIDTH, 1),
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return (self.linear(inputs) + self.hidden(inputs)).squeeze(1)
