"""The one owner of the controller's state.

Events change the state and return at once. `step` then takes everything down one road: intents,
plan, desired tables, and the differences to send. The caller supplies the time and does the I/O.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.control.flows import Bundle, Flow, FlowTable, Leg
from isn_controller.control.forwarding import Dialect, Forwarding, Links
from isn_controller.control.intents import Activity, Assignment, Header, Intent, Stripe
from isn_controller.control.pins import Pins
from isn_controller.control.planner import Plan
from isn_controller.control.rules import Batch, Refusals, SwitchView
from isn_controller.control.settling import Settling
from isn_controller.control.switch import ProgrammedSwitch
from isn_controller.defaults import DEFAULT_HEADROOM, DEFAULT_LEASE_SECONDS
from isn_controller.errors import InputError
from isn_controller.fabric.fabric import Fabric
from isn_controller.fabric.strategy import load_planner

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0


@dataclass(frozen=True)
class Settings:
    headroom: float = DEFAULT_HEADROOM
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    hash_seed: int = 0
    standard_groups: bool = False
    strategy: str | None = None


@dataclass
class Report:
    """One batch from an agent. With `keep`, the agent's other intents are withdrawn."""

    keep: set[str] | None = None
    withdrawn: list[str] = field(default_factory=list)
    intents: list[Intent] = field(default_factory=list)
    activity: dict[str, Activity] = field(default_factory=dict)


class Changes(NamedTuple):
    #: The flows whose hosts must be told.
    flows: list[Flow]
    #: By dpid.
    batches: dict[int, Batch]


def _orders(assignment: Assignment) -> tuple[object, ...]:
    """Return what a host acts on. The rate of an unpaced flow is not part of that."""
    stripes = (
        assignment.stripes if assignment.paced else [stripe[:3] for stripe in assignment.stripes]
    )
    return assignment.pinned, assignment.state, assignment.reason, stripes


class Controller:
    def __init__(self, fabric: Fabric, settings: Settings) -> None:
        self.fabric, self.settings = fabric, settings
        self.flows = FlowTable()
        forwarding = Forwarding(fabric)
        port_names: dict[str, dict[int, str]] = defaultdict(dict)
        for link, port in enumerate(fabric.ports):
            port_names[port.node][link] = port.name
        self.switches = {
            dpid: ProgrammedSwitch(index, name, dpid, port_names[name], forwarding)
            for index, (name, dpid, *_) in enumerate(fabric.topology.switches)
            if dpid is not None
        }
        self._pins = Pins(forwarding, {switch.index: switch for switch in self.switches.values()})
        self._owner: dict[Header, Bundle] = {}
        self._planner = load_planner(fabric, settings.strategy)
        self._settling = Settling()
        self._plan: Plan | None = None
        self._touched: dict[Flow, None] = {}
        self._retry_at = math.inf
        self._generation = 0

    def report(self, agent: str, report: Report, now: float) -> dict[str, str]:
        """Apply an agent's batch and renew its lease. Return the refusals, by intent."""
        self.flows.renew(agent, now + self.settings.lease_seconds)
        dropped = set() if report.keep is None else self.flows.by_agent[agent].keys() - report.keep
        for flow_id in (*dropped, *report.withdrawn):
            self.flows.withdraw(agent, flow_id)
        refused = {}
        for intent in report.intents:
            try:
                self.flows.put(agent, intent)
            except InputError as error:
                refused[intent.id] = str(error)
        for flow_id, activity in report.activity.items():
            self.flows.set_activity(agent, flow_id, activity)
        return refused

    def switch_connected(self, dpid: int, view: SwitchView, now: float) -> None:
        settings, switch = self.settings, self.switches[dpid]
        bundles = view.open_vswitch and not settings.standard_groups
        switch.connect(
            view, Dialect(dpid, bundles, settings.hash_seed), now + settings.lease_seconds
        )
        self._ports_resolved(switch)

    def switch_ports_changed(self, dpid: int, ports: dict[int, str]) -> None:
        self.switches[dpid].set_ports(ports)
        self._ports_resolved(self.switches[dpid])

    def switch_disconnected(self, dpid: int) -> None:
        self.switches[dpid].sync = None

    def switch_answered(self, dpid: int, refusals: Refusals, now: float) -> None:
        switch = self.switches[dpid]
        if switch.sync is None:
            return
        switch.sync.confirm(refusals)
        if causes := {*refusals.groups.values(), *refusals.rules.values()}:
            count = len(refusals.rules)
            log.warning("%s refused %d rules: %s", switch.name, count, ", ".join(sorted(causes)))
            self._retry_at = min(self._retry_at, now + RETRY_SECONDS)
        self._pins.switch_answered(switch.index)

    def step(self, now: float) -> Changes:
        """Bring plan and tables up to date, and return what must be sent."""
        self.flows.expire(now)
        if now >= self._retry_at:
            self._retry_at, self.flows.intents_changed = math.inf, True
            for switch in self.switches.values():
                if switch.sync:
                    switch.sync.retry_refused()
        while self.flows.emptied:
            self._unpin(self.flows.emptied.pop())
        self._take_outcomes(now)
        while self.flows.intents_changed:
            self.flows.intents_changed, self.flows.activity_changed = False, True
            self._replan(now)
            self._take_outcomes(now)
        woken, self.flows.woken = self.flows.woken, []
        if (self._settling.update(woken, now) or self.flows.activity_changed) and self._plan:
            self.flows.activity_changed = False
            changed = self._plan.update_rates(self.settings.headroom, self._settling.until)
            self._touched |= dict.fromkeys(changed)
        touched, self._touched = self._touched, {}
        batches = {
            dpid: batch
            for dpid, switch in self.switches.items()
            if switch.sync and (batch := switch.sync.next_batch(now))
        }
        return Changes([flow for flow in touched if self._assign(flow)], batches)

    def _ports_resolved(self, switch: ProgrammedSwitch) -> None:
        if switch.sync and (missing := switch.missing_ports):
            log.warning("%s lacks ports that the topology names: %s", switch.name, missing)
        self._pins.switch_changed(switch.index)

    def _replan(self, now: float) -> None:
        bundles = list(self.flows.bundles.values())
        self._plan = Plan(self.fabric, self._planner, bundles, now)
        self._settling.keep_only(self._plan.jobs)
        for bundle, reason in self._plan.unplaced():
            self._fall_back(bundle, reason)
            if bundle.refused_until > now:
                self._retry_at = min(self._retry_at, bundle.refused_until)
        placed = list(self._plan.placed())
        for bundle, _, legs in placed:  # first, because a header may pass to another bundle
            self._unpin(bundle, keep={leg.header for leg in legs})
        for bundle, home, legs in placed:
            self._pin(bundle, home, legs)
        for bundle in bundles:
            self._touched.update((flow, None) for flow in bundle.flows if not flow.assignment)

    def _pin(self, bundle: Bundle, home: Links, legs: tuple[Leg, ...]) -> None:
        held = {(leg.header, leg.path) for leg in bundle.legs}
        bundle.home, bundle.legs, bundle.reason = home, legs, ""
        for header, path, _ in legs:
            if (header, path) not in held:
                self._owner[header] = bundle
                bundle.pinned = self._pins.pin(header, path)
        self._touched |= dict.fromkeys(bundle.flows)

    def _unpin(self, bundle: Bundle, keep: Container[Header] = ()) -> None:
        for header in (leg.header for leg in bundle.legs if leg.header not in keep):
            self._pins.unpin(header)
            bundle.unconfirmed.discard(header)
            del self._owner[header]
        bundle.legs = tuple(leg for leg in bundle.legs if leg.header in keep)

    def _take_outcomes(self, now: float) -> None:
        while self._pins.outcomes:
            header, outcome = self._pins.outcomes.popitem()
            bundle = self._owner[header]
            if outcome.refusal:
                bundle.refused_until, self.flows.intents_changed = now + RETRY_SECONDS, True
                self._fall_back(bundle, outcome.refusal)
            elif outcome.confirmed:
                bundle.unconfirmed.discard(header)
            else:
                bundle.unconfirmed.add(header)
            self._touched |= dict.fromkeys(bundle.flows)

    def _fall_back(self, bundle: Bundle, reason: str) -> None:
        if bundle.reason != reason:
            self._unpin(bundle)
            bundle.home, bundle.pinned, bundle.reason = (), False, reason
            self._touched |= dict.fromkeys(bundle.flows)

    def _assign(self, flow: Flow) -> bool:
        """Give the flow its assignment, and tell whether its host must hear of it."""
        bundle, generation = flow.bundle, self._generation + 1
        stripes = tuple(
            Stripe(path, header.src_port, share, share * flow.rate_bps)
            for header, path, share in bundle.legs or [Leg(bundle.header, (), 1.0)]
        )
        new = Assignment(
            generation, bundle.pinned, bundle.state, bundle.reason, stripes, flow.paced
        )
        old = flow.assignment
        if old is None or old[1:] != new[1:]:
            flow.assignment, self._generation = new, generation
        return old is None or _orders(old) != _orders(new)
