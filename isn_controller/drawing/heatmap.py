"""A large fabric as a heat map: a band for each tier's links, and a column for each switch.

Where there are too many links to show, a cell stands for several and takes the colour of the
fullest, or of one with a fault, so that neither can hide. Its tooltip names them all.
"""

import html
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.drawing.colours import DOWN, RESTING, Fault, describe_load, load_colour
from isn_controller.topology.fabric import Fabric

_ROWS, _BAND_HEIGHT, _CAPTION = 32, 120, 22
_LEAST_CELL_WIDTH, _LEAST_CELL_HEIGHT = 6, 5
#: The room for ports' names; labels on each axis; and their most characters.
_LEFT = 72
_TICKS = 4
_NAME_LENGTH = 15
_PORT_LENGTH = 11
#: Outranks any load.
_LOUDEST = 1e9
#: A cell's tooltip names so many of its links.
_MOST_NAMED = 16


class Cell(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: str
    label: str
    shape: int


class Caption(NamedTuple):
    x: float
    y: float
    text: str
    #: As SVG's `text-anchor`.
    anchor: str = "middle"


def heat_map(
    fabric: Fabric, load: FloatArray, faults: Mapping[int, Fault], width: int
) -> tuple[list[Cell], list[Caption], IntArray, int]:
    """Return the cells, the bands' captions and axes, each link's cell, and the height."""
    graph = fabric.graph
    names = fabric.port_names
    loads = load.tolist()

    def describe(link: int) -> str:
        text = faults[link].text if link in faults else describe_load(loads[link])
        return f"{names[link]} → {names[link ^ 1]}: {text}"

    cells: list[Cell] = []
    captions: list[Caption] = []
    shapes = np.full(len(load), -1, np.int32)
    urgency = np.nan_to_num(load, nan=0.005)  # a link that is not measured may be fuller than 0%
    for link, fault in faults.items():
        urgency[link] = -2 if fault is DOWN else _LOUDEST - (fault.colour == RESTING)
    bands = [("hosts' links", graph.nic_link[graph.nic_link >= 0] ^ 1)]
    for tier in range(1, graph.tiers):
        links = graph.uplinks[graph.tier[graph.tail[graph.uplinks]] == tier]
        bands.append(("leaves' uplinks" if tier == 1 else f"tier {tier}'s uplinks", links))
    y = 0
    for name, links in reversed(bands):
        if not len(links):
            continue
        links = links[np.argsort(graph.tail[links], kind="stable")]
        cell, columns, rows = _grid(graph.tail[links], (width - _LEFT) // _LEAST_CELL_WIDTH)
        height = max(_BAND_HEIGHT, rows * _LEAST_CELL_HEIGHT)
        size = round((width - _LEFT) / columns, 2), round(height / rows, 2)
        title = f"{len(links):,} {name}: switches across, their ports down"
        if len(links) > columns * rows:
            title += "; a cell shows its fullest"
        captions.append(Caption((width + _LEFT) / 2, y + _CAPTION / 2, title))
        y += _CAPTION
        captions += _axes(fabric, links, cell // rows, cell % rows, size, y)
        links = np.where(urgency[links ^ 1] > urgency[links], links ^ 1, links)
        order = np.lexsort((-urgency[links], cell))
        numbers, worst = np.unique(cell[order], return_index=True)
        shapes[links] = shapes[links ^ 1] = len(cells) + np.searchsorted(numbers, cell)
        ranked, ends = links[order].tolist(), [*worst[1:].tolist(), len(links)]
        for number, start, end in zip(numbers.tolist(), worst.tolist(), ends, strict=True):
            link = ranked[start]
            colour = faults[link].colour if link in faults else load_colour(loads[link])
            left = round(_LEFT + number // rows * size[0], 2)
            top = round(y + number % rows * size[1], 2)
            lines = list(map(describe, ranked[start : min(end, start + _MOST_NAMED)]))
            if end - start > _MOST_NAMED:
                lines.append(f"and {end - start - _MOST_NAMED:,} more")
            cells.append(Cell(left, top, *size, colour, "\n".join(lines), len(cells)))
        y += height + _CAPTION
    return cells, captions, shapes, y


def cells_svg(cells: list[Cell]) -> str:
    """Return markup, with the labels escaped. A template is too slow for thousands of cells."""
    return "".join(
        f'<rect class="cell s{shape}" x="{x}" y="{y}" width="{width}" height="{height}" '
        f'fill="{colour}"><title>{html.escape(label)}</title></rect>'
        for x, y, width, height, colour, label, shape in cells
    )


def _axes(
    fabric: Fabric,
    links: IntArray,
    column: IntArray,
    row: IntArray,
    size: tuple[float, float],
    top: float,
) -> Iterator[Caption]:
    """Name a few columns by their first switch, and a few rows by their first port."""
    columns = int(column.max()) + 1
    rows = int(row.max()) + 1
    for at in np.unique(np.linspace(0, columns - 1, _TICKS).round()).tolist():
        name = fabric.ports[links[np.argmax(column == at)]].node
        side, anchor = {columns - 1: (1, "end"), 0: (0, "start")}.get(at, (0.5, "middle"))
        x = round(_LEFT + (at + side) * size[0], 2)
        yield Caption(x, top + rows * size[1] + _CAPTION / 2, short(name, _NAME_LENGTH), anchor)
    for at in np.unique(np.linspace(0, rows - 1, _TICKS).round()).tolist():
        name = fabric.ports[links[np.argmax(row == at)]].name
        yield Caption(_LEFT - 4, top + (at + 0.5) * size[1], short(name, _PORT_LENGTH), "end")


def short(name: str, length: int) -> str:
    """Names differ most at their ends."""
    return name if len(name) <= length else f"…{name[1 - length :]}"


def _grid(tails: IntArray, most_columns: int) -> tuple[IntArray, int, int]:
    """Return each link's cell, from the sorted switches that they leave; columns; and rows."""
    _, first, switch = np.unique(tails, return_index=True, return_inverse=True)
    place = np.arange(len(tails)) - first[switch]
    columns, rows = min(len(first), most_columns), min(int(place.max()) + 1, _ROWS)
    return switch * columns // len(first) * rows + place * rows // (place.max() + 1), columns, rows
