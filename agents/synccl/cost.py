"""The cost model: what each algorithm would take for a buffer, and so which to use.

Every part takes a latency plus a time for each byte. The figures are an all-reduce's; the other
collectives are about half of one, by any algorithm, and follow its choice.
"""

from dataclasses import dataclass
from typing import NamedTuple

from synccl.net.wire import FAST_SLICE_BYTES

#: Doubling is not planned by ISN, and holds a second copy of the buffer.
MAX_DOUBLING_BYTES = 64 << 10
#: A rank holds several chunks at once, so a large buffer takes at least this many.
_MIN_CHUNKS, _ALWAYS_ALLOWED_BYTES = 16, 1 << 20
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 16 << 10, 16 << 20
#: Measurements are noisy, and ISN plans all of a ring's traffic. Islands must clearly beat it.
_ISLANDS_MARGIN = 1.1
_SLICE_SECONDS, _MIN_SLICE_BYTES = 0.001, 4 << 10


class Line(NamedTuple):
    latency: float
    seconds_per_byte: float

    def seconds(self, size: float) -> float:
        return self.latency + self.seconds_per_byte * size

    def __str__(self) -> str:
        return f"{self.latency * 1e6:,.0f} µs + size / {1e-6 / self.seconds_per_byte:,.1f} MB/s"


def least_slice_bytes(ring: Line, ranks: int) -> int:
    """Return the smallest piece of a message that is worth a header and a system call."""
    size = round(2 * (ranks - 1) / ranks / ring.seconds_per_byte * _SLICE_SECONDS)
    return min(max(size, _MIN_SLICE_BYTES), FAST_SLICE_BYTES)


class Pipeline(NamedTuple):
    inside: Line
    across: Line
    #: 1 if the stages run side by side at full speed; 0 if they share a link or a core.
    overlap: float

    def seconds(self, size: int, chunk: int) -> float:
        count = max(1, -(-size // chunk))
        short, long = sorted(stage.seconds(size / count) for stage in (self.inside, self.across))
        return short + long + (count - 1) * (long + (1 - self.overlap) * short)


class Choice(NamedTuple):
    algorithm: str
    chunk_bytes: int = 0


@dataclass(frozen=True)
class CostModel:
    """What is not measured, because it is ruled out or a setting decides, is None."""

    algorithm: str
    chunk_bytes: int = 0
    doubling: Line | None = None
    ring: Line | None = None
    islands: Pipeline | None = None

    def choose(self, size: int, suits_islands: bool = True) -> Choice:
        if self.algorithm == "islands" and not suits_islands:
            return Choice("ring")
        if self.algorithm != "auto":
            return Choice(self.algorithm, self._chunk_bytes(size))
        seconds = self._predictions(size)
        if "islands" in seconds:
            seconds["islands"] *= _ISLANDS_MARGIN if suits_islands else float("inf")
        best = min(seconds, key=seconds.__getitem__)
        return Choice(best, self._chunk_bytes(size) if best == "islands" else 0)

    def explain(self, size: int) -> str:
        algorithm, chunk = self.choose(size)
        chunks = f" in chunks of {chunk:,} bytes" * (algorithm == "islands")
        reason = "the quickest by the model" if self.algorithm == "auto" else "as it was set"
        lines = [f"{size:,} bytes: {algorithm}{chunks}, {reason}"]
        models = {"doubling": str(self.doubling), "ring": str(self.ring)}
        if self.islands:
            inside, across, overlap = self.islands
            models["islands"] = f"inside {inside}"
            if any(across):
                models["islands"] += f"; across {across}; {overlap:.0%} overlapped"
        seconds = self._predictions(size)
        lines += [f"  {name:9}{seconds[name] * 1e3:10.3f} ms  {models[name]}" for name in seconds]
        if self.doubling and "doubling" not in seconds:
            lines.append(f"  doubling is for up to {MAX_DOUBLING_BYTES:,} bytes")
        if self.algorithm == "auto" and self.islands:
            lines.append(f"  islands must be {_ISLANDS_MARGIN - 1:.0%} quicker to be chosen")
        return "\n".join(lines)

    def _predictions(self, size: int) -> dict[str, float]:
        seconds = {}
        if self.doubling and size <= MAX_DOUBLING_BYTES:
            seconds["doubling"] = self.doubling.seconds(size)
        if self.ring:
            seconds["ring"] = self.ring.seconds(size)
        if self.islands:
            seconds["islands"] = self.islands.seconds(size, self._chunk_bytes(size))
        return seconds

    def _chunk_bytes(self, size: int) -> int:
        if self.chunk_bytes or not (islands := self.islands):
            return self.chunk_bytes
        chunk = min(max(-(-size // _MIN_CHUNKS), _ALWAYS_ALLOWED_BYTES), _MAX_CHUNK_BYTES)
        chunks = [chunk := max(1, min(chunk, size))]
        while (chunk := -(-chunk // 2)) >= _MIN_CHUNK_BYTES:
            chunks.append(chunk)
        return min(chunks, key=lambda chunk: islands.seconds(size, chunk))
