"""A researcher's own path strategy, in place of ISN's.

A strategy is a function of plain Python values, so it needs nothing from ISN:

    def choose(flows, capacity_bps):
        return [flow.paths[0] for flow in flows]
"""

import runpy
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from isn_controller.allocator.allocate import PathPlanner
from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import NO_SWITCH, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.paths import Placement, judge_paths, no_paths, plan_paths
from isn_controller.errors import InputError
from isn_controller.topology.fabric import Fabric

Route = tuple[str, ...]


class Flow(NamedTuple):
    """What a strategy is told about a flow. A path is the egress port at each hop."""

    src: str
    dst: str
    weight: float
    #: The paths that it may take; never empty.
    paths: Sequence[Route]
    #: The one that it is running on, if any.
    current: Route | None


def load_planner(fabric: Fabric, source: str | None) -> PathPlanner:
    """Return the strategy in `FILE.py` or `FILE.py:FUNCTION`, or with None ISN's own."""
    if source is None:
        return plan_paths
    file, _, name = source.rpartition(":") if ".py:" in source else (source, "", "choose")
    if not Path(file).is_file():
        raise InputError(f"{file}: no such strategy file")
    function = _guarded(file, partial(runpy.run_path, file)).get(name)
    if not callable(function):
        raise InputError(f"{file}: it must define {name}(flows, capacity_bps)")
    return _Strategy(fabric, file, function)


def _guarded(file: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == file] or [""]
        raise InputError(f"{file}{lines[-1]}: {type(error).__name__}: {error}") from None


class _Strategy:
    def __init__(self, fabric: Fabric, file: str, function: Callable[..., Any]) -> None:
        self._fabric, self._file, self._function = fabric, file, function
        self._link = {str(port): link for link, port in enumerate(fabric.ports)}

    def __call__(
        self,
        graph: Graph,
        src: IntArray,
        dst: IntArray,
        weight: FloatArray,
        *,
        previous: IntArray | None = None,
        immovable: BoolArray | None = None,
        background: FloatArray | None = None,
    ) -> Placement:
        fabric, flows = self._fabric, {}
        choices = cache(partial(self._paths, graph))
        for row, (a, b) in enumerate(zip(src.tolist(), dst.tolist(), strict=True)):
            if found := choices(a, b):
                running = () if previous is None else tuple(fabric.path_names(previous[row]))
                current = running if running in found else None
                if current and immovable is not None and immovable[row]:
                    found = (current,)
                ends = str(fabric.nics[a]), str(fabric.nics[b])
                flows[row] = Flow(*ends, float(weight[row]), found, current)
        if not flows:
            return judge_paths(graph, no_paths(graph, len(src)), weight)
        capacity_bps = dict(zip(self._link, graph.capacity_bps.tolist(), strict=True))
        chosen = _guarded(
            self._file, lambda: list(map(tuple, self._function(list(flows.values()), capacity_bps)))
        )
        if len(chosen) != len(flows):
            raise InputError(
                f"{self._file}: it returned {len(chosen)} paths for {len(flows)} flows"
            )
        paths = no_paths(graph, len(src))
        for (row, flow), path in zip(flows.items(), chosen, strict=True):
            if path not in flow.paths:
                raise InputError(f"{self._file}: {path} is not a path of {flow.src} → {flow.dst}")
            paths[row, : len(path)] = [self._link[port] for port in path]
        return judge_paths(graph, paths, weight)

    def _paths(self, graph: Graph, src: int, dst: int) -> tuple[Route, ...]:
        links = ecmp_routes(graph, np.array([src], np.int32), np.array([dst], np.int32)).link
        onward = defaultdict(list)
        for link in links[1:].tolist():
            onward[graph.head[link ^ 1]].append(link)
        paths = [[link] for link in links[:1].tolist()]
        while paths and graph.head[paths[0][-1]] != NO_SWITCH:
            paths = [[*path, link] for path in paths for link in onward[graph.head[path[-1]]]]
        return tuple(tuple(self._fabric.path_names(path)) for path in paths)
