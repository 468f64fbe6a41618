"""The flows that the controller holds, by agent and by header, and their leases."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from isn_controller.errors import InputError
from isn_controller.flows.intents import (
    FIRST_STEERED_PORT,
    Activity,
    Assignment,
    Header,
    Intent,
    Mechanism,
    State,
)
from isn_controller.routing.next_hops import Links

MAX_FLOWS_PER_AGENT = 65_536
MAX_FLOWS = 1 << 20
#: A job's standing intents are held under its name behind this, which no agent's name can have.
STANDING = "\0"
#: No job has this name.
ALL_JOBS = ""


class Leg(NamedTuple):
    """One connection of a bundle. If it is steered, its header is only what it goes by."""

    header: Header
    path: Links
    share: float


@dataclass(slots=True, eq=False)
class Bundle:
    """The flows that share a header. No match can tell them apart, so they take one path."""

    header: Header
    #: Counts bundles as they are made.
    serial: int
    flows: dict["Flow", None] = field(default_factory=dict)
    #: Its path when whole, which the next plan starts from; and the connections that it has now.
    home: Links = ()
    legs: tuple[Leg, ...] = ()
    unconfirmed: set[Header] = field(default_factory=set)
    #: By leg: the source port that it was last confirmed with.
    ports: dict[Header, int] = field(default_factory=dict)
    #: Its legs are in the hands of steering, and not of pins.
    steered: bool = False
    #: Some switch on its path has other next hops than when it was held to the path.
    stale: bool = False
    mechanism: Mechanism = Mechanism.ECMP
    reason: str = ""
    #: Switches would not hold the path; it is not planned again before this time.
    refused_until: float = 0.0
    refusal: str = ""
    why_not_steered: str = ""
    failed_searches: int = 0
    steer_again_at: float = 0.0

    @property
    def intent(self) -> Intent:
        """That of its first flow."""
        return next(iter(self.flows)).intent

    @property
    def state(self) -> State:
        if self.reason:
            return State.FALLEN_BACK
        return State.PLANNED if self.unconfirmed else State.CONFIRMED

    def is_taken(self, port: int) -> bool:
        return any(port in flow.intent.taken_ports for flow in self.flows)

    def has_lost_port(self, leg: Header) -> bool:
        """Tell whether the host could not use the port that a leg was steered to."""
        return (
            self.steered and leg not in self.unconfirmed and self.is_taken(self.ports.get(leg, 0))
        )


@dataclass(slots=True, eq=False)
class Flow:
    agent: str
    intent: Intent
    bundle: Bundle
    activity: Activity = field(default_factory=Activity)
    rate_bps: float = 0.0
    paced: bool = False
    assignment: Assignment | None = None
    #: When it last got other paths or ports.
    moved_at: float = 0.0


def _is_unconnected(intent: Intent) -> bool:
    return intent.can_reconnect and not intent.header.src_port


def _needs_port(intent: Intent, flow: Flow) -> bool:
    """Tell whether a new form of a flow's intent calls for a change in the port chosen for it."""
    if _is_unconnected(intent) != _is_unconnected(flow.intent):
        return True
    return _is_unconnected(intent) and flow.bundle.header.src_port in intent.taken_ports


class FlowTable:
    """Intents as they stand. It notes what has changed, and the planner clears the notes."""

    def __init__(self) -> None:
        self.bundles: dict[Header, Bundle] = {}
        self.by_agent: dict[str, dict[str, Flow]] = {}
        self.intents_changed = False
        self.activity_changed = False
        self.emptied: list[Bundle] = []
        self.woken: list[Intent] = []
        #: The agents whose flows differ from what was last stored.
        self.unsaved: set[str] = set()
        self._new: list[Flow] = []
        self._lease_end: dict[str, float] = {}
        self._count = self._last_port = self._serial = 0

    def __iter__(self) -> Iterator[Flow]:
        return (flow for bundle in self.bundles.values() for flow in bundle.flows)

    @property
    def unplanned(self) -> int:
        return len(self._new)

    def take_new(self) -> list[Flow]:
        new, self._new = self._new, []
        return [
            flow for flow in new if self.by_agent.get(flow.agent, {}).get(flow.intent.id) is flow
        ]

    def renew(self, agent: str, until: float | None) -> None:
        if until is not None:
            self._lease_end.pop(agent, None)  # keeps the agents in order of expiry
            self._lease_end[agent] = until
        self.by_agent.setdefault(agent, {})

    def prolong(self, seconds: float) -> None:
        self._lease_end = {agent: until + seconds for agent, until in self._lease_end.items()}

    def expire(self, now: float) -> None:
        while self._lease_end:
            agent, until = next(iter(self._lease_end.items()))
            if until > now:
                return
            for flow_id in list(self.by_agent[agent]):
                self.withdraw(agent, flow_id)
            del self._lease_end[agent], self.by_agent[agent]

    def put(self, agent: str, intent: Intent, port: int = 0) -> Flow:
        """`port` is the one that an unconnected intent was given before, if any."""
        flows = self.by_agent[agent]
        flow = flows.get(intent.id)
        if flow and flow.intent.header == intent.header and not _needs_port(intent, flow):
            if flow.intent != intent:
                flow.intent, self.intents_changed = intent, True
                self.unsaved.add(agent)
            return flow
        self.withdraw(agent, intent.id)
        if len(flows) >= MAX_FLOWS_PER_AGENT:
            raise InputError(f"an agent may hold {MAX_FLOWS_PER_AGENT:,} flows, and this one does")
        if self._count >= MAX_FLOWS:
            raise InputError(f"the controller may hold {MAX_FLOWS:,} flows, and it does")
        header = intent.header
        if _is_unconnected(intent):
            header = header._replace(src_port=port) if port else self._unused_header(intent)
        if not (bundle := self.bundles.get(header)):
            self._serial += 1
            bundle = self.bundles[header] = Bundle(header, self._serial)
        flow = flows[intent.id] = Flow(agent, intent, bundle)
        bundle.flows[flow] = None
        self._new.append(flow)
        self.woken.append(intent)
        self._count += 1
        self.intents_changed = True
        return flow

    def check_room(self, jobs: dict[str, list[Intent]]) -> None:
        for job, intents in jobs.items():
            if len(intents) > MAX_FLOWS_PER_AGENT:
                raise InputError(
                    f"{job} has {len(intents):,} flows; the limit is {MAX_FLOWS_PER_AGENT:,}"
                )
        growth = sum(len(new) - len(self.by_agent.get(STANDING + j, ())) for j, new in jobs.items())
        if self._count + growth > MAX_FLOWS:
            raise InputError(f"the controller may hold {MAX_FLOWS:,} flows, and would hold more")

    def stand(self, jobs: dict[str, list[Intent]]) -> None:
        """Replace these jobs' standing intents."""
        for job, intents in jobs.items():
            flows = self.by_agent.setdefault(STANDING + job, {})
            for flow_id in flows.keys() - {intent.id for intent in intents}:
                self.withdraw(STANDING + job, flow_id)
        for job, intents in jobs.items():
            for intent in intents:
                self.put(STANDING + job, intent)
            if not intents:
                del self.by_agent[STANDING + job]

    def _unused_header(self, intent: Intent) -> Header:
        """Choose a port for a connection that is yet to be made, so that it can be told apart."""
        count = (1 << 16) - FIRST_STEERED_PORT
        for _ in range(count):
            self._last_port = (self._last_port + 1) % count
            header = intent.header._replace(src_port=FIRST_STEERED_PORT + self._last_port)
            if header not in self.bundles and header.src_port not in intent.taken_ports:
                return header
        raise InputError(f"all {count:,} source ports to this destination are in use")

    def withdraw(self, agent: str, flow_id: str) -> None:
        if flow := self.by_agent[agent].pop(flow_id, None):
            del flow.bundle.flows[flow]
            if not flow.bundle.flows:
                self.emptied.append(self.bundles.pop(flow.bundle.header))
            self._count -= 1
            self.unsaved.add(agent)
            self.intents_changed = True

    def set_activity(self, agent: str, flow_id: str, activity: Activity) -> None:
        """Record a flow's activity. That of a withdrawn or refused flow means nothing."""
        if (flow := self.by_agent[agent].get(flow_id)) and flow.activity != activity:
            if flow.activity.idle and not activity.idle:
                self.woken.append(flow.intent)
            flow.activity = activity
            self.activity_changed = True
