"""Judging plans from the topology's names alone. It shares no code with the allocator."""

import math
from collections import Counter, defaultdict


class Checker:
    def __init__(self, topology):
        self.rate, self.peer, self.ports = {}, {}, defaultdict(list)
        for a, b, rate_bps, down, _ in topology.links:
            for near, far in ((a, b), (b, a)):
                self.peer[str(near)] = str(far)
                self.ports[near.node].append(str(near))
                self.rate[str(near)] = 0 if down else rate_bps
        self.height = {host.name: 0 for host in topology.hosts}
        frontier = list(self.height)
        for node in frontier:
            for port in self.ports[node]:
                if (far := self.far(port)) not in self.height:
                    self.height[far] = self.height[node] + 1
                    frontier.append(far)

    def far(self, port):
        return self.peer[port].partition(":")[0]

    def is_trunk(self, port):
        return self.height[port.partition(":")[0]] > 0 and self.height[self.far(port)] > 0

    def all_paths(self, src, dst):
        """Return every shortest live path that climbs and then descends."""
        if not self.rate.get(src) or not self.rate.get(dst):
            return []
        ups, downs = [[src]], [[dst]]
        while ups and downs:
            found = [
                up + [self.peer[port] for port in reversed(down)]
                for up in ups
                for down in downs
                if self.far(up[-1]) == self.far(down[-1])
            ]
            if found:
                return found
            ups, downs = self._climb(ups), self._climb(downs)
        return []

    def _climb(self, paths):
        return [
            [*path, port]
            for path in paths
            for port in self.ports[self.far(path[-1])]
            if self.rate[port] and self.height[self.far(port)] > self.height[self.far(path[-1])]
        ]

    def levels(self, paths, weights=None):
        """Return the weight per bit/s on each used switch-to-switch link."""
        load = Counter()
        for path, weight in zip(
            paths, [1] * len(paths) if weights is None else weights, strict=True
        ):
            for port in filter(self.is_trunk, path):
                load[port] += weight
        return {port: total / self.rate[port] for port, total in load.items()}

    def peak(self, paths, weights=None):
        return max(self.levels(paths, weights).values(), default=0)

    def assert_max_min_fair(self, paths, rates, weights, demands=None, usable=1.0):
        """Each flow has its demand, or a full link on which no flow gets more for its weight."""
        total, most = Counter(), Counter()
        for path, rate, weight in zip(paths, rates, weights, strict=True):
            for port in path:
                total[port] += rate
                most[port] = max(most[port], rate / weight)
        for port, load in total.items():
            assert load <= self.rate[port] * usable * (1 + 1e-9), f"{port} is oversubscribed"
        demands = [math.inf] * len(paths) if demands is None else demands
        for path, rate, weight, demand in zip(paths, rates, weights, demands, strict=True):
            assert rate <= demand * (1 + 1e-9)
            if not path:
                assert rate == 0
            elif rate < demand * (1 - 1e-9):
                assert any(
                    total[port] >= self.rate[port] * usable * (1 - 1e-9)
                    and rate / weight >= most[port] * (1 - 1e-9)
                    for port in path
                ), f"{path} could go faster than {rate}"
