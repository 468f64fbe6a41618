"""The one owner of the controller's state.

Events change the state and return at once. `step` then takes everything down one road: intents,
plan, desired tables, and the differences to send. The caller supplies the time and does the I/O.
"""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.control.enforcement import RETRY_SECONDS, Enforcement
from isn_controller.control.flows import Flow, FlowTable, Leg
from isn_controller.control.forwarding import Dialect, Forwarding
from isn_controller.control.intents import Activity, Assignment, Intent, Stripe
from isn_controller.control.planner import Plan
from isn_controller.control.rules import Batch, Refusals, SwitchView
from isn_controller.control.settling import Settling
from isn_controller.control.steering.probes import Probe
from isn_controller.control.switch import ProgrammedSwitch
from isn_controller.defaults import DEFAULT_HEADROOM, DEFAULT_LEASE_SECONDS
from isn_controller.errors import InputError
from isn_controller.fabric.fabric import Fabric
from isn_controller.fabric.strategy import load_planner

log = logging.getLogger(__name__)

#: Open vSwitch waits up to 8 s between attempts to connect.
_CONNECT_SECONDS = 10.0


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
    probes: list[Probe]


def _orders(assignment: Assignment) -> tuple[object, ...]:
    """Return what a host acts on. The rate of an unpaced flow is not part of that."""
    stripes = (
        assignment.stripes if assignment.paced else [stripe[:3] for stripe in assignment.stripes]
    )
    return assignment.mechanism, assignment.state, assignment.reason, stripes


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
        self._started_at = math.inf
        self._by_index = {switch.index: switch for switch in self.switches.values()}
        self._enforcement = Enforcement(fabric, forwarding, self._by_index, self.flows.bundles)
        self._pins, self.steering = self._enforcement.pins, self._enforcement.steering
        self._planner = load_planner(fabric, settings.strategy)
        self._settling = Settling()
        self._plan: Plan | None = None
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
        self._ports_resolved(switch, now)

    def switch_ports_changed(self, dpid: int, ports: dict[int, str], now: float) -> None:
        self.switches[dpid].set_ports(ports)
        self._ports_resolved(self.switches[dpid], now)

    def switch_port_flapped(self, dpid: int, port: int, now: float) -> None:
        """A port went down or came up, and so left or joined the switch's groups."""
        link = self.switches[dpid].link_of(port)
        if link is not None and self.fabric.graph.cut[link] >= 0:
            self.steering.forget(self.switches[dpid].index, now)

    def probe_caught(self, dpid: int, port: int, probe_id: int, now: float) -> None:
        if (link := self.switches[dpid].link_of(port)) is not None:
            self.steering.arrived(probe_id, link ^ 1, now)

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
        self._started_at = min(self._started_at, now)
        self.flows.expire(now)
        if now >= self._retry_at:
            self._retry_at, self.flows.intents_changed = math.inf, True
            for switch in self.switches.values():
                if switch.sync:
                    switch.sync.retry_refused()
        enforcement = self._enforcement
        while self.flows.emptied:
            enforcement.release(self.flows.emptied.pop())
        self.steering.step(now)
        self.steering.start_searches()
        self.flows.intents_changed |= enforcement.take_outcomes(now)
        while self.flows.intents_changed:
            self._replan(now)
            self.steering.start_searches()
            self.flows.activity_changed = True
            self.flows.intents_changed = enforcement.take_outcomes(now)
        woken, self.flows.woken = self.flows.woken, []
        if (self._settling.update(woken, now) or self.flows.activity_changed) and self._plan:
            self.flows.activity_changed = False
            changed = self._plan.update_rates(self.settings.headroom, self._settling.until)
            enforcement.touched |= dict.fromkeys(changed)
        touched, enforcement.touched = enforcement.touched, {}
        batches = {
            dpid: batch
            for dpid, switch in self.switches.items()
            if switch.sync and (batch := switch.sync.next_batch(now))
        }
        flows = [flow for flow in touched if self._assign(flow)]
        return Changes(
            flows, batches, self.steering.due(now, lambda switch: self._may_probe(switch, now))
        )

    def _may_probe(self, index: int, now: float) -> bool:
        """Tell whether a switch has its rules. After a start, its next hops are waited for."""
        if (switch := self._by_index.get(index)) is None:
            return True
        if now > self._started_at + _CONNECT_SECONDS:
            return switch.forwarding
        return switch.forwarding and all(
            self._by_index[other].forwarding
            for other in switch.neighbours
            if other in self._by_index
        )

    def _ports_resolved(self, switch: ProgrammedSwitch, now: float) -> None:
        if switch.sync and (missing := switch.missing_ports):
            log.warning("%s lacks ports that the topology names: %s", switch.name, missing)
        self._pins.switch_changed(switch.index)
        self.steering.forget(switch.index, now)

    def _replan(self, now: float) -> None:
        bundles, enforcement = list(self.flows.bundles.values()), self._enforcement
        self._plan = Plan(self.fabric, self._planner, bundles, now)
        self._settling.keep_only(self._plan.jobs)
        for bundle, reason in self._plan.unplaced():
            enforcement.fall_back(bundle, reason)
            for retry_at in (bundle.refused_until, bundle.steer_again_at):
                if retry_at > now:
                    self._retry_at = min(self._retry_at, retry_at)
        enforcement.place(list(self._plan.placed()), now)
        for bundle in bundles:
            enforcement.touched.update((flow, None) for flow in bundle.flows if not flow.assignment)

    def _assign(self, flow: Flow) -> bool:
        """Give the flow its assignment, and tell whether its host must hear of it."""
        bundle, generation = flow.bundle, self._generation + 1
        stripes = tuple(
            Stripe(path, bundle.ports.get(header, header.src_port), share, share * flow.rate_bps)
            for header, path, share in bundle.legs or [Leg(bundle.header, (), 1.0)]
        )
        reason = bundle.reason
        if bundle.why_not_steered:
            not_pinned = f"; not pinned: {reason}" if reason else ""
            reason = f"not steered: {bundle.why_not_steered}{not_pinned}"
        new = Assignment(generation, bundle.mechanism, bundle.state, reason, stripes, flow.paced)
        old = flow.assignment
        if old is None or old[1:] != new[1:]:
            flow.assignment, self._generation = new, generation
        return old is None or _orders(old) != _orders(new)
