"""The one owner of the controller's state.

Events change the state and return at once. `step` then takes everything down one road: intents,
plan, desired tables, and the differences to send. The caller supplies the time and does the I/O.
"""

import logging
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.allocator.graph import BoolArray
from isn_controller.defaults import (
    DEFAULT_HEADROOM,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_RECONCILE_SECONDS,
)
from isn_controller.errors import InputError
from isn_controller.flows.assigning import assignment_of, orders, ways
from isn_controller.flows.enforcement import RETRY_SECONDS, Enforcement
from isn_controller.flows.held_paths import Courses
from isn_controller.flows.hold_down import HoldDown
from isn_controller.flows.intents import Activity, Intent
from isn_controller.flows.planner import Plan
from isn_controller.flows.standing import NicTraffic
from isn_controller.flows.table import ALL_JOBS, Flow, FlowTable
from isn_controller.flows.telemetry import Loads, Telemetry
from isn_controller.routing.network import Network
from isn_controller.southbound.openflow.pipeline import PipelineProfile
from isn_controller.southbound.openflow.polling import Poll
from isn_controller.southbound.openflow.rules import Batch, Ports, Refusals, SwitchView, Tables
from isn_controller.southbound.openflow.switch import ProgrammedSwitch
from isn_controller.steering.probes import Probe
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.strategy import load_planner

log = logging.getLogger(__name__)

#: No switch has this name.
ALL_SWITCHES = "*"


@dataclass(frozen=True)
class Settings:
    headroom: float = DEFAULT_HEADROOM
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    hash_seed: int = 0
    standard_groups: bool = False
    strategy: str | None = None
    observe: bool = False
    reconcile_seconds: float = DEFAULT_RECONCILE_SECONDS
    #: The switches to route through even if they forward by others' rules.
    take_over: frozenset[str] = frozenset()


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
    #: Both by dpid.
    batches: dict[int, Batch]
    polls: dict[int, Poll]
    probes: list[Probe]
    links_changed: bool
    replanned: bool


class Controller:
    def __init__(self, fabric: Fabric, settings: Settings) -> None:
        self.network = network = Network(fabric, settings.reconcile_seconds)
        self.fabric, self.settings, self.flows = network.fabric, settings, FlowTable()
        self.switches = {switch.dpid: switch for switch in network.switches.values()}
        self._enforcement = Enforcement(network, self.flows.bundles, settings.observe)
        self._pins, self.steering = self._enforcement.pins, self._enforcement.steering
        self.courses = Courses(network, self._enforcement)
        self._unmanaged = network.polling.unmanaged
        self._planner = load_planner(fabric, settings.strategy)
        self._settling = HoldDown()
        self._disabled: frozenset[str] = frozenset()
        self.plan: Plan | None = None
        #: By agent, while it has a stream.
        self.telemetry: dict[str, Telemetry] = {}
        self.loads = Loads()
        self._retry_at, self._sample_at = math.inf, -math.inf
        #: By dpid: when pins that the switch held on connecting, and that nobody claims, may go.
        self._inherited_until: dict[int, float] = {}
        self._generation, self._links_changed = 0, False
        self._traffic = NicTraffic(fabric.graph)
        #: Whether a switch may have begun or ceased to be left alone, or to refuse its routes.
        self._switches_changed = True
        #: The flows that cross a switch which has yet to confirm its routes.
        self._unrouted: dict[Flow, None] = {}
        for switch in self.switches.values():
            switch.taken_over = not settings.take_over.isdisjoint((switch.name, ALL_SWITCHES))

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

    def set_disabled(self, jobs: Iterable[str]) -> None:
        """Leave these jobs to plain ECMP, unpaced. `ALL_JOBS` stands for every one."""
        self._disabled, self.flows.intents_changed = frozenset(jobs), True

    def set_released(self, names: Collection[str]) -> None:
        """Take all of ISN's rules and groups out of these switches, and of no others."""
        for switch in self.switches.values():
            released = switch.name in names
            if released != switch.released:
                switch.released = released
                switch.reconsider()
                self._switch_reconsidered(switch)

    def switch_connected(self, dpid: int, view: SwitchView, now: float) -> None:
        settings, switch = self.settings, self.switches[dpid]
        bundles = view.open_vswitch and not settings.standard_groups
        switch.connect(view, PipelineProfile(dpid, bundles, settings.hash_seed))
        self._inherited_until[dpid] = now + settings.lease_seconds
        self.network.polling.connected(switch.index, now)
        self.network.take_ports(switch, view.ports, now)
        self._ports_resolved(switch, now)

    def switch_ports_changed(self, dpid: int, ports: Ports, now: float) -> None:
        renumbered = (switch := self.switches[dpid]).set_ports(ports)
        self.network.take_ports(switch, ports, now)
        if renumbered:
            self._ports_resolved(switch, now)

    def switch_read(self, dpid: int, tables: Tables) -> None:
        """Take the answer to a poll for a switch's tables."""
        switch = self.switches[dpid]
        if switch.sync and (count := switch.sync.end_audit(tables)):
            log.warning("%s differed in %d rules or groups; mending them", switch.name, count)
            self._pins.switch_changed(switch.index)
        if switch.take_foreign_rules(tables):
            self._switch_reconsidered(switch)
        self._pins.switch_counted(switch.index, tables.pin_bytes)

    def probe_caught(self, dpid: int, port: int, probe_id: int, now: float) -> None:
        if (link := self.switches[dpid].link_of(port)) is not None:
            self.steering.arrived(probe_id, link ^ 1, now)

    def switch_disconnected(self, dpid: int) -> None:
        self.switches[dpid].sync = None
        self.network.polling.disconnected(self.switches[dpid].index)

    def switch_answered(self, dpid: int, refusals: Refusals, now: float) -> None:
        switch = self.switches[dpid]
        if switch.sync is None:
            return
        switch.sync.confirm(refusals)
        if causes := {*refusals.groups.values(), *refusals.rules.values()}:
            count = len(refusals.rules)
            log.warning("%s refused %d rules: %s", switch.name, count, ", ".join(sorted(causes)))
            self._retry_at = min(self._retry_at, now + RETRY_SECONDS)
        refused = switch.routes_refused
        switch.check_routes()
        self._switches_changed |= switch.routes_refused != refused
        if switch.index in self.network.unready:
            self._check_ready(switch)
        self._pins.switch_answered(switch.index)

    @property
    def has_work(self) -> bool:
        """Whether the next step should not wait for an event."""
        return self._pins.busy

    def repair(self, now: float) -> dict[int, Batch]:
        """Return new routes round links that changed, which need no plan. `step` must follow."""
        # A failed search may be what changed the links, and the change must end its back-off.
        self.flows.intents_changed |= self._enforcement.take_outcomes(now)
        return self._batches(now) if self._follow_links(now) and not self.settings.observe else {}

    def step(self, now: float) -> Changes:
        """Bring plan and tables up to date, and return what must be sent."""
        network, enforcement = self.network, self._enforcement
        self.flows.expire(now)
        if now >= self._retry_at:
            self._retry_at, self.flows.intents_changed = math.inf, True
            for switch in self.switches.values():
                if switch.sync:
                    switch.sync.retry_refused()
        while self.flows.emptied:
            enforcement.release(bundle := self.flows.emptied.pop())
            self._unmanaged.moved(bundle.header.src)
        plan = self.plan
        self._settle_paths(now)
        tidings, self._links_changed = (self._links_changed, self.plan is not plan), False
        self._update_rates(now)
        touched, enforcement.touched = enforcement.touched, {}
        flows = [flow for flow in touched if self._assign(flow, now)]
        probes = self.steering.due(now, lambda switch: network.may_probe(switch, now))
        polls = network.polling.due(now, network.all_awaited(now), not self.settings.observe)
        if self.settings.observe:
            return Changes(flows, {}, polls, [], *tidings)
        return Changes(flows, self._batches(now), polls, probes, *tidings)

    def _follow_links(self, now: float) -> bool:
        if self._switches_changed and not self.settings.observe:
            self._switches_changed = False
            self._review_switches(now)
        if (rerouted := self.network.update(now)) is not None:
            self._enforcement.reroute(rerouted)
            self.flows.intents_changed = self._links_changed = True
        return rerouted is not None

    def _review_switches(self, now: float) -> None:
        before = self.network.unusable
        if not self.network.review_switches(now):
            return
        self.flows.intents_changed = True
        for _, why in sorted(self.network.unusable.items() - before.items()):
            log.warning("%s; no flow through it gets a planned path", why)

    def _switch_reconsidered(self, switch: ProgrammedSwitch) -> None:
        self._switches_changed = True
        self._check_ready(switch)
        self._pins.switch_changed(switch.index)

    def _check_ready(self, switch: ProgrammedSwitch) -> None:
        unready, touched = self.network.unready, self._enforcement.touched
        if switch.forwarding:
            unready.discard(switch.index)
            touched.update(self._unrouted)
            self._unrouted = {}
        elif switch.sync and switch.index not in unready:
            unready.add(switch.index)
            touched.update(dict.fromkeys(self.flows))

    def _settle_paths(self, now: float) -> None:
        """Plan until neither links nor refusals call for more."""
        enforcement = self._enforcement
        while True:
            self.flows.intents_changed |= enforcement.take_outcomes(now)
            self._follow_links(now)
            if replan := self.flows.intents_changed:
                self.flows.intents_changed, self.flows.activity_changed = False, True
                self._replan(now)
            self.steering.step(now)
            self.steering.start_searches(now)
            self._pins.start_rollouts(replan)
            if not enforcement.take_outcomes(now):
                return
            self.flows.intents_changed = True

    def _update_rates(self, now: float) -> None:
        unmanaged, plan = self._unmanaged, self.plan
        if now >= self._sample_at:
            self._sample_at = now + self.network.polling.sample_seconds
            bundles, observing = self.flows.bundles.values(), self.settings.observe
            astray = (b.header.src for b in bundles if b.unconfirmed or observing)
            unmanaged.sample(plan.routes if plan else None, astray, now)
            self.loads.add(unmanaged.measured_bps, now)
            self._traffic.sample(unmanaged.known_bps(now), now)
            if plan and (self._unseen(plan) != plan.unseen).any():
                self.flows.activity_changed = True
        woken, self.flows.woken = self.flows.woken, []
        for intent in woken:
            unmanaged.awoke(intent.header.src)
        settled = self._settling.update(woken, now)
        if plan and (settled or self.flows.activity_changed or unmanaged.changed):
            self.flows.activity_changed = unmanaged.changed = False
            changed = plan.update_rates(
                self.settings.headroom, self._settling.until, unmanaged.rate_bps, self._unseen(plan)
            )
            self._enforcement.touched |= dict.fromkeys(changed)

    def _unseen(self, plan: Plan) -> BoolArray:
        return plan.standing.unseen(self._traffic, self._pins.unused)

    def _batches(self, now: float) -> dict[int, Batch]:
        if self._inherited_until:
            self._disown_inherited(now)
        return {
            dpid: batch
            for dpid, switch in self.switches.items()
            if switch.sync and (batch := switch.sync.next_batch())
        }

    def _disown_inherited(self, now: float) -> None:
        # A pin is claimed only once those downstream of it are, so late switches are waited for.
        present = self.network.all_awaited(now) or all(s.sync for s in self.switches.values())
        for dpid, until in list(self._inherited_until.items()):
            if ALL_JOBS in self._disabled or (now >= until and present and not self._pins.busy):
                del self._inherited_until[dpid]
                if sync := self.switches[dpid].sync:
                    sync.disown_inherited()

    def _ports_resolved(self, switch: ProgrammedSwitch, now: float) -> None:
        if missing := switch.missing_ports:
            log.warning("%s lacks ports that the topology names: %s", switch.name, missing)
        self._switch_reconsidered(switch)
        self.steering.forget(switch.index, now)

    def _replan(self, now: float) -> None:
        bundles, enforcement = list(self.flows.bundles.values()), self._enforcement
        self.plan = Plan(
            self.fabric, self._planner, bundles, self._disabled, self.network.unusable, now
        )
        self._settling.keep_only(self.plan.jobs)
        self._unrouted = {flow: None for flow in self._unrouted if flow in flow.bundle.flows}
        for bundle, reason in self.plan.unplaced():
            enforcement.fall_back(bundle, reason)
            for retry_at in (bundle.refused_until, bundle.steer_again_at):
                if retry_at > now:
                    self._retry_at = min(self._retry_at, retry_at)
        enforcement.place(list(self.plan.placed()), now)
        enforcement.touched.update((flow, None) for flow in self.flows.take_new())

    def _assign(self, flow: Flow, now: float) -> bool:
        """Give the flow its assignment, and tell whether its host must hear of it."""
        unready, head = self.network.unready, self.fabric.graph.head
        routed = not unready or all(
            unready.isdisjoint(head[list(leg.path)].tolist()) for leg in flow.bundle.legs
        )
        if not routed:
            self._unrouted[flow] = None
        old = flow.assignment
        new = assignment_of(flow, self._generation + 1, self.settings.observe, routed)
        if old and old[1:] == new[1:]:
            return False
        flow.assignment, self._generation = new, new.generation
        if moved := not old or ways(old) != ways(new):
            flow.moved_at = now
            self.flows.unsaved.add(flow.agent)
            self._unmanaged.moved(flow.bundle.header.src)
        return not old or moved or orders(old) != orders(new)
