"""What the allocator is compared with. None of it uses the allocator."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import lil_array

Path = list[str]
#: By flow: its possible paths, as switch-to-switch links.
Choices = Sequence[Sequence[Path]]


def peak(paths: Sequence[Path], weights: Sequence[float], capacity: dict[str, float]) -> float:
    load: dict[str, float] = defaultdict(float)
    for path, weight in zip(paths, weights, strict=True):
        for link in path:
            load[link] += weight / capacity[link]
    return max(load.values(), default=0.0)


def random_ecmp(
    choices: Choices,
    weights: Sequence[float],
    capacity: dict[str, float],
    connections: int,
    rng: np.random.Generator,
) -> float:
    paths = [each[i] for each in choices for i in rng.integers(len(each), size=connections)]
    return peak(paths, [w / connections for w in weights for _ in range(connections)], capacity)


def greedy(
    choices: Choices, weights: Sequence[float], capacity: dict[str, float], first_fit: bool
) -> float:
    """Place each flow on its least loaded path, heaviest first.

    With `first_fit`, as in Hedera, a flow takes the first path that has room for it at full rate.
    """
    load: dict[str, float] = defaultdict(float)
    for flow in sorted(range(len(choices)), key=lambda flow: -weights[flow]):
        levels = [
            max(((load[link] + weights[flow]) / capacity[link] for link in path), default=0.0)
            for path in choices[flow]
        ]
        fitting = (i for i, level in enumerate(levels) if first_fit and level <= 1 + 1e-9)
        for link in choices[flow][next(fitting, int(np.argmin(levels)))]:
            load[link] += weights[flow]
    return max((total / capacity[link] for link, total in load.items()), default=0.0)


def optimum(
    choices: Choices, weights: Sequence[float], capacity: dict[str, float], seconds: float
) -> float:
    """Return the least possible peak; or, if the solver runs out of time, its bound on that."""
    columns = [(flow, path) for flow, paths in enumerate(choices) for path in paths]
    row_of = {link: len(choices) + i for i, link in enumerate(capacity)}
    matrix = lil_array((len(choices) + len(capacity), len(columns) + 1))
    matrix[len(choices) :, -1] = -1
    for column, (flow, path) in enumerate(columns):
        matrix[flow, column] = 1
        for link in path:
            matrix[row_of[link], column] = weights[flow] / capacity[link]
    high = np.append(np.ones(len(choices)), np.zeros(len(capacity)))
    is_choice = np.append(np.ones(len(columns)), 0)
    result = milp(
        1 - is_choice,
        constraints=LinearConstraint(matrix.tocsr(), np.where(high, 1, -np.inf), high),
        integrality=is_choice,
        bounds=Bounds(0, np.where(is_choice, 1, np.inf)),
        options={"time_limit": seconds},
    )
    return float(result.fun if result.success else result.mip_dual_bound)
