"""From the flow table to the allocator's arrays, and back."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import NO_LINK, BoolArray, FloatArray, Graph, IntArray
from isn_controller.allocator.pacing import flow_weights, plan_rates
from isn_controller.allocator.paths import no_paths, path_weights, plan_paths
from isn_controller.allocator.routes import Routes
from isn_controller.control.flows import Bundle, Flow
from isn_controller.control.forwarding import Links


def _labels(keys: Iterable[object]) -> IntArray:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)


class Plan:
    """Paths for one set of intents. Rates can be worked out again as activity changes."""

    def __init__(self, graph: Graph, bundles: Sequence[Bundle], placeable: BoolArray) -> None:
        """Plan the `placeable` bundles from their present paths; the others count as ECMP load."""
        self._graph, self._bundles = graph, bundles
        self._flows = [flow for bundle in bundles for flow in bundle.flows]
        intents = [flow.intent for flow in self._flows]
        bundle_of = np.repeat(np.arange(len(bundles)), [len(bundle.flows) for bundle in bundles])
        self._weight = flow_weights(
            np.array([intent.weight for intent in intents]),
            np.array([intent.size_bytes for intent in intents]),
            _labels((intent.job, intent.collective) for intent in intents),
        )
        self.jobs = list(dict.fromkeys(intent.job for intent in intents))
        self._job = _labels(intent.job for intent in intents)
        self._demand_bps = np.array([intent.demand_bps or np.inf for intent in intents])
        self._ack_ratio = np.array([intent.ack_ratio for intent in intents])
        self._can_pace = np.array([intent.can_pace for intent in intents], np.bool_)
        self._rate_bps = np.array([flow.rate_bps for flow in self._flows])
        self._paced = np.array([flow.paced for flow in self._flows], np.bool_)

        self._src = np.array([bundle.header.src for bundle in bundles], np.int32)
        self._dst = np.array([bundle.header.dst for bundle in bundles], np.int32)
        self._before = no_paths(graph, len(bundles))
        for row, bundle in zip(self._before, bundles, strict=True):
            row[: len(bundle.path)] = bundle.path
        self._paths = np.where(placeable[:, None], self._before, NO_LINK).astype(np.int32)
        hashed = np.flatnonzero(~placeable)
        spread = ecmp_routes(graph, self._src[hashed], self._dst[hashed])
        load = path_weights(graph, self._src[bundle_of], self._weight, self._demand_bps)
        load = np.bincount(bundle_of, load, len(bundles)).astype(np.float64)
        self._place(placeable, spread, load)
        routes = Routes.of_paths(self._paths).replace(hashed, spread)
        self.reachable: BoolArray = np.diff(routes.start) > 0
        self._routes = routes.take(bundle_of)

    def _place(self, placeable: BoolArray, spread: Routes, load: FloatArray) -> None:
        """Plan each phase in turn, blind to the other phases of the jobs that have it."""
        leads = [bundle.flows[0].intent for bundle in self._bundles]
        job = _labels(intent.job for intent in leads)
        phase = np.array([intent.phase for intent in leads], np.int32)
        for turn in np.unique(phase[placeable]):
            resting = (phase != turn) & (phase != 0) & np.isin(job, job[phase == turn])
            seen = ~resting if turn else np.ones(len(leads), np.bool_)
            has_path = self._paths[:, 0] != NO_LINK
            rows = np.flatnonzero(placeable & seen & (has_path | (phase == turn)))
            hashed = (load * seen)[~placeable]
            self._paths[rows] = plan_paths(
                self._graph,
                self._src[rows],
                self._dst[rows],
                load[rows],
                previous=self._paths[rows],
                immovable=phase[rows] != turn,
                background=spread.load(hashed, len(self._graph.head)) if hashed.any() else None,
            ).paths

    def moved(self) -> Iterator[tuple[Bundle, Links]]:
        """Yield each bundle whose path is not what it was, with the new one."""
        for row in np.flatnonzero((self._paths != self._before).any(axis=1)).tolist():
            yield self._bundles[row], tuple(x for x in self._paths[row].tolist() if x != NO_LINK)

    def update_rates(self, headroom: float, settling: Container[str]) -> list[Flow]:
        """Set each flow's rate from its activity, and return the flows that changed."""
        busy = np.array([not flow.activity.idle for flow in self._flows], np.bool_)
        used_bps = np.array([flow.activity.app_limited_bps or np.inf for flow in self._flows])
        rate_bps, paced, between_jobs = plan_rates(
            self._routes,
            self._graph.capacity_bps,
            self._weight * busy,
            np.minimum(self._demand_bps, used_bps),
            self._ack_ratio,
            self._job,
            headroom,
        )
        # A flow that limits itself is left unpaced, or it could never show that it wants more.
        paced &= self._can_pace & (rate_bps < used_bps)
        paced &= (
            between_jobs | np.array([job not in settling for job in self.jobs], np.bool_)[self._job]
        )
        changed = np.flatnonzero(
            (paced != self._paced) | (np.abs(rate_bps - self._rate_bps) > 1e-6 * rate_bps)
        )
        self._rate_bps[changed], self._paced = rate_bps[changed], paced
        flows = [self._flows[row] for row in changed]
        for flow, rate, pace in zip(flows, rate_bps[changed], paced[changed], strict=True):
            flow.rate_bps, flow.paced = float(rate), bool(pace)
        return flows
