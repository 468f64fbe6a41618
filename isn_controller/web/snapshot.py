"""A copy of the controller's state, quick to take, that another thread can read at leisure."""

import time
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.controller import Controller
from isn_controller.diagnosis.reading import read_flows
from isn_controller.flows.view import FlowView
from isn_controller.logs import Event, Journal
from isn_controller.routing.port_errors import Rising
from isn_controller.southbound.driver import RouterStatus, SwitchStatus
from isn_controller.state.assembly import DaemonState
from isn_controller.topology.fabric import Fabric


@dataclass
class Lead:
    """What only a leader knows."""

    #: By link. NaN where no connected switch counts it.
    measured_bps: FloatArray
    unmanaged_bps: FloatArray
    #: How many cables no switch reports on.
    unknown: int
    #: By cable: why it is out of service, unless the topology itself says that it is down.
    out: dict[int, str]
    miswired: dict[int, str]
    disabled: list[str]
    agents: int
    probes: int
    sample_seconds: float
    switches: list[SwitchStatus]
    routers: list[RouterStatus]
    #: By link, or NaN.
    errors_per_second: FloatArray
    discards_per_second: FloatArray
    rising_errors: list[Rising]
    #: By switch.
    pins: list[int]
    flows: FlowView


class Snapshot(NamedTuple):
    time: datetime
    fabric: Fabric
    observing: bool
    store_failing: bool
    events: list[Event]
    event_counts: dict[str, int]
    lead: Lead | None
    #: For a standby: the address of the leader's API, if one leads.
    leader: str
    loading: bool

    def load(self, rate_bps: FloatArray) -> FloatArray:
        """Return rates by link as fractions of the links' own. That of a down link is NaN."""
        capacity_bps = self.fabric.graph.capacity_bps
        return rate_bps / np.where(capacity_bps > 0, capacity_bps, np.nan)


async def take(state: DaemonState, journal: Journal) -> Snapshot:
    leadership, controller = state.leadership, state.leadership.controller
    fabric, leader = leadership.fabric, leadership.leader
    loading = not (controller or leadership.loaded.is_set())
    lead = await _lead(controller, state.admin.disabled) if controller else None
    now, failing = datetime.now(timezone.utc), bool(state.store.failure)
    observing = state.settings.observe
    return Snapshot(now, fabric, observing, failing, *journal.read(), lead, leader, loading)


async def _lead(controller: Controller, disabled: list[str]) -> Lead:
    flows = await read_flows(controller)
    network, driver, now = controller.network, controller.driver, time.monotonic()
    errors, discards = network.errors.per_second(now)
    return Lead(
        measured_bps=network.unmanaged.known_bps(now),
        unmanaged_bps=network.unmanaged.rate_bps,
        unknown=network.link_states(now).count("unknown"),
        out={cable: cause.value for cable, cause in network.health.out.items()},
        miswired=dict(controller.cabling.miswired),
        disabled=disabled,
        agents=len(controller.agents.lease_end),
        probes=controller.learning.probes.sent,
        sample_seconds=controller.sample_seconds,
        routers=controller.routers(),
        errors_per_second=errors,
        discards_per_second=discards,
        rising_errors=network.errors.rising(now),
        switches=driver.status(now),
        pins=controller.count_pins(),
        flows=flows,
    )
