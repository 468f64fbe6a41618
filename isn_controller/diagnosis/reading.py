"""Copying the controller's state for a reader, without holding up the event loop."""

import asyncio
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from isn.v1.diagnosis_pb2 import Concern
from isn_controller.allocator.ecmp import ecmp_routes
from isn_controller.allocator.graph import NO_LINK, NO_SWITCH, BoolArray, FloatArray, IndexArray
from isn_controller.controller import Controller
from isn_controller.diagnosis.messages import why_not_drained
from isn_controller.diagnosis.routers import hash_concerns
from isn_controller.diagnosis.troubles import Trouble, link_troubles
from isn_controller.errors import some
from isn_controller.flows.intents import State
from isn_controller.flows.view import FlowView
from isn_controller.routing.port_errors import Rising
from isn_controller.southbound.driver import RouterStatus, SwitchStatus
from isn_controller.state.assembly import DaemonState
from isn_controller.topology.fabric import Fabric


async def read_flows(controller: Controller) -> FlowView:
    slices = []
    for each in controller.copy_flows():
        slices.append(each)
        await asyncio.sleep(0)
    if len(slices) == 1:
        return controller.view(slices)
    return await asyncio.to_thread(controller.view, slices)


@dataclass
class Reading:
    """A leader's state at one instant. It is quick to take, and any thread may examine it."""

    now: float
    #: As the topology has it, with the links that are out of service.
    fabric: Fabric
    flows: FlowView
    observing: bool
    store_failure: str
    switches: list[SwitchStatus]
    #: The names of those that are connected, and have stopped answering.
    frozen: set[str]
    routers: list[RouterStatus]
    hash_concerns: list[Concern]
    #: By cable, as in `isn links`.
    link_states: list[str]
    troubles: list[Trouble]
    #: By link, or NaN where nothing has counted it lately.
    measured_bps: FloatArray
    errors_per_second: FloatArray
    discards_per_second: FloatArray
    unmanaged_bps: FloatArray
    rising_errors: list[Rising]
    #: The time between two readings of the counters.
    sample_seconds: float
    agents: int
    #: For each agent that has a stream: its NICs.
    served_nics: list[list[int]]
    #: A job and a time for each queue pair that has failed, oldest first.
    failures: list[tuple[str, float]]
    drained: list[str]
    why_not_drained: str
    disabled: list[str]
    #: The drains and standing intents that the topology has no place for.
    notes: list[str]

    @classmethod
    def of(
        cls, state: DaemonState, controller: Controller, flows: FlowView, now: float
    ) -> "Reading":
        network, drained = controller.network, state.admin.drained
        switches = controller.driver.status(now)
        connected = (each for each in switches if each.connected)
        errors, discards = network.errors.per_second(now)
        counting = controller if switches else controller.reader or controller
        return cls(
            now=now,
            fabric=network.cabled,
            flows=flows,
            observing=controller.settings.observe,
            store_failure=str(state.store.failure or ""),
            switches=switches,
            frozen={each.name for each in connected if not network.is_answering(each.switch, now)},
            routers=controller.routers(),
            hash_concerns=list(hash_concerns(controller)),
            link_states=network.link_states(now),
            troubles=list(link_troubles(controller)),
            measured_bps=network.unmanaged.known_bps(now),
            errors_per_second=errors,
            discards_per_second=discards,
            unmanaged_bps=network.unmanaged.rate_bps,
            rising_errors=network.errors.rising(now),
            sample_seconds=counting.sample_seconds,
            agents=len(controller.agents.lease_end),
            served_nics=[each.nics for each in controller.telemetry.values()],
            failures=list(controller.agents.ended.failures.values()),
            drained=drained,
            why_not_drained=why_not_drained(controller, some(drained)) if drained else "",
            disabled=state.admin.disabled,
            notes=state.admin.notes,
        )

    def share(self, rate_bps: FloatArray) -> FloatArray:
        """Return rates by link as parts of the links' own. That of a link marked down is NaN."""
        capacity_bps = self.fabric.graph.capacity_bps
        return rate_bps / np.where(capacity_bps > 0, capacity_bps, np.nan)

    @cached_property
    def load(self) -> FloatArray:
        """By link, or NaN. Counters are not read at one instant, so a full link can seem over."""
        return np.minimum(self.share(self.measured_bps), 1)

    @cached_property
    def jobs(self) -> dict[str, IndexArray]:
        """Each one's flows."""
        return self.flows.by_job()

    @cached_property
    def hosts_with_agents(self) -> set[str]:
        return {self.fabric.nics[nic].node for nics in self.served_nics for nic in nics}

    def why_no_way(self, row: int) -> str:
        """The flow's own reason may be another, such as that it may not be pinned."""
        flows = self.flows
        return self.fabric.why_unreachable(flows.src[row], flows.dst[row], flows.graph)

    @cached_property
    def has_no_way(self) -> BoolArray:
        """By flow: whether no links in service join its NICs. Then ECMP cannot carry it either."""
        flows, graph = self.flows, self.flows.graph
        found = np.zeros(len(flows), np.bool_)
        rows = np.flatnonzero((flows.state == State.FALLEN_BACK) & (flows["path"][:, 0] == NO_LINK))
        if len(rows):  # one flow stands for all between the same two leaves
            is_live = (graph.nic_link >= 0) & (graph.capacity_bps[graph.nic_link] > 0)
            leaf = np.where(is_live, graph.head[graph.nic_link], NO_SWITCH).astype(np.int64) + 1
            src, dst = flows.src[rows], flows.dst[rows]
            leaves = leaf[src] << 32 | leaf[dst]
            _, first, alike = np.unique(leaves, return_index=True, return_inverse=True)
            found[rows] = (np.diff(ecmp_routes(graph, src[first], dst[first]).start) == 0)[alike]
        return found
