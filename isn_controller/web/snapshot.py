"""A copy of the controller's state, quick to take, that another thread can read at leisure."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import NamedTuple, TypeVar

import numpy as np

from isn_controller.allocator.graph import FloatArray
from isn_controller.controller import Controller
from isn_controller.flows.intents import Assignment, Intent
from isn_controller.flows.table import STANDING
from isn_controller.logs import Event, Journal
from isn_controller.state import records
from isn_controller.state.leadership import Leadership
from isn_controller.topology.fabric import Fabric

_BUNDLES_PER_TURN, _SWITCHES_PER_TURN = 2048, 16
_Item = TypeVar("_Item")


class SwitchState(NamedTuple):
    name: str
    connected: bool
    forwarding: bool
    pins: int
    left_alone: bool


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
    switches: list[SwitchState] = field(default_factory=list)
    #: With each, whether it is idle.
    flows: list[tuple[Intent, Assignment, bool]] = field(default_factory=list)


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

    def load(self, rate_bps: FloatArray) -> FloatArray:
        """Return rates by link as fractions of the links' own. That of a down link is NaN."""
        capacity_bps = self.fabric.graph.capacity_bps
        return rate_bps / np.where(capacity_bps > 0, capacity_bps, np.nan)


async def take(leadership: Leadership, journal: Journal) -> Snapshot:
    controller = leadership.controller
    lead = (
        _lead(controller, list(leadership.orders.get(records.DISABLED, ()))) if controller else None
    )
    now, observing, failing = (
        datetime.now(timezone.utc),
        leadership.settings.observe,
        leadership.store.failing,
    )
    snapshot = Snapshot(
        now, leadership.fabric, observing, failing, *journal.read(), lead, leadership.leader
    )
    if controller and lead:
        async for switches in _in_turns(list(controller.switches.values()), _SWITCHES_PER_TURN):
            lead.switches += [
                SwitchState(s.name, bool(s.sync), s.forwarding, len(s.pins), bool(s.left_alone))
                for s in switches
            ]
        async for bundles in _in_turns(list(controller.flows.bundles.values()), _BUNDLES_PER_TURN):
            lead.flows += [
                (flow.intent, flow.assignment, flow.activity.idle)
                for bundle in bundles
                for flow in bundle.flows
                if flow.assignment
            ]
    return snapshot


async def _in_turns(items: list[_Item], count: int) -> AsyncIterator[list[_Item]]:
    for start in range(0, len(items), count):
        await asyncio.sleep(0)
        yield items[start : start + count]


def _lead(controller: Controller, disabled: list[str]) -> Lead:
    network, now = controller.network, time.monotonic()
    unmanaged = network.polling.unmanaged
    return Lead(
        measured_bps=unmanaged.known_bps(now),
        unknown=network.link_states(now).count("unknown"),
        unmanaged_bps=unmanaged.rate_bps.copy(),
        out={cable: cause.value for cable, cause in network.health.out.items()},
        miswired=dict(network.cabling.miswired),
        disabled=disabled,
        agents=sum(not name.startswith(STANDING) for name in controller.flows.by_agent),
        probes=controller.steering.probes.sent,
        sample_seconds=network.polling.sample_seconds,
    )
