"""A large fabric as a heat map: a band for each tier's links, and a column for each switch.

Where there are too many links to show, a cell stands for several and takes the colour of the
busiest, so that no hot spot can hide.
"""

from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.fabric.fabric import Fabric
from isn_controller.reports.colours import load_colour

_COLUMNS, _ROWS, _BAND_HEIGHT, _CAPTION = 104, 24, 120, 22
_DOWN_COLOUR = "#1c2430"


class Cell(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    label: str


class Caption(NamedTuple):
    y: float
    text: str


def heat_map(fabric: Fabric, load: FloatArray, width: int) -> tuple[list[Cell], list[Caption], int]:
    """Return the cells, the bands' captions, and the height."""
    graph, cells, captions, y = fabric.graph, list[Cell](), [], 0
    bands = [("hosts' links", graph.nic_link[graph.nic_link >= 0] ^ 1)]
    for tier in range(1, graph.tiers):
        links = graph.uplinks[graph.tier[graph.tail[graph.uplinks]] == tier]
        bands.append(("leaves' uplinks" if tier == 1 else f"tier {tier}'s uplinks", links))
    for name, links in reversed(bands):
        if len(links):
            captions.append(
                Caption(
                    y + _CAPTION / 2, f"{len(links):,} {name}, by switch; a cell shows its busiest"
                )
            )
            cells += _band(fabric, load, links, width, y + _CAPTION)
            y += _CAPTION + _BAND_HEIGHT
    return cells, captions, y


def _band(fabric: Fabric, load: FloatArray, links: IntArray, width: int, top: int) -> list[Cell]:
    graph = fabric.graph
    links = links[np.argsort(graph.tail[links], kind="stable")]
    _, first, switch = np.unique(graph.tail[links], return_index=True, return_inverse=True)
    place = np.arange(len(links)) - first[switch]
    columns, rows = min(len(first), _COLUMNS), min(int(place.max()) + 1, _ROWS)
    cell = switch * columns // len(first) * rows + place * rows // (place.max() + 1)
    links = np.where(load[links ^ 1] > load[links], links ^ 1, links)
    order = np.lexsort((-load[links], cell))
    numbers, busiest = np.unique(cell[order], return_index=True)
    size, cells = (round(width / columns, 2), round(_BAND_HEIGHT / rows, 2)), []
    for number, link in zip(numbers.tolist(), links[order][busiest].tolist(), strict=True):
        up = graph.capacity_bps[link] > 0
        label = f"{fabric.ports[link]}: " + (f"{load[link]:.0%}" if up else "down")
        x, y = round(number // rows * size[0], 2), round(top + number % rows * size[1], 2)
        cells.append(Cell(x, y, *size, load_colour(load[link]) if up else _DOWN_COLOUR, label))
    return cells
