"""A plan's findings as an HTML page."""

from pathlib import Path

import numpy as np

from isn_controller.drawing.drawing import draw
from isn_controller.drawing.page import write_page
from isn_tools.plan.comparison import Turn
from isn_tools.plan.summary import Summary


def write_report(path: Path, turns: list[Turn], summary: Summary) -> None:
    """A link is drawn at its fullest, over the turns."""
    fabric = turns[0].solution.fabric
    loads = {
        "ECMP": np.max([turn.ecmp.typical.offered for turn in turns], axis=0),
        "ISN": np.max([turn.isn.typical.offered for turn in turns], axis=0),
    }
    drawings = {name: draw(fabric, load) for name, load in loads.items()}
    write_page(path, "isn_tools.plan", "plan.html", summary=summary, drawings=drawings)
