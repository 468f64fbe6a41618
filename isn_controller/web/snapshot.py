"""A copy of the daemon's state, quick to take, that another thread can read at leisure."""

from datetime import datetime, timezone
from typing import NamedTuple

from isn_controller.diagnosis.service import Diagnosis, Findings
from isn_controller.state.assembly import DaemonState
from isn_controller.topology.fabric import Fabric
from isn_controller.web.events import Event, Journal


class Lead(NamedTuple):
    """What only a leader knows."""

    findings: Findings
    probes: int
    #: By switch.
    pins: list[int]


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


async def take(state: DaemonState, diagnosis: Diagnosis, journal: Journal) -> Snapshot:
    leadership, controller = state.leadership, state.leadership.controller
    fabric, leader = leadership.fabric, leadership.leader
    loading = not (controller or leadership.loaded.is_set())
    lead = None
    if controller:
        findings = await diagnosis.findings()
        lead = Lead(findings, controller.learning.probes.sent, controller.count_pins())
    now, failing = datetime.now(timezone.utc), bool(state.store.failure)
    observing = state.settings.observe
    return Snapshot(now, fabric, observing, failing, *journal.read(), lead, leader, loading)
