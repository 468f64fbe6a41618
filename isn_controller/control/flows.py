"""The flows that the controller holds, by agent and by header, and their leases."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.control.forwarding import Links
from isn_controller.control.intents import Activity, Assignment, Header, Intent, State
from isn_controller.errors import InputError

MAX_FLOWS_PER_AGENT = 65_536
MAX_FLOWS = 1 << 20


class Leg(NamedTuple):
    """One pinned connection of a bundle."""

    header: Header
    path: Links
    share: float


@dataclass(slots=True, eq=False)
class Bundle:
    """The flows that share a header. No match can tell them apart, so they take one path."""

    header: Header
    flows: list["Flow"] = field(default_factory=list)
    #: Its path when whole, which the next plan starts from; and the connections that it has now.
    home: Links = ()
    legs: tuple[Leg, ...] = ()
    unconfirmed: set[Header] = field(default_factory=set)
    pinned: bool = False
    reason: str = ""
    #: Switches would not hold the path; it is not planned again before this time.
    refused_until: float = 0.0

    @property
    def state(self) -> State:
        if self.reason:
            return State.FALLEN_BACK
        return State.PLANNED if self.unconfirmed else State.CONFIRMED


@dataclass(slots=True, eq=False)
class Flow:
    agent: str
    intent: Intent
    bundle: Bundle
    activity: Activity = field(default_factory=Activity)
    rate_bps: float = 0.0
    paced: bool = False
    assignment: Assignment | None = None


class FlowTable:
    """Intents as they stand. It notes what has changed, and the planner clears the notes."""

    def __init__(self) -> None:
        self.bundles: dict[Header, Bundle] = {}
        self.by_agent: dict[str, dict[str, Flow]] = {}
        self.intents_changed = False
        self.activity_changed = False
        self.emptied: list[Bundle] = []
        self.woken: list[Intent] = []
        self._lease_end: dict[str, float] = {}
        self._count = 0

    def __iter__(self) -> Iterator[Flow]:
        return (flow for bundle in self.bundles.values() for flow in bundle.flows)

    def renew(self, agent: str, until: float) -> None:
        self._lease_end.pop(agent, None)  # keeps the agents in order of expiry
        self._lease_end[agent] = until
        self.by_agent.setdefault(agent, {})

    def expire(self, now: float) -> None:
        while self._lease_end:
            agent, until = next(iter(self._lease_end.items()))
            if until > now:
                return
            for flow_id in list(self.by_agent[agent]):
                self.withdraw(agent, flow_id)
            del self._lease_end[agent], self.by_agent[agent]

    def put(self, agent: str, intent: Intent) -> None:
        flows = self.by_agent[agent]
        flow = flows.get(intent.id)
        if flow and flow.intent.header == intent.header:
            self.intents_changed |= flow.intent != intent
            flow.intent = intent
            return
        self.withdraw(agent, intent.id)
        if len(flows) >= MAX_FLOWS_PER_AGENT:
            raise InputError(f"an agent may hold {MAX_FLOWS_PER_AGENT:,} flows, and this one does")
        if self._count >= MAX_FLOWS:
            raise InputError(f"the controller may hold {MAX_FLOWS:,} flows, and it does")
        bundle = self.bundles.setdefault(intent.header, Bundle(intent.header))
        flows[intent.id] = Flow(agent, intent, bundle)
        bundle.flows.append(flows[intent.id])
        self.woken.append(intent)
        self._count += 1
        self.intents_changed = True

    def withdraw(self, agent: str, flow_id: str) -> None:
        if flow := self.by_agent[agent].pop(flow_id, None):
            flow.bundle.flows.remove(flow)
            if not flow.bundle.flows:
                self.emptied.append(self.bundles.pop(flow.bundle.header))
            self._count -= 1
            self.intents_changed = True

    def set_activity(self, agent: str, flow_id: str, activity: Activity) -> None:
        """Record a flow's activity. That of a withdrawn or refused flow means nothing."""
        if (flow := self.by_agent[agent].get(flow_id)) and flow.activity != activity:
            if flow.activity.idle and not activity.idle:
                self.woken.append(flow.intent)
            flow.activity = activity
            self.activity_changed = True
