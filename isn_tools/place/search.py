"""Predicting candidates, and improving the best by small changes, within a fixed effort."""

import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from isn_controller.allocator.graph import BoolArray
from isn_tools.place.prediction import Model, Prediction
from isn_tools.profile.profile import Pattern

Hosts = tuple[int, ...]
_Item = TypeVar("_Item")
#: In the model's units, so that the same question always gets the same answer.
_EFFORT, _STARTS, _LEAST_CANDIDATES = 200_000, 4, 3
#: How many changes may be predicted in vain before a start is given up.
_PATIENCE = 80


class Search:
    def __init__(self, model: Model, selfish: bool) -> None:
        """A selfish search seeks the least step time, and another the least burden."""
        #: Everything that has been predicted, by the kinds of its hosts in rank order.
        self.tried: dict[Hosts, tuple[Hosts, Prediction]] = {}
        self._model, self._pool = model, model.pool
        self._kind, self._until = model.pool.kind.tolist(), model.effort + _EFFORT
        self._place, self._gpus = model.pool.place.tolist(), model.pool.gpus.tolist()
        patterns = {part.pattern for part in model.profile.parts}
        self._has_root = Pattern.INCAST in patterns
        self._order_matters = patterns != {Pattern.ALL_TO_ALL}
        self._selfish = selfish
        self._random = random.Random(0)

    def start_from(self, candidates: Iterable[list[int]]) -> None:
        for hosts in candidates:
            if self._is_spent and len(self.tried) >= _LEAST_CANDIDATES:
                return
            self.score(ranked := self.ranked(hosts))
            roots = {self._kind[host]: at for at, host in enumerate(ranked)}
            for at in list(roots.values())[: _STARTS * self._has_root]:
                self.score(ranked[at:] + ranked[:at])

    def improve(self, sets: list[BoolArray], gpus: int) -> None:
        """With no sets of hosts to draw on, only the order changes."""
        starts = sorted((hosts for hosts, _ in self.tried.values()), key=self.score)[:_STARTS]
        least = self._least_seconds(starts[0], sets, gpus)
        for hosts in starts:
            own = next((each for each in sets if each[list(hosts)].all()), None)
            while self.score(hosts)[0] > 1.001 * least:
                changes = self._changes(hosts, own, gpus)
                if not (better := self._first_better(changes, self.score(hosts))):
                    break
                hosts = better
            else:
                return

    def ranked(self, hosts: Iterable[int]) -> Hosts:
        """Keep each leaf's and pod's hosts together. An incast goes to the best connected host."""
        ranked = sorted(hosts, key=self._place.__getitem__)
        if self._has_root:
            leaf = self._pool.group[0, ranked]
            root = np.lexsort((-np.bincount(leaf)[leaf], -self._pool.host_bps[ranked]))[0]
            ranked = ranked[root:] + ranked[:root]
        return tuple(ranked)

    def score(self, hosts: Hosts) -> tuple[float, float]:
        if (kinds := tuple(self._kind[host] for host in hosts)) not in self.tried:
            self.tried[kinds] = hosts, self._model.predict(hosts)
        self._model.effort += len(hosts)
        found = self.tried[kinds][1]
        cost = found.step_seconds if self._selfish else found.burden
        typical = found.mean_network_seconds + self._model.compute_seconds[list(hosts)].mean()
        return float(f"{cost:.6g}"), float(f"{typical:.6g}")

    @property
    def _is_spent(self) -> bool:
        return self._model.effort > self._until

    def _first_better(self, changes: Iterator[Hosts], than: tuple[float, float]) -> Hosts:
        most = len(self.tried) + _PATIENCE
        for hosts in changes:
            if self._is_spent or len(self.tried) > most:
                break
            if self.score(hosts) < than:
                return hosts
        return ()

    def _least_seconds(self, start: Hosts, sets: list[BoolArray], gpus: int) -> float:
        """Return a step time that nothing can beat."""
        pool, model = self._pool, self._model
        hosts = np.flatnonzero(np.any(sets, axis=0)) if sets else np.array(start)
        fewest = -(-gpus // int(pool.gpus[hosts].max())) if sets else len(start)
        network = model.least_network_seconds(fewest, pool.host_bps[hosts].max())
        return network + float(model.compute_seconds[hosts].min())

    def _changes(self, hosts: Hosts, own: BoolArray | None, gpus: int) -> Iterator[Hosts]:
        kind, shuffled = self._kind, self._shuffled
        if own is not None:
            spare: dict[int, list[int]] = {}
            for host in sorted(set(np.flatnonzero(own).tolist()).difference(hosts)):
                spare.setdefault(kind[host], []).append(host)
            for whole in (False, True):  # one host for another, or all of a kind at once
                for old in shuffled({kind[host]: host for host in hosts}.values()):
                    gone = {h for h in hosts if kind[h] == kind[old]} if whole else {old}
                    kept = [host for host in hosts if host not in gone]
                    for new in shuffled(spare.values()):
                        if found := self._completed(kept, new, gpus):
                            yield self.ranked(found)
                            if self._order_matters and len(found) == len(hosts):
                                fresh = iter(set(found).difference(hosts))
                                yield tuple(h if h in found else next(fresh) for h in hosts)
        for a in shuffled(range(len(hosts))) if self._order_matters else ():
            if a:
                yield hosts[a:] + hosts[:a]
            for b in shuffled(range(a)):
                if kind[hosts[a]] != kind[hosts[b]]:
                    yield (*hosts[:b], hosts[a], *hosts[b + 1 : a], hosts[b], *hosts[a + 1 :])
                    yield (*hosts[:b], *hosts[b : a + 1][::-1], *hosts[a + 1 :])

    def _completed(self, kept: list[int], spare: list[int], gpus: int) -> list[int]:
        """Add spare hosts until there are enough accelerators, and drop any that are then idle."""
        each, self._model.effort = self._gpus, self._model.effort + len(kept)
        needed = -(-(gpus - sum(each[host] for host in kept)) // each[spare[0]])
        if not 0 < needed <= len(spare):
            return []
        hosts = sorted(kept + spare[:needed], key=lambda host: -each[host])
        return hosts[: int(np.searchsorted(np.cumsum([each[host] for host in hosts]), gpus)) + 1]

    def _shuffled(self, items: Iterable[_Item]) -> list[_Item]:
        items = list(items)
        self._random.shuffle(items)
        return items
