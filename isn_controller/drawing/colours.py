"""How a link's load looks."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

#: Grey when idle, deep blue when full, and red where more is offered than the link can carry.
_STOPS = (0.0, 0.1, 0.5, 1.0, 1.05, 1.5, 3.0)
_COLOURS = np.array(
    [
        (205, 211, 219),
        (190, 214, 236),
        (104, 168, 219),
        (18, 80, 155),
        (18, 80, 155),
        (235, 120, 40),
        (180, 20, 30),
    ]
)
FAILED, RESTING, MISWIRED = "#d1202f", "#e59a00", "#a626c4"
UNCOUNTED = "#e9e2d0"


class Fault(NamedTuple):
    """What is wrong with a link. It is shown in place of the load."""

    text: str
    colour: str


#: As the topology says, and so no news.
DOWN = Fault("down", "#1c2430")


def load_colour(load: float) -> str:
    """A load is NaN where nothing measures it."""
    return UNCOUNTED if math.isnan(load) else _colour(round(float(load), 2))


@lru_cache(1024)
def _colour(load: float) -> str:
    return "#" + "".join(f"{round(np.interp(load, _STOPS, part)):02x}" for part in _COLOURS.T)


def describe_load(load: float) -> str:
    return "no counters" if math.isnan(load) else f"{load:.0%}"


def load_width(load: float) -> float:
    return 1.6 if math.isnan(load) else round(0.8 + 2.4 * min(load, 1.0), 2)
