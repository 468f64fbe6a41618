"""Measuring the cost model when a group forms. All ranks get the same figures: the slowest's."""

import math
import time
from collections.abc import Callable

import numpy as np

from synccl.algorithms.across import cross
from synccl.algorithms.flat import Flat, all_reduce_call
from synccl.algorithms.hierarchy import Hierarchy
from synccl.algorithms.shards import by_range
from synccl.cost import MAX_DOUBLING_BYTES, CostModel, Line, Pipeline, least_slice_bytes
from synccl.net.steps import Steps
from synccl.reductions import reduction

_FLOAT = np.dtype(np.float32)
_SUM = reduction("sum", _FLOAT)
_SMALL_BYTES, _FIRST_BYTES, _MAX_BYTES = 256, 64 << 10, 4 << 20
#: A size is large enough to tell the bandwidth once it takes this long, and so many latencies.
_LONG_SECONDS, _LONG_LATENCIES = 0.01, 8
_CHUNKS, _REPEATS, _PATIENCE_SECONDS = 4, 3, 0.03

#: Given a size in bytes, returns what to time.
_Trial = Callable[[int], Callable[[], object]]


class Fitting:
    def __init__(self, steps: Steps, flat: Flat, hierarchy: Hierarchy) -> None:
        self._steps, self._flat, self._hierarchy = steps, flat, hierarchy
        self._ranks = sum(map(len, hierarchy.islands))

    def model(self, algorithm: str, chunk_bytes: int) -> CostModel:
        """Measure what it takes to decide what these settings leave open."""
        ring, _ = self._line(self._flat_trial("ring"))
        self._steps.least_slice_bytes = least_slice_bytes(ring, self._ranks)
        doubling = islands = None
        if algorithm == "auto":
            doubling, _ = self._line(self._flat_trial("doubling"), MAX_DOUBLING_BYTES)
        mixed = algorithm == "auto" and len(self._hierarchy.islands) < self._ranks
        if mixed or (algorithm == "islands" and not chunk_bytes):
            islands = self._pipeline()
        return CostModel(algorithm, chunk_bytes, doubling, ring, islands)

    def _pipeline(self) -> Pipeline:
        inside, first = self._line(self._inside)
        if len(self._hierarchy.islands) == 1:
            return Pipeline(inside, Line(0, 0), 0)
        across, second = self._line(self._across)
        self._hierarchy.chunk_bytes = chunk = min(first, second, _MAX_BYTES // _CHUNKS)
        flat = self._hierarchy.island.from_host(_zeros(_CHUNKS * chunk))
        seconds = self._seconds(lambda: self._hierarchy.all_reduce(flat, _SUM))
        apart, together = (
            Pipeline(inside, across, x).seconds(len(flat) * 4, chunk) for x in (0, 1)
        )
        return Pipeline(inside, across, min(max((apart - seconds) / (apart - together), 0.0), 1.0))

    def _line(self, trial: _Trial, most: int = _MAX_BYTES) -> tuple[Line, int]:
        """Return the line through a small size and a large one, and the large one."""
        # The first run is slow for another reason: it connects, and lines the ranks up.
        latency, size = self._seconds(trial(_SMALL_BYTES), math.inf), _FIRST_BYTES
        enough = max(_LONG_SECONDS, _LONG_LATENCIES * latency)
        while (seconds := self._seconds(trial(size))) < enough and size < most:
            size *= 4
        return Line(latency, max(seconds - latency, seconds / 10) / size), size

    def _seconds(self, run: Callable[[], object], patience: float = _PATIENCE_SECONDS) -> float:
        """Return the best of a few runs, or of fewer if they are slow."""
        times: list[float] = []
        while len(times) < _REPEATS and sum(times) < patience:
            began = time.perf_counter()
            run()
            slowest = np.array([time.perf_counter() - began])
            self._flat.run("doubling", all_reduce_call(slowest, reduction("max", slowest.dtype)))
            times.append(slowest.item())
        return min(times)

    def _flat_trial(self, algorithm: str) -> _Trial:
        """A buffer on a device has to be staged for these."""
        island = self._hierarchy.island

        def trial(size: int) -> Callable[[], object]:
            flat = island.from_host(_zeros(size))

            def run() -> None:
                array = island.to_host(flat)
                self._flat.run(algorithm, all_reduce_call(array, _SUM))
                island.from_host(array)

            return run

        return trial

    def _inside(self, size: int) -> Callable[[], object]:
        island = self._hierarchy.island
        shard = island.empty(-(-size // 4 // island.members.size), _FLOAT)
        whole = island.from_host(_zeros(4 * len(shard) * island.members.size))

        def run() -> None:
            island.reduce_scatter(shard, whole, "sum")
            island.all_gather(whole, island.from_host(island.to_host(shard)))

        return lambda: self._hierarchy.inside(run)

    def _across(self, size: int) -> Callable[[], object]:
        sharding = by_range(self._hierarchy.islands, self._steps.rank, size // 4, None)
        shard = _zeros(4 * sharding.shard_length)
        return lambda: cross(self._steps, shard, sharding.pieces, _SUM, True)


def _zeros(size: int) -> np.typing.NDArray[np.float32]:
    return np.full(size // 4, 0, np.float32)  # unlike np.zeros, this touches the pages now
