"""Holding each bundle to its planned path: by steering if it can reconnect, otherwise by pins."""

import logging
import math
from collections.abc import Container, Mapping

from isn_controller.flows.intents import Header, Mechanism, Outcome
from isn_controller.flows.rollout import Pins
from isn_controller.flows.table import Bundle, Flow, Leg
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.steering.steering import Steering

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
_MAX_STEER_RETRY_SECONDS = 600.0


class Enforcement:
    """The flows whose assignments may have changed gather in `touched`."""

    def __init__(self, network: Network, bundles: Mapping[Header, Bundle], observing: bool) -> None:
        self.touched: dict[Flow, None] = {}
        self.pins = Pins(network.forwarding, network.switches)
        self.steering = Steering(network.fabric, network.forwarding, network.health, self)
        self._bundles, self._forwarding, self._observing = bundles, network.forwarding, observing
        self._owner: dict[Header, Bundle] = {}
        self._warned_at = -math.inf

    def __contains__(self, header: object) -> bool:
        """Tell whether some intent or stripe has this header."""
        return header in self._owner or header in self._bundles

    def place(self, placed: list[tuple[Bundle, Links, tuple[Leg, ...], bool]], now: float) -> None:
        """Give bundles their whole paths and their legs, to be steered or not."""
        for bundle, _, legs, steered in placed:  # first, since a header may pass to another bundle
            self.release(bundle, {leg.header for leg in legs if steered == bundle.steered})
        for bundle, home, legs, steered in placed:
            held = () if bundle.stale else [leg[:2] for leg in bundle.legs]
            bundle.stale = False
            bundle.home, bundle.legs, bundle.steered, bundle.reason = home, legs, steered, ""
            if steered:
                bundle.why_not_steered = ""
            for header, path, _ in legs:
                if (header, path) in held and not bundle.has_lost_port(header):
                    continue
                self._owner[header] = bundle
                if self._observing:
                    continue
                if steered:
                    port = bundle.ports.get(header, 0)
                    chosen = self.steering.steer(header, path, bundle.is_taken, now, port)
                    bundle.mechanism = Mechanism.STEER if chosen else Mechanism.ECMP
                else:
                    chosen = self.pins.pin(header, path)
                    bundle.mechanism = Mechanism.PIN if chosen else Mechanism.ECMP
            self.touched |= bundle.flows

    def reroute(self, changed: dict[int, set[int]]) -> None:
        """Links have changed, and with them these switches' next hops for these targets."""
        self.steering.reroute(changed)
        self.pins.reroute(changed)
        target, head = self._forwarding.target, self._forwarding.graph.head.tolist()
        for bundle in self._bundles.values():
            ends = target[bundle.header.src], target[bundle.header.dst]
            on_path = (head[link] for leg in bundle.legs for link in leg.path)
            bundle.stale |= any(not changed[at].isdisjoint(ends) for at in on_path if at in changed)
            if bundle.failed_searches and not bundle.legs:  # another path may do better
                bundle.steer_again_at = 0.0

    def release(self, bundle: Bundle, keep: Container[Header] = ()) -> None:
        for header in (leg.header for leg in bundle.legs if leg.header not in keep):
            (self.steering.release if bundle.steered else self.pins.unpin)(header)
            bundle.unconfirmed.discard(header)
            del self._owner[header]
        bundle.ports = {header: port for header, port in bundle.ports.items() if header in keep}
        bundle.legs = tuple(leg for leg in bundle.legs if leg.header in keep)

    def fall_back(self, bundle: Bundle, reason: str) -> None:
        if bundle.reason != reason:
            self.release(bundle)
            bundle.home, bundle.mechanism, bundle.reason = (), Mechanism.ECMP, reason
            self.touched |= bundle.flows

    def take_outcomes(self, now: float) -> bool:
        """Apply what switches and probes have answered, and tell whether to plan again."""
        refused = False
        for outcomes in (self.pins.outcomes, self.steering.outcomes):
            while outcomes:
                header, outcome = outcomes.popitem()
                bundle = self._owner[header]
                self._take(bundle, header, outcome, now)
                refused |= bool(outcome.refusal)
                self.touched |= bundle.flows
        return refused

    def _take(self, bundle: Bundle, header: Header, outcome: Outcome, now: float) -> None:
        if outcome.refusal and bundle.steered:
            wait = min(
                RETRY_SECONDS * 2 ** min(bundle.failed_searches, 10), _MAX_STEER_RETRY_SECONDS
            )
            bundle.why_not_steered, bundle.steer_again_at = outcome.refusal, now + wait
            bundle.failed_searches += 1
            self.release(bundle)
            if now - self._warned_at > RETRY_SECONDS:
                self._warned_at = now
                log.warning("cannot steer: %s", outcome.refusal)
        elif outcome.refusal:
            bundle.refused_until, bundle.refusal = now + RETRY_SECONDS, outcome.refusal
            self.fall_back(bundle, outcome.refusal)
        elif outcome.confirmed:
            bundle.unconfirmed.discard(header)
            bundle.ports[header] = outcome.port or header.src_port
            if bundle.steered and not bundle.unconfirmed:
                bundle.failed_searches = 0
        else:
            bundle.unconfirmed.add(header)
