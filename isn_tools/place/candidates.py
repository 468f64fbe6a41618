"""Sets of hosts that are worth predicting, each built from the widest pod down by one rule."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray
from isn_tools.place.pool import Pool

#: How many cut-offs of speed, bandwidth or power are tried.
_GRADES = 4


class _Branch(NamedTuple):
    hosts: np.ndarray
    gpus: int
    crowding: float


#: Each orders a pod's branches by their crowding; size comes after that.
_AVERSIONS: list[Callable[[float], float]] = [lambda c: max(c, 1.0), lambda _: 0.0, lambda c: c]


def candidates(
    pool: Pool, sets: list[BoolArray], gpus: int, crowding: FloatArray
) -> Iterator[list[int]]:
    """Yield the likeliest first. Some may repeat."""
    builder = _Builder(pool, crowding)
    graded = [hosts for each in sets for hosts in _graded(pool, each, gpus)]
    top = len(pool.group) - 1
    for aversion in _AVERSIONS:
        for hosts in graded:
            yield (chosen := builder.packed(hosts, gpus, top, aversion))
            yield builder.snug(chosen, hosts, gpus)
    for hosts in graded:
        yield builder.packed(hosts, gpus, top, _AVERSIONS[0], holes=True)
    for hosts in graded:
        pods = np.unique(pool.group[1, hosts]) if top > 1 else ()
        for some in (*(hosts[pool.group[1, hosts] == pod] for pod in pods), hosts):
            if pool.gpus[some].sum() >= gpus:
                yield from builder.thinly(some, gpus)


def _graded(pool: Pool, hosts: BoolArray, gpus: int) -> list[np.ndarray]:
    """Return the set's fastest, best connected and most frugal parts that still hold the job."""

    def best(among: BoolArray, merit: np.ndarray) -> list[BoolArray]:
        parts = (among & (merit >= least) for least in np.unique(merit[among])[::-1])
        fitting = [part for part in parts if pool.gpus[part].sum() >= gpus]
        return fitting[: _GRADES - 1] + fitting[_GRADES - 1 :][-1:]

    frugality = np.where(
        pool.watts > 0, np.maximum(pool.speed, 1e-6) / np.maximum(pool.watts, 1), 0
    )
    parts = [part for fast in best(hosts, pool.speed) for part in best(fast, pool.host_bps)]
    parts += best(hosts, pool.gpus)[:1] + best(hosts, frugality)[:1]
    parts += best(hosts, -pool.watts)[:1]
    return [np.flatnonzero(part) for part in {part.tobytes(): part for part in parts}.values()]


class _Builder:
    def __init__(self, pool: Pool, crowding: FloatArray) -> None:
        self._pool, self._crowding = pool, crowding
        self._rank = np.argsort(np.lexsort((pool.watts, -pool.gpus, -pool.host_bps, -pool.speed)))

    def packed(
        self,
        hosts: np.ndarray,
        gpus: int,
        level: int,
        aversion: Callable[[float], float],
        holes: bool = False,
    ) -> list[int]:
        """Take the tightest branch that fits; until one does, take the largest whole."""
        if level == 0:
            return self._enough(hosts[np.argsort(self._rank[hosts])].tolist(), gpus)
        if level == 1 and holes:
            return self._holes(hosts, gpus)
        chosen: list[int] = []
        branches = self._branches(hosts, level - 1)
        branches.sort(key=lambda branch: (aversion(branch.crowding), -branch.gpus))
        while gpus > 0:
            fitting = [branch for branch in branches if branch.gpus >= gpus]
            if fitting and not chosen:  # nothing will leave it, so its crowding does not matter
                branch = min(fitting, key=lambda b: (aversion(self._inner(b, level)), b.gpus))
            else:
                fitting = [
                    b for b in fitting if aversion(b.crowding) <= aversion(branches[0].crowding)
                ]
                branch = min(fitting, key=lambda b: b.gpus) if fitting else branches.pop(0)
            if branch.gpus <= gpus:
                chosen += branch.hosts.tolist()
            else:
                chosen += self.packed(branch.hosts, gpus, level - 1, aversion, holes)
            gpus -= branch.gpus
        return chosen

    def snug(self, chosen: list[int], hosts: np.ndarray, gpus: int) -> list[int]:
        """Exchange the last host for a smaller one that still does, as near to it as can be."""
        pool, (*kept, last) = self._pool, chosen
        others = np.setdiff1d(hosts[pool.gpus[hosts] >= gpus - pool.gpus[kept].sum()], kept)
        distance = (pool.group[:, others] != pool.group[:, [last]]).sum(axis=0)
        return [*kept, int(others[np.lexsort((others != last, distance, pool.gpus[others]))[0]])]

    def _holes(self, hosts: np.ndarray, gpus: int) -> list[int]:
        """Use up the leaves that have least left."""
        leaves = sorted(self._branches(hosts, 0), key=lambda leaf: leaf.gpus)
        return self._enough([host for leaf in leaves for host in leaf.hosts.tolist()], gpus)

    def thinly(self, hosts: np.ndarray, gpus: int) -> Iterator[list[int]]:
        """Take only a few from each leaf, which gives an all-to-all more uplinks.

        Leaves whose uplinks are unused come first, and of those the ones that have least left.
        """
        leaves = sorted(self._branches(hosts, 0), key=lambda leaf: (leaf.crowding, leaf.gpus))
        widest = max(len(leaf.hosts) for leaf in leaves)
        for most in sorted({-(-widest * part // 8) for part in range(1, 8)}, reverse=True):
            few = [host for leaf in leaves for host in leaf.hosts[:most].tolist()]
            if self._pool.gpus[few].sum() >= gpus:
                yield self._enough(few, gpus)

    def _inner(self, branch: _Branch, level: int) -> float:
        """Return how crowded the leaves or pods inside a branch are."""
        return float(self._crowding[level - 2, branch.hosts].mean()) if level > 1 else 0.0

    def _branches(self, hosts: np.ndarray, level: int) -> list[_Branch]:
        label = self._pool.group[level, hosts]
        order = np.lexsort((self._rank[hosts], label))
        hosts, starts = hosts[order], np.flatnonzero(np.diff(label[order], prepend=-1))
        sizes = np.add.reduceat(self._pool.gpus[hosts], starts).tolist()
        crowding = self._crowding[level, hosts[starts]].round(3).tolist()
        return list(map(_Branch, np.split(hosts, starts[1:]), sizes, crowding))

    def _enough(self, hosts: list[int], gpus: int) -> list[int]:
        return hosts[: int(np.searchsorted(np.cumsum(self._pool.gpus[hosts]), gpus)) + 1]
