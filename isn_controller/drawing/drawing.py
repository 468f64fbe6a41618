"""Laying a fabric out in rows, with each direction of each link styled by its load."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.drawing.colours import DOWN, Fault, describe_load, load_colour, load_width
from isn_controller.drawing.heatmap import Caption, Cell, heat_map
from isn_controller.topology.fabric import Fabric

_WIDTH, _ROW, _MARGIN, _CHARACTER = 520, 115, 16, 6.4
#: Past this many, lines run together and a heat map shows more.
_MOST_CABLES = 100
_FAULT_WIDTH = 2.0


class Box(NamedTuple):
    name: str
    label: str
    x: float
    y: float
    width: float


class Line(NamedTuple):
    x1: float
    y1: float
    x2: float
    y2: float
    colour: str
    width: float
    down: bool
    label: str
    shape: int


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]
    cells: list[Cell]
    captions: list[Caption]
    #: By link: the `shape` of the line or cell that stands for it.
    shapes: IntArray


def draw(
    fabric: Fabric, load: FloatArray, faults: Mapping[int, Fault] | None = None, width: int = _WIDTH
) -> Drawing:
    """Return the picture of a fabric. `load` is by link, as a fraction of its rate."""
    down = np.flatnonzero(fabric.graph.capacity_bps == 0).tolist()
    faults = {**dict.fromkeys(down, DOWN), **(faults or {})}
    if len(fabric.topology.links) > _MOST_CABLES:
        cells, captions, shapes, height = heat_map(fabric, load, faults, width)
        return Drawing(width, height, [], [], cells, captions, shapes)
    boxes, height = _place(fabric, width)
    between: dict[frozenset[str], list[int]] = defaultdict(list)
    for link, port in enumerate(fabric.ports):
        between[frozenset((port.node, fabric.ports[link ^ 1].node))].append(link)
    lines = []
    for links in between.values():
        for place, link in enumerate(links):
            src, dst = fabric.ports[link], fabric.ports[link ^ 1]
            a, b = boxes[src.node], boxes[dst.node]
            slant = np.hypot(a.x - b.x, a.y - b.y) / max(abs(a.y - b.y), _ROW / 2)
            shift = (place - (len(links) - 1) / 2) * min(4.4 * slant, 30 / len(links))
            fault = faults.get(link)
            text, colour = fault or (describe_load(load[link]), load_colour(load[link]))
            thick = _FAULT_WIDTH if fault and fault is not DOWN else load_width(load[link])
            ends = (round(float(v), 1) for v in (a.x + shift, a.y, b.x + shift, b.y))
            x1, y1, x2, y2 = ends
            label = f"{src} → {dst}: {text}"
            lines.append(Line(x1, y1, x2, y2, colour, thick, bool(fault), label, link))
    lines.sort(key=lambda line: (line.down, line.width))
    shapes = np.arange(len(fabric.ports), dtype=np.int32)
    return Drawing(width, height, list(boxes.values()), lines, [], [], shapes)


def _place(fabric: Fabric, full_width: int) -> tuple[dict[str, Box], int]:
    graph, topology = fabric.graph, fabric.topology
    rows: dict[int, list[str]] = defaultdict(list)
    for switch in np.lexsort(graph.pod).tolist():
        rows[max(1, int(graph.tier[switch]))].append(topology.switches[switch].name)
    column = {name: i for i, name in enumerate(rows[1])}

    def first_leaf(host: str) -> int:
        links = (link for link in graph.nic_link[fabric.host_nics[host]].tolist() if link >= 0)
        return min((column.get(fabric.ports[link ^ 1].node, 0) for link in links), default=0)

    rows[0] = sorted(fabric.host_nics, key=first_leaf)
    row = _ROW * full_width / _WIDTH
    height = round((graph.tiers - 0.4) * row) + 2 * _MARGIN + 8
    boxes = {}
    for tier, names in rows.items():
        pitch = full_width / max(len(names), 1)
        y = height - _MARGIN - (tier - 0.4) * row * (tier > 0)
        for i, name in enumerate(names):
            width = min(pitch * 0.9, len(name) * _CHARACTER + 16)
            label = name if len(name) * _CHARACTER <= width else ""
            boxes[name] = Box(name, label, round((i + 0.5) * pitch, 1), y, round(width, 1))
    return boxes, height
