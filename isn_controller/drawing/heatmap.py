"""A large fabric as a heat map: a band for each tier's links, and a column for each switch.

Where there are too many links to show, a cell stands for several and takes the colour of the
busiest, or of one with a fault, so that neither can hide.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.drawing.colours import DOWN, RESTING, Fault, describe_load, load_colour
from isn_controller.topology.fabric import Fabric

_ROWS, _BAND_HEIGHT, _CAPTION = 32, 120, 22
_LEAST_CELL_WIDTH, _LEAST_CELL_HEIGHT = 6, 5
#: Outranks any load.
_LOUDEST = 1e9


class Cell(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    label: str
    shape: int


class Caption(NamedTuple):
    y: float
    text: str


def heat_map(
    fabric: Fabric, load: FloatArray, faults: Mapping[int, Fault], width: int
) -> tuple[list[Cell], list[Caption], IntArray, int]:
    """Return the cells, the bands' captions, each link's cell, and the height."""
    graph, cells, captions, y = fabric.graph, list[Cell](), [], 0
    shapes = np.full(len(load), -1, np.int32)
    urgency = np.nan_to_num(load, nan=-1)
    for link, fault in faults.items():
        urgency[link] = -2 if fault is DOWN else _LOUDEST - (fault.colour == RESTING)
    bands = [("hosts' links", graph.nic_link[graph.nic_link >= 0] ^ 1)]
    for tier in range(1, graph.tiers):
        links = graph.uplinks[graph.tier[graph.tail[graph.uplinks]] == tier]
        bands.append(("leaves' uplinks" if tier == 1 else f"tier {tier}'s uplinks", links))
    for name, links in reversed(bands):
        if not len(links):
            continue
        links = links[np.argsort(graph.tail[links], kind="stable")]
        first, last = (fabric.ports[link].node for link in links[[0, -1]])
        caption = (
            f"{len(links):,} {name}, by switch from {first} to {last}; a cell shows its busiest"
        )
        captions.append(Caption(y + _CAPTION / 2, caption))
        cell, columns, rows = _grid(graph.tail[links], width // _LEAST_CELL_WIDTH)
        links = np.where(urgency[links ^ 1] > urgency[links], links ^ 1, links)
        order = np.lexsort((-urgency[links], cell))
        numbers, worst = np.unique(cell[order], return_index=True)
        shapes[links] = shapes[links ^ 1] = len(cells) + np.searchsorted(numbers, cell)
        height, shown = max(_BAND_HEIGHT, rows * _LEAST_CELL_HEIGHT), links[order][worst]
        size, names = (round(width / columns, 2), round(height / rows, 2)), fabric.port_names
        for number, link, part in zip(
            *(a.tolist() for a in (numbers, shown, load[shown])), strict=True
        ):
            text, colour = faults.get(link) or (describe_load(part), load_colour(part))
            x, top = number // rows * size[0], y + _CAPTION + number % rows * size[1]
            label = f"{names[link]} → {names[link ^ 1]}: {text}"
            cells.append(Cell(round(x, 2), round(top, 2), *size, colour, label, len(cells)))
        y += _CAPTION + height
    return cells, captions, shapes, y


def _grid(tails: IntArray, most_columns: int) -> tuple[IntArray, int, int]:
    """Return each link's cell, from the sorted switches that they leave; columns; and rows."""
    _, first, switch = np.unique(tails, return_index=True, return_inverse=True)
    place = np.arange(len(tails)) - first[switch]
    columns, rows = min(len(first), most_columns), min(int(place.max()) + 1, _ROWS)
    return switch * columns // len(first) * rows + place * rows // (place.max() + 1), columns, rows
