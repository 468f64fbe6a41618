"""Planning over the paths that probes find.

With 64 uplinks and a hash that cannot be predicted, one port in 64 takes the planned link, and one
in 4,096 the planned path over three tiers. But a plan is only one of many that are as good. So a
connection takes the path that a probe has found if that is nowhere more crowded than its own, or if
a twin that is still searching will exchange with it. Neither makes the plan worse.
"""

import math
from collections.abc import Hashable, Iterable
from typing import Protocol

from isn_controller.routing.next_hops import Links
from isn_controller.steering.hops import Hops

_ROUNDING = 1 + 1e-9


class Placement(Protocol):
    """A connection's place in the plan."""

    @property
    def kind(self) -> Hashable:
        """Equal kinds weigh alike on the same links. None if it may not move now."""

    def fill(self, link: int) -> float:
        """Return the load that a link would have with this connection on it, over its rate."""

    def move(self, path: Links, is_compromise: bool) -> None:
        """After a compromise there is no use in planning it back."""


def least_crowded(
    hops: Hops,
    placement: Placement,
    path: Links,
    dst: int,
    ways: Iterable[Links],
    at_any_cost: bool,
) -> tuple[Links, float] | None:
    """Return the best path that begins in one of these ways, and how much worse that is."""
    bounds = [placement.fill(link) * _ROUNDING for link in path]
    best: Links = ()
    least = math.inf if at_any_cost else math.ulp(0)

    def follow(way: Links, regret: float) -> None:
        nonlocal best, least
        regret += max(placement.fill(way[-1]) - bounds[len(way) - 1], 0)
        if regret >= least:
            return
        if way[-1] == path[-1] and len(way) == len(path):
            best = way
            least = regret
        elif len(way) < len(path) and way[-1] != path[-1]:
            for link in hops.next_links(way, dst):
                if least:
                    follow((*way, link), regret)

    for way in ways:
        if way[-1] in hops.next_links(way[:-1], dst) and not hops.why_blurred(way[-1:]):
            follow(way, 0)
    return (best, least) if best else None


def with_ends_of(path: Links, other: Links) -> Links:
    """Return a path between two leaves, for the NICs of another between the same two."""
    return (other[0], *path[1:-1], other[-1])
