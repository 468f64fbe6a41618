"""Laying a fabric out in rows, with each direction of each link styled by its load."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray, IntArray
from isn_controller.drawing.colours import DOWN, Fault, describe_load, load_colour, load_width
from isn_controller.drawing.heatmap import Caption, Cell, heat_map, short
from isn_controller.topology.fabric import Fabric

_WIDTH, _ROW, _MARGIN, _CHARACTER = 520, 115, 16, 6.4
#: Past this many, lines run together and a heat map shows more.
_MOST_CABLES = 100
_FAULT_WIDTH = 2.0
#: Switches whose names do not fit side by side stand in up to so many lanes, so far apart.
_LANES, _LANE = 3, 24
#: Hosts whose names do not fit have them underneath, on end: the least room, and most characters.
_LEAST_PITCH, _LONGEST_ON_END = 13, 24


class Box(NamedTuple):
    name: str
    label: str
    x: float
    y: float
    width: float
    #: Its label runs down from it.
    is_on_end: bool = False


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
    # A small fabric is drawn narrow, so that it fits a phone; and a wide one with room for names.
    if len(fabric.host_nics) <= 8 and len(fabric.switch_index) <= 8:
        width = min(width, _WIDTH)
    width = max(width, _LEAST_PITCH * len(fabric.host_nics))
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
    row = _ROW * min(full_width / _WIDTH, 1.25)
    boxes: dict[str, Box] = {}
    y = float(_MARGIN + 8)
    for tier in sorted(rows.keys() - {0}, reverse=True):
        own = list(_switch_boxes(rows[tier], full_width, y))
        boxes |= {box.name: box for box in own}
        y = max((box.y for box in own), default=y) + (row if tier > 1 else 0.6 * row)
    hosts = list(_host_boxes(rows[0], full_width, y))
    below = max((len(box.label) * _CHARACTER for box in hosts if box.is_on_end), default=0)
    return boxes | {box.name: box for box in hosts}, round(y + _MARGIN + below)


def _switch_boxes(names: list[str], full_width: int, y: float) -> Iterator[Box]:
    pitch = full_width / max(len(names), 1)
    labels = _without_domain(names)
    longest = max(map(len, labels), default=0) * _CHARACTER
    lanes = min(max(math.ceil(longest / (0.9 * pitch)), 1), _LANES)
    room = min(0.9 * pitch * lanes, full_width)
    for i, (name, label) in enumerate(zip(names, labels, strict=True)):
        label = short(label, max(int(room / _CHARACTER), 3))
        width = min(room, len(label) * _CHARACTER + 16)
        x = min(max((i + 0.5) * pitch, width / 2 + 1), full_width - width / 2 - 1)
        yield Box(name, label, round(x, 1), round(y + i % lanes * _LANE, 1), round(width, 1))


def _host_boxes(names: list[str], full_width: int, y: float) -> Iterator[Box]:
    pitch = full_width / max(len(names), 1)
    labels = _without_domain(names)
    is_on_end = max(map(len, labels), default=0) * _CHARACTER > 0.9 * pitch
    for i, (name, label) in enumerate(zip(names, labels, strict=True)):
        width = min(0.9 * pitch, 20 if is_on_end else len(label) * _CHARACTER + 16)
        label = short(label, _LONGEST_ON_END) if is_on_end else label
        yield Box(name, label, round((i + 0.5) * pitch, 1), round(y, 1), round(width, 1), is_on_end)


def _without_domain(names: list[str]) -> list[str]:
    """A domain that all the names share tells none of them apart."""
    parts = [name.partition(".") for name in names]
    is_shared = len(names) > 1 and len({domain for _, _, domain in parts}) == 1
    return [own for own, _, _ in parts] if is_shared else names
