"""From the flow table to the allocator's arrays, and back."""

from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from isn_controller.allocator.allocate import Flows, PathPlanner, allocate
from isn_controller.allocator.concentration import WHY_NOT_CONCENTRATED
from isn_controller.allocator.graph import (
    NO_LINK,
    NO_SWITCH,
    BoolArray,
    FloatArray,
    Graph,
    IntArray,
    labels,
)
from isn_controller.allocator.pacing import Pacing, flow_weights, plan_rates
from isn_controller.allocator.paths import no_paths, path_weights
from isn_controller.flows.intents import Header, Protocol
from isn_controller.flows.standing import StandingFlows
from isn_controller.flows.table import ALL_JOBS, Bundle, Flow, Leg
from isn_controller.routing.next_hops import Links
from isn_controller.topology.fabric import Fabric

WHY_DISABLED = "ISN is disabled for this job"


def _links(path: IntArray) -> Links:
    return tuple(link for link in path.tolist() if link != NO_LINK)


def _stripe_headers(bundles: Sequence[Bundle]) -> list[list[Header]]:
    """Return each bundle's header, and those of the spare ports that nobody else claims."""
    taken, found = {bundle.header for bundle in bundles}, []
    for bundle in bundles:
        found.append([bundle.header])
        for port in bundle.intent.stripe_ports if len(bundle.flows) == 1 else ():
            if (header := bundle.header._replace(src_port=port)) not in taken:
                taken.add(header)
                found[-1].append(header)
    return found


def _steerable(bundles: Sequence[Bundle], now: float) -> BoolArray:
    """Return which bundles to steer. One that was pinned instead keeps its pins."""
    # A pin for any source port would overrule the hash, whichever port was chosen; so would
    # that of the ACKs of a flow to any port.
    headers = [bundle.header for bundle in bundles]
    overruled = {header for header in headers if not header.src_port}
    overruled |= {h.reversed() for h in headers if not h.dst_port and h.protocol is Protocol.TCP}

    def steerable(bundle: Bundle) -> bool:
        if len(bundle.flows) > 1 or not bundle.intent.can_reconnect:
            return False
        if bundle.failed_searches and not bundle.steered and bundle.legs:
            return False
        if overruled:
            wide = bundle.header._replace(src_port=0)
            if wide in overruled or wide._replace(dst_port=0) in overruled:
                bundle.why_not_steered = "another intent covers all source ports of this pair"
                return False
        return now >= bundle.steer_again_at

    return np.array(list(map(steerable, bundles)), np.bool_)


def _why_stranded(graph: Graph, header: Header, unusable: Mapping[int, str]) -> str:
    links = (link for link in graph.nic_link[[header.src, header.dst]] if link != NO_LINK)
    return next(filter(None, (unusable.get(graph.head[link]) for link in links)), "")


class Plan:
    """Paths for one set of intents. Rates can be worked out again as activity changes."""

    def __init__(
        self,
        fabric: Fabric,
        planner: PathPlanner,
        bundles: Sequence[Bundle],
        disabled: Container[str],
        unusable: Mapping[int, str],
        now: float,
    ) -> None:
        """`unusable` gives, by switch, why no flow of its hosts can be held to a path."""
        self._fabric, self._bundles, graph = fabric, bundles, fabric.graph
        self.flows = [flow for bundle in bundles for flow in bundle.flows]
        intents = [flow.intent for flow in self.flows]
        bundle_of = np.repeat(np.arange(len(bundles)), [len(bundle.flows) for bundle in bundles])
        self._weight = flow_weights(
            np.array([intent.weight for intent in intents]),
            np.array([intent.size_bytes for intent in intents]),
            labels((intent.job, intent.collective) for intent in intents),
        )
        self.jobs = list(dict.fromkeys(intent.job for intent in intents))
        self._job = labels(intent.job for intent in intents)
        self._demand_bps = np.array([intent.demand_bps or np.inf for intent in intents])
        self._ack_ratio = np.array([intent.ack_ratio for intent in intents])
        self._can_pace = np.array([intent.can_pace for intent in intents], np.bool_)
        off = np.array([ALL_JOBS in disabled or job in disabled for job in self.jobs], np.bool_)
        self._can_pace &= ~off[self._job]
        self._rate_bps = np.array([flow.rate_bps for flow in self.flows])
        self._paced = np.array([flow.paced for flow in self.flows], np.bool_)

        def any_flow(holds: list[bool] | BoolArray) -> BoolArray:
            return np.bincount(bundle_of, holds, len(bundles)) > 0

        self._disabled = any_flow(off[self._job])
        self.standing = StandingFlows(graph, self.flows)
        self._why_stranded = [
            _why_stranded(graph, bundle.header, unusable) if unusable else "" for bundle in bundles
        ]
        barred = self._disabled | np.array(list(map(bool, self._why_stranded)), np.bool_)
        self._steered = _steerable(bundles, now) & ~barred
        self._unwilling = any_flow([not intent.can_pin for intent in intents])
        refused = np.array([bundle.refused_until > now for bundle in bundles], np.bool_)
        self._headers = _stripe_headers(bundles)
        self._before = no_paths(graph, len(bundles))
        for row, bundle in zip(self._before, bundles, strict=True):
            row[: len(bundle.home)] = bundle.home
        src = np.array([bundle.header.src for bundle in bundles], np.int32)
        load = path_weights(graph, src[bundle_of], self._weight, self._demand_bps)
        load *= [intent.nic_share for intent in intents]
        flows = Flows(
            src=src,
            dst=np.array([bundle.header.dst for bundle in bundles], np.int32),
            weight=np.bincount(bundle_of, load, len(bundles)).astype(np.float64),
            placeable=self._steered | ~(self._unwilling | refused | barred),
            immovable=any_flow([intent.immovable for intent in intents]),
            max_stripes=np.array(list(map(len, self._headers)), np.int32),
            has_acks=np.array([b.header.protocol is Protocol.TCP for b in bundles], np.bool_),
            free_port=np.zeros(len(bundles), np.bool_),
            job=self._job[np.searchsorted(bundle_of, np.arange(len(bundles)))],
            phase=np.array([bundle.intent.phase for bundle in bundles], np.int32),
            steered=self._steered,
            herds=np.array([not bundle.header.src_port for bundle in bundles], np.bool_),
        )
        self._allocation = allocate(graph, flows, fabric.rule_room, self._before, planner)
        self._left_to_nic: BoolArray | None = None
        self.unseen = np.zeros(len(self.flows), np.bool_)
        self.routes = self._allocation.routes.take(bundle_of)

    def placed(self) -> Iterator[tuple[Bundle, Links, tuple[Leg, ...], bool]]:
        """Yield each bundle that has a path and may have changed.

        With it come its whole path, its legs, and whether they are to be steered.
        """
        paths, splits = self._allocation.paths, self._allocation.splits
        rows = set(np.flatnonzero((paths != self._before).any(axis=1)).tolist()) | splits.keys()
        steered = self._steered.tolist()
        rows |= {
            row
            for row, bundle in enumerate(self._bundles)
            if len(bundle.legs) != 1
            or bundle.stale
            or bundle.steered != steered[row]
            or (bundle.steered and bundle.intent.taken_ports)
        }
        for row in sorted(rows):
            if home := _links(paths[row]):
                stripes = zip(
                    self._headers[row], splits.get(row, [(paths[row], 1.0)]), strict=False
                )
                legs = tuple(Leg(header, _links(path), share) for header, (path, share) in stripes)
                yield self._bundles[row], home, legs, steered[row]

    def unplaced(self) -> Iterator[tuple[Bundle, str]]:
        """Yield each bundle that has no path, with the reason."""
        allocation = self._allocation
        reachable = np.diff(allocation.routes.start) > 0
        for row in np.flatnonzero(allocation.paths[:, 0] == NO_LINK).tolist():
            bundle = self._bundles[row]
            if self._disabled[row]:
                yield bundle, WHY_DISABLED
            elif self._why_stranded[row]:
                yield bundle, self._why_stranded[row]
            elif not reachable[row]:
                yield bundle, self._fabric.why_unreachable(bundle.header.src, bundle.header.dst)
            elif self._unwilling[row]:
                yield bundle, "its intent does not allow pinning"
            elif allocation.blocker[row] != NO_SWITCH:
                yield bundle, self._fabric.why_no_rule(allocation.blocker[row])
            elif allocation.concentrating[row]:
                yield bundle, WHY_NOT_CONCENTRATED
            else:
                yield bundle, bundle.refusal

    def update_rates(
        self,
        headroom: float,
        settling: Container[str],
        unmanaged_bps: FloatArray,
        unseen: BoolArray,
    ) -> list[Flow]:
        """Set each flow's rate from its activity, and return the flows that changed.

        The `unseen` flows are given the rate that they would get, and take it from nobody.
        """
        busy = np.array([not flow.activity.idle for flow in self.flows], np.bool_)
        used_bps = np.array([flow.activity.app_limited_bps or np.inf for flow in self.flows])

        capacity_bps = np.maximum(self._fabric.graph.capacity_bps - unmanaged_bps, 0)

        def rates(weight: FloatArray, demand_bps: FloatArray) -> Pacing:
            return plan_rates(
                self.routes, capacity_bps, weight, demand_bps, self._ack_ratio, self._job, headroom
            )

        # An all-to-all that needs no pacing in full flow is not paced through its ragged ends.
        if self._left_to_nic is None or (unseen != self.unseen).any():
            self._left_to_nic = rates(self._weight * ~unseen, self._demand_bps).left_to_nic
        self.unseen = unseen
        demand_bps = np.minimum(self._demand_bps, used_bps)
        rate_bps, paced, between_jobs, _ = rates(self._weight * busy * ~unseen, demand_bps)
        if unseen.any():
            rate_bps[unseen] = rates(self._weight * busy, demand_bps).rate_bps[unseen]
        paced &= between_jobs | ~self._left_to_nic
        # A flow that limits itself is left unpaced, or it could never show that it wants more.
        paced &= self._can_pace & (rate_bps < used_bps)
        paced &= (
            between_jobs | np.array([job not in settling for job in self.jobs], np.bool_)[self._job]
        )
        changed = np.flatnonzero(
            (paced != self._paced) | (np.abs(rate_bps - self._rate_bps) > 1e-6 * rate_bps)
        )
        self._rate_bps[changed], self._paced = rate_bps[changed], paced
        flows = [self.flows[row] for row in changed]
        for flow, rate, pace in zip(flows, rate_bps[changed], paced[changed], strict=True):
            flow.rate_bps, flow.paced = float(rate), bool(pace)
        return flows
