"""How a link's load looks."""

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


def load_colour(load: float) -> str:
    return "#" + "".join(f"{round(np.interp(load, _STOPS, part)):02x}" for part in _COLOURS.T)


def load_width(load: float) -> float:
    return round(0.8 + 2.4 * min(load, 1.0), 2)
