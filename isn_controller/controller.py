"""The one owner of the controller's state.

Events change the state and return at once. `step` then takes what has changed down one road: flow
table, plan, switches, rates and hosts. It does a bounded amount of each, and leaves large work to
other threads. The caller supplies the time and does the I/O.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from isn.v1.evidence_pb2 import Evidence, QueuePairSample
from isn_controller.allocator.graph import IndexArray
from isn_controller.defaults import DEFAULT_HEADROOM, DEFAULT_LEASE_SECONDS, DEFAULT_PROBE_RATE
from isn_controller.flows import pages
from isn_controller.flows.agents import Agents, Report
from isn_controller.flows.births import PortRequest
from isn_controller.flows.columns import Planning, Stale
from isn_controller.flows.enforcement import Enforcement
from isn_controller.flows.held_paths import TestPaths
from isn_controller.flows.intents import (
    ALL_JOBS,
    SRC,
    STANDING,
    Assignment,
    Columns,
    Intent,
    joined,
)
from isn_controller.flows.offers import Offer, Offers
from isn_controller.flows.planner import Planner
from isn_controller.flows.rates import Rates, usable_bps
from isn_controller.flows.rollout import pins_by_switch
from isn_controller.flows.table import FlowTable
from isn_controller.flows.telemetry import Telemetry
from isn_controller.flows.tracing import Tracer
from isn_controller.flows.traffic import Traffic
from isn_controller.flows.view import SHOWN, TOLD, FlowView, assignments, copy_rows, unenforced
from isn_controller.routing.health import Cause
from isn_controller.routing.network import Network
from isn_controller.routing.next_hops import Links
from isn_controller.southbound.driver import BothCablings, Cabling, Driver, Reader, RouterStatus
from isn_controller.steering.hashes import StoredFit
from isn_controller.steering.linear import LinearFit
from isn_controller.steering.probes import Probe
from isn_controller.steering.studies import Studies
from isn_controller.topology.fabric import Fabric
from isn_controller.topology.strategy import load_planner

#: A step tells hosts of so many flows, and a reader copies so many at a time.
TOLD_PER_STEP = 4096
_COPIED_AT_A_TIME = 16_384


@dataclass(frozen=True)
class Settings:
    headroom: float = DEFAULT_HEADROOM
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    strategy: str | None = None
    observe: bool = False
    #: While it only observes: whether hosts may send probes, to trace queue pairs.
    probe: bool = False
    #: The most probes that one router is to answer in a second.
    probe_rate: int = DEFAULT_PROBE_RATE


class Changes(NamedTuple):
    #: By agent, and then by id: what to tell it, and why intents were refused.
    assignments: dict[str, dict[str, Assignment]]
    refused: dict[str, dict[str, str]]
    #: The flows among those that have new paths or ports, which ought to be stored first.
    moved: IndexArray
    #: For hosts to send.
    probes: list[Probe]
    offers: dict[str, list[Offer]]
    links_changed: bool
    replanned: bool


def _why_no_probes(settings: Settings) -> tuple[str, str]:
    """Return the reason for routers, and that for switches with a dpid."""
    if not settings.observe:
        return "", ""
    on_routers = "" if settings.probe else "the controller may send no probes without --probe"
    return on_routers, "an observer puts no rule in a switch to catch its probes"


class Controller:
    """Others may read its attributes. Only its methods change them."""

    def __init__(
        self,
        fabric: Fabric,
        settings: Settings,
        make_driver: Callable[[Network], Driver],
        threads: Executor,
        make_reader: Callable[[Network], Reader] | None = None,
    ) -> None:
        self.settings = settings
        self.network = network = Network(fabric)
        self.fabric = network.fabric
        self.driver = make_driver(network)
        self.reader = make_reader(network) if make_reader else None
        #: The time between two readings of the counters.
        self.sample_seconds = max(
            each.sample_seconds for each in (self.driver, self.reader) if each
        )
        self.table = table = FlowTable(fabric.graph)
        self.agents = Agents(table)
        self._planner = Planner(
            table, network, load_planner(fabric, settings.strategy), threads, settings.observe
        )
        self._enforcement = Enforcement(
            table, network, self.driver, settings.observe, settings.probe_rate, self._retry_at
        )
        self._rates = Rates(table, network, settings.headroom, threads)
        self.traffic = Traffic(table, network, threads)
        self.learning = self._enforcement.steering.learning
        self.studies = Studies(network, self.learning)
        self._may_study = not _why_no_probes(settings)[0]
        self.studies.is_paused = not self._may_study
        self._offers = Offers(table, network, self._enforcement, settings.observe)
        self.tracer = Tracer(table, network, self.learning, self._offers, _why_no_probes(settings))
        self.test_paths = TestPaths(network, self.driver, self._enforcement)
        #: By agent, while it has a stream.
        self.telemetry: dict[str, Telemetry] = {}
        #: Since the last step: by switch, the targets that go another way; and if links came back.
        self._rerouted: dict[int, set[int]] | None = None
        self._links_returned = False
        self._generation = 0
        self._more_to_tell = False

    # What agents say.

    def agent_connected(self, agent: str, nics: list[int], now: float) -> None:
        """It will be told all its assignments again."""
        self.renew(agent, now)
        if before := self.telemetry.get(agent):
            self.studies.count_agent(before.nics, -1)
        self.studies.count_agent(nics, 1)
        self.telemetry[agent] = Telemetry(nics)
        self.table.flows.to_repeat[list(self.agents.rows.get(agent, {}).values())] = True

    def agent_disconnected(self, agent: str) -> None:
        """Its last report may be the last word on a job that is being killed."""
        telemetry = self.telemetry.pop(agent)
        self.studies.count_agent(telemetry.nics, -1)
        for report in telemetry.reports[-1:]:
            self.last_samples(agent, Evidence.FromString(report.encoded).queue_pairs, report.at)

    def renew(self, agent: str, now: float) -> None:
        self.agents.renew(agent, now + self.settings.lease_seconds)

    def report(self, agent: str, report: Report, now: float) -> None:
        self.renew(agent, now)
        if self.settings.observe:  # queue pairs are to be shown where they really are
            report.intents = [
                replace(each, can_reconnect=False) if each.qp_number else each
                for each in report.intents
            ]
        self.agents.report(agent, report)

    def ports_requested(self, request: PortRequest, now: float) -> None:
        self._offers.ask(request, now)

    def telemetry_received(self, agent: str, encoded: bytes, now: float) -> None:
        self.telemetry[agent].add(encoded, now)

    def last_samples(self, agent: str, samples: Iterable[QueuePairSample], now: float) -> None:
        self.agents.ended.take_samples(agent, samples, self.agents.rows.get(agent, {}), now)

    def traffic_class_seen(self, nic: int, traffic_class: int) -> None:
        self.learning.hops.traffic_class[nic] = traffic_class

    def probe_answered(self, probe_id: int, router: str, port: str, now: float) -> None:
        """`port` is the one that the probe came in by, if the router says."""
        self.learning.expired(probe_id, router, port, now)

    def probe_not_sent(self, probe_id: int, error: str, now: float) -> None:
        self.learning.not_sent(probe_id, error, now)

    def prolong_leases(self, seconds: float) -> None:
        """Agents are not to blame for renewals that lay unread."""
        self.agents.prolong(seconds)

    # What operators order.

    def stand(self, job: str, intents: list[Intent]) -> None:
        """Replace a job's standing intents."""
        report = Report(keep={intent.id for intent in intents}, intents=intents)
        self.agents.report(STANDING + job, report)

    def set_drained(self, cables: set[int]) -> None:
        self.network.health.drain(cables)

    def set_disabled(self, jobs: Collection[str]) -> None:
        """Leave these jobs to plain ECMP, unpaced. `ALL_JOBS` stands for every one."""
        if set(jobs) != self._planner.disabled:
            self._planner.set_disabled(jobs)
            self._rates.set_disabled(self._planner.disabled)
            self._offers.disabled = self._planner.disabled
            self.studies.is_paused = ALL_JOBS in jobs or not self._may_study

    def set_released(self, switches: Collection[str]) -> None:
        self.driver.set_released(switches)

    # What is stored.

    def restore(self, flows: Columns | None, links: Mapping[int, Cause], now: float) -> None:
        """Fill a new controller with what an earlier one knew. Links are by cable."""
        for cable, cause in links.items():
            self.network.health.restore(cable, cause, now)
        self.network.update(now)
        if flows:
            pages.restore(
                self.table,
                self.agents,
                self.network.forwarding,
                flows,
                bool(self._planner.disabled),
            )

    def restore_fit(self, router: int, members: Links, fit: LinearFit) -> None:
        self.learning.hash_of(router).restore(members, fit)

    def take_fits(self, most: int) -> dict[int, list[StoredFit]]:
        """Return some routers' fits that have changed. They count as stored from now on."""
        learning = self.learning
        return {
            router: learning.hashes[router].stored_fits() for router in learning.take_unsaved(most)
        }

    def start(self, now: float) -> None:
        """The restored agents have a lease in which to come back."""
        for agent in self.agents.rows:
            if not agent.startswith(STANDING):
                self.renew(agent, now)

    def mark_unsaved(self, page_numbers: IndexArray) -> None:
        self.table.flows.unsaved[pages.rows_of_pages(self.table, page_numbers)] = True

    def take_pages(self, page_numbers: IndexArray) -> pages.Pages:
        """They count as stored from now on."""
        self.table.flows.unsaved[pages.rows_of_pages(self.table, page_numbers)] = False
        return pages.copy_pages(self.table, page_numbers)

    # Decisions.

    @property
    def has_work(self) -> bool:
        """Whether the next step should not wait for an event."""
        lanes = self._planner.lane, self._rates.lane, self.traffic.lane
        return (
            bool(self._more_to_tell or self.agents.backlog or self.driver.has_news)
            or any(lane.can_go_on for lane in lanes)
            or self._enforcement.is_behind
            or self.tracer.is_behind
            or bool((self.table.aggregates.planning == Planning.DUE).any())
        )

    @property
    def is_hurried(self) -> bool:
        """Whether time alone will soon bring something that a host waits for."""
        return self._enforcement.steering.busy or self.studies.busy or self._offers.is_holding

    def repair(self, now: float) -> bool:
        """Route round links that have changed, and tell whether any has. That needs no plan, so
        the switches can be written to at once. `step` must follow."""
        # A failed search may be what changed the links, and the change must end its back-off.
        self._enforcement.take_answers(now)
        self.driver.review(now)
        was_out = self.network.health.out
        if (changed := self.network.update(now)) is None:
            return False
        self.driver.reroute(changed)
        self._enforcement.unpin_at_once(self._planner.drop_dead_paths())
        self._links_returned |= bool(was_out.keys() - self.network.health.out.keys())
        self._rerouted = self._rerouted or {}
        for switch, targets in changed.items():
            self._rerouted.setdefault(switch, set()).update(targets)
        return True

    def step(self, now: float) -> Changes:
        """Update the plan, the switches' desired tables and the rates. Return what to send."""
        table, enforcement = self.table, self._enforcement
        self.agents.step(now)
        links_changed = replanned = False
        while True:  # until neither links nor refusals call for another plan
            self.repair(now)
            links_changed |= self._follow_links(now)
            self.tracer.step(now)
            self._offers.step(now)
            self._planner.set_unusable(self.driver.unusable)
            replanned |= self._planner.step(now, more_to_come=bool(self.agents.backlog))
            enforcement.start(now)
            if not enforcement.take_answers(now):
                break
        enforcement.settle()
        if not (table.aggregates.stale.any() or table.aggregates.planning.any()):
            self.driver.all_pinned(now, at_once=ALL_JOBS in self._planner.disabled)

        woken = np.concatenate([np.zeros(0, np.int64), *table.woken])
        table.woken = []
        self.traffic.step(self.sample_seconds, now)
        self.network.unmanaged.awoke(table.flows.header[woken, SRC])
        if replanned:
            self._rates.hold_down.keep_only(table.jobs.codes)
        self._rates.step(woken, now)

        refused = dict(self.agents.refused)
        self.agents.refused.clear()
        told, moved = self._tell(now)
        offers = dict(self._offers.made)
        self._offers.made.clear()
        probes = self._send_probes(now)
        return Changes(told, refused, moved, probes, offers, links_changed, replanned)

    # What readers get.

    @property
    def cabling(self) -> Cabling:
        if not self.reader:
            return self.driver.cabling
        return BothCablings(self.driver.cabling, self.reader.cabling)

    def routers(self) -> list[RouterStatus]:
        """Return those that are read."""
        return self.reader.status() if self.reader else []

    def copy_flows(self) -> Iterator[Columns]:
        """Yield the flows a slice at a time, for `view`. Steps may come in between."""
        for start in range(0, len(self.table.flows), _COPIED_AT_A_TIME):
            live = self.table.flows.live[start : start + _COPIED_AT_A_TIME].copy()
            yield copy_rows(self.table, start + np.flatnonzero(live), SHOWN)

    def view(self, slices: list[Columns]) -> FlowView:
        """This may be called from any thread."""
        capacity_bps = usable_bps(self.network, self.settings.headroom)
        return FlowView(joined(slices), self.fabric.graph, capacity_bps, self.settings.observe)

    def count_pins(self) -> list[int]:
        """Return how many each switch should hold."""
        return list(pins_by_switch(self.fabric.graph, self.table.aggregates.pin_link).tolist())

    def _retry_at(self, time: float) -> None:
        self._planner.retry_at = min(self._planner.retry_at, time)

    def _follow_links(self, now: float) -> bool:
        if self._rerouted is None:
            return False
        self._enforcement.reroute(self._rerouted, now)
        self._offers.reroute(self._rerouted, now)
        self.tracer.reroute(self._rerouted)
        self._planner.links_changed(self._links_returned)
        self._rates.links_changed()
        self._rerouted = None
        self._links_returned = False
        return True

    def _send_probes(self, now: float) -> list[Probe]:
        """Those that switches send go to the driver. Return the rest."""
        self.studies.step(now)
        probes = self.learning.due(now, lambda switch: self.driver.may_probe(switch, now))
        for probe_id, key in probes:
            if not key.ttl:
                self.driver.probe(probe_id, key.ingress, key.header)
        return [probe for probe in probes if probe.key.ttl]

    def _tell(self, now: float) -> tuple[dict[str, dict[str, Assignment]], IndexArray]:
        flows, aggregates = self.table.flows, self.table.aggregates
        if len(moved := np.flatnonzero(flows.moved & ~flows.untold)):
            flows.moved[moved] = False
            flows.moved_at[moved] = now
        rows = np.flatnonzero(flows.untold | flows.to_repeat)
        own = flows.aggregate[rows]
        rows = rows[(aggregates.state[own] > 0) & (aggregates.stale[own] == Stale.NO)]
        self._more_to_tell = len(rows) > TOLD_PER_STEP
        if not len(rows):
            return {}, rows
        if self._more_to_tell:  # those that have waited longest go first, and new flows before all
            rows = rows[np.argpartition(flows.generation[rows], TOLD_PER_STEP)[:TOLD_PER_STEP]]
        self._generation += 1
        flows.generation[rows[flows.untold[rows]]] = self._generation
        columns = copy_rows(self.table, rows, TOLD)
        flows.moved_at[rows[columns["moved"]]] = now
        flows.untold[rows] = flows.to_repeat[rows] = flows.moved[rows] = False
        told: dict[str, dict[str, Assignment]] = {}
        observing = self.settings.observe
        each = zip(columns["agent"], columns["id"], assignments(columns, observing), strict=True)
        for agent, flow_id, assignment in each:
            told.setdefault(agent, {})[flow_id] = (
                unenforced(assignment) if observing else assignment
            )
        # Nothing that a queue pair does depends on the store, and offers would wait behind it.
        return told, rows[columns["moved"] & (flows.qp_number[rows] == 0)]
