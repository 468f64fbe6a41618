"""A host's flow: what the controller should know of it, and what the controller has assigned.

`HostFlow` is all that a transport implements. Whether a rank announced the flow or the agent
discovered it, the code here decides when it is busy and when it is paced.
"""

import threading
from abc import ABC, abstractmethod

from isn_agent.flows.activity import Activity, Watch
from isn_agent.flows.progress import Progress
from isn_agent.flows.usage import Meter
from isn_agent.protocol import Message

_MAX_TAKEN_PORTS = 32


class Flow:
    """An intent with no connection behind it. It counts as busy until it ends."""

    def __init__(self, intent: Message) -> None:
        self.intent = intent
        #: The activity that was last reported; None until the intent has been, as it stands.
        self.reported: Activity | None = None
        self.stripe: Message = {}
        self.reason = ""
        self.decided = threading.Event()
        self.ended = False

    @property
    def activity(self) -> Activity:
        return Activity()

    @property
    def has_news(self) -> bool:
        return self.reported != self.activity

    def describe(self, facts: Message) -> None:
        if not facts.items() <= self.intent.items():
            self.intent = self.intent | facts
            self.reported = None

    def take(self, assignment: Message) -> None:
        stripe = assignment["stripes"][0]
        taken = self.intent.get("taken_ports", ())
        if assignment["state"] != "planned" and stripe["src_port"] not in taken:
            self.stripe = stripe if assignment["state"] == "confirmed" else {}
            self.reason = assignment["reason"]
            self.decided.set()

    def give_up(self, reason: str) -> None:
        """No assignment is coming for now."""
        self.reported = None
        self.reason = reason
        self.decided.set()

    def refuse(self, port: int) -> None:
        """Have the controller choose another port. If too many fail, ports are not the trouble."""
        taken = [*self.intent.get("taken_ports", ()), port]
        if len(taken) <= _MAX_TAKEN_PORTS:
            self.describe({"taken_ports": taken})
        else:
            self.describe({"can_reconnect": False})
        self.stripe = {}
        if not self.ended:
            self.decided.clear()

    def end(self) -> None:
        self.ended = True
        self.stripe = {}
        self.decided.set()


class HostFlow(Flow, ABC):
    """A flow with a connection. `progress` must work by the time that this is initialised."""

    def __init__(self, intent: Message, now: float) -> None:
        super().__init__(intent)
        self.watch = Watch(now)
        self.meter = Meter(now, self.progress())
        self._assigned_bps: float | None = None

    @abstractmethod
    def progress(self) -> Progress:
        """Return the connection's counters. Raise OSError if it has closed, or has none."""

    @abstractmethod
    def set_rate(self, payload_bps: float | None) -> None:
        """Cap the flow, or with None lift the cap. It is called often, mostly with no change."""

    @abstractmethod
    def move(self, shares: dict[int, float]) -> None:
        """Set about sending these shares from these source ports, without blocking."""

    @property
    def activity(self) -> Activity:
        return self.watch.activity

    def sample(self, now: float, waiting: bool = False) -> Activity:
        progress = self.progress()
        activity = self.watch.observe(now, progress, waiting)
        self.meter.observe(now, progress, activity.idle)
        return activity

    def pace(self, leased: bool) -> None:
        """The rate is kept while the flow is idle. The controller may never hear of a short pause,
        and would not say the rate again."""
        self.set_rate(self._assigned_bps if leased and not self.activity.idle else None)

    def take(self, assignment: Message) -> None:
        super().take(assignment)
        stripes = assignment["stripes"]
        self._assigned_bps = sum(stripe["payload_bps"] or 0 for stripe in stripes) or None
        if assignment["state"] != "planned":
            self.move({stripe["src_port"]: stripe["share"] for stripe in stripes})

    def give_up(self, reason: str) -> None:
        super().give_up(reason)
        self._assigned_bps = None
