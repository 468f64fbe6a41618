"""One job and the fabric round it. It is taken at one instant, and examined in another thread."""

from functools import cached_property

import numpy as np

from isn_controller.allocator.graph import BoolArray, FloatArray, IntArray
from isn_controller.allocator.routes import Routes
from isn_controller.controller import Controller
from isn_controller.diagnosis.messages import link_troubles
from isn_controller.diagnosis.windows import LAG_SECONDS, Lately, Windows
from isn_controller.flows.intents import State
from isn_controller.flows.table import Flow

#: The kernel counts the wait for a last, delayed ACK as busy. So the time for which a flow sends
#: is taken as no more than this many times its time backlogged.
_MOST_BUSY = 1.5


class JobSnapshot:
    """Arrays by flow cover every job's flows; those by entry are as in `Routes`."""

    def __init__(self, controller: Controller, job: str, seconds: float, now: float) -> None:
        self.job, self.seconds, self.fabric = job, seconds, controller.fabric
        self.observing, self.graph = controller.settings.observe, controller.fabric.graph
        self.windows = Windows(controller.telemetry, seconds, now)
        self.troubles = list(link_troubles(controller.network))
        self._settled_by = now - seconds - LAG_SECONDS
        plan, links = controller.plan, len(self.graph.head)
        self.flows: list[Flow] = plan.flows if plan else []
        self.routes = plan.routes if plan else Routes.of_splits([])
        #: By link: over the window, and over its end.
        self.measured_bps = controller.loads.mean_bps(seconds, links)
        self.lately_bps = controller.loads.mean_bps(LAG_SECONDS, links)
        #: By link: whether some switch's counters cover it.
        self.counted = ~np.isnan(controller.network.polling.unmanaged.known_bps(now))

    @cached_property
    def own(self) -> BoolArray:
        return np.array([flow.intent.job == self.job for flow in self.flows], np.bool_)

    @cached_property
    def rows(self) -> list[int]:
        """The job's own flows."""
        return list(np.flatnonzero(self.own).tolist())

    @cached_property
    def capacity_bps(self) -> FloatArray:
        return np.repeat([float(link.rate_bps) for link in self.fabric.topology.links], 2)

    @cached_property
    def used(self) -> BoolArray:
        """By link: whether the job's traffic crosses it, or may."""
        used = np.zeros(len(self.graph.head), np.bool_)
        used[self.routes.link[self.own[self.flow_of]]] = True
        return used

    @cached_property
    def flow_of(self) -> IntArray:
        return self.routes.flow.astype(np.int32)

    @cached_property
    def placed(self) -> BoolArray:
        """By flow: whether it is held to its planned path."""
        states = (flow.assignment and flow.assignment.state for flow in self.flows)
        return np.array([state is State.CONFIRMED for state in states], np.bool_)

    @cached_property
    def certain(self) -> BoolArray:
        """By entry: whether the flow is known to cross the link."""
        return self.placed[self.flow_of] | (self.graph.cut[self.routes.link] < 0)

    @cached_property
    def lately(self) -> Lately:
        """With an array by flow in each field. Flows that are nowhere near the job are unknown."""
        near = self.own.copy()
        near[self.flow_of[self.used[self.routes.link]]] = True
        table = np.zeros((len(self.flows), len(Lately._fields)))
        for row in np.flatnonzero(near).tolist():
            table[row] = self.windows[self.flows[row].agent].flow(self.flows[row].intent.id)
        return Lately(*table.T)

    def column(self, name: str) -> FloatArray:
        return np.asarray(getattr(self.lately, name))

    @cached_property
    def measured(self) -> BoolArray:
        return self.column("seconds") > 0

    @cached_property
    def wire_bps(self) -> FloatArray:
        """By flow: its mean rate. An ACK is all headers, so the ACKs' ratio gives their part."""
        headers = np.minimum([2 * flow.intent.ack_ratio for flow in self.flows], 0.1)
        return np.asarray(self.column("sent_bps") / (1 - headers))

    @cached_property
    def waiting(self) -> FloatArray:
        """By flow: the part of the time in which it waits for the network."""
        stalled = self.column("retransmitted_bps") > self.column("sent_bps")
        return np.where(stalled, self.column("busy"), self.column("backlogged"))

    @cached_property
    def busy(self) -> FloatArray:
        """By flow: the part of the time in which the network has its data. It errs high."""
        return np.maximum(self.column("busy") - self.column("receiver_limited"), 1e-3)

    @cached_property
    def sending(self) -> FloatArray:
        """By flow: the part of the time in which it sends. It errs low, so speeds err high."""
        bounded = np.minimum(self.busy, _MOST_BUSY * self.waiting)
        return np.where(self.waiting > 0, bounded, self.busy)

    def entries(self, row: int) -> slice:
        return slice(self.routes.start[row], self.routes.start[row + 1])

    def ends(self, row: int) -> tuple[int, int]:
        """Return the links out of a flow's sender and into its receiver; negative with no cable."""
        header, nic_link = self.flows[row].intent.header, self.graph.nic_link
        return int(nic_link[header.src]), int(nic_link[header.dst]) ^ 1

    def has_moved(self, row: int) -> bool:
        """Tell whether a flow's measurements may be of another path than it has now."""
        return self.flows[row].moved_at > self._settled_by

    def pair(self, row: int) -> str:
        header, names = self.flows[row].intent.header, self.fabric.nic_names
        return f"{names[header.src]} to {names[header.dst]}"

    def link_name(self, link: int) -> str:
        return f"{self.fabric.port_names[link]} -> {self.fabric.port_names[link ^ 1]}"
